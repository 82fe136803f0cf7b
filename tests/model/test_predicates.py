"""Ranges read from transformers' predicates against the predicates themselves."""

import numpy as np
import pytest
import torch
from transformers import masking_utils as mu

from spcore.model.hf.predicates import mask_from_predicate

ROWS, LENGTH = 2, 19


def runs_of_ids(rng):
    return torch.from_numpy((rng.random((ROWS, LENGTH)) < 0.25).cumsum(1))


def random_predicate(rng, depth):
    if depth and rng.random() < 0.8:
        return (mu.and_masks, mu.or_masks)[rng.integers(2)](*(random_predicate(rng, depth - 1) for _ in range(2)))
    size, ids = int(rng.integers(1, 9)), runs_of_ids(rng)
    choices = [
        mu.causal_mask_function,
        mu.bidirectional_mask_function,
        mu.sliding_window_overlay(size),
        mu.sliding_window_bidirectional_overlay(size),
        mu.chunked_overlay(size, torch.tensor([0, 3])),
        mu.packed_sequence_mask_function(ids),
        mu.blockwise_overlay(torch.where(ids % 2 == 0, ids, -1)),
        mu.blockwise_overlay(ids % 2 - 1),
        lambda batch, head, query, key: (query + 2 * key + batch) % 3 > 0,
    ]
    return choices[rng.integers(len(choices))]


def as_dense(mask):
    query, key = torch.arange(len(mask))[:, None], torch.arange(len(mask))[None]
    dense = torch.zeros(len(mask), len(mask), dtype=torch.bool)
    for tile in mask.tiles:
        dense[tile.queries, tile.keys] |= tile.visible(dense.device)
    return dense if mask.allow is None else dense & mask.allow(torch.zeros(1, 1, dtype=torch.long), query, key)


def test_random_predicates():
    for seed in range(300):
        rng = np.random.default_rng(seed)
        predicate = random_predicate(rng, depth=2)
        mask = mask_from_predicate(predicate, ROWS, LENGTH, use_vmap=seed % 10 == 0)
        rows = mu.sdpa_mask(ROWS, LENGTH, LENGTH, mask_function=predicate, allow_is_causal_skip=False)
        assert torch.equal(as_dense(mask), torch.block_diag(*rows[:, 0])), seed


@pytest.mark.parametrize("window", [3, 100])
def test_the_usual_masks_become_pure_ranges(window):
    rng = np.random.default_rng(0)
    ids = runs_of_ids(rng)
    images = mu.or_masks(mu.causal_mask_function, mu.blockwise_overlay(torch.where(ids % 2 == 0, ids, -1)))
    packed = mu.packed_sequence_mask_function(runs_of_ids(rng))
    for base in (mu.causal_mask_function, images):
        assert (
            mask_from_predicate(mu.and_masks(base, mu.sliding_window_overlay(window), packed), ROWS, LENGTH).allow
            is None
        )
