"""What transformers' code does to lazy tensors gives the values and gradients that it gives on ordinary ones."""

import random
import types

import pytest
import torch
import torch.nn.functional as F

from spcore.distributed.collectives import mean_over_ranks
from spcore.distributed.group import Group
from spcore.distributed.layout import Layout
from spcore.kit.lazy import Lazy, Sharded, assemble
from spcore.kit.selected import is_split
from spcore.model.prologue.rules import install_rules
from spcore.testing import run_ranks

WIDTH = 3


def as_transformers(function):
    """The rules serve only transformers' own code."""
    home = {**function.__globals__, "__name__": "transformers.made_up"}
    return types.FunctionType(function.__code__, home, closure=function.__closure__)


def scattered(whole, group, draw):
    """`whole [tokens, features]` as a lazy tensor, with each token on a random rank. Some ranks may get none."""
    ranks = draw.sample(range(group.size), draw.randint(1, group.size))
    owners = [draw.choice(ranks) for _ in whole]
    owned = [tuple((i, i + 1) for i, owner in enumerate(owners) if owner == rank) for rank in range(group.size)]
    layout = Layout(group, owned)
    return Sharded.of(layout.split(whole), layout, (len(whole),))


def marks(count, among, draw):
    mask = torch.zeros(among, dtype=torch.bool)
    mask[draw.sample(range(among), count)] = True
    return mask


class Doubled(torch.autograd.Function):
    """Custom functions bypass `__torch_function__`, and this one's backward pass must not be skipped."""

    forward = staticmethod(as_transformers(lambda ctx, x: x * 1.0))

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


# Each takes two tensors `[tokens, WIDTH]`, and a source of random numbers.


@as_transformers
def permute(x, y, draw):
    return x[torch.tensor([draw.randrange(-len(x), len(x)) for _ in range(draw.randint(1, 9))]), :]


