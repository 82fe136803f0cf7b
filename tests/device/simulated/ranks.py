"""Runs a function on ranks that each have the simulated device."""

import contextlib
import os
from datetime import timedelta

import torch
import torch.distributed as dist

from simulated import backend, build, device, doubles
from simulated.ordering import find_deadlock
from spcore.testing import launch

_stores = []  # it keeps rank 0's alive


def run_ranks(function, ranks, *args, kernels=None, join=True, timeout=240.0, **options):
    """`spcore.testing.run_ranks` on the simulated device. It also fails if the ranks' calls could deadlock under NCCL.

    Rank `r` has the device `simulated:r`. Results and exceptions must hold no tensor of that device.
    kernels: "cuda" or "npu", for that plugin to serve the device through its doubles; "triton" for all of "cuda" and
        the sparse kernels.
    join: if False, set only a launcher's variables, and leave choosing the device and joining the world to `function`.
    """
    build.library()
    backend_plugin = doubles.serving(kernels) if kernels else contextlib.nullcontext()

    def on_rank():
        _start_store()
        dist.barrier()  # a peer may still be connecting
        dist.destroy_process_group()  # the launcher's, on the host
        device.install(devices=ranks)
        backend.install()
        if join:
            torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
            dist.init_process_group(backend.BACKEND, timeout=timedelta(seconds=timeout or 3600))
        with backend_plugin:
            return function(*args), backend.calls

    results, logs = zip(*launch.run_ranks(on_rank, ranks, timeout=timeout, **options), strict=True)
    deadlock = find_deadlock(logs)
    assert deadlock is None, f"These calls could deadlock under NCCL:\n{deadlock}"
    return list(results)


def introduce_to_accelerate():
    """On a rank. accelerate has a fixed list of accelerators, so it is told that this one is a GPU."""
    from accelerate import DistributedType, PartialState

    PartialState._prepare_backend = lambda *args: (backend.BACKEND, DistributedType.MULTI_GPU)
    os.environ["ACCELERATE_TORCH_DEVICE"] = f"{device.DEVICE}:{torch.accelerator.current_device_index()}"


def _start_store():
    """As torchrun's agent does. A port that was only found to be free could be taken by another process meanwhile."""
    if dist.get_rank() == 0:
        _stores.append(dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False))
    port = [_stores[0].port if _stores else None]
    dist.broadcast_object_list(port)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port[0]), TORCHELASTIC_USE_AGENT_STORE="True")
