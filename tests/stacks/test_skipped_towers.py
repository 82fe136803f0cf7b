"""Under FSDP2, one data-parallel group has images and the other has text alone."""

import copy
import re

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl, checkpoint_wrapper
from torch.distributed.fsdp import MixedPrecisionPolicy
from transformers import GradientCheckpointingLayer

import spcore
from spcore.testing import assert_same_step, example_batch, example_model, run_ranks
from spcore.testing.generation import generate_step


def batches(model):
    text = torch.randint(3, 50, (1, 21), generator=torch.Generator().manual_seed(0))
    return {"images": example_batch(model), "text": {"input_ids": text, "labels": text}}


def check(kit, stock, model, mesh, *passes):
    """Each pass names the two groups' batches. All but the last only accumulate."""
    data = batches(stock)
    for kind in (kind for kinds in passes for kind in kinds):
        loss = stock(**data[kind], use_cache=False).loss / 2
        if loss.requires_grad:
            loss.backward()
    for index, kinds in enumerate(passes):
        model.set_requires_gradient_sync(index == len(passes) - 1)
        model(**data[kinds[mesh["dp"].get_local_rank()]]).loss.backward()
    assert_same_step(kit.gradients(model), kit.gradients(stock))


@pytest.mark.slow
def test_every_order_of_batches(kit):
    """LLaVA also leaves its tower's last layer unused, and those gradients must stay None."""
    stock = example_model("llava", tie_word_embeddings=False)

    def rank():
        mesh = kit.mesh(2, 2)
        model = kit.shard(spcore.parallelize(copy.deepcopy(stock), mesh["sp"]), kit.world())
        for kinds in [("text", "images"), ("images", "text"), ("text", "text"), ("images", "images")]:
            check(kit, stock, model, mesh, kinds)
        check(kit, stock, model, mesh, ("images", "text"), ("text", "text"))
        check(kit, stock, model, mesh, ("text", "text"), ("text", "images"))
        batch = batches(stock)[("text", "images")[mesh["dp"].get_local_rank()]]
        with torch.no_grad():
            torch.testing.assert_close(model(**batch).loss, stock(**batch).loss)
        model.reshard()  # `generate` encodes the images before it calls the model, which would gather the projector
        torch.testing.assert_close(generate_step(model.eval(), batch, 3), generate_step(stock.eval(), batch, 3))

    run_ranks(rank, 4, timeout=120)


@pytest.mark.slow
@pytest.mark.parametrize(
    "trained", [pytest.param("", marks=pytest.mark.every_version), "projector", "projector|layers.1.mlp.up"]
)
def test_nested_units_and_frozen_parts(kit, trained):
    stock = example_model("llava", tie_word_embeddings=False)
    for name, parameter in stock.named_parameters():
        parameter.requires_grad_(bool(re.search(trained, name)))

    def rank():
        mesh, world = kit.mesh(2, 2), kit.world()
        for over, nested in [(world, True), (mesh["dp"], False), (mesh, True)]:
            model = spcore.parallelize(copy.deepcopy(stock), mesh["sp"])
            inner, decoder = model.model, model.model.language_model
            parts = (
                inner.vision_tower.encoder,
                inner.multi_modal_projector,
                decoder.embed_tokens,
                decoder,
                model.lm_head,
            )
            kit.shard(model, over, *(parts if nested else ()))
            check(kit, stock, model, mesh, ("images", "text"))
            check(kit, stock, model, mesh, ("text", "images"))

    run_ranks(rank, 4, timeout=120)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", [pytest.param("qwen2_vl", marks=pytest.mark.full), "qwen3_vl", "gemma3"])
def test_other_families_with_checkpointing_and_prefetching(kit, model_type):
    """Qwen's batch has images and a video, so its tower runs twice."""
    stock = example_model(model_type)

    def rank():
        mesh = kit.mesh(2, 2)
        model = kit.shard(spcore.parallelize(copy.deepcopy(stock), mesh["sp"]), kit.world())
        model.gradient_checkpointing_enable({"use_reentrant": False})
        layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
        layers[0].set_modules_to_forward_prefetch([layers[1]])
        check(kit, stock, model, mesh, ("images", "text"))
        check(kit, stock, model, mesh, ("text", "images"))

    run_ranks(rank, 4, timeout=120)


def test_mixed_precision_with_accumulation(kit):
    """The projector is in the root's unit, and gets its first gradient in the last pass, on one rank."""
    stock = example_model("llava")

    def rank():
        mesh, data = kit.mesh(2, 1), batches(stock)
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        model = kit.shard(spcore.parallelize(copy.deepcopy(stock), mesh["sp"]), kit.world(), mp_policy=policy)
        for index, kinds in enumerate([("text", "text"), ("images", "text")]):
            model.set_requires_gradient_sync(index == 1)
            model(**data[kinds[mesh["dp"].get_local_rank()]]).loss.backward()
            for kind in kinds:
                (stock(**data[kind]).loss / 2).backward()
        assert_same_step(kit.gradients(model), kit.gradients(stock), tolerance=0.15)  # bfloat16 against float32

    run_ranks(rank, 2, timeout=120)


def test_a_reentrant_checkpoint_around_a_sharded_layer_is_refused(kit):
    stock = example_model("llava")

    def rank():
        mesh = kit.mesh(2, 1)
        model = kit.shard(spcore.parallelize(stock, mesh["sp"]), kit.world())
        layers = model.model.vision_tower.encoder.layers
        layers[0] = checkpoint_wrapper(layers[0], CheckpointImpl.REENTRANT)
        with pytest.raises(spcore.SpcoreError, match="use_reentrant=False"):
            model(**batches(stock)[("text", "images")[mesh["dp"].get_local_rank()]])

    run_ranks(rank, 2, timeout=60)
