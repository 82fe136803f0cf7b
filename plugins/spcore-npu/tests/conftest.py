"""Puts the double of torch_npu in its place, and imposes HCCL's rules on gloo."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

import pytest
import spcore_npu
import torch
import torch.distributed as dist
from npu_doubles import FLOATS, SCHEMAS, Ops
from torch.library import _scoped_library

from spcore.testing import trial


@pytest.fixture
def double(monkeypatch):
    """`import torch_npu` gives the double, and the plugin takes the CPU for an NPU."""
    ops, module = Ops(), ModuleType("torch_npu")
    module.__spec__, module.__version__ = ModuleSpec("torch_npu", None), torch.__version__
    module.npu = SimpleNamespace(is_available=lambda: True)
    module.npu_rotary_mul = ops.npu_rotary_mul
    monkeypatch.setitem(sys.modules, "torch_npu", module)
    monkeypatch.setattr(spcore_npu, "_DEVICE", "cpu")
    trial._verdict.cache_clear()
    with _scoped_library("npu_double", "FRAGMENT") as library:
        for name, schema in SCHEMAS.items():
            library.define(name + schema)
            library.impl(name, lambda *args, name=name, **kwargs: getattr(ops, name)(*args, **kwargs), "CPU")
            setattr(module, name, getattr(torch.ops.npu_double, name))
        yield ops
    trial._verdict.cache_clear()


@pytest.fixture(params=["double", "npu"])
def device(request):
    """Runs a test through the double, and on the real ops where there is an NPU."""
    if request.param == "double":
        request.getfixturevalue("double")
        return "cpu"
    if spcore_npu.probe() is not None:
        pytest.skip(spcore_npu.probe())
    return "npu"


@pytest.fixture
def hccl_rules(monkeypatch):
    """Every collective raises on what HCCL refuses and gloo forgives. Gives the names of those that were called."""
    reducible = (*FLOATS, torch.int8, torch.int16, torch.int32, torch.int64)
    reductions = (dist.ReduceOp.SUM, dist.ReduceOp.AVG, dist.ReduceOp.MIN, dist.ReduceOp.MAX, dist.ReduceOp.PRODUCT)
    called = set()

    def tensors(value):
        if isinstance(value, list | tuple):
            return [tensor for item in value for tensor in tensors(item)]
        return [value.tensor] if isinstance(value, dist.P2POp) else [value] if torch.is_tensor(value) else []

    def strict(name, original):
        def collective(*args, **kwargs):
            called.add(name)
            values = [*args, *kwargs.values()]
            for tensor in tensors(values):
                assert tensor.is_contiguous() and tensor.numel() and not tensor.is_complex(), name
                assert "reduce" not in name or tensor.dtype in reducible, f"{name} of {tensor.dtype}"
            assert all(op in reductions for op in values if isinstance(op, dist.ReduceOp | dist.ReduceOp.RedOpType))
            return original(*args, **kwargs)

        return collective

    names = "all_reduce reduce reduce_scatter_tensor all_gather all_gather_into_tensor all_to_all_single broadcast"
    for name in (*names.split(), "batch_isend_irecv", "send", "recv"):
        monkeypatch.setattr(dist, name, strict(name, getattr(dist, name)))
    return called
