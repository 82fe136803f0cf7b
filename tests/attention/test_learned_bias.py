"""A learned bias against dense float64 attention: the results, and the gradient of its table."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

import spcore
from spcore import AttentionConfig, Mask, SpcoreError, Tile, Work, portable_kernel
from spcore.attention.engine import Engine
from spcore.attention.kernels import distant
from spcore.attention.kernels.dropout import keep_rule
from spcore.distributed.group import Group
from spcore.model.discovery.backends import Backends, select_kernel
from spcore.testing import check_kernel, run_ranks
from spcore.testing.learned_bias import random_learned_bias


def dense(q, k, v, table, mask, index, config, seed):
    k, v = (tensor.repeat_interleave(config.heads // config.kv_heads, 1) for tensor in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * config.scale
    if config.softcap:
        scores = config.softcap * torch.tanh(scores / config.softcap)
    head, query, key = torch.meshgrid(*map(torch.arange, scores.shape), indexing="ij")
    entries = table.shape[1]
    scores = scores + table[head, index(query, key) if index else (key - query + entries // 2).clamp(0, entries - 1)]
    visible = (torch.from_numpy(mask.lo)[query] <= key) & (key < torch.from_numpy(mask.hi)[query])
    if mask.allow:
        visible &= mask.allow(head, query, key)
    no_key = torch.full_like(scores[..., :1], -1e9)
    weights = torch.cat([scores.masked_fill(~visible, -math.inf), no_key], -1).softmax(-1)[..., :-1]
    weights = weights * keep_rule(config.dropout, seed)(head, query, key) / (1 - config.dropout)
    return torch.einsum("hqk,khd->qhd", weights, v)


def random_cases(strategy):
    distant._SIDE_ON_CPU = 3  # so that these few tokens have distant tiles; this process ends with the test
    engine = Engine(Group.of(None), Backends(), strategy)
    for seed in range(24):
        rng = np.random.default_rng(seed)
        torch.manual_seed(seed)
        total = int(rng.choice([1, 3, 17, 48, 48]))
        cuts = np.unique(np.r_[0, rng.integers(0, total, rng.integers(0, 3)), total])
        mask = Mask.sequences(np.diff(cuts), causal=rng.random() < 0.4, window=20 if rng.random() < 0.3 else None)
        if rng.random() < 0.3:
            mask = mask.with_keys(torch.from_numpy(rng.random(total) < 0.7))
        heads, kv_heads = [(1, 1), (6, 2), (5, 5)][seed % 3]
        variant = [{}, {}, {"dropout": 0.3}, {"softcap": 2.0}][rng.integers(4)]
        config = AttentionConfig(heads, 8, kv_heads=kv_heads, dtype=torch.float64, **variant)
        entries = int(rng.choice([1, 5, 11, 101]))
        index = (lambda query, key, entries=entries: (query * key) % entries) if rng.random() < 0.25 else None
        config = replace(config, learned_bias="by_index" if index else "by_distance")
        shapes = [(total, heads, 8), (total, kv_heads, 8), (total, kv_heads, 8), (heads, entries)]
        q, k, v, table = tensors = [torch.randn(shape, dtype=torch.float64) for shape in shapes]
        trained = [tensors, tensors, tensors[:3], [table]][seed % 4]
        for tensor in trained:
            tensor.requires_grad_()

        expected = dense(q, k, v, table, mask, index, config, seed)
        layout = engine.planner.layout([mask])
        keys = layout.split(k), layout.split(v)
        local, _ = engine.attend(layout.split(q), keys, layout, mask.with_learned_bias(table, index), config, seed=seed)
        grad = torch.randn_like(expected)
        actual = torch.autograd.grad(local, trained, layout.split(grad))
        torch.testing.assert_close(layout.gather(local), expected)
        for mine, reference in zip(actual, torch.autograd.grad(expected, trained, grad), strict=True):
            torch.testing.assert_close(engine.group.all_reduce_(mine.contiguous()), reference)


@pytest.mark.parametrize(
    ("ranks", "strategy"),
    [
        (2, "ring"),
        (2, "ulysses"),
        pytest.param(4, "hybrid", marks=pytest.mark.slow),
        pytest.param(1, "auto", marks=pytest.mark.full),
        pytest.param(3, "ring", marks=pytest.mark.full),
        pytest.param(3, "ulysses", marks=pytest.mark.full),
    ],
)
def test_random_cases(ranks, strategy):
    run_ranks(random_cases, ranks, strategy, timeout=120)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_long_tiles(dtype):
    config = AttentionConfig(2, 8, value_size=12, dtype=dtype, learned_bias="by_distance")
    check_kernel("portable", config, tiles=[Tile(0, 300, 0, 330), Tile(300, 500, 0, 400, 250, 0)])


def test_only_a_band_is_looked_up():
    def looked_up(length):
        bias = random_learned_bias((1, length, length), True, torch.float32, torch.device("cpu"), torch.Generator())
        near = distant.divide(Work((Tile(0, length, 0, length),), 1.0, learned_bias=bias), on_cpu=True).near
        return sum(tile.area for tile in near.tiles)

    assert looked_up(1 << 16) < 256 * (1 << 16)


@pytest.mark.parametrize("dropout", [0.0, 0.25])
def test_a_backend_that_declines_the_bias_gets_the_distant_tiles(dropout):
    areas = []

    class Fused:
        name = "fused"

        def __init__(self, config):
            self.config = config

        def forward(self, q, k, v, work):
            assert work.learned_bias is None and q.shape[-1] == self.config.head_size
            areas.append(sum(tile.area for tile in work.tiles))
            return portable_kernel.forward(q, k, v, work)

        def backward(self, grad, q, k, v, out, lse, work):
            assert work.learned_bias is None and q.shape[-1] == self.config.head_size
            return portable_kernel.backward(grad, q, k, v, out, lse, work)

    class Backend:
        @spcore.hookimpl
        def spcore_kernel(self, config, device):
            return Fused(config) if config.needs <= {"dropout"} else None

    config, cpu = AttentionConfig(2, 8, learned_bias="by_distance", dropout=dropout), torch.device("cpu")
    spcore.register_plugin(Backend(), "fused")
    try:
        kernel = select_kernel(config, cpu)
        assert select_kernel(replace(config, learned_bias="by_index"), cpu) is portable_kernel
    finally:
        spcore.unregister_plugin("fused")
    check_kernel(kernel, config, tiles=[Tile(0, 400, 0, 400)])
    assert sum(areas[:2]) > 400 * 400 / 2


def test_the_check_notices_a_missing_gradient():
    class Forgetful:
        name = "forgetful"
        forward = portable_kernel.forward

        def backward(self, grad, q, k, v, out, lse, work):
            frozen = replace(work, learned_bias=replace(work.learned_bias, gradient=None))
            return portable_kernel.backward(grad, q, k, v, out, lse, frozen)

    with pytest.raises(AssertionError, match="gradient of the bias's table"):
        check_kernel(Forgetful(), AttentionConfig(2, 8, learned_bias="by_index"))


def test_a_mask_keeps_its_one_table():
    plain = Mask.sequences([4], causal=False)
    biased = plain.with_learned_bias(torch.zeros(2, 3))
    for derived in (plain & biased, biased & plain, biased.with_keys(torch.tensor([True, False, True, True]))):
        assert derived.learned_bias is biased.learned_bias
    for match, make in (
        ("only one", lambda: biased & biased),
        ("only one", lambda: biased.with_learned_bias(torch.zeros(2, 3))),
        ("odd number", lambda: plain.with_learned_bias(torch.zeros(2, 4))),
        ("heads, entries", lambda: plain.with_learned_bias(torch.zeros(3))),
    ):
        with pytest.raises(SpcoreError, match=match):
            make()
