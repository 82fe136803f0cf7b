"""The device that the `check_*.py` files run on, as `run.py` names it in the environment.

On a real device, ranks are spawned: what they run must be a function at the top of a module.
"""

import os

import pytest
import simulated

from spcore import testing

DEVICE = os.environ.get("SPCORE_TEST_DEVICE", simulated.DEVICE)
IS_SIMULATED = DEVICE == simulated.DEVICE
IS_SMALL = os.environ.get("SPCORE_TEST_SMALL") == "1"
BACKENDS = ("cuda", "npu") if IS_SIMULATED else (DEVICE,)


def launcher(backend):
    """`run_ranks` on the device. If that is simulated, the doubles of `backend` serve it."""

    def run_ranks(function, ranks, *args, device=DEVICE):
        if IS_SIMULATED:
            return simulated.run_ranks(function, ranks, *args, kernels=backend)
        return testing.run_ranks(function, ranks, *args, device=device)

    return run_ranks


def cases(on_every_backend, on_one_backend=()):
    """pytest's parameters `(name, backend)`. A small run tries each of `on_one_backend` only with the first backend."""
    others = BACKENDS[:1] if IS_SMALL else BACKENDS
    pairs = [(name, backend) for name in on_every_backend for backend in BACKENDS]
    pairs += [(name, backend) for name in on_one_backend for backend in others]
    return [pytest.param(name, backend, id=f"{name}-{backend}") for name, backend in pairs]
