import pytest
import spcore_cuda
import torch
from cuda_doubles import HALF, Ops, shrink_cudnn
from spcore_cuda import choice, cudnn, flex, ragged
from torch.library import _scoped_library
from torch.nn.attention import flex_attention

from spcore.testing import trial


@pytest.fixture
def doubles(monkeypatch):
    """The plugin serves the CPU through the doubles, as on a GPU that offers every op, with cuDNN's sizes shrunk."""
    ops = Ops()

    def offered(config, device):
        fits = config.dtype in HALF and max(config.head_size, config.value_size) <= 256
        return {ragged.EfficientKernel, *([ragged.FlashKernel, cudnn.CudnnKernel] if fits else [])}

    monkeypatch.setattr(spcore_cuda, "_DEVICE", "cpu")
    monkeypatch.setattr(spcore_cuda, "probe", lambda: None)
    monkeypatch.setattr(choice, "offered_ops", offered)
    shrink_cudnn(monkeypatch)
    monkeypatch.setattr(flex, "BLOCK", 16)
    monkeypatch.setattr(flex, "compiled", lambda: ops.flex)
    trial._verdict.cache_clear()
    with _scoped_library("aten", "IMPL") as library:
        for name in (name for name in vars(Ops) if "attention" in name):
            library.impl(name, lambda *args, name=name, **kwargs: getattr(ops, name)(*args, **kwargs), "CPU")
        yield ops
    trial._verdict.cache_clear()


@pytest.fixture
def traced_flex(doubles, monkeypatch):
    """torch's own FlexAttention, traced as on a GPU but run by its reference implementation."""
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *tensors: None)
    traced = torch.compile(flex.call_flex, fullgraph=True, backend="aot_eager")
    monkeypatch.setattr(flex, "compiled", lambda: traced)
    yield
    torch.compiler.reset()


@pytest.fixture(params=["doubles", "gpu"])
def device(request):
    """Runs a test through the doubles, and on a real GPU where there is one."""
    if request.param == "doubles":
        request.getfixturevalue("doubles")
        return "cpu"
    if spcore_cuda.probe() is not None:
        pytest.skip(spcore_cuda.probe())
    return "cuda"
