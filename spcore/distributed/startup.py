"""Puts a process on its device and into its world."""

from __future__ import annotations

import os
from datetime import timedelta

import torch
import torch.distributed as dist

from spcore.errors import SpcoreError


def init(device_type: str | None = None, *, timeout: timedelta | None = None) -> torch.device:
    """Choose this rank's device, make it the current one, and start the process group.

    Without a launcher such as `torchrun`, it only returns the device. A process group that is running is kept.

    Args:
        device_type: Such as "cpu" or "cuda". By default the node's accelerator, if it has one that ranks can
            communicate from.
        timeout: For the group's collectives. By default the backend's.

    Returns:
        The device to move the model and the batches to.

    Raises:
        SpcoreError: If the node has no such device, or fewer of them than ranks.
    """
    is_launched = dist.is_initialized() or int(os.environ.get("WORLD_SIZE") or 0) > 0
    starts_group = is_launched and not dist.is_initialized()
    device_type = _choose_type(device_type, is_launched)
    if device_type == "cpu":
        device = torch.device("cpu")
    elif not is_launched:
        device = default_device(device_type)
    else:
        if starts_group:
            _check_enough_devices(device_type)
        device = _claim_device(device_type)
    if starts_group:
        dist.init_process_group(dist.get_default_backend_for_device(device_type), timeout=timeout)
    return device


def default_device(device_type: str) -> torch.device:
    """The current device of this type if the process has chosen or used one; otherwise the one of its local rank."""
    module = torch.get_device_module(device_type)
    if not hasattr(module, "current_device"):  # there is only ever one
        return torch.device(device_type)
    index = module.current_device() if module.is_initialized() else _local_index(device_type)
    return torch.device(device_type, index)


def _claim_device(device_type: str) -> torch.device:
    """Make this rank's own device the current one."""
    device = default_device(device_type)
    # Device 0 is current by default, so only another one shows a choice that the program has made.
    if device.index == 0:
        device = torch.device(device_type, _local_index(device_type))
    torch.get_device_module(device_type).set_device(device)
    return device


def _local_index(device_type: str) -> int:
    # A scheduler may show each rank only its own device.
    return int(os.environ.get("LOCAL_RANK") or 0) % torch.get_device_module(device_type).device_count()


def _choose_type(asked: str | None, is_launched: bool) -> str:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    usable = ["cpu"]
    if accelerator is not None and (not is_launched or _has_backend(accelerator.type)):
        usable.append(accelerator.type)
    if asked is None:
        return usable[-1]
    if str(asked) not in usable:
        raise SpcoreError(f"spcore.init cannot put ranks on {asked!r} here. Choose from {usable}, or leave it out.")
    return str(asked)


def _has_backend(device_type: str) -> bool:
    # Apple's GPU is mapped to gloo, which cannot read its memory.
    return dist.Backend.default_device_backend_map.get(device_type, "gloo") != "gloo"


def _check_enough_devices(device_type: str) -> None:
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
    devices = torch.get_device_module(device_type).device_count()
    if ranks > devices:
        raise SpcoreError(
            f"{ranks} ranks were started on this node, which has {devices} {device_type} device(s), and each needs its "
            f'own. Use --nproc-per-node {devices}, or spcore.init("cpu"). If each rank is shown only its own device, '
            "start the process group yourself."
        )
