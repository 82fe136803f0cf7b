"""The engine against dense float64 attention, on random masks, head counts and group sizes."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from spcore import AttentionConfig, Latent, Mask, Rates, portable_kernel
from spcore.attention.engine import Engine
from spcore.attention.planning import cost, planner
from spcore.distributed.group import Group
from spcore.model.discovery.backends import Backends
from spcore.testing.launch import run_ranks


def random_mask(rng, total):
    cuts = np.unique(np.r_[0, rng.integers(0, total, rng.integers(0, 4)), total])
    window = int(rng.integers(1, total + 1)) if rng.random() < 0.4 else None
    mask = Mask.sequences(np.diff(cuts), causal=rng.random() < 0.7, window=window)
    if rng.random() < 0.2:
        mask = Mask(*rng.integers(0, total + 1, (2, total)))
    if rng.random() < 0.3:
        mask = mask.with_keys(torch.from_numpy(rng.random(total) < 0.7))
    if rng.random() < 0.3:
        mask = mask.with_bias(lambda head, query, key: torch.sin((head + 2 * query + 3 * key).double()))
    return mask


def oracle(q, k, v, mask, config, sinks):
    k, v = (t.repeat_interleave(config.heads // config.kv_heads, 1) for t in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * config.scale
    if config.softcap:
        scores = config.softcap * torch.tanh(scores / config.softcap)
    head, query, key = torch.meshgrid(*map(torch.arange, scores.shape), indexing="ij")
    visible = (torch.from_numpy(mask.lo)[query] <= key) & (key < torch.from_numpy(mask.hi)[query])
    if mask.allow:
        visible &= mask.allow(head, query, key)
    if mask.bias:
        scores = scores + mask.bias(head, query, key)
    extra = torch.full_like(scores[..., :1], -1e9) if sinks is None else sinks.view(-1, 1, 1).expand(-1, len(q), 1)
    weights = torch.cat([scores.masked_fill(~visible, -math.inf), extra], -1).softmax(-1)[..., :-1]
    return torch.einsum("hqk,khd->qhd", weights, v)


def compare(engine, mask, config, *, latent=False):
    def draw(*shape):
        return torch.randn(*shape, dtype=torch.float64, requires_grad=True)

    def expand(values, weight):
        return (values @ weight).unflatten(1, (config.kv_heads, -1)).split([config.head_size, config.value_size], -1)

    total, group = len(mask), engine.group
    layout = engine.planner.layout([mask])
    q, sinks = draw(total, config.heads, config.head_size), draw(config.heads) if config.sinks else None
    if latent:
        leaves = draw(total, 2), draw(2, config.kv_heads * (config.head_size + config.value_size))
        whole, keys = expand(*leaves), Latent(layout.split(leaves[0]), expand, leaves[1:])
    else:
        whole = leaves = draw(total, config.kv_heads, config.head_size), draw(total, config.kv_heads, config.value_size)
        keys = tuple(map(layout.split, whole))
    inputs = [t for t in (q, *leaves, sinks) if t is not None]
    expected = oracle(q, *whole, mask, config, sinks)
    grad = torch.randn_like(expected)
    before = group.sent_bytes
    local, plan = engine.attend(layout.split(q), keys, layout, mask, config, sinks)
    actual = torch.autograd.grad(local, inputs, layout.split(grad))
    sent = sum(group.all_gather_objects(group.sent_bytes - before)) / group.size
    torch.testing.assert_close(layout.gather(local), expected)
    for mine, reference in zip(actual, torch.autograd.grad(expected, inputs, grad), strict=True):
        torch.testing.assert_close(group.all_reduce_(mine.contiguous()), reference)
    if total % group.size == 0:
        assert sent == pytest.approx(plan.estimate.sent_bytes)
    return plan


def random_cases(strategy, seeds=40):
    engine, plans = Engine(Group.of(None), Backends(), strategy), []
    for seed in range(seeds if engine.group.size < 8 else 15):
        planner._CHUNK_BYTES = 1 if seed % 4 else 1 << 18  # this process ends with the test
        rng = np.random.default_rng(seed)
        torch.manual_seed(seed)
        mask = random_mask(rng, int(rng.choice([1, 3, 12, 17, 48])))
        heads, kv_heads = [(1, 1), (6, 2), (9, 3), (28, 4), (5, 5), (7, 1)][seed % 6]
        config = AttentionConfig(
            heads,
            8,
            kv_heads=kv_heads,
            value_size=int(rng.choice([4, 8, 12])),
            dtype=torch.float64,
            softcap=2.0 if rng.random() < 0.3 else None,
            sinks=rng.random() < 0.3,
        )
        plans.append(compare(engine, mask, config, latent=seed % 5 == 0))
    return sum(plan.gather is not None for plan in plans)


@pytest.mark.parametrize(
    ("ranks", "strategy"),
    [
        (1, "auto"),
        (2, "ring"),
        (2, "ulysses"),
        pytest.param(3, "ring", marks=pytest.mark.slow),
        pytest.param(4, "hybrid", marks=pytest.mark.slow),
        pytest.param(3, "ulysses", marks=pytest.mark.slow),
        pytest.param(4, "auto", marks=pytest.mark.slow),
        pytest.param(8, "hybrid", marks=pytest.mark.slow),
    ],
)
def test_matches_dense_attention(ranks, strategy):
    run_ranks(random_cases, ranks, strategy)


def test_a_ring_that_gathers_its_keys(monkeypatch):
    plan, estimate = planner.Planner.plan, cost.Costs.estimate
    monkeypatch.setattr(planner.Planner, "plan", lambda *args, on_cpu, **rest: plan(*args, on_cpu=False, **rest))
    monkeypatch.setattr(cost.Costs, "estimate", lambda *args: replace(estimate(*args), seconds=math.inf))
    assert min(run_ranks(random_cases, 3, "ring", 24)) >= 12


def test_ulysses_in_one_collective(monkeypatch):
    def main():
        calls, all_to_all = [], Group.all_to_all
        Group.all_to_all = lambda *args: calls.append(1) or all_to_all(*args)
        random_cases("ulysses", 18)
        return len(calls)

    monkeypatch.setattr(Group, "has_all_to_all", lambda group, device: True)
    assert min(run_ranks(main, 3)) > 0


def test_ranks_whose_kernels_differ_plan_with_the_same_rates():
    def main():
        engine = Engine(Group.of(None), Backends())
        portable_kernel.rates = Rates(10.0 + engine.group.rank)
        return engine._shared_rates(portable_kernel, AttentionConfig(2, 8), torch.device("meta"))

    assert run_ranks(main, 2) == [Rates(10.0)] * 2


@pytest.mark.parametrize("strategy", ["ring", "ulysses"])
@pytest.mark.parametrize(
    ("causal", "window"),
    [
        (True, 300),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in [(True, None), (True, 2100), (False, 500)]),
    ],
)
def test_long_enough_for_strips_and_chunks(strategy, causal, window):
    def main():
        torch.manual_seed(0)
        config = AttentionConfig(4, 16, dtype=torch.float64)
        mask = Mask.sequences([2400 if window == 2100 else 900, 200], causal=causal, window=window)
        compare(
            Engine(Group.of(None), Backends(), strategy),
            mask,
            AttentionConfig(1, 8, dtype=torch.float64) if window == 2100 else config,
        )

    run_ranks(main, 2)


def test_a_narrow_latent_travels_in_place_of_the_heads():
    def main():
        torch.manual_seed(0)
        config = AttentionConfig(8, 16, dtype=torch.float64)
        return compare(
            Engine(Group.of(None), Backends()), Mask.sequences([64], causal=True), config, latent=True
        ).estimate.latent

    assert run_ranks(main, 2) == [True, True]


@pytest.mark.parametrize("ranks", [4, 5])
@pytest.mark.slow
def test_ranks_that_skip_different_steps_keep_their_transfers_in_order(ranks):
    def main():
        engine = Engine(Group.of(None), Backends(), "ring")
        for seed in range(40):
            rng = np.random.default_rng(seed)
            torch.manual_seed(seed)
            mask = Mask.sequences(rng.integers(1, 40, rng.integers(2, 5)), causal=seed % 2 == 0)
            compare(engine, mask, AttentionConfig(1, 4, dtype=torch.float64))

    run_ranks(main, ranks)
