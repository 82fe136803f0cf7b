"""Attention between two layouts equals the dense formula, whichever side travels."""

import random

import numpy as np
import pytest
import torch

import spcore
from spcore.attention.cross import Source, attend_across
from spcore.attention.engine import Engine
from spcore.attention.kernels.portable import portable_kernel
from spcore.attention.memory import memory_mask
from spcore.distributed import runs
from spcore.distributed.group import Group
from spcore.distributed.layout import Layout
from spcore.testing import run_ranks

HEADS, KV_HEADS, SIZE = 4, 2, 8


def drawn_layout(group, total, draw):
    """Any assignment: scattered tokens, and ranks with none."""
    holders = draw.sample(range(group.size), draw.randint(1, group.size))
    owners = np.array([draw.choice(holders) for _ in range(total)])
    return Layout(group, [runs.from_numbers(np.flatnonzero(owners == rank)) for rank in range(group.size)])


def drawn_mask(batch_size, length, parts, draw):
    shape = (draw.choice([1, batch_size]), draw.choice([1, HEADS]), draw.choice([1, length]), parts)
    visible = torch.rand(shape) < 0.7
    additive = torch.randn(shape, dtype=torch.float64).masked_fill(~visible, -torch.inf)
    return draw.choice([None, visible, additive])


def dense(q, k, v, given, batch_size):
    q, k, v = (tensor.unflatten(0, (batch_size, -1)).transpose(1, 2) for tensor in (q, k, v))
    if given is not None:
        given = given.repeat_interleave(k.shape[2] // given.shape[-1], -1)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, given, enable_gqa=True)
    return out.transpose(1, 2).flatten(0, 1)


def test_drawn_layouts_and_masks_are_exact():
    def rank():
        group = Group.of(torch.distributed.group.WORLD)
        engine = Engine(group, lambda config, device: portable_kernel)
        config = spcore.AttentionConfig(HEADS, SIZE, kv_heads=KV_HEADS, dtype=torch.float64)
        queries_travelled = set()
        for seed in range(25):
            draw = random.Random(seed)
            torch.manual_seed(seed)
            batch_size, length, parts = draw.randint(1, 3), draw.choice([1, 2, 9]), draw.choice([1, 3, 9])
            memory_length = parts * draw.choice([1, 3])
            queries = drawn_layout(group, batch_size * length, draw)
            keys = drawn_layout(group, batch_size * memory_length, draw)
            given = drawn_mask(batch_size, length, parts, draw)
            mask = memory_mask(given, np.arange(batch_size), length, memory_length, in_parts=True)
            layouts = (queries, keys, keys)
            whole = [
                torch.randn(layout.total, heads, SIZE, dtype=torch.float64, requires_grad=True)
                for layout, heads in zip(layouts, (HEADS, KV_HEADS, KV_HEADS), strict=True)
            ]
            expected = dense(*whole, given, batch_size)
            grad = torch.randn_like(expected)

            q, k, v = (layout.split(tensor) for layout, tensor in zip(layouts, whole, strict=True))
            out = queries.gather(attend_across(engine, q, queries, [Source(k, v, keys, mask)], config, seed=0)[0])
            torch.testing.assert_close(out, expected)
            grads = torch.autograd.grad(out, whole, grad)
            for actual, wanted in zip(grads, torch.autograd.grad(expected, whole, grad), strict=True):
                torch.testing.assert_close(queries.sum(actual) / group.size, wanted)
            queries_travelled.add(engine.planner.crossing(mask, queries, keys, config).visit is not None)
        assert queries_travelled == {False, True}

    run_ranks(rank, 3)


@pytest.mark.parametrize(("length", "memory_length"), [(4, 4096), (4096, 4)])
def test_only_the_short_side_travels_and_dropout_has_its_true_gradient(length, memory_length):
    def rank():
        group = Group.of(torch.distributed.group.WORLD)
        engine = Engine(group, lambda config, device: portable_kernel)
        config = spcore.AttentionConfig(HEADS, SIZE, dropout=0.5)
        queries, keys = Layout.contiguous(group, length), Layout.contiguous(group, memory_length)
        q, k, v = (torch.randn(layout.rows, HEADS, SIZE, requires_grad=True) for layout in (queries, keys, keys))
        source = Source(k, v, keys, memory_mask(None, np.arange(1), length, memory_length))
        sent_before = group.sent_bytes
        out, _ = attend_across(engine, q, queries, [source], config, seed=1)
        grad = torch.randn_like(out)
        out.backward(grad)
        assert group.sent_bytes - sent_before < 4096
        # The output is linear in the values, so these agree only if both passes drop the same weights.
        torch.testing.assert_close(keys.sum((v.grad * v).sum()), keys.sum((grad * out).sum()), rtol=1e-3, atol=1e-4)
        assert not torch.allclose(out, attend_across(engine, q, queries, [source], config, seed=2)[0])

    run_ranks(rank, 2)
