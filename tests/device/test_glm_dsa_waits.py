"""GLM-DSA's layers never make the host wait, in training or in decoding, whichever indexer runs."""

import copy
from collections import Counter

import pytest
import simulated
import torch
from simulated import DEVICE

import spcore
from spcore.testing import example_batch, example_model

PADDING = torch.tensor([[1] * 9, [0] * 4 + [1] * 5])
HOLES = torch.tensor([[1] * 9, [1, 1, 0, 0, 1, 1, 1, 1, 1]])


def converse(model, tokens, mask):
    """A training step, a prompt, then decoding steps of one and of three tokens. Returns the last logits."""
    tokens, mask = tokens.to(DEVICE), mask.to(DEVICE)
    model(tokens[:, :9], attention_mask=mask, labels=tokens[:, :9], use_cache=False).loss.backward()
    with torch.no_grad():
        output = model(tokens[:, :9], attention_mask=mask, use_cache=True)
        cache = next({name: output[name]} for name in ("cache", "past_key_values") if name in output)
        for new in tokens[:, 9:].split([1, 3], dim=1):
            mask = torch.cat([mask, torch.ones_like(new)], dim=1)
            logits = model(new, attention_mask=mask, **cache).logits
    return logits.cpu()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernels", "ranks", "masks"), [(None, 2, [PADDING, HOLES]), ("triton", 1, [PADDING])], ids=["torch", "triton"]
)
def test_no_layer_waits(kernels, ranks, masks):
    sizes = {"num_hidden_layers": 2, "indexer_types": ["full", "shared"], "first_k_dense_replace": 2}
    if kernels == "triton":
        pytest.importorskip("triton")
        sizes |= {"index_n_heads": 1, "index_topk": 13}  # the interpreter is slow; with every key chosen, no tie counts
    stock = example_model("glm_moe_dsa", **sizes)
    tokens = example_batch(stock, 13)["input_ids"]

    def on_rank():
        model = spcore.parallelize(copy.deepcopy(stock).to(DEVICE))
        model(tokens[:, :2].to(DEVICE), use_cache=False)  # runs the guard and the trials
        with simulated.count_waits() as waits:
            actual = [converse(model, tokens, mask) for mask in masks]
        expected = [converse(stock.to(DEVICE), tokens, mask) for mask in masks]
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
        return Counter(repr(wait) for wait in waits.elements() if wait.in_backward or "_attention" in wait.callers)

    assert simulated.run_ranks(on_rank, ranks, kernels=kernels) == [{}] * ranks
