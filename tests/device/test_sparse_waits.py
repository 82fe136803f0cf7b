"""Sparse layers never make the host wait, in training or in decoding, whichever indexer runs."""

import copy
from collections import Counter

import pytest
import simulated
import torch
from layer_waits import DONE_ONCE
from simulated import DEVICE

import spcore
from spcore.testing import example_batch, example_model

PADDING = torch.tensor([[1] * 9, [0] * 4 + [1] * 5])
HOLES = torch.tensor([[1] * 9, [1, 1, 0, 0, 1, 1, 1, 1, 1]])
GLM = {"num_hidden_layers": 2, "indexer_types": ["full", "shared"], "first_k_dense_replace": 2}
# Triton's interpreter is slow, so an indexer gets one head there. With every key chosen, no tie counts.
IN_THE_INTERPRETER = {
    "glm_moe_dsa": {"index_n_heads": 1, "index_topk": 13},
    "deepseek_v4": {"index_n_heads": 1, "index_topk": 13},
    "qwen4_moe_text": {"indexer_n_heads": 1, "indexer_budget": 12},
    "minimax_m3_vl_text": {},
    "kolibri1_1": {},
}
MODEL_TYPES = [
    pytest.param(name, marks=pytest.mark.slow if name == "glm_moe_dsa" else pytest.mark.full)
    for name in IN_THE_INTERPRETER
]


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


@pytest.mark.parametrize("model_type", MODEL_TYPES)
@pytest.mark.parametrize(
    ("kernels", "ranks", "masks"), [(None, 2, [PADDING, HOLES]), ("triton", 1, [PADDING])], ids=["torch", "triton"]
)
def test_no_layer_waits(model_type, kernels, ranks, masks):
    sizes = GLM if model_type == "glm_moe_dsa" else {}
    if kernels == "triton":
        pytest.importorskip("triton")
        sizes = sizes | IN_THE_INTERPRETER[model_type]
    stock = example_model(model_type, **sizes)
    tokens = example_batch(stock, 13)["input_ids"]

    def on_rank():
        model = spcore.parallelize(copy.deepcopy(stock).to(DEVICE))
        model(tokens[:, :2].to(DEVICE), use_cache=False)  # runs the guard and the trials
        with simulated.count_waits() as waits:
            actual = [converse(model, tokens, mask) for mask in masks]
        with simulated.count_waits() as stock_waits:
            expected = [converse(stock.to(DEVICE), tokens, mask) for mask in masks]
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
        allowed = set(map(repr, stock_waits))  # as in routing to experts
        in_layers = (wait for wait in waits.elements() if wait.in_backward or "call_layer" in wait.callers)
        return Counter(repr(wait) for wait in in_layers if not wait.callers & DONE_ONCE and repr(wait) not in allowed)

    assert simulated.run_ranks(on_rank, ranks, kernels=kernels) == [{}] * ranks
