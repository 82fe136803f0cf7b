"""GLM-DSA within the limits of the NPU's sparse ops, which the covering set's tiny model is not."""

import copy

import pytest
import simulated
import torch
from layer_waits import layers_must_not_wait
from simulated import DEVICE

import spcore
from spcore.testing import example_batch, example_model, run_step
from spcore.testing.comparison import batch_on


@pytest.mark.slow
def test_the_sparse_ops_make_no_layer_wait():
    sizes = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "index_head_dim": 128}
    layers = {"num_hidden_layers": 2, "indexer_types": ["full", "shared"], "first_k_dense_replace": 2}
    model = example_model("glm_moe_dsa", **sizes, **layers, num_attention_heads=2, num_key_value_heads=2).half()

    def on_rank():
        split = spcore.parallelize(copy.deepcopy(model).to(DEVICE), strategy="ring", backend="npu")
        batch = example_batch(model, 38)
        packed = {"position_ids": torch.cat([torch.arange(length) for length in (21, 3, 14)]).expand(2, -1)}
        padded = {"attention_mask": (torch.arange(38) < torch.tensor([[38], [9]])).long()}
        with layers_must_not_wait(model, batch):
            for extra in ({}, packed, padded):
                run_step(split, batch_on(DEVICE, batch | extra))
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            split(torch.arange(3, 23, device=DEVICE)[None], use_cache=False).logits.sum().backward()
        return {event.name for event in profile.events() if event.name.startswith("npu_double::")}

    ops = ("npu_lightning_indexer", "npu_sparse_flash_attention", "npu_sparse_flash_attention_grad")
    assert simulated.run_ranks(on_rank, 2, kernels="npu") == [{f"npu_double::{op}" for op in ops}] * 2