@as_transformers
def regroup(x, y, draw):
    size = draw.choice([size for size in (1, 2, 3) if len(x) % size == 0])
    groups = x.reshape(len(x) // size, size, -1)
    return groups[torch.arange(len(groups)).flip(0), :, :].view(-1, WIDTH)


@as_transformers
def cut(x, y, draw):
    first = draw.randint(1, len(x))
    return torch.split(x, [first, len(x) - first])[0] if first < len(x) else x[draw.randrange(len(x)) :]


@as_transformers
def join(x, y, draw):
    return torch.cat([x, y, x], dim=0)[:12]


@as_transformers
def merge(x, y, draw):
    count = draw.randint(1, min(len(x), len(y)))
    return x.masked_scatter(marks(count, len(x), draw)[:, None], y[:count])


@as_transformers
def add_where_marked(x, y, draw):
    count = draw.randint(1, min(len(x), len(y)))
    mask = marks(count, len(x), draw)
    x = x.clone()
    x[mask, :] = x[mask, :] + y[:count]
    return x


@as_transformers
def fill_zeros(x, y, draw):
    filled = x.new_zeros(torch.tensor(len(x) + 2), WIDTH)
    filled[marks(len(x), len(filled), draw), :] = x
    return filled


@as_transformers
def compute(x, y, draw):
    by_token = torch.arange(1.0, len(x) + 1)[:, None]
    return F.softmax(x.to(torch.float64) * by_token / 2 + torch.ones(WIDTH), dim=-1)


@as_transformers
def rank_features(x, y, draw):
    return torch.topk(x + torch.arange(WIDTH) / 64, WIDTH, dim=-1).values


@as_transformers
def repeat_and_pick(x, y, draw):
    repeated = (x * 2).unsqueeze(1).expand(-1, 2, -1).contiguous()
    return repeated.reshape(len(x), WIDTH, 2)[:, :, draw.randrange(2)].contiguous()


@as_transformers
def repeat_features(x, y, draw):
    return (x * torch.arange(WIDTH)).repeat(1, 3)[:, 2 : 2 + WIDTH].contiguous()


@as_transformers
def stack_and_fold(x, y, draw):
    magnitude = torch.sqrt(torch.mean(x**2, dim=-1, keepdim=True).clamp(min=0.5))
    streams = torch.stack([x, x / magnitude, torch.ones(x.shape)])
    return torch.mean(streams, dim=0) + streams[1]


@as_transformers
def scale_in_place(x, y, draw):
    x = x + 1
    x *= torch.tensor(0.5)
    return x


@as_transformers
def choose(x, y, draw):
    is_even = torch.arange(len(x))[:, None] % 2 == 0
    return torch.where(is_even, torch.ones(x.shape), torch.maximum(x, torch.tensor(0.3)))


STAYING_SPLIT = [permute, regroup, cut, join, merge, add_where_marked, fill_zeros, compute, rank_features]
STAYING_SPLIT += [repeat_and_pick, repeat_features, stack_and_fold, scale_in_place, choose]


@as_transformers
def weigh_by_sum(x, y, draw):
    return x * y.sum(dim=0) + x.sum(1)[:, None]


@as_transformers
def write_through_view(x, y, draw):
    x = x.clone()
    x[: draw.randint(1, len(x))].mul_(3)
    return x


@as_transformers
def write_under_view(x, y, draw):
    x = x.clone()
    view = x[: len(x)]
    x[marks(1, len(x), draw)] = y[:1]
    return view


@as_transformers
def write_after_copy(x, y, draw):
    x = x.clone()
    copy = torch.cat([x])
    x[0] = y[0]
    return copy + x


@as_transformers
def write_one_token(x, y, draw):
    x = x.clone()
    x[-1] = y[0]
    return x


@as_transformers
def scale_under_view(x, y, draw):
    x = x + 1
    view = x.unsqueeze(1)
    copy = view.expand(-1, 2, -1).contiguous()
    same = view.contiguous()
    x *= 3
    return view[:, 0] + copy[:, 1] + same[:, 0]


@as_transformers
def write_through_stream(x, y, draw):
    streams = torch.stack([x, x * 2])
    streams[1][:, 0].mul_(3)
    return torch.mean(streams, dim=0)


def custom_function(x, y, draw):
    return Doubled.apply(x)


def read(x, y, draw):
    x.abs()
    return x


READING = [weigh_by_sum, write_through_view, write_under_view, write_after_copy, write_one_token, custom_function, read]
READING += [scale_under_view, write_through_stream]


def run_program(operations, seed, make):
    """A random program's result, and the gradients of its two inputs. The first input is frozen for odd seeds."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    leaves = [torch.randn(draw.randint(1, 8), WIDTH, requires_grad=trains) for trains in (seed % 2 == 0, True)]
    tensors = [make(leaf) for leaf in leaves]
    for _ in range(6):
        operation = draw.choice(operations)
        tensors.append(operation(tensors[-1], draw.choice(tensors), draw))
    stayed_split = all(map(is_split, tensors))
    result = Doubled.apply(tensors[-1]) if seed % 3 == 0 else assemble(tensors[-1])
    (result * torch.randn(result.shape)).sum().backward()
    gradients = [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in leaves]
    return result, gradients, stayed_split


@pytest.mark.parametrize("operations", [STAYING_SPLIT, STAYING_SPLIT + READING * 2], ids=["split", "read"])
def test_random_programs(operations):
    def main():
        install_rules()
        torch.set_default_dtype(torch.float64)
        group = Group.of(None)
        for seed in range(70):
            expected, expected_gradients, _ = run_program(operations, seed, torch.clone)
            layouts = random.Random(seed)
            result, gradients, stayed_split = run_program(
                operations, seed, lambda leaf, layouts=layouts: scattered(leaf, group, layouts)
            )
            torch.testing.assert_close(result, expected)
            torch.testing.assert_close([mean_over_ranks(grad, group) for grad in gradients], expected_gradients)
            assert stayed_split or operations is not STAYING_SPLIT, seed

    run_ranks(main, 3)


def test_a_weight_for_all_tokens_joins_them_on_the_shard():
    def main():
        install_rules()
        group = Group.of(None)
        whole = torch.arange(8.0 * WIDTH).view(8, WIDTH)
        weight = torch.nn.Parameter(torch.ones(WIDTH))
        scale = as_transformers(lambda x, factor: x * factor)
        scaled = scale(scattered(whole, group, random.Random(0)), weight)
        assert is_split(scaled) and not is_split(scale(scaled, weight * 2))
        assemble(scaled).sum().backward()
        torch.testing.assert_close(mean_over_ranks(weight.grad, group), whole.sum(0))

    run_ranks(main, 3)


def test_other_code_gets_the_whole_tensor_and_may_differ_between_ranks():
    def main():
        install_rules()
        group = Group.of(None)
        whole = torch.arange(8.0 * WIDTH).view(8, WIDTH)
        picked = scattered(whole, group, random.Random(0))[torch.tensor([group.rank])]
        assert not isinstance(picked, Lazy) and torch.equal(picked[0], whole[group.rank])

    run_ranks(main, 2)
