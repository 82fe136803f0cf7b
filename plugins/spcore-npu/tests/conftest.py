"""Puts the double of torch_npu in its place, and imposes HCCL's rules on gloo."""

import pytest
import spcore_npu
import torch
import torch.distributed as dist
from npu_doubles import FLOATS, installed
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from spcore.testing import run_ranks


@pytest.fixture
def double():
    """`import torch_npu` gives the double, and the plugin takes the CPU for an NPU."""
    with installed() as ops:
        yield ops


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
def ranks_on_device(device, request, monkeypatch):
    """Runs a function on two ranks: gloo ones for the double, and HCCL ones for the real ops."""
    monkeypatch.syspath_prepend(request.config.rootpath)  # spawned ranks import the test's file
    if device == "npu" and torch.npu.device_count() < 2:
        pytest.skip("needs two NPUs")
    return lambda function, *args: run_ranks(function, 2, *args, device=device)


class LargestTensor(TorchDispatchMode):
    """`elements` is the size of the largest tensor that an op has allocated in the last `with` block."""

    def __enter__(self):
        self.elements = 0
        return super().__enter__()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        given = {leaf.untyped_storage().data_ptr() for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)}
        for leaf in tree_leaves(result):
            if torch.is_tensor(leaf) and leaf.untyped_storage().data_ptr() not in given:
                self.elements = max(self.elements, leaf.numel())
        return result


@pytest.fixture
def largest_tensor():
    return LargestTensor()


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
    for name in (*names.split(), "all_gather_single", "batch_isend_irecv", "send", "recv"):
        if hasattr(dist, name):  # the "single" names are newer than torch 2.11
            monkeypatch.setattr(dist, name, strict(name, getattr(dist, name)))
    return called
