import pytest
import spcore_cuda
import torch
from cuda_doubles import installed
from spcore_cuda import flex
from torch.nn.attention import flex_attention


@pytest.fixture
def doubles():
    """The plugin serves the CPU through the doubles, as on a GPU that offers every op, with cuDNN's sizes shrunk."""
    with installed() as ops:
        yield ops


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
