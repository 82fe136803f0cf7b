"""Trainers whose model has expert or tensor parallelism, against the stock trainer with the whole model."""

import runpy
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint.state_dict
import transformers
from safetensors.torch import load_file
from spcore_train import Accelerator, SequenceParallelMixin, launcher, request
from spcore_train.groups import Groups
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments
from trl_runs import Run, assert_same_history, classes, save_models

import spcore
from spcore.testing import example_model, run_ranks

pytest.importorskip("transformers.distributed.expert_parallel")

slow, full = pytest.mark.slow, pytest.mark.full
ONCE = {"num_train_epochs": 1, "max_grad_norm": 1.0}
TOKENS = torch.randint(3, 128, (24, 16), generator=torch.Generator().manual_seed(0))
# Each row has another number of targets.
ROWS = [{"input_ids": row, "labels": row.masked_fill(torch.arange(16) < i % 13, -100)} for i, row in enumerate(TOKENS)]


class Split(SequenceParallelMixin, Trainer):
    pass


@pytest.fixture
def load(tmp_path):
    example_model("qwen3_moe").save_pretrained(tmp_path / "tiny")
    whole = partial(AutoModelForCausalLM.from_pretrained, tmp_path / "tiny")
    whole()  # its imports, once for all ranks
    return lambda **sizes: whole(distributed_config=transformers.DistributedConfig(**sizes) if sizes else None)


def train(trainer, file="model.safetensors"):
    """The log, and the weights as they were saved."""
    trainer.args.per_device_eval_batch_size = trainer.args.per_device_train_batch_size  # one global batch size
    trainer.train()
    trainer.evaluate(ROWS[:8])
    folder = Path(trainer.args.output_dir) / "saved"
    trainer.save_model(folder)
    dist.barrier()
    return trainer.state.log_history, load_file(folder / file)


@pytest.mark.parametrize(
    ("size", "sizes"),
    [
        pytest.param(2, {"fsdp_size": 4, "ep_size": 4}, id="experts over two groups", marks=slow),
        pytest.param(2, {"fsdp_size": 2, "tp_size": 2, "ep_size": 4}, id="experts and tensor", marks=slow),
        pytest.param(4, {"fsdp_size": 4, "ep_size": 2}, id="experts over half a group", marks=full),
        pytest.param(1, {"fsdp_size": 2, "tp_size": 2}, id="tensor alone", marks=full),
    ],
)
def test_training_clipping_and_saving(settings, assert_same_run, load, size, sizes):
    [expected] = run_ranks(lambda: train(Trainer(load(), TrainingArguments(**settings(1, **ONCE)), None, ROWS)), 1)
    assert min(entry["grad_norm"] for entry in expected[0][:3]) > ONCE["max_grad_norm"]

    def rank():
        args = TrainingArguments(**settings(size * sizes.get("tp_size", 1), **ONCE, gradient_checkpointing=True))
        return train(Split(load(**sizes), args, None, ROWS, sequence_parallel_size=size))

    for actual in run_ranks(rank, 4, timeout=120):
        assert_same_run(actual, expected)


@full
@pytest.mark.parametrize("size", [1, 2])
def test_adapters_along_the_tensor_axis(settings, assert_same_run, load, tmp_path, size):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "o_proj"], init_lora_weights=False)
    peft.get_peft_model(load(), config).save_pretrained(tmp_path / "adapter")

    def run(trainer_class, group_size, model, **options):
        model = peft.PeftModel.from_pretrained(model, tmp_path / "adapter", is_trainable=True)
        args = TrainingArguments(**settings(group_size, **ONCE))
        return train(trainer_class(model, args, None, ROWS, **options), "adapter_model.safetensors")

    [expected] = run_ranks(lambda: run(Trainer, 1, load()), 1)
    sizes = {"fsdp_size": 2, "tp_size": 2}
    for actual in run_ranks(lambda: run(Split, 2 * size, load(**sizes), sequence_parallel_size=size), 4, timeout=120):
        assert_same_run(actual, expected)


SCRIPT = """
import sys, torch
from transformers import AutoModelForCausalLM, DistributedConfig, Trainer, TrainingArguments

ranks = torch.distributed.get_world_size()
sizes = DistributedConfig(fsdp_size=ranks, ep_size=ranks)
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], distributed_config=sizes)
args = TrainingArguments(sys.argv[2], use_cpu=True, optim="sgd", learning_rate=0.1, save_strategy="no", report_to=[])
rows = torch.randint(3, 128, (16, 12), generator=torch.Generator().manual_seed(0))
trainer = Trainer(model, args, train_dataset=[{"input_ids": row, "labels": row} for row in rows])
trainer.train()
trainer.save_model()
"""


@full
def test_the_launcher(load, tmp_path):
    def launch(output, *options):
        sys.argv = [*options, str(tmp_path / "train.py"), str(tmp_path / "tiny"), str(tmp_path / output)]
        launcher.main() if options else runpy.run_path(sys.argv[0])

    (tmp_path / "train.py").write_text(SCRIPT)
    run_ranks(launch, 2, "stock", timeout=120)
    run_ranks(launch, 4, "split", "spcore_train", "--sequence-parallel-size", "2", timeout=120)
    split, stock = (load_file(tmp_path / name / "model.safetensors") for name in ("split", "stock"))
    torch.testing.assert_close(split, stock, rtol=1e-4, atol=1e-5)


class ShardedRun(Run):
    """On four ranks, the policy is loaded with these `sizes`."""

    sizes: dict

    def load(self, name):
        if name != "policy" or dist.get_world_size() < 4:
            return super().load(name)
        config = transformers.DistributedConfig(**self.sizes)
        return AutoModelForCausalLM.from_pretrained(self.folder / name, distributed_config=config)


@full
@pytest.mark.parametrize("name", ["SFT", "DPO", "GRPO", "Distillation", "GKD"])
@pytest.mark.parametrize(
    "sizes", [{"fsdp_size": 4, "ep_size": 4}, {"fsdp_size": 2, "tp_size": 2, "ep_size": 2}], ids=["experts", "both"]
)
def test_trl(tmp_path, name, sizes):
    save_models(tmp_path, "qwen3_moe")
    classes(name)
    run = ShardedRun(tmp_path, name)
    run.sizes = sizes
    groups = sizes["fsdp_size"] // 2
    expected = run_ranks(run, groups, 0, timeout=200)
    for rank, actual in enumerate(run_ranks(run, 4, 2, timeout=200)):
        reference = expected[rank * groups // 4]
        assert actual.rollouts == reference.rollouts
        assert_same_history(actual.history, reference.history)
        torch.testing.assert_close(actual.weights, reference.weights, rtol=1e-4, atol=1e-5)


def test_refusals(settings, load):
    def rank():
        model, args = load(tp_size=2), TrainingArguments(**settings(2))
        with pytest.raises(spcore.SpcoreError, match="times the model's tp_size"):
            Split(model, args, sequence_parallel_size=2)
        with pytest.raises(spcore.SpcoreError, match="Load the model first"):
            Split(args=args, model_init=lambda: model, sequence_parallel_size=2)
        with pytest.raises(spcore.SpcoreError, match="cannot prepare"):
            Accelerator(cpu=True, sequence_parallel_size=2).prepare(load(fsdp_size=2, ep_size=2))
        request.launched = request.Request(Groups(2), {})
        with pytest.raises(spcore.SpcoreError, match="without `-m spcore_train`"):
            Split(model, args)

    run_ranks(rank, 2, timeout=60)
