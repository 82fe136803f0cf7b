"""Lets spcore-cuda or spcore-npu serve the simulated device, through the doubles of their ops.

Most doubles are CPU kernels of registered ops. The device runs them like any other: it refuses host arguments, and
hands them host views, so what they read is no wait. The exceptions are here.
"""

import contextlib
import functools
import importlib
import sys
from unittest import mock

import torch
from torch.library import _scoped_library
from torch.utils._pytree import tree_map_only

from simulated.device import DEVICE, host_view
from simulated.waits import uncounted


def serving(plugin):
    """A context that gives the doubles' `Ops`."""
    importlib.import_module("npu_doubles" if plugin == "npu" else "cuda_doubles")  # once, before ranks are forked
    return {"cuda": _cuda, "triton": _triton, "npu": _npu}[plugin]()


@contextlib.contextmanager
def _cuda():
    import cuda_doubles

    with cuda_doubles.installed(DEVICE) as ops:
        ops.flex = _as_kernel(ops.flex)
        yield ops


@contextlib.contextmanager
def _triton():
    """spcore-cuda with its Triton kernels too, in the interpreter. That is slow, and wrong in bfloat16."""
    import triton_doubles
    from triton.runtime.jit import JITFunction

    with _cuda() as ops, triton_doubles.interpreted():
        interpret = JITFunction.run

        def launch(program, *args, **kwargs):
            _require_device(*filter(torch.is_tensor, (*args, *kwargs.values())))
            args, kwargs = tree_map_only(torch.Tensor, host_view, (args, kwargs))
            return interpret(program, *args, **kwargs)

        with mock.patch.object(JITFunction, "run", launch):
            yield ops


@contextlib.contextmanager
def _npu():
    import npu_doubles

    with npu_doubles.installed(DEVICE) as ops, _scoped_library("npu_double", "FRAGMENT") as library:

        def unpad(q, k, v, lengths, scale, heads, kv_heads, out):  # the real op wants the lengths on the host
            _require_device(q, k, v, out)
            ops._npu_flash_attention_unpad(*map(host_view, (q, k, v)), lengths, scale, heads, kv_heads, host_view(out))

        library.impl("_npu_flash_attention_unpad", unpad, "PrivateUse1")
        sys.modules["torch_npu"].npu_rotary_mul = _as_kernel(ops.npu_rotary_mul)
        yield ops


def _as_kernel(function):
    """For a double that autograd differentiates, and that therefore computes on the device."""

    @functools.wraps(function)
    def kernel(*args):
        _require_device(*filter(torch.is_tensor, args))
        with uncounted(), args[0].device:
            return function(*args)

    return kernel


def _require_device(*tensors):
    devices = {tensor.device for tensor in tensors}
    if len(devices) > 1 or devices.pop().type != DEVICE:
        raise RuntimeError("Expected all tensors to be on the same device")
