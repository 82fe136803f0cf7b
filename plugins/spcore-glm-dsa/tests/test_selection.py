import math

import numpy as np
import pytest
import torch
from spcore_glm_dsa import selection


def stable_top_k(scores, k):
    values, places = scores.sort(dim=1, descending=True, stable=True)
    return [sorted(row[:k][kept[:k] > -math.inf].tolist()) for row, kept in zip(places, values, strict=True)]


def chosen(places):
    return [sorted(row[row >= 0].tolist()) for row in places]


@pytest.mark.parametrize("k", [1, 7, 40, 45])
@pytest.mark.parametrize("levels", [3, 1 << 20], ids=["ties", "distinct"])
@pytest.mark.parametrize("hidden", [0.0, 0.8])
def test_ties_go_to_the_earliest_and_hidden_keys_are_never_chosen(k, levels, hidden):
    torch.manual_seed(0)
    scores = torch.randint(levels, (9, 40)).float().masked_fill(torch.rand(9, 40) < hidden, -math.inf)
    values, places = selection.top_k(scores, k)
    assert places.shape == (9, k)
    assert chosen(places) == stable_top_k(scores, k)
    assert torch.equal(values, scores.gather(1, places.clamp_min(0)).masked_fill(places < 0, -math.inf))


def test_tiles_choose_what_whole_scores_would(monkeypatch):
    monkeypatch.setattr(selection, "_STRIP_QUERIES_ON_CPU", 8)
    monkeypatch.setattr(selection, "_TILE_SCORES_ON_CPU", 200)
    monkeypatch.setattr(selection, "_LONG_SEQUENCE", 10)
    torch.manual_seed(0)
    # Whole numbers, so that scores are exact, and often equal.
    q, weights, keys = (torch.randint(-2, 3, shape).float() for shape in ((60, 3, 4), (60, 3), (60, 4)))
    lo, hi = np.repeat([0, 27, 30], [27, 3, 30]), np.arange(1, 61)
    hi[30:47] = 30
    hi[50], lo[55] = 0, 60
    allowed = torch.rand(60, 60) < 0.9
    visible = allowed & torch.from_numpy((lo[:, None] <= np.arange(60)) & (np.arange(60) < hi[:, None]))
    scores = torch.einsum("qh,qhk->qk", weights, (q @ keys.T).relu()).masked_fill(~visible, -math.inf)
    _, rows = selection.select(q, weights, keys, (lo, hi), 6, lambda queries, span: allowed[queries, span])
    assert chosen(rows) == stable_top_k(scores, 6)
