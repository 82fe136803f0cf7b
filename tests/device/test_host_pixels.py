"""Pixel values may stay on the host, and a rank uploads only its share."""

import copy

import pytest
import simulated
import torch
from simulated import DEVICE
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard
from torch.utils._python_dispatch import TorchDispatchMode

import spcore
from spcore.testing import Step, assert_same_step, example_batch, example_model, run_step


class Uploads(TorchDispatchMode):
    """Counts the rows of this width that are copied from the host to the device."""

    def __init__(self, width):
        super().__init__()
        self.width, self.rows = width, 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        is_upload = operation is torch.ops.aten._to_copy.default and args[0].is_cpu and not result.is_cpu
        if is_upload and result.shape[1:] == (self.width,):
            self.rows += len(result)
        return result


@pytest.mark.slow
@pytest.mark.parametrize("sharded", [None, OffloadPolicy(), CPUOffloadPolicy(False)], ids=["plain", "fsdp", "offload"])
def test_each_patch_is_uploaded_by_one_rank(sharded):
    stock = example_model("qwen3_vl")
    batch = example_batch(stock)
    expected = run_step(stock, batch)
    patches = len(batch["pixel_values"]) + len(batch["pixel_values_videos"])

    def on_rank():
        model = spcore.parallelize(copy.deepcopy(stock).to(DEVICE), gather_outputs=False)
        if sharded:
            fully_shard(model, mesh=init_device_mesh(torch.device(DEVICE).type, (2,)), offload_policy=sharded)
        given = {name: value if "pixel" in name else value.to(DEVICE) for name, value in batch.items()}
        with Uploads(batch["pixel_values"].shape[1]) as uploads:
            loss = model(**given).loss
        loss.backward()
        gradients = {
            name: p.grad.to(DEVICE).full_tensor() if sharded else p.grad for name, p in model.named_parameters()
        }
        reference = Step({"loss": expected.outputs["loss"]}, expected.gradients)
        assert_same_step(Step({"loss": loss.detach()}, gradients), reference)
        return uploads.rows

    assert simulated.run_ranks(on_rank, 2, kernels="cuda") == [patches // 2] * 2
