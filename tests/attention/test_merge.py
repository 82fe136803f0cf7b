"""Pieces in half precision are joined as exactly as in float32, which the whole result is kept in only if need be."""

import numpy as np
import pytest
import torch

from spcore.attention.kernels.merge import Softmax, Sum
from spcore.distributed import runs

ROWS = 24
CPU = torch.device("cpu")


def random_rows(rng):
    """A slice, an index whose runs the host knows, or one that only the device knows."""
    a, b, c, d = np.sort(rng.choice(ROWS + 1, 4, replace=False)).tolist()
    return [slice(None), slice(a, c), runs.index(((a, b), (c, d)), CPU), torch.arange(b, d)][rng.integers(4)]


@pytest.mark.parametrize("pieces", [1, 2, 30])
def test_sums_and_softmaxes_of_random_pieces(pieces):
    for seed in range(40):
        rng, like = np.random.default_rng(seed), torch.empty(ROWS, 2, 8, dtype=torch.bfloat16)
        torch.manual_seed(seed)
        total, softmax = Sum(like), Softmax(like, 8)
        outs, lses = torch.zeros(pieces, ROWS, 2, 8).double(), torch.full((pieces, ROWS, 2), -torch.inf).double()
        for piece in range(pieces):
            rows = random_rows(rng)
            out = torch.randn_like(like[rows])
            lse = torch.randn(out.shape[:2])
            outs[piece, rows], lses[piece, rows] = out.double(), lse.double()
            total.add(rows, out.clone())
            softmax.add(rows, out, lse)
        merged = (outs * lses.softmax(0).nan_to_num(0.0)[..., None]).sum(0)
        for actual, exact in ((total.result(), outs.sum(0)), (softmax.result()[0].bfloat16(), merged)):
            one_rounding = (exact.bfloat16() - exact).norm()
            assert (actual - exact).norm() <= (1.001 if pieces <= 2 else 1.5) * one_rounding
        torch.testing.assert_close(softmax.result()[1], lses.logsumexp(0).float())


def test_only_a_third_piece_of_a_row_widens_the_result():
    like = torch.ones(ROWS, 2, 8, dtype=torch.bfloat16)
    softmax, dtypes = Softmax(like, 8), []
    for rows in (slice(0, 10), runs.index(((10, 12), (20, 24)), CPU), slice(8, 22), slice(0, 8), slice(9, 10)):
        softmax.add(rows, like[rows].clone(), torch.zeros(like[rows].shape[:2]))
        dtypes.append(softmax.result()[0].dtype)
    assert dtypes == [torch.bfloat16] * 4 + [torch.float32]
