"""How each library is set up and stepped, as its own documentation shows.

A contender takes a model and its case, on each rank, and returns `step(batch) -> loss`. A step leaves the whole
batch's gradients in the model.
"""

from __future__ import annotations

import os
from functools import partial
from importlib import import_module

import torch
import torch.distributed as dist
import torch.nn.functional as F

import spcore
from spcore.cli.measuring import train_step


def stock(model, case):
    return partial(train_step, model)


def with_spcore(model, case, strategy="auto"):
    return partial(train_step, spcore.parallelize(model, strategy=strategy, **case.options))


def unshared(model, case):
    return partial(train_step, spcore.parallelize(model, **{**case.options, "share_prefixes": False}))


def with_deepspeed(model, case):
    import deepspeed
    from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF

    # This op serves inference alone, and takes a minute to compile.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed(dist_backend=dist.get_backend(), dist_init_required=False)
    UlyssesSPAttentionHF.register_with_transformers(model, "sdpa", dist.get_world_size(), micro_batch_size=1)

    def step(batch):
        tokens = batch["input_ids"]
        batch = {"position_ids": torch.arange(tokens.shape[1], device=tokens.device)[None], **_shifted(batch)}
        return _sum_step(model, {name: _share(value, tokens.shape) for name, value in batch.items()}, batch)

    return step


def with_ringmaster(model, case):
    import ringmaster
    from ringmaster.multimodal import register_multimodal_sharding

    kind = model.device.type
    runtime = ringmaster.setup(
        ringmaster.RingmasterConfig(size=dist.get_world_size(), backend=ringmaster.Backend.AUTO),
        num_kv_heads=model.config.get_text_config().num_key_value_heads,
        device_type=kind,
        inner_attn="sdpa" if kind == "cpu" else "flash_attention_2",
    )
    name = runtime.attn_implementation
    model.set_attn_implementation({"text_config": name} if case.images else name)
    ringmaster.wire_recurrent_layers(model)
    if case.images:
        register_multimodal_sharding(model, "model.language_model")
    else:
        ringmaster.ContextParallelContextManager(
            [model], runtime.cp_group, load_balance=runtime.shard_load_balance
        ).install()

    def step(batch):
        batch = _shifted(batch)
        # Its multimodal hook splits the decoder's inputs, and leaves the labels to the caller.
        labels = {name: _share(batch[name], batch["input_ids"].shape) for name in ("labels", "shift_labels")}
        return _sum_step(model, batch | labels if case.images else batch, batch)

    return step


def _shifted(batch):
    return {**batch, "shift_labels": F.pad(batch["labels"], (0, 1), value=-100)[:, 1:].contiguous()}


def _share(value, shape):
    return value.chunk(dist.get_world_size(), 1)[dist.get_rank()].contiguous() if value.shape == shape else value


def _sum_step(model, local, whole):
    """Weigh each rank's mean loss by its share of the targets, and sum the gradients in one all-reduce."""
    model.zero_grad(set_to_none=True)
    targets = whole["shift_labels"]
    mine = (_share(targets, targets.shape) != -100).sum()
    loss = model(**local, use_cache=False).loss * mine / (targets != -100).sum()
    loss.backward()
    tensors = [loss.detach(), *(parameter.grad for parameter in model.parameters() if parameter.grad is not None)]
    flat = torch.cat([tensor.flatten() for tensor in tensors])
    dist.all_reduce(flat)
    for tensor, total in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
        tensor.copy_(total.view_as(tensor))
    return tensors[0]


CONTENDERS = {
    "stock": stock,
    "copies": stock,  # a whole step on every rank at once, which shows how the machine itself scales
    "spcore": with_spcore,
    "unshared": unshared,
    "deepspeed": with_deepspeed,
    "ringmaster": with_ringmaster,
    "ring": partial(with_spcore, strategy="ring"),
    "ulysses": partial(with_spcore, strategy="ulysses"),
    "hybrid": partial(with_spcore, strategy="hybrid"),
}
_MODULES = {"deepspeed": "deepspeed.runtime.sequence_parallel.ulysses_sp", "ringmaster": "ringmaster"}


def is_installed(name, device):
    """Import a contender here, so that forked ranks do not each pay for it."""
    os.environ.setdefault("DS_ACCELERATOR", device)
    try:
        import_module(_MODULES.get(name, "spcore.api.parallelize"))
    except ImportError:
        return False
    return True
