"""What the engine really sends, and when: counted and logged at torch.distributed, on real ranks."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from spcore import AttentionConfig, Mask
from spcore.attention.engine import Engine
from spcore.attention.kernels.portable import PortableKernel
from spcore.cli.plan.simulate import ImaginaryGroup
from spcore.distributed import runs
from spcore.distributed.group import Group
from spcore.model.discovery.backends import Backends
from spcore.testing.launch import run_ranks

CONFIG = AttentionConfig(4, 8, kv_heads=2)


def layer(engine, mask, config=CONFIG, device="cpu", between=lambda: None):
    layout = engine.planner.layout([mask])
    sizes = (config.heads, config.kv_heads, config.kv_heads)
    q, k, v = (torch.randn(layout.rows, heads, config.head_size, device=device, requires_grad=True) for heads in sizes)
    out, plan = engine.attend(q, (k, v), layout, mask, config)
    between()
    out.backward(torch.ones_like(out))
    return layout, plan


def spy(events):
    """Log ("start", {peer: bytes sent}, id), ("wait", None, id) and ("compute", None, None), in this process."""
    batch = dist.batch_isend_irecv

    class Logged:
        def __init__(self, work, number):
            self.work, self.number = work, number

        def wait(self):
            events.append(("wait", None, self.number))
            self.work.wait()

    def start(operations):
        number = len(events)
        events.append(("start", {op.peer: op.tensor.nbytes for op in operations if op.op is dist.isend}, number))
        return [Logged(work, number) for work in batch(operations)]

    def logged(method):
        return lambda *args: events.append(("compute", None, None)) or method(*args)

    dist.batch_isend_irecv = start
    PortableKernel.forward, PortableKernel.backward = logged(PortableKernel.forward), logged(PortableKernel.backward)


def sent_to(events, peer):
    return sum(sent.get(peer, 0) for kind, sent, _ in events if kind == "start")


def check_ring_sends_only_touched_keys(events):
    engine = Engine(Group.of(None), Backends(), "ring")
    me, key_bytes = engine.group.rank, 2 * CONFIG.kv_heads * CONFIG.head_size * 4
    for seed in range(12):
        rng = np.random.default_rng(seed)
        window = int(rng.integers(1, 20)) if seed % 3 == 0 else None
        mask = Mask.sequences(rng.integers(8, 60, rng.integers(1, 6)), causal=seed % 4 != 1, window=window)
        events.clear()
        before = engine.group.sent_bytes
        layout, _ = layer(engine, mask)
        keys = np.arange(len(mask))
        visible = (mask.lo[:, None] <= keys) & (keys < mask.hi[:, None])
        owned = [runs.numbers(mine) for mine in layout.runs]
        for peer in set(range(layout.size)) - {me}:
            theirs, mine = (visible[owned[a]][:, owned[b]].any(0).sum() for a, b in ((peer, me), (me, peer)))
            # Keys go out in both passes, and the gradients of the fetched ones go back.
            assert sent_to(events, peer) == (2 * theirs + mine) * key_bytes
        assert engine.group.sent_bytes - before == sum(sent_to(events, peer) for peer in range(layout.size))


def check_whole_documents_cost_nothing(events):
    events.clear()
    layer(Engine(Group.of(None), Backends()), Mask.sequences([16] * 8, causal=True))
    assert [kind for kind, _, _ in events] == ["compute"] * 2


def check_ulysses_sends_each_head_once(events):
    engine = Engine(Group.of(None), Backends(), "ulysses")
    events.clear()
    layout, _ = layer(engine, Mask.sequences([64], causal=True))
    for peer in set(range(4)) - {engine.group.rank}:  # one query head with its one KV head, the output, and gradients
        assert sent_to(events, peer) == 2 * layout.rows * 4 * CONFIG.head_size * 4


def exposed(events):
    """The transfers that are waited for with no computation since their start."""
    waits = {number: index for index, (kind, _, number) in reversed(list(enumerate(events))) if kind == "wait"}
    return [start for start, wait in waits.items() if ("compute", None, None) not in events[start:wait]]


def check_ring_transfers_run_behind_computation(events):
    events.clear()
    layer(Engine(Group.of(None), Backends(), "ring"), Mask.sequences([256], causal=True))
    assert sum(kind == "start" for kind, _, _ in events) == 9
    assert exposed(events) == []


def check_ulysses_exposes_only_its_first_and_last_chunk(events):
    engine, mask = Engine(Group.of(None), Backends(), "ulysses"), Mask.sequences([16] * 32, causal=True)
    for kv_heads in (16, 4):
        events.clear()
        layer(engine, mask, AttentionConfig(16, 128, kv_heads=kv_heads))
        assert sum(kind == "start" for kind, _, _ in events) == 16
        assert len(exposed(events)) == 4  # two in each pass
        assert sent_to(events, (engine.group.rank + 1) % 4) == 128 * (16 + kv_heads) * 128 * 4


def test_traffic_and_overlap_on_four_ranks():
    def main():
        spy(events := [])
        check_ring_sends_only_touched_keys(events)
        check_whole_documents_cost_nothing(events)
        check_ulysses_sends_each_head_once(events)
        check_ring_transfers_run_behind_computation(events)
        check_ulysses_exposes_only_its_first_and_last_chunk(events)

    run_ranks(main, 4)


class NoHostTraffic(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        on_host = [arg for arg in args if isinstance(arg, torch.Tensor) and arg.is_cpu and arg.ndim]
        assert not on_host, f"{function} takes a tensor from the host"
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("strategy", ["ring", "ulysses", "hybrid"])
def test_a_layer_never_synchronises_with_the_host(strategy, monkeypatch):
    """A tensor on the meta device has no values, so any attempt to read one raises."""
    monkeypatch.setattr(torch, "autocast", lambda *args, **kwargs: torch.no_grad())  # it rejects the meta device
    engine = Engine(ImaginaryGroup(1, 4), Backends(), strategy)
    mask = Mask.sequences([70, 9, 21], causal=True, window=40).with_bias(lambda head, query, key: key - query)
    layer(engine, mask, device="meta")
    with NoHostTraffic():  # the first layer has left the plan's indices on the device
        layer(engine, mask, device="meta")
    assert engine.group.sent_bytes > 0
