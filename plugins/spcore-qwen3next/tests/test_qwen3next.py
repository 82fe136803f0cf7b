import copy
import inspect
from unittest import mock

import pytest
import spcore_qwen3next
import torch
from spcore_recurrent import delta_rule
from transformers.models.qwen3_next import modeling_qwen3_next

import spcore
from spcore.testing import assert_same_step, check_family, check_generation, example_model, run_ranks, run_step

SMALL = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "mlp_only_layers": [0, 1]}
SPLITS = [(4, "hybrid"), (3, "ring"), (2, "ulysses")]


def slow_to_forget(model):
    """As initialised, a state fades within a token or two, and would hide a fault at a shard's edge."""
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.data = torch.linspace(-4, -1, len(parameter))
    return model


def small(**config):
    return slow_to_forget(example_model("qwen3_next", **{**SMALL, **config}))


def text(rows, length, **more):
    tokens = torch.randint(3, 128, (rows, length), generator=torch.Generator().manual_seed(length))
    return {"input_ids": tokens, "labels": tokens, **more}


def watching(name, seen):
    original = getattr(modeling_qwen3_next, name)

    def watcher(*args, **kwargs):
        seen.append(tuple(args[0].shape))
        return original(*args, **kwargs)

    watcher.__signature__ = inspect.signature(getattr(original, "forward", original))
    return mock.patch.object(modeling_qwen3_next, name, watcher)


def test_qwen3_next():
    check_family(small(), ranks=2, strategies=["ring"])


def test_qwen3_5_with_images():
    check_family(slow_to_forget(example_model("qwen3_5_moe")), ranks=3, strategies=["ulysses"], cases=["plain"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "ranks", "strategy"),
    [
        # The types share their delta net, so by default they take the splits in turn.
        pytest.param(model_type, *split, marks=() if turn == number % len(SPLITS) else pytest.mark.full)
        for number, model_type in enumerate(spcore_qwen3next.examples)
        for turn, split in enumerate(SPLITS)
    ],
)
def test_every_group_size_and_strategy(model_type, ranks, strategy):
    check_family(slow_to_forget(example_model(model_type)), ranks=ranks, strategies=[strategy])


def test_generation():
    check_generation(small(), ranks=2, new_tokens=3)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", spcore_qwen3next.examples)
def test_generation_of_every_type(model_type, group_sizes):
    check_generation(slow_to_forget(example_model(model_type)), ranks=group_sizes, new_tokens=4)


@pytest.mark.slow
def test_generation_from_a_prompt_shorter_than_the_convolution_on_more_ranks_than_heads():
    check_generation(small(linear_num_key_heads=1, linear_num_value_heads=2), text(1, 2), ranks=3)


@pytest.mark.slow
@pytest.mark.every_version
def test_awkward_shapes(monkeypatch):
    monkeypatch.setattr(delta_rule._Rule, "_piece_length", lambda rule, q: 16)
    holes = torch.ones(2, 20, dtype=int)
    holes[0, :11] = holes[1, 7:10] = holes[1, 17:] = 0
    frozen = small(linear_num_key_heads=1, linear_num_value_heads=2).requires_grad_(False)
    frozen.model.layers[0].linear_attn.A_log.requires_grad_(True)
    cases = {
        "fewer tokens than ranks": (small(), text(1, 3)),
        "shards shorter than the convolution": (small(linear_conv_kernel_dim=6), text(1, 9)),
        "heads that straddle ranks, several pieces": (small(linear_num_value_heads=6), text(1, 70)),
        "fewer heads than ranks": (small(linear_num_key_heads=1, linear_num_value_heads=3), text(2, 13)),
        "idle ranks, and only the decay trained": (frozen, text(1, 13)),
        "holes in the padding": (small(), text(2, 20, attention_mask=holes)),
        "the balancing loss": (small(mlp_only_layers=[]), text(2, 20, attention_mask=holes, output_router_logits=True)),
    }
    expected = {name: run_step(*case) for name, case in cases.items()}

    def on_rank():
        for name, (model, batch) in cases.items():
            try:
                assert_same_step(run_step(spcore.parallelize(model, strategy="ring"), batch), expected[name])
            except AssertionError as error:
                raise AssertionError(f"{name}: {error}") from error

    run_ranks(on_rank, 4)


def test_no_state_crosses_a_document_boundary():
    model, lengths = small().model, [10, 9, 1, 1, 2, 17]  # the third document ends at a shard's edge
    tokens = text(1, sum(lengths))["input_ids"]
    expected = torch.cat([model(part, use_cache=False)[0] for part in tokens.split(lengths, dim=1)], dim=1)
    offsets = torch.tensor([0, *lengths]).cumsum(0).int()
    collated = {
        "position_ids": torch.cat([torch.arange(length) for length in lengths])[None],
        "seq_idx": torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))[None].int(),
        "cu_seq_lens_q": offsets,
        "cu_seq_lens_k": offsets,
    }

    def on_rank():
        spcore.parallelize(model, strategy="ulysses")
        with pytest.raises(spcore.SpcoreError, match="Restart position_ids"):
            model(tokens, seq_idx=collated["seq_idx"])
        torch.testing.assert_close(model(tokens, **collated)[0], expected, rtol=1e-4, atol=1e-5)

    run_ranks(on_rank, 2)


def test_transformers_own_functions_do_a_share_of_the_work_each():
    model = small()

    def on_rank():
        convolved, scanned = [], []
        with watching("causal_conv1d_fn", convolved), watching("torch_chunk_gated_delta_rule", scanned):
            spcore.parallelize(model, strategy="ulysses")(**text(1, 40))
        return convolved, scanned

    assert run_ranks(on_rank, 2) == [([(1, 56, 20 + 3)], [(1, 40, 2, 8)])] * 2


def test_a_delta_net_that_bypasses_those_functions_is_refused():
    model = small()
    model.model.layers[0].linear_attn.forward = lambda hidden_states, **_: hidden_states
    with pytest.raises(spcore.UnsupportedModelError, match="causal_conv1d_fn and torch_chunk_gated_delta_rule"):
        spcore.parallelize(model)(**text(1, 8))


@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_is_as_accurate_as_stock(autocast):
    model, batch = small(), text(2, 20)
    exact = run_step(model, batch).gradients

    def error(model):
        with torch.autocast("cpu", enabled=autocast):
            found = run_step(model, batch).gradients
        return sum((found[name] - grad).square().sum() for name, grad in exact.items()).sqrt()

    model = model if autocast else model.bfloat16()
    assert error(spcore.parallelize(copy.deepcopy(model))) < 2 * error(model)
