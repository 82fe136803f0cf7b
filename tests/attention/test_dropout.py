"""Attention dropout in the engine, against dense attention under the very same mask."""

import random

import pytest
import torch

import spcore
from spcore import AttentionConfig, SpcoreError
from spcore.attention.kernels.dropout import draw_seed, keep_rule
from spcore.testing import run_ranks


def kept(probability, seed, heads, queries, keys):
    indices = torch.arange(heads)[:, None, None], torch.arange(queries)[:, None], torch.arange(keys)
    return keep_rule(probability, seed)(*indices)


def dense(q, k, v, sinks, config, lengths, seed):
    k, v = (tensor.repeat_interleave(config.heads // config.kv_heads, 1) for tensor in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * config.scale
    if config.softcap:
        scores = config.softcap * torch.tanh(scores / config.softcap)
    visible = torch.block_diag(*(torch.ones(length, length) for length in lengths)).bool()
    if config.masking != "none":
        visible = visible.tril().triu(1 - (config.window or len(q)))
    scores = scores.masked_fill(~visible, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(q), 1)], dim=-1)
    weights = scores.softmax(-1)[..., : len(k)] * kept(config.dropout, seed, config.heads, len(q), len(k))
    return torch.einsum("hqk,khd->qhd", weights / (1 - config.dropout), v)


def check_drawn_case(number, ranks):
    draw = random.Random(number)
    lengths = [draw.randint(1, 14) for _ in range(draw.randint(1, 3))]
    masking = draw.choice(["none", "causal", "local"])
    kv_heads = draw.randint(1, 3)
    config = AttentionConfig(
        kv_heads * draw.randint(1, 3),
        4,
        kv_heads=kv_heads,
        value_size=draw.choice([4, 6]),
        dtype=torch.float64,
        masking=masking,
        window=3 if masking == "local" else None,
        softcap=draw.choice([None, 2.0]),
        sinks=draw.random() < 0.5,
        dropout=draw.choice([0.1, 0.5]),
    )
    sharding = {"lengths": lengths, "order": draw.choice(["contiguous", "zigzag"])}
    ulysses_size = draw.choice([size for size in range(1, ranks + 1) if ranks % size == 0])

    torch.manual_seed(number)
    shapes = [(config.heads, 4), (kv_heads, 4), (kv_heads, config.value_size)]
    leaves = [torch.randn(sum(lengths), *shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    sinks = torch.randn(config.heads, dtype=torch.float64, requires_grad=True) if config.sinks else None
    trained = leaves if sinks is None else [*leaves, sinks]
    with torch.random.fork_rng():
        expected = dense(*leaves, sinks, config, lengths, draw_seed())

    shards = [spcore.split_tokens(leaf, **sharding) for leaf in leaves]
    local = spcore.distributed_attention(*shards, config, sinks=sinks, ulysses_size=ulysses_size, **sharding)
    out = spcore.gather_tokens(local, **sharding)
    torch.testing.assert_close(out, expected)
    grad = torch.randn_like(expected)
    pairs = zip(torch.autograd.grad(out, trained, grad), torch.autograd.grad(expected, trained, grad), strict=True)
    for actual, wanted in pairs:
        torch.distributed.all_reduce(actual := actual.contiguous())
        torch.testing.assert_close(actual / ranks, wanted)


@pytest.mark.parametrize("ranks", [4, pytest.param(3, marks=pytest.mark.full)])
def test_every_strategy_equals_dense_attention_under_the_same_mask(ranks):
    def main():
        for number in range(12):
            check_drawn_case(number, ranks)

    run_ranks(main, ranks)


def test_the_draws_are_independent():
    probability = 0.3
    draws = torch.stack([kept(probability, seed, 4, 256, 256) for seed in (0, 1, 1 << 32, (1 << 56) - 1)]).float()
    noise = (draws - (1 - probability)) / (probability * (1 - probability)) ** 0.5
    limit = 5 / noise.numel() ** 0.5
    assert noise.mean().abs() < limit
    for dim in range(4):  # seeds, heads, queries and keys
        assert (noise * noise.roll(1, dim)).mean().abs() < limit
        assert noise.sum(dim).square().mean() / noise.shape[dim] == pytest.approx(1, abs=0.1)
    assert (noise * noise.mT).triu(1).mean().abs() < limit
    assert (noise * noise.roll(1, 2) * noise.roll(1, 3) * noise.roll((1, 1), (2, 3))).mean().abs() < limit


def test_a_probability_of_one_drops_everything():
    q = torch.randn(1, 5, 2, 4, requires_grad=True)
    out = spcore.distributed_attention(q, q, q, AttentionConfig(2, 4, dropout=1.0))
    out.sum().backward()
    assert not out.any() and not q.grad.any()


@pytest.mark.parametrize("probability", [-0.1, 1.5, float("nan"), True, None])
def test_an_invalid_probability_is_refused(probability):
    with pytest.raises(SpcoreError, match="dropout must be a number from 0 to 1"):
        AttentionConfig(2, 4, dropout=probability)
