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
from torch import Tensor, nn

from spcore.errors import SpcoreError
from spcore.testing.comparison import call_without_cache

# The numbers by which glibc's `mallopt` knows these settings.
_TRIM_THRESHOLD = -1
_MMAP_THRESHOLD = -3
_RESET_PEAK_RSS = "5"  # a command for Linux's /proc/self/clear_refs


@dataclass(frozen=True)
class Measurement:
    """What a run of steps cost.

    Attributes:
        seconds: Each step's wall time.
        cpu_seconds: Each step's CPU time.
        memory: The peak in bytes, above what was in use before the first step.
    """

    seconds: tuple[float, ...]
    cpu_seconds: tuple[float, ...]
    memory: int


def measure(step: Callable[[], object], device: torch.device, steps: int = 1, *, together: bool = True) -> Measurement:
    """Run `step` several times. With `together`, all ranks of the world start each step at once."""
    if steps < 1:
        raise SpcoreError(f"With steps={steps}, nothing would be measured. Run at least one step.")
    seconds = []
    cpu_seconds = []
    memory_before = reset_peak_memory(device)
    for _ in range(steps):
        if together and dist.is_initialized() and dist.get_world_size() > 1:
            dist.barrier()
        synchronize(device)
        start = time.perf_counter()
        cpu_start = time.process_time()
        step()
        synchronize(device)
        seconds.append(time.perf_counter() - start)
        cpu_seconds.append(time.process_time() - cpu_start)
    growth = max(peak_memory(device) - memory_before, 0)
    return Measurement(tuple(seconds), tuple(cpu_seconds), growth)


def tensor_memory(step: Callable[[], object], device: torch.device) -> int:
    """Run `step` once, and give its peak growth without the gaps that the CPU's allocator leaves between tensors.

    Each tensor gets fresh pages for that. They are slow, so this step is not one to time.
    """
    if device.type != "cpu":
        return measure(step, device, together=False).memory
    _call_glibc("mallopt", _MMAP_THRESHOLD, 1 << 16)
    try:
        return measure(step, device, together=False).memory
    finally:
        # Setting one threshold freezes both. These are the values that they tend to when left alone.
        _call_glibc("mallopt", _MMAP_THRESHOLD, 1 << 25)
        _call_glibc("mallopt", _TRIM_THRESHOLD, 1 << 26)


def worst(ranks: Sequence[Measurement]) -> Measurement:
    """A step lasts as long as its slowest rank, and has to fit on its fullest."""
    return Measurement(
        seconds=_slowest_by_step([rank.seconds for rank in ranks]),
        cpu_seconds=_slowest_by_step([rank.cpu_seconds for rank in ranks]),
        memory=max(rank.memory for rank in ranks),
    )


def _slowest_by_step(by_rank: Sequence[Sequence[float]]) -> tuple[float, ...]:
    return tuple(max(times) for times in zip(*by_rank, strict=True))


def train_step(model: nn.Module, batch: Mapping[str, Any]) -> Tensor:
    """The step that is measured: forward and backward. Without a loss, the mean of the first output serves as one.

    `spcore.testing.run_step` would distort a measurement, since it adds hooks and reads every output.
    """
    model.zero_grad(set_to_none=True)
    # No name holds the whole output, so that the logits are freed before the backward pass.
    loss = call_without_cache(model, batch)[0].float().mean()
    loss.backward()
    return loss.detach()


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.get_device_module(device).synchronize()


def reset_peak_memory(device: torch.device) -> int:
    """Start a new peak, and return the bytes in use: the allocator's on an accelerator, resident ones on the CPU."""
    gc.collect()
    if device.type != "cpu":
        accelerator = torch.get_device_module(device)
        accelerator.reset_peak_memory_stats()
        return accelerator.memory_allocated()
    if sys.platform == "linux":
        # Freed memory that stays resident would hide the growth that reuses it.
        _call_glibc("malloc_trim", 0)
        with contextlib.suppress(OSError):  # in a sandbox, only growth past the old peak shows
            Path("/proc/self/clear_refs").write_text(_RESET_PEAK_RSS)
    return peak_memory(device)


def peak_memory(device: torch.device) -> int:
    """The most bytes in use since `reset_peak_memory`."""
    if device.type != "cpu":
        return torch.get_device_module(device).max_memory_allocated()
    if sys.platform == "linux":
        for line in Path("/proc/self/status").read_text().splitlines():
            if line.startswith("VmHWM:"):
                return int(line.split()[1]) * 1024
    import resource

    unit = 1 if sys.platform == "darwin" else 1024  # macOS counts bytes, and the others KiB
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def _call_glibc(name: str, *arguments: int) -> None:
    """Call a function of glibc's allocator. Where there is no such function, do nothing."""
    if sys.platform == "linux":
        function = getattr(ctypes.CDLL(None), name, None)
        if function is not None:
            function(*arguments)
