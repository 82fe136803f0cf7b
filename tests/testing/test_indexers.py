"""`check_kernel` passes a right indexer and catches each usual mistake; a backend without one is left alone."""

import math

import pytest
import torch

import spcore
from spcore import AttentionConfig, Tile, portable_kernel
from spcore.attention.kernels.indexer import indexer_config
from spcore.testing import check_kernel, passes_trial

CONFIG = AttentionConfig(8, 16, kv_heads=1, top_k=6, indexer=True)


class Dense:
    name = "dense"

    def __init__(self, activation=torch.relu, reach=0, change=lambda rows, scores: (rows, scores)):
        self.activation, self.reach, self.change = activation, reach, change

    def top_keys(self, q, weights, keys, ranges, top_k, needs_scores):
        lo, hi = (torch.from_numpy(ends)[:, None] for ends in ranges)
        scores = torch.einsum("qh,qhk->qk", weights, self.activation(q @ keys.T))
        key = torch.arange(len(keys))
        scores = scores.masked_fill((key < lo) | (key >= hi + self.reach), -math.inf)
        scores, rows = torch.nn.functional.pad(scores, (0, top_k), value=-math.inf).topk(top_k)
        return self.change(rows.masked_fill(scores == -math.inf, -1).int(), scores)


MISTAKES = {
    "lacks one of its best keys": Dense(activation=torch.abs),
    "outside its range": Dense(reach=1),
    "holds a key twice": Dense(change=lambda rows, scores: (rows.clamp_min(0), scores)),
    "does not exist": Dense(change=lambda rows, scores: (rows + 1000, scores)),
    "Expected int32 rows": Dense(change=lambda rows, scores: (rows.long(), scores)),
    "Expected float32 scores": Dense(change=lambda rows, scores: (rows, None)),
    "has a wrong score": Dense(change=lambda rows, scores: (rows, scores.flip(1))),
    "answered no call": Dense(change=lambda rows, scores: None),
}


def test_a_right_indexer_passes():
    assert check_kernel(Dense(), CONFIG) == [CONFIG]
    assert passes_trial(Dense, CONFIG, torch.device("cpu"), (Tile(0, 20, 0, 30, None, 0),))


@pytest.mark.parametrize("message", MISTAKES)
def test_a_wrong_indexer_is_caught(message):
    with pytest.raises(AssertionError, match=message):
        check_kernel(MISTAKES[message], CONFIG)


def test_an_attention_kernel_is_not_taken_for_an_indexer():
    class Backend:
        @spcore.hookimpl
        def spcore_kernel(self, config, device):
            return None if "sparse" in config.needs else portable_kernel

    spcore.register_plugin(Backend(), "eager")
    try:
        checked = check_kernel("eager", tiles=[Tile(0, 9, 0, 9)])
    finally:
        spcore.unregister_plugin("eager")
    assert checked and not any(config.indexer for config in checked)


def test_bad_arguments_are_refused():
    q, weights, keys = torch.zeros(3, 2, 4), torch.zeros(3, 2), torch.zeros(5, 4)
    lo = torch.zeros(3, dtype=int).numpy()
    with pytest.raises(spcore.SpcoreError, match=r"Pass \[n, H, D\]"):
        indexer_config(q, weights.T, keys, (lo, lo + 5), 2)
    with pytest.raises(spcore.SpcoreError, match="beyond the indexer's 5 keys"):
        indexer_config(q, weights, keys, (lo, lo + 6), 2)
    with pytest.raises(spcore.SpcoreError, match="an indexer needs top_k"):
        AttentionConfig(2, 4, kv_heads=1, indexer=True)
