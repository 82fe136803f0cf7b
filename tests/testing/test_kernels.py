"""`check_kernel` passes the portable kernel, and catches each usual mistake."""

import math
from dataclasses import replace

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import spcore
from spcore import AttentionConfig, Tile, portable_kernel
from spcore.testing.kernels import check_kernel


class Delegate:
    name = "delegate"

    def forward(self, q, k, v, work):
        return portable_kernel.forward(*self.alter(q, k, v, work))

    def backward(self, grad, q, k, v, out, lse, work):
        q, k, v, work = self.alter(q, k, v, work)
        return portable_kernel.backward(grad, q, k, v, out, lse, work)

    def alter(self, q, k, v, work):
        return q, k, v, work


def altered(alter):
    return type("Altered", (Delegate,), {"alter": staticmethod(alter)})()


def with_work(**fields):
    return altered(lambda q, k, v, work: (q, k, v, replace(work, **fields)))


def with_tiles(change):
    return altered(lambda q, k, v, work: (q, k, v, replace(work, tiles=tuple(map(change, work.tiles)))))


def top_left(tile):
    return tile._replace(k_stop=tile.k_start + tile.shape[0]) if tile[4:] == (None, 0) else tile


def wider_window(tile):
    return tile if tile.left is None else tile._replace(left=tile.left + 1)


def assumes_contiguous(q, k, v, work):
    return q.as_strided(q.shape, q.contiguous().stride()), k, v, work


def keeps_the_bias(q, k, v, work):
    return q, k, v, replace(work, bias=work.cache.setdefault("delegate", work.bias))


class Results(Delegate):
    def __init__(self, change):
        self.change = change

    def forward(self, q, k, v, work):
        return [(rows, *self.change(out, lse)) for rows, out, lse in super().forward(q, k, v, work)]


class LocalStatistics(Delegate):
    def backward(self, grad, q, k, v, out, lse, work):
        ((_, out, lse),) = self.forward(q, k, v, work)
        return super().backward(grad, q, k, v, out, lse, work)


class ScalesInPlace(Delegate):
    def backward(self, grad, q, k, v, out, lse, work):
        yield from super().backward(grad, q, k, v, out, lse, work)
        grad.mul_(2)


PLAIN = AttentionConfig(4, 16, kv_heads=2, scale=0.3)
HALF = replace(PLAIN, dtype=torch.bfloat16)
MASKED = replace(PLAIN, masking="asymmetric")
MISTAKES = {
    "default scale": (with_work(scale=0.25), HALF, "output is off"),
    "top-left diagonal": (with_tiles(top_left), HALF, "trapezoid"),
    "window off by one": (with_tiles(wider_window), HALF, "a window"),
    "wrong KV head": (altered(lambda q, k, v, work: (q, k.flip(1), v.flip(1), work)), HALF, "output is off"),
    "strides ignored": (altered(assumes_contiguous), PLAIN, "output is off"),
    "soft cap dropped": (with_work(softcap=None), replace(PLAIN, softcap=5.0), "output is off"),
    "mask dropped": (with_work(allow=None), MASKED, "output is off"),
    "bias cached": (altered(keeps_the_bias), replace(PLAIN, bias=True), "output is off"),
    "base-2 statistics": (Results(lambda out, lse: (out, lse / math.log(2))), HALF, "log-sum-exp is off"),
    "half statistics": (Results(lambda out, lse: (out, lse.bfloat16())), HALF, "must be torch.float32"),
    "heads first": (Results(lambda out, lse: (out, lse.T)), PLAIN, "Expected out"),
    "empty row as zero": (Results(lambda out, lse: (out, lse.nan_to_num(neginf=0))), MASKED, "log-sum-exp is off"),
    "rounded to half": (Results(lambda out, lse: (out.half().float(), lse)), PLAIN, "output is off"),
    "unmerged backward": (LocalStatistics(), HALF, "dq is off"),
    "input overwritten": (ScalesInPlace(), PLAIN, "changed its inputs"),
}


def test_the_portable_kernel_passes():
    needs = {need for config in check_kernel("portable") for need in config.needs}
    assert needs == {"softcap", "bias", "allow", "dropout", "learned_bias", "sparse"}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_wrong_kernel_is_caught(mistake):
    kernel, config, message = MISTAKES[mistake]
    with pytest.raises(AssertionError, match=message):
        check_kernel(kernel, config)


@pytest.fixture
def picky_backend():
    class Backend:
        @spcore.hookimpl
        def spcore_kernel(self, config, device):
            return Delegate() if config.dtype == torch.float64 and device.type == "cpu" else None

    spcore.register_plugin(Backend(), "picky")
    yield "picky"
    spcore.unregister_plugin("picky")


def test_a_backend_is_checked_on_what_it_accepts(picky_backend):
    assert [config.dtype for config in check_kernel(picky_backend)] == [torch.float64]


def test_declining_is_not_passing(picky_backend):
    with pytest.raises(AssertionError, match="declines AttentionConfig"):
        check_kernel(picky_backend, PLAIN)
    with pytest.raises(AssertionError, match="declines every config"):
        check_kernel(picky_backend, device="meta")
    with pytest.raises(spcore.PluginError, match="no backend called"):
        check_kernel("absent")


def test_it_can_run_once_inside_a_checkpointed_forward_pass():
    pending = [Tile(0, 9, 0, 9)]

    def layer(x):
        if pending:
            check_kernel(portable_kernel, PLAIN, tiles=[pending.pop()])
        return x.sin().sin()

    x = torch.ones(3, requires_grad=True)
    state = torch.get_rng_state()
    with torch.autocast("cpu"):
        y = checkpoint(layer, x, use_reentrant=False)
    torch.testing.assert_close(*(torch.autograd.grad(out.sum(), x) for out in (y, layer(x))))
    assert torch.equal(state, torch.get_rng_state())
    with torch.inference_mode():
        assert check_kernel(portable_kernel, PLAIN, tiles=[Tile(0, 9, 0, 9)]) == [PLAIN]


class MisDrawing:
    """The portable kernel, with other draws than it is given in either pass."""

    name = "mis-drawing"

    def __init__(self, forward, backward):
        self.changes = forward, backward

    def changed(self, work, change):
        keeps = work.dropout.keeps
        return replace(work, dropout=replace(work.dropout, keeps=lambda *indices: keeps(*change(*indices))))

    def forward(self, *args):
        return spcore.portable_kernel.forward(*args[:-1], self.changed(args[-1], self.changes[0]))

    def backward(self, *args):
        return spcore.portable_kernel.backward(*args[:-1], self.changed(args[-1], self.changes[1]))


def test_a_kernel_may_make_its_own_draws_if_they_are_random_and_replayed():
    def check(forward, backward=None):
        tiles = [spcore.Tile(0, 30, 0, 30), spcore.Tile(30, 60, 30, 60)]
        config = spcore.AttentionConfig(4, 32, dropout=0.25)
        check_kernel(MisDrawing(forward, backward or forward), config, tiles=tiles)

    check(lambda head, query, key: (head, query, key + 1))
    with pytest.raises(AssertionError, match="The dq is off"):
        check(lambda head, query, key: (head, query, key + 1), lambda *indices: indices)
    with pytest.raises(AssertionError, match="two heads"):
        check(lambda head, query, key: (head * 0, query, key))
    with pytest.raises(AssertionError, match="two tiles"):
        check(lambda head, query, key: (head, query % 30, key % 30))
