import copy
import importlib.util
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn

import spcore
from spcore.compat.deepspeed import DEEPSPEED
from spcore.kit.lazy import Lazy
from spcore.testing import Step, assert_same_step, example_batch, example_model, run_ranks

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(importlib.util.find_spec("deepspeed") is None, reason="needs deepspeed"),
]


@pytest.fixture(scope="module")
def initialize():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DS_ACCELERATOR", "cpu")
        import deepspeed
        import deepspeed.runtime.zero.muon.muon_optimizer  # the engine would import it on every rank, and Inductor too

    def initialize(model, stage, *, mpu=None, mesh_param=None, **config):
        # On a rank. Only inference uses this operator, whose build takes a minute and leaves a lock if it is killed.
        importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_clipping": 2.5,
            "zero_allow_untested_optimizer": True,
            "zero_optimization": {
                "stage": stage,
                "reduce_bucket_size": 8000,
                "allgather_bucket_size": 8000,
                "stage3_param_persistence_threshold": 0,
            },
            **config,
        }
        optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)
        return deepspeed.initialize(model=model, optimizer=optimizer, config=config, mpu=mpu, mesh_param=mesh_param)[0]

    return initialize


def train(kit, engine, mesh=None, steps=20):
    import deepspeed

    losses, accumulation = [], engine.gradient_accumulation_steps()
    for seed in range(steps * accumulation):
        loss = kit.loss(engine, seed, mesh)
        engine.backward(loss)
        engine.step()
        losses.append(loss.detach())
    losses = torch.stack(losses).view(steps, -1).mean(1)
    dist.all_reduce(losses)
    with deepspeed.zero.GatheredParameters(list(engine.parameters())):
        return Step({"losses": losses / dist.get_world_size(), **kit.weights(engine)}, {})


def reference(kit, model, **options):
    step = kit.train(model, **options)
    del step.outputs["norms"]
    return step


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_twenty_steps_under_each_stage(kit, initialize, stage):
    def rank():
        engine = initialize(spcore.parallelize(example_model("llama")), stage)
        assert_same_step(train(kit, engine), reference(kit, example_model("llama")))

    run_ranks(rank, 2)


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_parallelize_after_initialize_with_accumulation(kit, initialize, stage):
    """A tied, capped head. The data-parallel groups have different lengths."""
    stock = example_model("gemma2")

    def rank():
        mesh = kit.mesh(2, 2)
        engine = spcore.parallelize(initialize(copy.deepcopy(stock), stage, gradient_accumulation_steps=2), mesh["sp"])
        engine.module.gradient_checkpointing_enable({"use_reentrant": stage == 3})
        assert_same_step(train(kit, engine, mesh, 2), reference(kit, stock, steps=2, accumulation=2))

    run_ranks(rank, 4)


class Scaled(nn.Module):
    """A module around the parallel model, with a parameter of its own."""

    def __init__(self, model):
        super().__init__()
        self.inner, self.scale = model, nn.Parameter(torch.ones(2))

    def forward(self, **batch):
        output = self.inner(**batch)
        output.loss = output.loss * self.scale.mean()
        return output


@pytest.mark.parametrize(
    ("stage", "settings"),
    [*((stage, {"mesh_param": (1, 2)}) for stage in range(4)), (2, {"gradient_allreduce_op": "sum"})],
)
def test_an_engine_that_sums_over_the_group(kit, initialize, stage, settings):
    def rank():
        settings["gradient_clipping"] = 0  # clipping would hide a constant factor
        engine = initialize(Scaled(spcore.parallelize(example_model("llama"))), stage, **settings)
        assert_same_step(train(kit, engine, steps=2), reference(kit, Scaled(example_model("llama")), steps=2, clip=1e9))

    run_ranks(rank, 2)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_an_engine_over_the_data_dimension_alone(kit, initialize, stage):
    def rank():
        mesh = kit.mesh(2, 2)
        mpu = SimpleNamespace()
        for name, part in (("data", mesh["dp"]), ("model", mesh["sp"])):
            setattr(mpu, f"get_{name}_parallel_group", part.get_group)
            setattr(mpu, f"get_{name}_parallel_rank", part.get_local_rank)
            setattr(mpu, f"get_{name}_parallel_world_size", part.size)
        engine = initialize(spcore.parallelize(example_model("llama"), mesh["sp"]), stage, mpu=mpu)
        assert_same_step(train(kit, engine, mesh, 2), reference(kit, example_model("llama"), steps=2))

    run_ranks(rank, 4)


