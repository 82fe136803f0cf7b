"""GLM-DSA within the limits of the NPU's sparse ops, which the covering set's tiny model is not."""

import copy

import pytest
import simulated
import torch
from simulated import DEVICE
from test_waits import added_waits, batches

import spcore
from spcore.testing import example_model


@pytest.mark.slow
def test_the_sparse_ops_make_no_layer_wait():
    sizes = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "index_head_dim": 128}
    layers = {"num_hidden_layers": 2, "indexer_types": ["full", "shared"], "first_k_dense_replace": 2}
    model = example_model("glm_moe_dsa", **sizes, **layers, num_attention_heads=2, num_key_value_heads=2).half()

    def on_rank():
        waits = added_waits(model.to(DEVICE), batches(model), "ring")
        split = spcore.parallelize(copy.deepcopy(model), backend="npu")
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            split(torch.arange(3, 23, device=DEVICE)[None], use_cache=False).logits.sum().backward()
        return waits, {event.name for event in profile.events() if event.name.startswith("npu_double::")}

    ops = ("npu_lightning_indexer", "npu_sparse_flash_attention", "npu_sparse_flash_attention_grad")
    assert simulated.run_ranks(on_rank, 2, kernels="npu") == [({}, {f"npu_double::{op}" for op in ops})] * 2
