"""Puts a process on its device and into its world."""

from __future__ import annotations

import os
from datetime import timedelta

import torch
import torch.distributed as dist

from spcore.errors import SpcoreError


def init(device_type: str | None = None, *, timeout: timedelta | None = None) -> torch.device:
    """Choose this rank's device, make it the current one, and start the process group. Returns the device.

    Without a launcher such as `torchrun`, it only returns the device. A process group that is running is kept.

    device_type: such as "cpu". By default the machine's accelerator, if it has one that ranks can communicate from.
    timeout: for the group's collectives; by default the backend's.
    """
    launched = dist.is_initialized() or int(os.environ.get("WORLD_SIZE") or 0) > 0
    kind = _choose_type(device_type, launched)
    starts = launched and not dist.is_initialized()
    device = torch.device("cpu")
    if kind != "cpu":
        if starts:
            _check_enough_devices(kind)
        # Device 0 is current by default, so only another one shows a choice that the program has made.
        device = default_device(kind)
        if launched and device.index == 0:
            device = torch.device(kind, _local_index(kind))
        if launched:
            torch.get_device_module(kind).set_device(device)
    if starts:
        dist.init_process_group(dist.get_default_backend_for_device(kind), timeout=timeout)
    return device


def default_device(kind: str) -> torch.device:
    """The current device of this type if the process has chosen or used one; otherwise the one of its local rank."""
    module = torch.get_device_module(kind)
    if not hasattr(module, "current_device"):  # there is only ever one
        return torch.device(kind)
    return torch.device(kind, module.current_device() if module.is_initialized() else _local_index(kind))


def _local_index(kind: str) -> int:
    # A scheduler may show each rank only its own device.
    return int(os.environ.get("LOCAL_RANK") or 0) % torch.get_device_module(kind).device_count()


def _choose_type(asked: str | None, launched: bool) -> str:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    usable = ["cpu"]
    if accelerator is not None and (not launched or _has_backend(accelerator.type)):
        usable.append(accelerator.type)
    if asked is None:
        return usable[-1]
    if str(asked) not in usable:
        raise SpcoreError(f"spcore.init cannot put ranks on {asked!r} here. Choose from {usable}, or leave it out.")
    return str(asked)


def _has_backend(kind: str) -> bool:
    # Apple's GPU is mapped to gloo, which cannot read its memory.
    return dist.Backend.default_device_backend_map.get(kind, "gloo") != "gloo"


def _check_enough_devices(kind: str) -> None:
    ranks, devices = int(os.environ.get("LOCAL_WORLD_SIZE") or 1), torch.get_device_module(kind).device_count()
    if ranks > devices:
        raise SpcoreError(
            f"{ranks} ranks were started on this host, which has {devices} {kind} device(s), and each needs its own. "
            f'Use --nproc-per-node {devices}, or spcore.init("cpu"). If each rank is shown only its own device, '
            "start the process group yourself."
        )
