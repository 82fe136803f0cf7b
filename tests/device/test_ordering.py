"""What NCCL demands and gloo forgives. `simulated.run_ranks` applies the model to every run; here are hard cases."""

import pytest
import simulated
import torch
import torch.distributed as dist
from simulated import DEVICE
from simulated.ordering import Batch, Collective, Group, Message, find_deadlock

from spcore import AttentionConfig, Layout, Mask
from spcore.attention.engine import Engine
from spcore.distributed.group import Group as Ranks
from spcore.model.discovery.backends import Backends

PAIR, SAME_PAIR, TRIO = Group("a", (0, 1)), Group("b", (0, 1)), Group("c", (0, 1, 2))
THERE, BACK, LONGER = Message(0, 1, 8), Message(1, 0, 8), Message(0, 1, 16)


def batch(*messages, group=PAIR):
    return Batch(group, messages)


def total(group):
    return Collective(group, "all-reduce")


@pytest.mark.parametrize(
    "logs",
    [
        [[batch(THERE), batch(BACK)], [batch(BACK, THERE)]],
        [[batch(THERE, LONGER)], [batch(THERE), batch(LONGER)]],
        [[total(PAIR), total(SAME_PAIR)]] * 2,
        [[total(TRIO), batch(THERE, group=TRIO)]] * 2 + [[total(TRIO)]],
    ],
)
def test_calls_in_order_complete(logs):
    assert find_deadlock(logs) is None


DEADLOCKS = {
    "both send first": [[batch(THERE), batch(BACK)], [batch(BACK), batch(THERE)]],
    "sizes differ": [[batch(THERE)], [batch(LONGER)]],
    "messages swapped": [[batch(THERE, LONGER)], [batch(LONGER, THERE)]],
    "a collective overtakes": [[batch(THERE), total(PAIR)], [total(PAIR), batch(THERE)]],
    "collectives differ": [[total(PAIR)], [Collective(PAIR, "broadcast")]],
    "groups swapped": [
        [total(PAIR), total(SAME_PAIR)] * 2,
        [total(group) for group in (PAIR, SAME_PAIR, SAME_PAIR, PAIR)],
    ],
    "a rank misses the first call": [[batch(THERE, group=TRIO)]] * 2 + [[]],
}


@pytest.mark.parametrize("name", DEADLOCKS)
def test_the_model_finds_a_deadlock(name):
    assert "rank 0 waits in" in find_deadlock(DEADLOCKS[name])


def test_a_run_that_gloo_finishes_fails_if_nccl_would_not():
    def both_send_first():
        peer, (mine, theirs) = 1 - dist.get_rank(), torch.ones(2, 3, device=DEVICE)
        for work in [dist.isend(mine, peer), dist.irecv(theirs, peer)]:
            work.wait()

    with pytest.raises(AssertionError, match="could deadlock under NCCL"):
        simulated.run_ranks(both_send_first, 2)


def two_layers(strategy, mask, config):
    engine = Engine(
        Ranks.of(dist.new_group()), Backends(), strategy
    )  # a new group, since the first call has a rule of its own
    layout = engine.planner.layout([mask])
    heads = (config.heads, config.kv_heads, config.kv_heads)
    out, k, v = (torch.randn(layout.rows, count, 8, device=DEVICE, requires_grad=True) for count in heads)
    for _ in range(2):
        out, _ = engine.attend(out, (k, v), layout, mask, config)
    out.backward(torch.ones_like(out))


@pytest.mark.slow
@pytest.mark.parametrize(("strategy", "ranks"), [("ring", 5), ("ulysses", 4), ("hybrid", 6)])
def test_attention_cannot_deadlock_where_ranks_have_little_or_nothing_to_exchange(strategy, ranks):
    def on_rank():
        for index, lengths in enumerate([[60], [3], [10, 10, 10, 20], [31, 2, 9, 18], [7, 40, 13]]):
            mask = Mask.sequences(lengths, causal=index != 3, window=6 if index == 4 else None)
            config = AttentionConfig(6, 8, kv_heads=2) if index % 2 else AttentionConfig(3, 8, kv_heads=1)
            two_layers(strategy, mask, config)
        return len({call.group for call in simulated.calls})

    assert simulated.run_ranks(on_rank, ranks) == [5] * ranks


def test_a_rank_that_fetches_nothing_joins_the_first_call():
    def on_rank():
        Layout.contiguous(Ranks.of(None), 9).fetch(torch.ones(3, 2, device=DEVICE), [(), ((2, 3),), ()])
        return [type(call) for call in simulated.calls]

    assert simulated.run_ranks(on_rank, 3) == [[Collective, Batch], [Collective, Batch], [Collective]]
