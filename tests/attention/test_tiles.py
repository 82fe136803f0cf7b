"""Tiles and masks against plain bool matrices, on seeded random cases."""

import numpy as np
import pytest
import torch

from spcore import Mask, SpcoreError
from spcore.attention.exchange.schedule import tiles_between
from spcore.attention.kernels import portable
from spcore.attention.tiles import Tile
from spcore.distributed import runs

CPU = torch.device("cpu")


def painted(tiles, queries, keys):
    """How many tiles cover each pair. Each tile must use all its queries and keys."""
    counts = np.zeros((queries, keys), dtype=int)
    for tile in tiles:
        band = tile.visible(CPU).numpy()
        assert band.any(0).all() and band.any(1).all() and band.sum() == tile.area, tile
        counts[tile.queries, tile.keys] += band
    return counts


def matrix(mask):
    keys = np.arange(len(mask))
    visible = (mask.lo[:, None] <= keys) & (keys < mask.hi[:, None])
    if mask.allow is not None:
        index = torch.arange(len(mask))
        visible &= mask.allow(torch.tensor(0), index[:, None], index[None]).numpy()
    return visible


def random_mask(rng, total):
    kind = rng.integers(4)
    if kind == 0:
        return Mask(*rng.integers(0, total + 1, (2, total)))
    if kind == 1:
        query, (before, after) = np.arange(total), rng.integers(0, total, 2)
        return Mask(np.maximum(query - before, 0), np.minimum(query + after + 1, total))
    cuts = np.unique(np.r_[0, rng.integers(0, total, rng.integers(4)), total])
    window = int(rng.integers(1, total + 1)) if kind == 2 else None
    return Mask.sequences(np.diff(cuts), causal=rng.random() < 0.7, window=window)


def cases(count, longest=40):
    for seed in range(count):
        rng = np.random.default_rng(seed)
        total = int(rng.integers(1, longest))
        yield rng, total, random_mask(rng, total)


def test_tiles_cover_each_visible_pair_once():
    for _, total, mask in cases(300):
        assert (painted(mask.tiles, total, total) == matrix(mask)).all()


def test_a_document_is_one_tile_and_a_window_two():
    assert Mask.sequences([5, 7], causal=True).tiles == (Tile(0, 5, 0, 5, None, 0), Tile(5, 12, 5, 12, None, 0))
    assert len(Mask.sequences([100_000], causal=True, window=512).tiles) == 2


def test_a_clipped_tile_is_the_part_inside_the_rectangle():
    for rng, total, mask in cases(200):
        (q0, q1), (k0, k1) = np.sort(rng.integers(0, total + 1, (2, 2))).tolist()
        expected = np.zeros((total, total), dtype=bool)
        expected[q0:q1, k0:k1] = matrix(mask)[q0:q1, k0:k1]
        parts = filter(None, (tile.clip(q0, q1, k0, k1) for tile in mask.tiles))
        assert (painted(parts, total, total) == expected).all()


def test_blocks_are_small_and_cover_the_tile():
    for rng, total, mask in cases(100):
        queries, keys = rng.integers(2, 12, 2).tolist()
        blocks = [block for tile in mask.tiles for block in tile.blocks(queries, keys)]
        assert all(block.shape[0] <= queries and block.shape[1] <= keys for block in blocks)
        assert (painted(blocks, total, total) == matrix(mask)).all()


def test_tiles_between_two_sets_of_tokens_count_their_rows():
    for rng, total, mask in cases(200):
        queries, keys = (np.flatnonzero(rng.random(total) < 0.7) for _ in range(2))
        tiles = tiles_between(mask, runs.from_numbers(queries), runs.from_numbers(keys))
        assert (painted(tiles, len(queries), len(keys)) == matrix(mask)[queries][:, keys]).all()


def test_intersections_and_hidden_keys():
    for rng, total, mask in cases(200):
        other, valid = random_mask(rng, total), rng.random(total) < 0.7
        assert (matrix(mask & other) == matrix(mask) & matrix(other)).all()
        assert (matrix(mask.with_keys(torch.from_numpy(valid))) == matrix(mask) & valid).all()


def test_padding_at_the_ends_needs_no_predicate():
    valid = torch.tensor([0, 0, 1, 1, 1, 1, 1, 1, 1, 0]).bool()
    assert Mask.sequences([5, 5], causal=True).with_keys(valid).allow is None


def test_a_dense_mask_becomes_ranges_where_it_can():
    for rng, total, mask in cases(60):
        visible = torch.from_numpy(matrix(mask))
        additive = torch.zeros(total, total).masked_fill(~visible, torch.finfo(torch.float32).min)
        for given in (visible, additive):
            read = Mask.dense(given[None, None], 1, total)
            assert read.allow is None and read.bias is None and (matrix(read) == matrix(mask)).all()
        holed = torch.from_numpy(rng.random((total, total)) < 0.5)
        assert (matrix(Mask.dense(holed[None, None], 1, total)) == holed.numpy()).all()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (torch.ones(1, 1, 4, 5, dtype=torch.bool), "shape"),
        (torch.ones(1, 1, 4, 4, dtype=torch.long), "bool or additive"),
        (torch.zeros(1, 1, 4, 4, requires_grad=True), "detach"),
    ],
)
def test_an_unusable_dense_mask_is_refused(given, message):
    with pytest.raises(SpcoreError, match=message):
        Mask.dense(given, 1, 4)


def calls(mask):
    return portable._repeats([piece for tile in mask.tiles for piece in portable._fused_cut(tile)])


def test_the_fused_calls_cover_each_visible_pair_once(monkeypatch):
    monkeypatch.setattr(portable, "_EDGE", 6)
    monkeypatch.setattr(portable, "_JOINED_ROWS", 30)
    for _, total, mask in cases(200, longest=90):
        tiles = [tile.shift(n * tile.shape[0], n * tile.shape[1]) for tile, times in calls(mask) for n in range(times)]
        assert (painted(tiles, total, total) == matrix(mask)).all()


@pytest.mark.parametrize("window", [None, 1024])
def test_the_fused_calls_compute_few_hidden_pairs(window):
    mask = Mask.sequences([8192], causal=True, window=window)
    computed = sum(tile.shape[0] * tile.shape[1] * times for tile, times in calls(mask))
    assert computed < (1.2 if window else 1.03) * mask.widths.sum()
