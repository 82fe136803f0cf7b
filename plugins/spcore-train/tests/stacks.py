"""Trainer's arguments for each way of sharding the weights. They need the `sharding` fixture."""

import importlib
from contextlib import nullcontext

import pytest
from torch.distributed.tensor import DTensor


def zero(stage):
    automatic = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
    sharding = {"stage": stage, "reduce_bucket_size": 8000, "stage3_param_persistence_threshold": 0}
    config = {"zero_allow_untested_optimizer": True, "zero_optimization": {**sharding, "allgather_bucket_size": 8000}}
    return {"use_cpu": False, "deepspeed": {**dict.fromkeys(automatic, "auto"), **config}}


def fsdp(**config):
    return {"use_cpu": False, "fsdp": True, "fsdp_config": {"version": 2, **config}}


STACKS = {"zero2": zero(2), "zero3": zero(3), "fsdp": fsdp(), "fsdp, checkpoints": fsdp(activation_checkpointing=True)}


def prepare_deepspeed():
    """Before the ranks are forked."""
    pytest.importorskip("deepspeed")
    # The engine would import this on every rank, and Inductor with it.
    importlib.import_module("deepspeed.runtime.zero.muon.muon_optimizer")
    # Only inference uses this operator, whose build takes a minute.
    importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None


def whole_weights(model):
    partitioned = [parameter for parameter in model.parameters() if hasattr(parameter, "ds_id")]
    with importlib.import_module("deepspeed").zero.GatheredParameters(partitioned) if partitioned else nullcontext():
        return [
            (each.full_tensor() if isinstance(each, DTensor) else each).clone() for each in model.state_dict().values()
        ]
