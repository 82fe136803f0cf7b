"""What NCCL demands and gloo forgives. Each rank runs by itself on the meta device, and its calls are noted."""

import pytest
import torch

from spcore import AttentionConfig, Layout, Mask
from spcore.attention.engine import Engine
from spcore.testing.rehearsal import ImaginaryGroup

ALL_RANKS = "a collective"


class NotingGroup(ImaginaryGroup):
    """`calls` holds each batch of transfers, as a set of `(source, target, bytes)`."""

    def __init__(self, rank, size):
        super().__init__(rank, size)
        self.calls = []

    def transfer(self, sends, receives):
        assert all(tensor.is_contiguous() for tensor in receives.values())
        batch = {(self.rank, peer, tensor.nbytes) for peer, tensor in sends.items() if tensor.numel()}
        batch |= {(peer, self.rank, tensor.nbytes) for peer, tensor in receives.items() if tensor.numel()}
        self.calls += [batch] if batch else []
        return super().transfer(sends, receives)

    def sum_(self, tensor):
        self.calls.append(ALL_RANKS)
        return tensor


def completes(calls):
    """A group has one stream, so a rank's batch starts only after its peers have answered all of the one before."""
    queues = [[set(batch) for batch in mine if batch != ALL_RANKS] for mine in calls]
    while True:
        running = [queue[0] if queue else set() for queue in queues]
        answered = {op for batch in running for op in batch if op in running[op[0]] and op in running[op[1]]}
        if not answered:
            return not any(queues)
        queues = [[*filter(None, [now - answered]), *queue[1:]] for now, queue in zip(running, queues, strict=True)]


def two_layers(group, strategy, mask, config):
    engine = Engine(group, strategy)
    layout = engine.planner.layout([mask])
    heads = (config.heads, config.kv_heads, config.kv_heads)
    out, k, v = (torch.empty(layout.rows, count, 8, device="meta", requires_grad=True) for count in heads)
    for _ in range(2):
        out, _ = engine.attend(out, (k, v), layout, mask, config)
    out.backward(torch.ones_like(out))
    return group.calls


def test_the_model_of_a_stream_finds_a_deadlock():
    there, back = (0, 1, 8), (1, 0, 8)
    assert completes([[{there}, {back}], [{there, back}]])
    assert not completes([[{there}, {back}], [{back}, {there}]])
    assert not completes([[{there}], [{(0, 1, 4)}]])


@pytest.mark.parametrize(("strategy", "ranks"), [("ring", 5), ("ulysses", 4), ("hybrid", 6)])
def test_attention_joins_all_ranks_first_and_then_cannot_deadlock(monkeypatch, strategy, ranks):
    monkeypatch.setattr(torch, "autocast", lambda *args, **kwargs: torch.no_grad())  # it rejects the meta device
    for seed, lengths in enumerate([[60], [3], [10, 10, 10, 20], [31, 2, 9, 18], [7, 40, 13]]):
        mask = Mask.sequences(lengths, causal=seed != 3, window=6 if seed == 4 else None)
        config = AttentionConfig(6, 8, kv_heads=2) if seed % 2 else AttentionConfig(3, 8, kv_heads=1)
        calls = [two_layers(NotingGroup(rank, ranks), strategy, mask, config) for rank in range(ranks)]
        assert all(mine[0] == ALL_RANKS and ALL_RANKS not in mine[1:] for mine in calls)
        assert any(mine[1:] for mine in calls) and completes(calls)


def test_a_rank_that_fetches_nothing_joins_the_first_call():
    groups = [NotingGroup(rank, 3) for rank in range(3)]
    for group in groups:
        Layout.contiguous(group, 9).fetch(torch.empty(3, 2, device="meta"), [(), ((2, 3),), ()])
    assert [group.calls for group in groups] == [[ALL_RANKS, {(0, 1, 8)}], [ALL_RANKS, {(0, 1, 8)}], [ALL_RANKS]]
