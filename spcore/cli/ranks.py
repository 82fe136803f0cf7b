"""What `spcore check` and `spcore bench` settle before they start ranks: the device, the options and the threads."""

from __future__ import annotations

import torch

from spcore.attention.planning.planner import ulysses_sizes
from spcore.cli.limits import cores
from spcore.errors import SpcoreError
from spcore.model.discovery.backends import find_backend


def default_device() -> str:
    """The accelerator's device type if there is one, and otherwise "cpu"."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return "cpu" if accelerator is None else accelerator.type


def require_valid_options(
    ranks: int, device: str, *, strategy: str, backend: str | None, ulysses_size: int | None = None
) -> None:
    """Refuse now what `parallelize` or torch would refuse only after the model is loaded."""
    ulysses_sizes(strategy, ulysses_size, ranks)
    find_backend(backend)
    if device == "cpu":
        return
    available = default_device()
    if device != available:
        choices = "cpu" if available == "cpu" else f"cpu or {available}"
        raise SpcoreError(f"torch has no device of type {device!r} here. Use --device {choices}.")


def threads_per_rank(ranks: int) -> int:
    """An equal share of the cores. The stock model gets the same, so that times can be compared."""
    return max(cores() // ranks, 1)
