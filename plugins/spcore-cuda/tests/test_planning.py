"""How tiles are cut and packed, at real sizes. Nothing here computes attention."""

import numpy as np
import pytest
import torch
from cuda_doubles import shrink_cudnn
from spcore_cuda import calls, cudnn_share, flex
from spcore_cuda.cudnn_share import Sizes, divide, padded_shape

from spcore import Mask, Tile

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


def of_llama(lengths, window=None):
    total = sum(lengths)
    return divide(Mask.sequences(lengths, causal=True, window=window).tiles, Sizes(total, total, 32, 8, 128))


def test_the_division_covers_every_pair_once(monkeypatch):
    shrink_cudnn(monkeypatch)
    monkeypatch.setattr(cudnn_share, "_MOST_ELEMENTS", 4 * 8 * 64)
    kinds = set()
    for seed in range(100):
        tiles = random_tiles(np.random.default_rng(seed), 120)
        taken, left = divide(tiles, Sizes(120, 120, 4, 2, 8))
        assert torch.equal(counts(taken + left, 120), counts(tiles, 120))
        assert all(tile.clip(*tile[:4]) == tile for tile in taken + left)
        assert all(tile.is_causal or (tile.is_full and tile.shape[1] in (16, 32, 64)) for tile in taken)
        assert all(max(padded_shape(tile)) <= 64 for tile in taken)
        kinds |= {tile.is_causal for tile in taken}
    assert kinds == {True, False}


def test_changing_lengths_give_cudnn_a_bounded_number_of_shapes_and_most_of_the_work():
    rng = np.random.default_rng(0)
    batches = [rng.integers(1, 32768, 3).tolist() for _ in range(300)]
    taken = [tile for lengths in batches for tile in of_llama(lengths)[0]]
    assert len(set(map(padded_shape, taken))) <= 88
    assert sum(tile.area for tile in taken) > 0.99 * sum(n * (n + 1) // 2 for lengths in batches for n in lengths)


@pytest.mark.parametrize(("length", "padded"), [(32768, 32768), (32000, 32256), (100_001, 100_352)])
def test_a_long_document_is_one_cudnn_call(length, padded):
    (tile,), left = of_llama([length])
    assert padded_shape(tile) == (padded, padded) and not left


@pytest.mark.parametrize(
    ("lengths", "window"), [([512] * 64, None), ([32768], 1024), ([16001, 9000, 4500, 2100, 955, 212], None)]
)
def test_what_cudnn_leaves_is_one_flash_call(lengths, window):
    assert len(calls.pack(of_llama(lengths, window)[1], CPU, 512)) == 1


def test_long_stretches_are_read_in_place_and_short_ones_share_a_call():
    tiles = Mask.sequences([900, 700, 5000, 30, 5000, 40, 5000, 2000], causal=True).tiles
    packed = [call.batch for call in calls.pack([tile for tile in tiles if tile.shape[0] != 5000], CPU, 512)]
    assert [batch.queries for batch in packed[:2]] == [slice(0, 1600), slice(16670, 18670)]
    assert [batch.q_offsets for batch in packed[2:]] == [(0, 30, 70)]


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
