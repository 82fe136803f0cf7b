"""Loads the device into this process, for good, and gives torch the module `torch.simulated`."""

import contextlib
import ctypes
import types

import torch

from simulated import build
from simulated.waits import note_wait
from spcore.cli import measuring

DEVICE = "simulated"
_HOST = torch.device("cpu")
_listener = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(lambda cause: note_wait(cause.decode()))
_aten = torch.library.Library("aten", "IMPL")


def install(devices):
    path = build.library()
    torch.ops.load_library(path)
    torch.utils.rename_privateuse1_backend(DEVICE)
    torch.utils.generate_methods_for_privateuse1_backend()
    torch._register_device_module(DEVICE, _device_module(devices))
    ctypes.CDLL(path).simulated_start(devices, _listener)
    torch.accelerator.empty_cache = lambda: None  # torch's own needs a caching allocator
    torch.get_device_module.cache_clear()
    _aten.impl("histc", _histc, "PrivateUse1")


def host_view(tensor):
    """The same memory as a host tensor. Unlike `.cpu()`, this is no wait."""
    with torch.no_grad(), torch.inference_mode(False):
        return torch.ops.simulated.host_view(tensor.detach())


def _histc(tensor, *args):
    """CUDA's takes integers, and the CPU's does not."""
    return torch.histc(host_view(tensor).float(), *args).to(tensor.device, tensor.dtype, non_blocking=True)


def _device_module(devices):
    ops, accelerator = torch.ops.simulated, torch.accelerator

    def index_of(device):
        return device if isinstance(device, int) else torch.device(device).index

    def seed(value):
        ops.seed(value % 2**63)

    module = types.ModuleType(f"torch.{DEVICE}")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: devices,
        get_device_name=lambda device=None: "simulated accelerator",
        current_device=accelerator.current_device_index,
        set_device=accelerator.set_device_index,
        device=lambda device: accelerator.device_index(index_of(device)),
        synchronize=accelerator.synchronize,
        Stream=lambda *args, **kwargs: accelerator.current_stream(),
        current_stream=accelerator.current_stream,
        stream=lambda stream: contextlib.nullcontext(),
        Event=lambda *args, **kwargs: torch.Event(DEVICE),
        is_current_stream_capturing=lambda: False,
        get_rng_state=lambda device=None: ops.rng_state(),
        set_rng_state=lambda state, device=None: ops.set_rng_state(state),
        manual_seed=seed,
        manual_seed_all=seed,
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        is_bf16_supported=lambda: True,
        # The device's memory is the process's.
        empty_cache=lambda: None,
        reset_peak_memory_stats=lambda device=None: measuring.reset_peak_memory(_HOST),
        memory_allocated=lambda device=None: measuring.peak_memory(_HOST),
        max_memory_allocated=lambda device=None: measuring.peak_memory(_HOST),
    )
    return module
