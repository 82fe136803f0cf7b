"""FlashAttention 3 and 4, through doubles of their Python interfaces with the real arguments' names."""

import copy
import sys
from dataclasses import replace
from importlib.machinery import ModuleSpec
from types import ModuleType

import pytest
import spcore_cuda
import torch
from spcore_cuda import choice, later_flash
from transformers import modeling_flash_attention_utils

import spcore
from spcore import AttentionConfig, Mask, Work
from spcore.testing import check_kernel, example_batch, example_model, run_ranks, run_step

CPU = torch.device("cpu")
HALF = AttentionConfig(4, 16, kv_heads=2, dtype=torch.bfloat16)
SEED = torch.empty(2, dtype=torch.uint64)


def ragged(
    *, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale, window_size_left, window_size_right
):
    lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    return lengths, {
        "scale": softmax_scale,
        "window_size_left": window_size_left,
        "window_size_right": window_size_right,
    }


def third(ops):
    def _flash_attn_forward(q, k, v, *, causal, num_splits=1, **others):
        lengths, options = ragged(**others)
        assert None not in options.values()
        return *ops._flash_attention_forward(q, k, v, *lengths, 0.0, causal, False, **options)[:2], None, None

    def _flash_attn_backward(dout, q, k, v, out, softmax_lse, *, dq, dk, dv, is_causal, deterministic=False, **others):
        lengths, options = ragged(**others)
        arguments = dout, q, k, v, out, softmax_lse, *lengths, 0.0, is_causal, SEED, SEED
        for target, grad in zip((dq, dk, dv), ops._flash_attention_backward(*arguments, **options), strict=True):
            target.copy_(grad)

    return _flash_attn_forward, _flash_attn_backward


def fourth(ops):
    def _flash_attn_fwd(q, k, v, *, causal, return_lse=False, **others):
        lengths, options = ragged(**others)
        assert -1 not in options.values(), "early releases take it for a window"
        out, lse, *_ = ops._flash_attention_forward(q, k, v, *lengths, 0.0, causal, False, **options)
        return out, lse if return_lse else None

    def _flash_attn_bwd(q, k, v, out, dout, lse, *, causal, deterministic=False, **others):
        lengths, options = ragged(**others)
        return ops._flash_attention_backward(dout, q, k, v, out, lse, *lengths, 0.0, causal, SEED, SEED, **options)

    return _flash_attn_fwd, _flash_attn_bwd


@pytest.fixture
def install(doubles, monkeypatch):
    def install(name, version):
        for each in {name.partition(".")[0], name}:
            module = ModuleType(each)
            module.__spec__ = ModuleSpec(each, None)
            monkeypatch.setitem(sys.modules, each, module)
        for function in version(doubles):
            function.__module__ = name
            setattr(sys.modules[name], function.__name__, function)
        return sys.modules[name]

    later_flash._installed.cache_clear()
    yield install
    later_flash._installed.cache_clear()


@pytest.mark.parametrize(
    ("module", "version", "name"),
    [("flash_attn_interface", third, "flash3"), ("flash_attn.cute.interface", fourth, "flash4")],
)
def test_an_installed_one_is_exact_and_takes_a_pack_in_one_call(install, doubles, module, version, name):
    install(module, version)
    kernel = spcore_cuda.spcore_kernel(HALF, CPU)
    assert kernel.name == name and check_kernel(kernel, HALF)
    doubles.calls.clear()
    q, k = (torch.randn(300, heads, 16, dtype=HALF.dtype) for heads in (4, 2))
    list(kernel.forward(q, k, k, Work(Mask.sequences([200, 3, 97], causal=True).tiles, 0.25)))
    assert doubles.calls == [("flash", q.shape, k.shape)]


def test_each_is_used_only_where_it_fits_and_works(install, monkeypatch, caplog):
    module = install("flash_attn_interface", third)
    install("flash_attn.cute.interface", fourth)
    for major, name in ((8, "cudnn+flash"), (9, "flash3"), (10, "flash4")):
        monkeypatch.setattr(choice, "major_capability", lambda device, major=major: major)
        assert spcore_cuda.spcore_kernel(HALF, CPU).name == name
    monkeypatch.setattr(choice, "major_capability", lambda device: 9)
    assert spcore_cuda.spcore_kernel(replace(HALF, dtype=torch.float32), CPU).name == "efficient"
    monkeypatch.setattr(module, "_flash_attn_backward", lambda dout, q, k, v, out, lse, causal: None)
    assert spcore_cuda.spcore_kernel(replace(HALF, dtype=torch.float16), CPU).name == "flash4"
    assert "Flash3Kernel failed its trial" in caplog.text


def test_a_model_runs_on_the_kernel_that_its_config_names(install, monkeypatch):
    loaded = {
        "kernels-community/flash-attn3": install("hub_kernel_1a2b.flash_attn_interface", third)._flash_attn_forward
    }
    install("flash_attn.cute.interface", fourth)
    monkeypatch.setattr(
        modeling_flash_attention_utils, "lazy_import_flash_attention", lambda name: ((None, loaded[name]), None)
    )
    stock = example_model("llama").bfloat16()
    batch = example_batch(stock)

    def gradients(model):
        return torch.cat([grad.flatten().double() for grad in run_step(model, batch).gradients.values()])

    def rank():
        model, exact = copy.deepcopy(stock), gradients(copy.deepcopy(stock).double())
        model.config._attn_implementation = "kernels-community/flash-attn3"
        assert (gradients(spcore.parallelize(model)) - exact).norm() <= 2 * (gradients(stock) - exact).norm()
        return {plan.kernel for plan in spcore.explain(model).towers[0].layers.values()}

    assert run_ranks(rank, 2) == [{"flash3"}] * 2
