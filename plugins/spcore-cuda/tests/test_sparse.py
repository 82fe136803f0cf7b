"""The Triton kernels' values: in the interpreter, and on a GPU where there is one."""

import copy
import importlib.util
from dataclasses import replace

import numpy as np
import pytest
import spcore_cuda
import torch
from spcore_glm_dsa import selection

import spcore
from spcore import AttentionConfig, Tile
from spcore.testing import assert_same_step, check_kernel, example_batch, example_model, run_ranks, run_step

pytest.importorskip("triton")

from spcore_cuda import indexer, sparse
from triton_doubles import interpreted

GLM = AttentionConfig(64, 576, kv_heads=1, value_size=512, dtype=torch.float16, top_k=70)
GLM_INDEXER = AttentionConfig(32, 128, kv_heads=1, dtype=torch.float16, top_k=70, indexer=True)
SMALL = AttentionConfig(3, 20, kv_heads=1, value_size=16, top_k=5)


@pytest.fixture
def device(device):
    if device == "cpu":
        with interpreted():
            yield device
    else:
        yield device


@pytest.mark.parametrize(
    "config",
    [
        GLM,
        AttentionConfig(6, 12, kv_heads=2, value_size=10, scale=0.7, top_k=40),
        AttentionConfig(40, 16, kv_heads=2, value_size=24, top_k=1),
        GLM_INDEXER,
        AttentionConfig(3, 10, kv_heads=1, top_k=7, indexer=True),
        replace(GLM, dtype=torch.bfloat16, top_k=2048),
        replace(GLM_INDEXER, dtype=torch.bfloat16, top_k=2048),
    ],
    ids=["GLM", "odd sizes", "wide values", "GLM's indexer", "odd indexer", "bfloat16", "bfloat16 indexer"],
)
def test_a_kernel_keeps_the_contract(device, config):
    if device != "cpu":
        check_kernel("cuda", config, device=device)
    elif config.dtype == torch.bfloat16:
        pytest.skip("Triton's interpreter has no bfloat16")
    elif config.indexer:
        check_kernel(indexer.TritonIndexer(), config, tiles=[Tile(0, 60, 70, 140, None, 0), Tile(62, 67, 0, 90, 80, 0)])
    else:
        check_kernel(sparse.TritonSparseKernel(), config, tiles=[Tile(0, 3, 0, 90)])


def test_ties_and_empty_slots_are_as_in_the_fallback(device, monkeypatch):
    monkeypatch.setattr(indexer, "STRIP_QUERIES", 7)
    monkeypatch.setattr(indexer, "BLOCK_COLUMNS", 32)
    random = torch.Generator().manual_seed(0)
    # Whole numbers, so that scores are exact, and often equal.
    q, weights, keys = (torch.randint(-1, 2, size, generator=random).float() for size in ((24, 2, 4), (24, 2), (90, 4)))
    lo, hi = np.repeat([0, 27, 30], [7, 7, 10]), np.r_[1, 39, 40, 41, 70, 89, 90, [27] * 7, 20, 50:90:5, 90]
    expected_scores, expected = selection.select(q, weights, keys, (lo, hi), 40)
    given = (tensor.to(device) for tensor in (q, weights, keys))
    rows, scores = indexer.TritonIndexer().top_keys(*given, (lo, hi), 40, True)
    (rows, order), (expected, expected_order) = rows.cpu().sort(), expected.sort()
    assert torch.equal(rows, expected)
    assert torch.equal(scores.cpu().gather(1, order), expected_scores.gather(1, expected_order))


def test_offsets_beyond_32_bits(device):
    """Rows that lie a GiB apart, in a buffer of which little else is touched."""
    buffer = torch.empty(5, 1 << 29, dtype=torch.float16, device=device)
    buffer[:, :96] = torch.randn(5, 96, generator=torch.Generator().manual_seed(0))
    spread = buffer[:, :64].unflatten(1, (2, 32)), buffer[:, None, 64:96]
    indices, weights = torch.tensor([[4, 0, 3]] * 5, device=device), torch.ones(5, 2, device=device)

    def run(q, k):
        kernel, work = sparse.TritonSparseKernel(), spcore.Work((), 0.2, indices=indices)
        ((_, out, lse),) = kernel.forward(q, k, k, work)
        ((_, _, *gradients),) = kernel.backward(out, q, k, k, out, lse, work)
        ranges = np.full(5, 0), np.full(5, 5)
        return out, gradients, indexer.TritonIndexer().top_keys(q, weights, k[:, 0], ranges, 5, True)

    torch.testing.assert_close(run(*spread), run(*(tensor.contiguous() for tensor in spread)))


@pytest.mark.parametrize(
    "config",
    [
        replace(GLM, dtype=torch.float32),
        replace(GLM, value_size=320),
        replace(GLM_INDEXER, dtype=torch.float32),
        replace(SMALL, value_size=512),
        replace(SMALL, dtype=torch.float64),
        replace(SMALL, softcap=2.0),
    ],
)
def test_what_the_kernels_cannot_do_is_declined(device, config, caplog):
    assert spcore_cuda.spcore_kernel(config, torch.device(device)) is None
    assert not caplog.records  # with no failed trial


@pytest.mark.parametrize("obstacle", ["no Triton", "an old GPU", "determinism", "a wrong result"])
def test_an_obstacle_leaves_it_to_the_portable_kernel(doubles, obstacle, monkeypatch, caplog):
    with interpreted(), monkeypatch.context() as patch:
        if obstacle == "no Triton":
            patch.setattr(importlib.util, "find_spec", lambda name: None)
        if obstacle == "an old GPU":
            patch.setattr(sparse, "capability", lambda device: 75)
        if obstacle == "determinism":
            patch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
        if obstacle == "a wrong result":
            patch.setattr(sparse, "_launch", lambda program, q, k, v, work, *results: [t.zero_() for t in results])
        assert spcore_cuda.spcore_kernel(SMALL, torch.device("cpu")) is None
    assert ("failed its trial" in caplog.text) == (obstacle == "a wrong result")


def train_and_generate(stock, batch, device):
    stock, batch = stock.to(device), {name: tensor.to(device) for name, tensor in batch.items()}
    model = spcore.parallelize(copy.deepcopy(stock), backend="cuda", keep_logits=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(selection, "select")  # a forced backend may decline the indexer, but this one must not
        assert_same_step(run_step(model, batch), run_step(stock, batch))
        options = {"min_new_tokens": 2, "max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
        actual, expected = (m.eval().generate(batch["input_ids"][:, :7], **options).logits for m in (model, stock))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_a_model_matches_stock(device, request, monkeypatch):
    monkeypatch.syspath_prepend(request.config.rootpath)  # spawned ranks import this file
    stock = example_model("glm_moe_dsa", num_hidden_layers=2, indexer_types=["full", "shared"])
    batch = example_batch(stock, 13 if device == "cpu" else 300)
    run_ranks(train_and_generate, 2, stock, batch, device, device=device, timeout=500)
