"""Packed batches through a strict double of flash-linear-attention, which transformers' own decorator hands over to."""

import copy
import sys
from itertools import pairwise
from types import ModuleType

import pytest
import torch
from transformers.integrations import hub_kernels
from transformers.models.qwen3_next import modeling_qwen3_next

import spcore
from spcore.testing import assert_same_step, check_family, example_model, run_ranks, run_step

STOCK_RULE = modeling_qwen3_next.torch_chunk_gated_delta_rule
LENGTHS = [17, 1, 9, 2, 11]


def recurrence(q, k, v, g, beta, state, scale):
    """The definition, token by token, on `[batch, length, heads, ...]`."""
    outs = []
    for t in range(q.shape[1]):
        state = state * g[:, t, :, None, None].exp()
        error = v[:, t] - torch.einsum("bhk,bhkv->bhv", k[:, t], state)
        state = state + torch.einsum("bhk,bhv->bhkv", k[:, t], error * beta[:, t, :, None])
        outs.append(torch.einsum("bhk,bhkv->bhv", q[:, t] * scale, state))
    return torch.stack(outs, dim=1), state


@pytest.fixture
def fla(monkeypatch):
    """Makes the double importable, as `fla.ops.gated_delta_rule`. Its `calls` are each call's two offsets."""
    module = ModuleType("fla.ops.gated_delta_rule")
    module.calls = []

    # The arguments of fla-core 0.6 that the double implements, with their real names and defaults.
    def chunk_gated_delta_rule(
        q,
        k,
        v,
        g,
        beta,
        scale=None,
        initial_state=None,
        output_final_state=False,
        use_qk_l2norm_in_kernel=False,
        cu_seqlens=None,
        cu_seqlens_cpu=None,
    ):
        module.calls.append((cu_seqlens, cu_seqlens_cpu))
        assert q.shape == k.shape and q.shape[:2] == v.shape[:2] and g.shape == beta.shape == v.shape[:3]
        assert v.shape[2] % q.shape[2] == 0 and q.dtype == k.dtype == v.dtype
        assert initial_state is None or (initial_state.dtype == torch.float32 and cu_seqlens is None)
        ends = [0, q.shape[1]]
        if cu_seqlens is not None:
            assert len(q) == 1 and cu_seqlens.dtype == torch.int64 and cu_seqlens.device == q.device
            assert cu_seqlens_cpu.is_cpu and torch.equal(cu_seqlens, cu_seqlens_cpu)
            ends = cu_seqlens_cpu.tolist()
            assert ends[0] == 0 and ends[-1] == q.shape[1] and all(a < b for a, b in pairwise(ends))
        if use_qk_l2norm_in_kernel:
            q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
        q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], dim=2) for x in (q, k))
        start = q.new_zeros(len(q), v.shape[2], k.shape[3], v.shape[3]) if initial_state is None else initial_state
        scale = scale or k.shape[3] ** -0.5
        runs = [recurrence(*(x[:, a:b] for x in (q, k, v, g, beta)), start, scale) for a, b in pairwise(ends)]
        outs, states = zip(*runs, strict=True)
        return torch.cat(outs, dim=1), torch.cat(states) if output_final_state else None

    module.chunk_gated_delta_rule = chunk_gated_delta_rule
    for name in ("fla", "fla.ops"):
        monkeypatch.setitem(sys.modules, name, ModuleType(name))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    return module


def without_offsets(query, key, value, g, beta, initial_state=None, output_final_state=False, **kwargs):
    """transformers' own rule, as 5.17 has it."""
    states = {"initial_state": initial_state, "output_final_state": output_final_state}
    return STOCK_RULE(query, key, value, g=g, beta=beta, **states, use_qk_l2norm_in_kernel=True)


def hand_over(monkeypatch, devices):
    """Decorates the rule again, as importing the model would with fla installed. 5.17 looks at no device."""
    monkeypatch.setattr(hub_kernels, "_PACKAGE_SUPPORTED_DEVICES", {"fla": devices}, raising=False)
    decorator = hub_kernels.use_kernel_func_from_hub_with_fallback("chunk_gated_delta_rule", "fla")
    monkeypatch.setattr(modeling_qwen3_next, "torch_chunk_gated_delta_rule", decorator(without_offsets))


@pytest.fixture
def model():
    """Two delta nets, whose states fade slowly enough to show across a document's edge."""
    model = example_model("qwen3_next", mlp_only_layers=[0, 1, 2])
    for layer in model.model.layers[::2]:
        layer.linear_attn.A_log.data = torch.linspace(-4, -1, 4)
    return model


def packed():
    tokens = torch.randint(3, 128, (1, sum(LENGTHS)), generator=torch.Generator().manual_seed(0))
    positions = torch.cat([torch.arange(length) for length in LENGTHS])[None]
    return {"input_ids": tokens, "position_ids": positions, "labels": tokens.masked_fill(positions == 0, -100)}


def test_a_packed_batch_equals_separate_runs(fla, monkeypatch, model):
    hand_over(monkeypatch, ("cpu",))
    check_family(model, ranks=3, strategies=["ring"], cases=["packed"])


def test_a_packed_batch_is_one_call_in_each_layer_on_the_same_offsets(fla, monkeypatch, model):
    expected = run_step(spcore.parallelize(copy.deepcopy(model), keep_logits=True), packed())  # transformers' own rule
    assert len(fla.calls) == 0
    hand_over(monkeypatch, ("cpu",))

    def on_rank():
        spcore.parallelize(model, strategy="ulysses", keep_logits=True)
        assert_same_step(run_step(model, packed()), expected)
        first, second = fla.calls
        assert first[0].tolist() == [0, 17, 18, 27, 29, 40] and first[0] is second[0] and first[1] is second[1]
        with torch.inference_mode():
            model(**packed())
        assert len(fla.calls) == 4 and not any(offsets.is_inference() for offsets in fla.calls[-1])
        enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
        enable({"use_reentrant": False})
        assert_same_step(run_step(model, packed()), expected)
        assert len(fla.calls) == 8 and len({id(offsets) for offsets, _ in fla.calls[4:]}) == 1

    run_ranks(on_rank, 2)


@pytest.mark.parametrize("callee", ["for other devices", "drops the offsets", "takes no offsets"])
def test_fla_is_loaded_but_another_rule_runs(fla, monkeypatch, model, callee):
    def narrow(query, key, value, g, beta, cu_seqlens=None, **options):
        if "cu_seqlens_cpu" in options:
            raise TypeError("unexpected keyword argument 'cu_seqlens_cpu'")
        return without_offsets(query, key, value, g, beta, **options)

    if callee == "for other devices":
        hand_over(monkeypatch, ("cuda",))
    else:
        rule = narrow if callee == "takes no offsets" else without_offsets
        monkeypatch.setattr(modeling_qwen3_next, "torch_chunk_gated_delta_rule", rule)
    check_family(model, ranks=2, strategies=["ulysses"], cases=["packed"])
