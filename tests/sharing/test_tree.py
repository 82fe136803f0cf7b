"""The tree and its masks, against a pair-by-pair comparison."""

import numpy as np
import torch

from spcore.attention.exchange.schedule import make_schedule
from spcore.attention.mask import Mask
from spcore.attention.planning.balance import balance
from spcore.distributed import runs
from spcore.model.sharing.tree import Tree


def pairs_of(mask):
    seen = torch.zeros(len(mask), len(mask), dtype=torch.long)
    for tile in mask.tiles:
        seen[tile.queries, tile.keys] += tile.visible(torch.device("cpu"))
    return seen.numpy()


def test_every_token_sees_through_its_node_what_it_saw_before():
    rng = np.random.default_rng(0)
    for _ in range(100):
        lengths = rng.integers(1, 9, rng.integers(2, 8))
        values = rng.integers(0, 2, lengths.sum())  # of two kinds, so that many documents begin alike
        mask = Mask.sequences(lengths, causal=rng.random() < 0.8, window=rng.choice([None, 1, 3]))
        tree = Tree.of(values, [mask])
        assert tree.is_uniform(values) and tree.fits(mask)
        of_nodes = tree.mask_of_nodes(mask)
        seen = pairs_of(of_nodes)
        assert of_nodes.work[-1] == seen.sum()
        for token, node in enumerate(tree.nodes):
            keys = tree.nodes[mask.lo[token] : mask.hi[token]]
            assert np.array_equal(seen[node], np.bincount(keys, minlength=len(seen)))


def test_a_bidirectional_block_is_shared_whole_or_not_at_all():
    causal = Mask.sequences([6, 6, 6], causal=True)
    in_block = np.tile([False, False, True, True, True, False], 3)
    mask = Mask(causal.lo, np.where(in_block, causal.lo + 5, causal.hi))
    tree = Tree.of(np.array([1, 2, 3, 4, 5, 6, 1, 2, 3, 4, 9, 6, 1, 2, 3, 4, 5, 7]), [mask])
    assert tree.nodes.reshape(3, 6).tolist() == [[0, 1, 2, 3, 4, 5], [0, 1, 6, 7, 8, 9], [0, 1, 2, 3, 4, 10]]
    assert tree.fits(causal)
    assert not tree.fits(Mask.sequences([6, 6, 6], causal=False))


def test_a_prompt_is_a_few_tiles_is_balanced_and_travels_once():
    values = np.hstack([np.tile(np.arange(2048), (8, 1)), -1 - np.arange(8 * 256).reshape(8, 256)])
    rows = Mask.sequences([2304] * 8, causal=True)
    mask = Tree.of(values.ravel(), [rows]).mask_of_nodes(rows)
    assert (len(mask), len(mask.tiles), mask.allow) == (4096, 9, None)
    owned = balance([mask], 4)
    work = [mask.widths[runs.numbers(tokens)].sum() for tokens in owned]
    assert max(work) < 1.02 * np.mean(work)
    for rank in range(4):
        received = np.concatenate(
            [runs.numbers(step.keys.runs) for step in make_schedule(mask, owned, owned, rank).steps]
        )
        assert len(set(received.tolist())) == len(received)
