"""How tiles are cut and packed, at real sizes. Nothing here computes attention."""

import numpy as np
import pytest
import torch
from spcore_cuda import cudnn, flex

from spcore import Mask, Tile, TileBatch

CPU = torch.device("cpu")


def counts(tiles, size):
    total = torch.zeros(size, size, dtype=torch.int64)
    for tile in tiles:
        total[tile.queries, tile.keys] += tile.visible(CPU)
    return total


def random_tiles(rng, size):
    cuts = np.unique(np.r_[0, rng.integers(0, size, 2), size])
    mask = Mask.sequences(np.diff(cuts), causal=rng.random() < 0.6, window=rng.choice([None, None, 30]))
    return [block for tile in mask.tiles for block in tile.blocks(*rng.integers(20, size, 2).tolist())]


def test_the_cut_covers_every_pair_once():
    for seed in range(100):
        tiles = random_tiles(np.random.default_rng(seed), 120)
        fixed, rest = cudnn.cut(tiles, (16, 8, 4))
        assert torch.equal(counts(fixed + rest, 120), counts(tiles, 120))
        assert all((tile.is_full or tile.is_causal) and set(tile.shape) <= {16, 8, 4} for tile in fixed)
        assert all(tile.clip(*tile[:4]) == tile for tile in rest)


def test_changing_lengths_give_cudnn_few_shapes_and_most_of_the_work():
    rng = np.random.default_rng(0)
    tiles = [tile for _ in range(50) for tile in Mask.sequences(rng.integers(1, 100_000, 3), causal=True).tiles]
    fixed, rest = cudnn.cut(tiles, cudnn.SIZES)
    assert len({(tile.shape, tile.is_causal) for tile in fixed}) <= 20
    assert sum(tile.area for tile in fixed + rest) == sum(tile.area for tile in tiles)
    assert sum(tile.area for tile in fixed) > 0.9 * sum(tile.area for tile in tiles)


def test_a_long_document_is_one_cudnn_call():
    tile = Tile(0, 32768, 0, 32768, None, 0)
    assert cudnn.cut([tile], cudnn.SIZES) == ([tile], [])


@pytest.mark.parametrize(
    ("lengths", "window"), [([512] * 64, None), ([32768], 1024), ([16001, 9000, 4500, 2100, 955, 212], None)]
)
def test_what_cudnn_leaves_is_one_flash_call(lengths, window):
    _, rest = cudnn.cut(Mask.sequences(lengths, causal=True, window=window).tiles, cudnn.SIZES)
    assert len(TileBatch.pack(rest, CPU)) == 1


def test_key_ranges_cover_every_pair_once():
    key = np.arange(120)
    for seed in range(50):
        rng = np.random.default_rng(seed)
        tiles = [tile for tile in random_tiles(rng, 120) if rng.random() < 0.8]
        seen = sum(((lo[:, None] <= key) & (key < hi[:, None])).astype(int) for lo, hi in flex.key_ranges(tiles, 120))
        assert (counts(tiles, 120).numpy() == seen).all()


def test_flex_skips_hidden_blocks_and_masks_only_the_edges():
    zigzag = [Tile(0, 512, 0, 512, None, 0), Tile(512, 1024, 0, 512), Tile(512, 1024, 512, 1024, None, 0)]
    ((lo, hi),) = flex.key_ranges(zigzag, 1024)
    mask = flex.block_mask(torch.from_numpy(lo), torch.from_numpy(hi), 1024)
    assert mask.kv_num_blocks.flatten().tolist() == [1] * 8
    assert mask.full_kv_num_blocks.flatten().tolist() == list(range(8))
