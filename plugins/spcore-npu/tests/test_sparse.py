"""Sparse attention and its indexer: the kernels against dense references, and GLM-DSA against stock on real ranks."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import spcore_npu
import torch
from spcore_npu.indexer import LightningIndexer
from spcore_npu.sparse import SparseKernel

import spcore
from spcore import AttentionConfig, Mask, Tile, Work
from spcore.testing import assert_same_step, check_kernel, example_model, run_ranks, run_step

CPU = torch.device("cpu")
SPARSE = AttentionConfig(2, 576, kv_heads=1, value_size=512, dtype=torch.float16, masking="none", top_k=9)
INDEXER = AttentionConfig(8, 128, kv_heads=1, dtype=torch.float16, masking="none", top_k=9, indexer=True)
FLOAT16 = 5e-3  # relative error between two float16 runs: a few roundings of 1e-3


def ops(double):
    return [op for op, *_ in double.calls]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sparse_attention_is_exact(device, dtype, caplog):
    config = replace(SPARSE, dtype=dtype)
    for queries, keys in [(21, 40), (3, 40), (7, 1)]:
        check_kernel("npu", config, device=device, tiles=[Tile(0, queries, 0, keys)])
    assert "failed its trial" not in caplog.text


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_indexer_is_exact(device, dtype, caplog):
    check_kernel("npu", replace(INDEXER, dtype=dtype), device=device)
    assert "failed its trial" not in caplog.text


@pytest.mark.parametrize(
    ("config", "fields"),
    [
        (SPARSE, {"dtype": torch.float32}),
        (SPARSE, {"heads": 6}),
        (SPARSE, {"heads": 256}),
        (SPARSE, {"kv_heads": 2}),
        (SPARSE, {"value_size": 576}),
        (SPARSE, {"head_size": 544, "rotary_size": 0}),
        (SPARSE, {"softcap": 30.0}),
        (INDEXER, {"dtype": torch.float32}),
        (INDEXER, {"heads": 65}),
        (INDEXER, {"head_size": 64, "rotary_size": 0}),
        (INDEXER, {"top_k": 2049}),
        (INDEXER, {"top_k": 9216}),
    ],
)
def test_what_the_ops_cannot_do_is_declined(double, config, fields):
    assert spcore_npu.spcore_kernel(replace(config, **fields), CPU) is None
    assert not double.calls


def test_other_lengths_need_no_new_trial(double):
    for config in (SPARSE, INDEXER):
        spcore_npu.spcore_kernel(config, CPU)
        double.calls.clear()
        assert spcore_npu.spcore_kernel(replace(config, top_k=3072), CPU) is not None
        assert not double.calls


def test_the_indexer_takes_a_pack_in_one_call_and_leaves_windows_to_the_plugin(double):
    def select(mask):
        q, weights, keys = torch.randn(len(mask), 8, 128), torch.randn(len(mask), 8), torch.randn(len(mask), 128)
        return LightningIndexer().top_keys(q.half(), weights, keys.half(), (mask.lo, mask.hi), 4, False)

    select(Mask.sequences([30, 7, 12], causal=True))
    assert ops(double) == ["indexer"]
    assert select(Mask.sequences([30], causal=True, window=5)) is None
    assert select(Mask(np.zeros(80, dtype=np.int64), np.arange(80) // 2 * 2 + 2)) is None  # 40 calls
    tiles = Mask.sequences([5, 1, 1, 1, 20, 1], causal=True).tiles
    check_kernel(LightningIndexer(), INDEXER, tiles=tiles)


def test_a_decoding_step_copies_only_the_chosen_keys(double, largest_tensor):
    q, cache = torch.randn(2, 2, 576).half(), torch.randn(5000, 1, 576).half()
    work = Work((), 0.1, indices=torch.tensor([[7, -1, 4000], [4999, 0, 3]]), tied=True)
    with largest_tensor:
        SparseKernel().forward(q, cache, cache[..., :512], work)
    assert ops(double) == ["sparse"] and largest_tensor.elements <= 1025 * 512

    q, weights, cache = torch.randn(2, 8, 128).half(), torch.randn(2, 8), torch.randn(50_000, 128).half()
    ranges = np.array([0, 25_000]), np.array([24_000, 49_000])
    with largest_tensor:
        LightningIndexer().top_keys(q, weights, cache, ranges, 4, True)
    assert ops(double) == ["sparse", "indexer"] and largest_tensor.elements <= q.numel()


def glm():
    """The smallest model within the ops' limits. Only its first layer has an indexer, whose inputs are the same in
    every run, so rounding flips no choice."""
    sizes = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "index_head_dim": 128}
    layers = {"num_hidden_layers": 2, "indexer_types": ["full", "shared"], "first_k_dense_replace": 2}
    return example_model("glm_moe_dsa", **sizes, **layers, num_attention_heads=2, num_key_value_heads=2).half()


def text(rows, length):
    tokens = torch.randint(3, 128, (rows, length), generator=torch.Generator().manual_seed(length))
    return {"input_ids": tokens, "labels": tokens}


def batches():
    padded, mask = text(2, 17), torch.ones(2, 17, dtype=torch.int64)
    mask[0, :9] = mask[1, 13:] = 0
    scored = mask.bool() & mask.roll(1, 1).bool()
    padded |= {"attention_mask": mask, "labels": padded["labels"].masked_fill(~scored, -100)}
    return {"plain": text(1, 40), "padded": padded}


def glm_matches_stock(stock, device, **options):
    stock = stock.to(device)
    model = spcore.parallelize(copy.deepcopy(stock), strategy="ring", keep_logits=True, **options)
    for batch in batches().values():
        batch = {name: tensor.to(device) for name, tensor in batch.items()}
        assert_same_step(run_step(model, batch), run_step(stock, batch), tolerance=FLOAT16)
    return model


def glm_trains_and_generates(stock, device):
    model = glm_matches_stock(stock, device, backend="npu").eval()
    lengths, tokens = [12, 1, 1, 9], text(1, 23)["input_ids"].to(device)
    positions = torch.cat([torch.arange(length) for length in lengths])[None].to(device)
    with torch.no_grad():
        apart = torch.cat([stock(part).logits for part in tokens.split(lengths, dim=1)], dim=1)
        pairs = [(model(tokens, position_ids=positions, use_cache=False).logits, apart)]
    settings = {"min_new_tokens": 3, "max_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}
    prompt = text(2, 15)["input_ids"].to(device)
    split, whole = (some.generate(prompt, do_sample=False, **settings) for some in (model, stock.eval()))
    for actual, expected in [*pairs, *zip(split.logits, whole.logits, strict=True)]:
        assert (actual.float() - expected).norm() < FLOAT16 * expected.float().norm()


def test_glm_matches_stock(device, ranks_on_device):
    ranks_on_device(glm_trains_and_generates, glm(), device)


def test_glm_takes_one_call_of_each_op_in_a_layer(double):
    model = spcore.parallelize(glm())
    run_step(model, text(2, 20))  # the trials
    double.calls.clear()
    run_step(model, text(2, 20))
    assert ops(double) == ["indexer", "sparse", "sparse", "sparse_grad", "sparse_grad"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("broken", "left"),
    [
        ("npu_sparse_flash_attention_grad", {"indexer", "sparse"}),
        ("npu_sparse_flash_attention", {"indexer"}),
        ("npu_lightning_indexer", {"sparse", "sparse_grad"}),
    ],
)
def test_glm_stays_exact_when_an_op_fails_its_trial(double, monkeypatch, caplog, broken, left):
    original, stock = getattr(double, broken), glm()

    def in_another_order(*args, **kwargs):
        first, *rest = original(*args, **kwargs)
        return first.flip(0, 1), *rest

    def on_rank():
        # A forced backend may go without its indexer or gradient op, but refuses a layer that it cannot run at all.
        if "sparse" not in left:
            with pytest.raises(spcore.SpcoreError, match="spcore-npu declines"):
                run_step(spcore.parallelize(copy.deepcopy(stock), backend="npu"), text(1, 8))
        model = glm_matches_stock(stock, "cpu", backend="npu" if "sparse" in left else None)
        assert "failed its trial" in caplog.text
        double.calls.clear()
        run_step(model, text(1, 40))
        assert set(ops(double)) == left

    monkeypatch.setattr(double, broken, in_another_order)
    run_ranks(on_rank, 2)
