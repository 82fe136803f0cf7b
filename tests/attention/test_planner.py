"""Layouts and plans, for imaginary groups of any size."""

import numpy as np
import pytest
import torch

from spcore import AttentionConfig, Mask, Rates, SpcoreError
from spcore.attention.planning.balance import balance
from spcore.attention.planning.planner import Planner
from spcore.cli.plan.simulate import ImaginaryGroup
from spcore.distributed import runs

LLAMA_8B = AttentionConfig(32, 128, kv_heads=8, dtype=torch.bfloat16)


def shares(rng, total, count):
    weights = rng.lognormal(sigma=1.5, size=count)
    return 1 + np.diff(np.r_[0, np.round(weights.cumsum() / weights.sum() * (total - count))]).astype(int)


def one_among_tiny(rng, total, size):
    long = int(total * 10 ** rng.uniform(-3, 0))
    lengths = np.full((total - long) // size + 1, size)
    lengths[rng.integers(len(lengths))] = long
    return lengths


MIXES = {
    "a few": lambda rng, total: shares(rng, total, int(rng.integers(1, 40))),
    "many": lambda rng, total: shares(rng, total, int(rng.integers(40, 2000))),
    "sorted": lambda rng, total: np.sort(shares(rng, total, 200)),
    "equal": lambda rng, total: np.full(count := int(rng.integers(1, 200)), total // count + 1),
    "one among short ones": lambda rng, total: one_among_tiny(rng, total, 64),
    # One token of the long document is several percent of a rank's work.
    "one among single tokens": lambda rng, total: np.insert(
        np.ones(total, dtype=int), rng.integers(total), int(rng.uniform(0.7, 2.5) * total**0.5)
    ),
}


def loads(mask, owned):
    work = np.r_[0, mask.widths.cumsum()]
    return np.array([sum(work[stop] - work[start] for start, stop in mine) for mine in owned])


def assert_partition(owned, total):
    assert runs.union(run for mine in owned for run in mine) == ((0, total),)
    assert sum(map(runs.count, owned)) == total
    assert all(mine == runs.union(mine) for mine in owned)


@pytest.mark.parametrize("seeds", [range(3), pytest.param(range(3, 40), marks=pytest.mark.slow)], ids=["few", "more"])
@pytest.mark.parametrize("ranks", [8, 64])
@pytest.mark.parametrize("mix", MIXES)
def test_work_and_tokens_are_within_five_percent_of_the_mean(mix, ranks, seeds):
    for seed in seeds:
        lengths = MIXES[mix](np.random.default_rng(seed), 4096 * ranks)
        mask = Mask.sequences(lengths, causal=seed % 4 != 2, window=1024 if seed % 4 == 1 else None)
        owned = balance([mask], ranks)
        assert_partition(owned, len(mask))
        work, tokens = loads(mask, owned), np.array([runs.count(mine) for mine in owned])
        assert work.max() <= 1.05 * work.mean() and tokens.max() <= 1.05 * tokens.mean(), seed


def test_every_token_has_one_owner_at_any_size():
    for seed in range(300):
        rng = np.random.default_rng(seed)
        merge, ranks = int(rng.choice([1, 4])), int(rng.integers(1, 10))
        lengths = merge * rng.integers(1, 30, rng.integers(1, 6))
        masks = [
            Mask.sequences(lengths, causal=seed % 2 == 0),
            Mask.sequences([merge] * (sum(lengths) // merge), causal=False),
        ]
        owned = balance(masks[: 1 + seed % 3], ranks, merge=merge, slack=float(rng.choice([0, 0.1])))
        assert_partition(owned, sum(lengths))
        assert all(edge % merge == 0 for mine in owned for run in mine for edge in run)


def test_many_images_stay_whole_and_a_large_one_is_cut_between_its_windows():
    sizes = [256, 512, 1024, 1536] * 4
    edges = set(np.r_[0, np.cumsum(sizes)])
    owned = balance([Mask.sequences(sizes, causal=False)], 4, merge=4, slack=0.1, token_cost=1280)
    assert {edge for mine in owned for run in mine for edge in run} <= edges
    windows = [Mask.sequences([64] * 101, causal=False), Mask.sequences([6464], causal=False)]
    owned = balance(windows, 2, merge=4, slack=0.1, token_cost=1280)
    assert all(edge % 64 == 0 for mine in owned for run in mine for edge in run)


def plan(lengths, ranks, config=LLAMA_8B, *, rank=0, per_host=8, strategy="auto", window=None, on_cpu=False, **offers):
    planner = Planner(ImaginaryGroup(rank, ranks, per_host), strategy)
    mask = Mask.sequences(lengths, causal=True, window=window)
    return planner.plan(planner.layout([mask]), mask, config, on_cpu=on_cpu, **offers)


def test_the_choice_follows_the_heads_the_mask_and_the_hosts():
    full_heads = AttentionConfig(32, 128, dtype=torch.bfloat16)
    assert plan([16384], 8, full_heads).strategy == "ulysses"
    assert plan([131072], 8, AttentionConfig(32, 128, kv_heads=1, dtype=torch.bfloat16)).strategy == "ring"
    assert plan([512] * 256, 8, full_heads).strategy == "ring"
    assert plan([131072], 8, full_heads, window=512).strategy == "ring"
    sizes = [plan([65536], 16, per_host=per_host).estimate.ulysses_size for per_host in (2, 16)]
    assert sizes[0] <= 2 < sizes[1]


def test_the_choice_follows_the_kernels_rates():
    qwen = AttentionConfig(28, 128, kv_heads=4, dtype=torch.bfloat16)
    assert plan([131072], 8, qwen, rates=Rates(3e13)).strategy == "ring"  # 28 heads do not divide by 8
    assert plan([65536], 8, qwen, rates=Rates(3e14, 6e14, dense_call_seconds=2e-3)).strategy != "ring"
    with pytest.raises(SpcoreError, match="positive"):
        Rates(0)


def test_keys_are_gathered_only_while_they_are_few():
    assert plan([32768], 8, window=4096).gather is not None
    assert plan([32768], 8, strategy="ring").gather is None


def test_a_latent_travels_where_that_is_cheaper():
    deepseek = AttentionConfig(128, 192, value_size=128, dtype=torch.bfloat16)
    across_hosts = plan([131072], 4, deepseek, per_host=1, latent_size=576).estimate
    assert across_hosts.latent and across_hosts.sent_bytes < plan([131072], 4, deepseek).estimate.sent_bytes / 4
    assert not plan([131072], 16, deepseek, latent_size=128 * 320).estimate.latent


def test_all_ranks_reach_the_same_plan_and_their_transfers_match():
    lengths = shares(np.random.default_rng(0), 20000, 12)
    plans = [plan(lengths, 6, rank=rank, strategy="ring", on_cpu=True) for rank in range(6)]
    assert len({each.estimate for each in plans}) == 1
    steps = [(rank, step) for rank, each in enumerate(plans) for step in each.schedule.steps[1:]]
    sent = {(rank, step.target): step.sent.count for rank, step in steps if step.sent.count}
    assert sent and sent == {(step.source, rank): step.keys.count for rank, step in steps if step.keys.count}


def test_the_ranks_of_a_gathered_ring_cut_their_messages_alike():
    def lengths_of(spans):
        return [span.stop - span.start for span in spans]

    lengths = shares(np.random.default_rng(0), 20000, 12)
    gathers = list(enumerate(plan(lengths, 6, rank=rank, strategy="ring").gather for rank in range(6)))
    sent = {(rank, peer): lengths_of(spans) for rank, each in gathers for peer, spans in each.sent.items()}
    received = {(peer, rank): lengths_of(spans) for rank, each in gathers for peer, spans in each.received.items()}
    assert any(sent.values()) and sent == received


def test_equal_batches_share_a_plan_and_old_plans_are_dropped():
    planner = Planner(ImaginaryGroup(0, 4))

    def planned(length):
        mask = Mask.sequences([length, 50], causal=True)
        return planner.plan(planner.layout([mask]), mask, LLAMA_8B, on_cpu=True)

    first = planned(100)
    assert planned(100) is first
    for length in range(101, 140):
        planned(length)
    assert planned(100) is not first


@pytest.mark.parametrize(("strategy", "size"), [("zigzag", None), ("hybrid", 3), ("ring", 2), ("auto", True)])
def test_impossible_options_are_refused(strategy, size):
    with pytest.raises(SpcoreError, match=r"(?i)choose from"):
        Planner(ImaginaryGroup(0, 4), strategy, size)


@pytest.mark.parametrize("long", [449, 513, 577])
def test_balance_when_the_dear_tokens_are_all_alike_and_one_is_left_over(long):
    mask = Mask.sequences(np.insert(np.ones(4096 * 64, dtype=int), 1000, long), causal=False)
    owned = balance([mask], 64)
    assert_partition(owned, len(mask))
    for amounts in (loads(mask, owned), np.array([runs.count(mine) for mine in owned])):
        assert amounts.max() <= 1.05 * amounts.mean()
