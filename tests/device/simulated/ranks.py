"""Runs a function on ranks that each have the simulated device."""

import contextlib
import os
import socket
from datetime import timedelta

import torch
import torch.distributed as dist

from simulated import backend, build, device, doubles
from simulated.ordering import find_deadlock
from spcore.testing import launch


def run_ranks(function, ranks, *args, kernels=None, join=True, timeout=240.0, **options):
    """`spcore.testing.run_ranks` on the simulated device. It also fails if the ranks' calls could deadlock under NCCL.

    Rank `r` has the device `simulated:r`. Results and exceptions must hold no tensor of that device.
    kernels: "cuda" or "npu", for that plugin to serve the device through its doubles; "triton" for all of "cuda" and
        the sparse kernels.
    join: if False, set only a launcher's variables, and leave choosing the device and joining the world to `function`.
    """
    build.library()
    port = _free_port()
    backend_plugin = doubles.serving(kernels) if kernels else contextlib.nullcontext()

    def on_rank():
        dist.barrier()  # a peer may still be connecting
        dist.destroy_process_group()  # the launcher's, on the host
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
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


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]
