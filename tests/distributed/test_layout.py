"""Sets of tokens against Python's sets, and each exchange against indexing the whole tensor, adjoints included."""

import numpy as np
import pytest
import torch

from spcore.distributed import runs
from spcore.distributed.group import Group
from spcore.distributed.layout import Layout
from spcore.model.gradients.graph import CallGraph
from spcore.testing.launch import run_ranks


def random_runs(rng, total):
    return runs.from_numbers(np.flatnonzero(rng.random(total) < rng.random()))


def test_runs_behave_as_sets():
    for seed in range(300):
        rng = np.random.default_rng(seed)
        first, second = random_runs(rng, 30), random_runs(rng, 30)
        a, b = set(runs.numbers(first)), set(runs.numbers(second))
        common = runs.intersection(first, second)
        assert runs.count(first) == len(a)
        assert runs.union(first + second) == runs.from_numbers(np.array(sorted(a | b)))
        assert list(runs.numbers(common)) == sorted(a & b)
        assert list(runs.numbers(first)[runs.numbers(runs.positions(common, first))]) == sorted(a & b)


def test_even_bounds_differ_by_at_most_one():
    assert runs.even_bounds(7, 3) == [(0, 3), (3, 5), (5, 7)]
    assert runs.even_bounds(1, 3) == [(0, 1), (1, 1), (1, 1)]


def random_layout(rng, group):
    """Scattered or in blocks, often with a rank that holds nothing."""
    owners = rng.choice(group.size, int(rng.integers(1, 20)), p=rng.dirichlet([0.7] * group.size))
    owners = np.sort(owners) if rng.random() < 0.3 else owners
    return Layout(group, [runs.from_numbers(np.flatnonzero(owners == rank)) for rank in range(group.size)])


def random_columns(rng, ranks, width):
    slices = [slice(*np.sort(rng.integers(0, width + 1, 2)).tolist()) for _ in range(ranks)]
    return [part if rng.random() < 0.5 else torch.from_numpy(rng.permutation(width)[:2]) for part in slices]


def assert_adjoint(group, function, given):
    """Summed over the ranks, <f(x), y> equals <x, f'(y)>, for a y that differs between them."""
    given = given.clone().requires_grad_()
    result = function(given)
    weights = torch.randn(result.shape, dtype=result.dtype, generator=torch.Generator().manual_seed(group.rank))
    (grad,) = torch.autograd.grad(result, given, weights)
    sides = group.all_reduce_(torch.stack([(result * weights).sum(), (given * grad).sum()]).detach())
    torch.testing.assert_close(sides[0], sides[1])
    return result.detach()


def check_exchanges(seed):
    rng, group = np.random.default_rng(seed), Group.of(None)
    layout, me = random_layout(rng, group), group.rank
    whole = torch.from_numpy(rng.normal(size=(layout.total, 5, 2)))
    local, mine = layout.split(whole), runs.numbers(layout.runs[me])
    assert len(local) == layout.rows == max(len(mine), 1)
    assert torch.equal(local[: len(mine)], whole[mine])
    assert torch.equal(assert_adjoint(group, layout.gather, local), whole)

    wanted = [random_runs(rng, layout.total) for _ in range(group.size)]
    fetched = assert_adjoint(group, lambda x: layout.fetch(x, wanted), local)
    assert torch.equal(fetched, whole[runs.numbers(wanted[me])])

    columns = random_columns(rng, group.size, 5)
    mine_by_column = assert_adjoint(group, lambda x: layout.tokens_to_columns(x, columns), local)
    assert torch.equal(mine_by_column, whole[:, columns[me]])
    back = assert_adjoint(group, lambda x: layout.columns_to_tokens(x, columns, 5), mine_by_column)
    takers = sum(torch.bincount(torch.arange(5)[part], minlength=5) for part in columns)
    torch.testing.assert_close(back[: len(mine)], whole[mine] * takers[:, None])

    total = assert_adjoint(group, layout.sum, whole * (me + 1))
    torch.testing.assert_close(total, whole * sum(range(group.size + 1)))
    leaf = whole.clone().requires_grad_()
    (CallGraph(group).with_true_gradient(leaf).sum() * me).backward()
    torch.testing.assert_close(leaf.grad, torch.full_like(whole, (group.size - 1) / 2))


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_exchanges_and_their_adjoints(ranks):
    run_ranks(lambda: [check_exchanges(seed) for seed in range(15)], ranks)


def test_a_shard_is_a_copy_and_a_fetch_sends_only_what_is_wanted():
    def main():
        layout, whole = Layout.contiguous(Group.of(None), 8), torch.arange(8.0)
        local = layout.split(whole)
        assert local.untyped_storage().nbytes() == 16
        assert layout.merged(2).runs == (((0, 2),), ((2, 4),))
        return layout.fetch(local, [((3, 5),), ()]).tolist(), layout.group.sent_bytes

    assert run_ranks(main, 2) == [([3.0, 4.0], 0), ([], 4)]
