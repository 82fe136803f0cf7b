"""The backend's kernels on the device are dense attention."""

import logging
from logging.handlers import BufferingHandler

import pytest
import torch
from device_under_test import BACKENDS, DEVICE, IS_SMALL, launcher

from spcore import AttentionConfig
from spcore.testing import check_kernel


def check_and_give_warnings(backend, configs):
    handler = BufferingHandler(capacity=1000)
    logging.getLogger("spcore").addHandler(handler)
    check_kernel(backend, *configs, device=DEVICE)
    return [record.getMessage() for record in handler.buffer if record.levelno >= logging.WARNING]


@pytest.mark.parametrize("backend", BACKENDS)
def test_kernels_are_exact_and_none_fails_its_trial(backend):
    few = [AttentionConfig(4, 16, kv_heads=2, dtype=torch.bfloat16)]
    assert launcher(backend)(check_and_give_warnings, 1, backend, few if IS_SMALL else []) == [[]]