def test_a_lora_head_under_stage_three(kit, initialize):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules=["q_proj", "lm_head"], init_lora_weights=False)
    stock = peft.get_peft_model(example_model("llama"), config)

    def rank():
        mesh = kit.mesh(2, 2)
        engine = initialize(spcore.parallelize(copy.deepcopy(stock), mesh["sp"]), 3)
        assert_same_step(train(kit, engine, mesh, 3), reference(kit, stock, steps=3))

    run_ranks(rank, 4)


def test_tiled_mlps_under_stage_three(kit, initialize):
    """One data-parallel group has fewer tokens a rank than there are tiles."""

    def rank():
        mesh = kit.mesh(2, 2)
        engine = initialize(spcore.parallelize(example_model("llama"), mesh["sp"], tile_mlp=True), 3)
        assert_same_step(train(kit, engine, mesh, 4), reference(kit, example_model("llama"), steps=4))

    run_ranks(rank, 4, timeout=120)


def test_another_sequence_group_than_the_engines_is_refused(kit, initialize):
    def rank():
        engine = initialize(spcore.parallelize(example_model("llama")), 2, mesh_param=(2, 2))
        with pytest.raises(spcore.SpcoreError, match=r"engine\.seq_parallel_group"):
            kit.loss(engine)
        with pytest.raises(spcore.SpcoreError, match=r"engine\.seq_parallel_group"):
            spcore.parallelize(spcore.restore(engine))
        assert kit.loss(spcore.parallelize(engine, engine.seq_parallel_group)).isfinite()

    run_ranks(rank, 4)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_a_tower_that_one_group_skips_is_refused(kit, initialize, stage):
    stock = example_model("llava")

    def rank():
        engine = initialize(spcore.parallelize(stock, kit.mesh(2, 1)["sp"]), stage)
        text = torch.arange(3, 20)[None]
        batch = example_batch(stock) if dist.get_rank() else {"input_ids": text, "labels": text}
        with pytest.raises(spcore.RankMismatchError, match="FSDP2"):
            engine.backward(engine(**batch).loss)

    run_ranks(rank, 2, timeout=60)


def test_backward_passes_that_the_engine_does_not_start(kit, initialize):
    def rank():
        expected = kit.expected(example_model("llama"))
        engine = initialize(spcore.parallelize(example_model("llama")), 0)
        kit.check(copy.deepcopy(engine.module), expected)
        kit.check(engine.module, expected)

        engine = initialize(spcore.parallelize(example_model("llama")), 2, mesh_param=(1, 2), gradient_clipping=0)
        engine.backward = lambda loss: loss.backward()
        assert_same_step(train(kit, engine, steps=2), reference(kit, example_model("llama"), steps=2, clip=1e9))

    run_ranks(rank, 2)


def test_generation_before_training_under_stage_3(kit, initialize):
    def rank():
        engine = initialize(spcore.parallelize(example_model("llama")), 3)
        assert_same_step(kit.generate(engine.module), kit.generate(example_model("llama")))
        assert_same_step(train(kit, engine, steps=2), reference(kit, example_model("llama"), steps=2))

    run_ranks(rank, 2)


def test_deepspeeds_private_names(kit, initialize):
    """All exist, and only a call that bypasses the engine needs the one that is read from the engine."""

    def rank():
        engines = {stage: initialize(spcore.parallelize(example_model("llama")), stage) for stage in (2, 3)}
        samples = {f"ZeRO-{stage} parameter": next(engine.parameters()) for stage, engine in engines.items()}
        samples["DeepSpeedEngine"] = engine = engines[2]
        assert [name for owner, name in DEEPSPEED.members if not hasattr(samples[owner], name)] == []
        loss = kit.loss(engine.module)
        del engine._running_engine_backward
        with pytest.raises(spcore.SpcoreError, match=r"bypasses the engine, and deepspeed \d.*deepspeed>="):
            loss.backward()

    run_ranks(rank, 2, timeout=120)


def test_zero3_does_not_gather_the_decoders_output(kit, initialize, monkeypatch):
    def main():
        stock = example_model("llama")
        engine = initialize(spcore.parallelize(copy.deepcopy(stock)), 3)
        monkeypatch.setattr(Lazy, "whole", lambda lazy: pytest.fail(f"read a tensor of shape {lazy.shape}"))
        assert_same_step(train(kit, engine, steps=2), reference(kit, stock, steps=2))

    run_ranks(main, 2)
