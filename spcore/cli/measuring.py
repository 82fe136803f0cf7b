"""The time and the memory that steps take on one rank."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from spcore.errors import SpcoreError
from spcore.model.patching.overrides import parameter_names

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # glibc's names for `mallopt`


@dataclass(frozen=True)
class Measurement:
    """Wall and processor time of each step, and the peak of memory above what was in use before the first."""

    seconds: tuple[float, ...]
    cpu_seconds: tuple[float, ...]
    memory: int


def measure(step: Callable[[], Any], device: torch.device, steps: int = 1, *, together: bool = True) -> Measurement:
    """Run `step` several times. With `together`, all ranks of the world start each step at once."""
    if steps < 1:
        raise SpcoreError(f"With steps={steps}, nothing would be measured. Run at least one step.")
    seconds, cpu_seconds = [], []
    before = reset_peak_memory(device)
    for _ in range(steps):
        if together and dist.is_initialized() and dist.get_world_size() > 1:
            dist.barrier()
        synchronize(device)
        start, cpu_start = time.perf_counter(), time.process_time()
        step()
        synchronize(device)
        seconds.append(time.perf_counter() - start)
        cpu_seconds.append(time.process_time() - cpu_start)
    return Measurement(tuple(seconds), tuple(cpu_seconds), max(peak_memory(device) - before, 0))


def tensor_memory(step: Callable[[], Any], device: torch.device) -> int:
    """Run `step` once, and give its peak growth without the gaps that the host's allocator leaves between tensors.

    Fresh pages for each tensor are slow, so this step is not one to time.
    """
    configure = _libc("mallopt") if device.type == "cpu" else lambda *settings: None
    configure(_MMAP_THRESHOLD, 1 << 16)
    try:
        return measure(step, device, together=False).memory
    finally:
        # Setting one threshold freezes both. These are the values that they tend to when left alone.
        configure(_MMAP_THRESHOLD, 1 << 25)
        configure(_TRIM_THRESHOLD, 1 << 26)


def worst(ranks: Sequence[Measurement]) -> Measurement:
    """A step lasts as long as its slowest rank, and has to fit on its fullest."""
    return Measurement(
        tuple(map(max, zip(*(rank.seconds for rank in ranks), strict=True))),
        tuple(map(max, zip(*(rank.cpu_seconds for rank in ranks), strict=True))),
        max(rank.memory for rank in ranks),
    )


def train_step(model: Any, batch: Mapping[str, Any]) -> torch.Tensor:
    """Forward and backward, from no gradients and with no cache. Without a loss, the first output's mean is one."""
    model.zero_grad(set_to_none=True)
    kind: type = type(model)
    no_cache = {"use_cache": False} if "use_cache" in parameter_names(kind) else {}
    loss = model(**batch, **no_cache)[0].float().mean()
    loss.backward()
    return loss.detach()


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.get_device_module(device).synchronize()


def reset_peak_memory(device: torch.device) -> int:
    """Start a new peak, and return the bytes in use: the allocator's on an accelerator, resident ones on the host."""
    gc.collect()
    if device.type != "cpu":
        module = torch.get_device_module(device)
        module.reset_peak_memory_stats()
        return module.memory_allocated()
    if sys.platform == "linux":
        # Freed memory that stays resident would hide the growth that reuses it.
        _libc("malloc_trim")(0)
        with contextlib.suppress(OSError):  # in a sandbox, only growth past the old peak shows
            Path("/proc/self/clear_refs").write_text("5")
    return peak_memory(device)


def peak_memory(device: torch.device) -> int:
    if device.type != "cpu":
        return torch.get_device_module(device).max_memory_allocated()
    if sys.platform == "linux":
        for line in Path("/proc/self/status").read_text().splitlines():
            if line.startswith("VmHWM:"):
                return int(line.split()[1]) * 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _libc(name: str) -> Callable[..., Any]:
    """A function of glibc's allocator, or one that does nothing."""
    return getattr(ctypes.CDLL(None) if sys.platform == "linux" else None, name, lambda *arguments: None)
