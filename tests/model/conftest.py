import copy

import pytest
import torch
import transformers.models.llama.modeling_llama  # imported here, so that forked ranks need not
import transformers.models.mistral.modeling_mistral  # noqa: F401

import spcore
from spcore.testing import assert_same_step, run_step


@pytest.fixture
def tokens():
    """`tokens(rows, length)`: the same random tokens on every rank."""

    def make(rows=1, length=16):
        return torch.randint(3, 128, (rows, length), generator=torch.Generator().manual_seed(rows * 1000 + length))

    return make


@pytest.fixture
def exact():
    """On a rank, `exact(stock, *batches)` compares one parallel copy with stock on each batch, under each strategy.

    Where only a row's first position is scored, give it a float64 model. That position sees one key, so the queries'
    and keys' gradients are zero, and in float32 two attention implementations of stock differ by their rounding.
    """

    def check(stock, *batches, strategies=("ulysses", "ring"), **options):
        expected = [run_step(stock, batch) for batch in batches]
        for strategy in strategies:
            model = spcore.parallelize(copy.deepcopy(stock), strategy=strategy, **options)
            for batch, reference in zip(batches, expected, strict=True):
                assert_same_step(run_step(model, batch), reference)

    return check
