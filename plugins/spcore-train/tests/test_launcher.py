"""Unchanged scripts under `-m spcore_train`, against the same scripts on one rank a group."""

import json
import runpy
import sys

import pytest
import torch
from safetensors.torch import load_file
from spcore_train import launcher
from stacks import STACKS, prepare_deepspeed
from trl_runs import assert_same_history, classes, save_models, texts

from spcore import SpcoreError
from spcore.testing import run_ranks

ACCELERATE_SCRIPT = """
import sys
import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from spcore.testing import example_model

class Mine(Accelerator):
    pass

accelerator = Mine(cpu=True)
set_seed(0, device_specific=True)
model = example_model("llama")
optimizer = torch.optim.SGD(model.parameters(), lr=0.1 * accelerator.num_processes)
model, optimizer = accelerator.prepare(model, optimizer)
for _ in range(2):
    ids = torch.randint(3, 128, (2, 12))
    accelerator.backward(model(ids, labels=ids).loss)
    optimizer.step()
    optimizer.zero_grad()
accelerator.save_model(model, sys.argv[1])
sys.exit(0)
"""

# It shards its data and scales its loss by what the arguments say, and samples on the main process alone.
TRAINER_SCRIPT = """
import json, sys
import torch
from transformers import Trainer, TrainingArguments
from spcore.testing import example_model

class Mine(Trainer):
    def get_train_dataloader(self):
        return torch.utils.data.DataLoader(self.train_dataset[args.process_index :: args.world_size], batch_size=2)

    def compute_loss(self, model, inputs, *more, **options):
        return super().compute_loss(model, inputs, *more, **options) / self.args.world_size

settings = dict(use_cpu=True, max_steps=3, save_steps=2, logging_steps=1, report_to=[])
args = TrainingArguments(sys.argv[1], **{**settings, **json.loads(sys.argv[2])})
with args.main_process_first():
    rows = torch.randint(3, 128, (16, 12), generator=torch.Generator().manual_seed(args.world_size))
trainer = Mine(example_model("llama"), args, train_dataset=[{"input_ids": row, "labels": row} for row in rows])
assert trainer.is_world_process_zero() == args.should_save == (torch.distributed.get_rank() == 0)
tokens = []
mlp = trainer.model.model.layers[0].mlp
mlp.register_forward_pre_hook(lambda mlp, given: tokens.append(given[0].shape[:-1].numel()))
trainer.optimizer_cls_and_kwargs = (torch.optim.SGD, {"lr": 0.1, "momentum": 0.5})
trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
assert max(tokens) == 24 * args.world_size // torch.distributed.get_world_size()
trainer.save_model()
if trainer.is_world_process_zero() and not args.fsdp:
    model = trainer.model.eval()
    text = model.generate(rows[:1], max_new_tokens=3)
    assert torch.equal(model(text, labels=text).logits[0, 11:-1].argmax(-1), text[0, 12:])
trainer.accelerator.wait_for_everyone()
"""


def launch(size, *command):
    """On a rank. `size` 0 runs the command as Python would."""
    command = [str(each) for each in command]
    if size:
        sys.argv = ["spcore_train", "--sequence-parallel-size", str(size), *command]
        launcher.main()
        return
    is_module = command[0] == "-m"
    sys.argv = command[is_module:]
    try:
        (runpy.run_module if is_module else runpy.run_path)(sys.argv[0], run_name="__main__")
    except SystemExit as end:
        assert not end.code


def assert_same_weights(folder):
    stock, split = (load_file(folder / name / "model.safetensors") for name in ("stock", "split"))
    torch.testing.assert_close(split, stock, rtol=1e-4, atol=1e-5)


def test_an_accelerate_script(tmp_path, capfd):
    (tmp_path / "train.py").write_text(ACCELERATE_SCRIPT)
    run_ranks(launch, 2, 0, tmp_path / "train.py", tmp_path / "stock")
    run_ranks(launch, 4, 2, tmp_path / "train.py", tmp_path / "split")
    assert_same_weights(tmp_path)
    assert capfd.readouterr().err.count("Split the model, LlamaForCausalLM, over each group of 2 ranks (2 in all)") == 1


@pytest.mark.parametrize(
    "stack",
    [
        pytest.param("ddp", marks=pytest.mark.slow),
        pytest.param("fsdp", marks=pytest.mark.slow),
        pytest.param("zero2", marks=pytest.mark.full),
    ],
)
def test_a_trainer_script(request, tmp_path, stack):
    if stack != "ddp":
        request.getfixturevalue("sharding")
    if stack == "zero2":
        prepare_deepspeed()
    (tmp_path / "train.py").write_text(TRAINER_SCRIPT)
    changes = json.dumps(STACKS.get(stack, {}))
    run_ranks(launch, 2, 0, tmp_path / "train.py", tmp_path / "stock", changes)
    run_ranks(launch, 4, 2, tmp_path / "train.py", tmp_path / "first", changes)
    resumed = json.dumps({**STACKS.get(stack, {}), "resume_from_checkpoint": str(tmp_path / "first/checkpoint-2")})
    run_ranks(launch, 4, 2, tmp_path / "train.py", tmp_path / "split", resumed)
    assert_same_weights(tmp_path)


@pytest.mark.slow
def test_trls_own_script_with_a_config(tmp_path):
    save_models(tmp_path)
    classes("GRPO")
    (tmp_path / "data").mkdir()
    (tmp_path / "data/train.jsonl").write_text("".join(json.dumps({"prompt": text}) + "\n" for text in texts(1)))
    config = {
        "model_name_or_path": str(tmp_path / "policy"),
        "reward_model_name_or_path": str(tmp_path / "scorer"),
        "dataset_name": str(tmp_path / "data"),
        "dtype": "float32",
        "use_cpu": True,
        "bf16": False,
        "per_device_train_batch_size": 2,
        "generation_batch_size": 4,  # too small for 4 ranks, were they counted
        "num_generations": 4,
        "max_completion_length": 4,
        "optim": "sgd",
        "learning_rate": 0.1,
        "max_steps": 2,
        "logging_steps": 1,
        "report_to": "none",
    }
    (tmp_path / "grpo.yaml").write_text(json.dumps(config))
    command = ["-m", "trl.scripts.grpo", "--config", tmp_path / "grpo.yaml", "--output_dir"]
    run_ranks(launch, 2, 0, *command, tmp_path / "stock", timeout=120)
    run_ranks(launch, 4, 2, *command, tmp_path / "split", timeout=120)
    assert_same_weights(tmp_path)
    stock, split = ((tmp_path / name / "checkpoint-2/trainer_state.json").read_text() for name in ("stock", "split"))
    assert_same_history(json.loads(split)["log_history"], json.loads(stock)["log_history"])


def test_failures(tmp_path, capfd):
    (tmp_path / "idle.py").write_text("import sys; sys.exit(int(sys.argv[1]))")
    (tmp_path / "other.py").write_text("import spcore_train; spcore_train.Accelerator(sequence_parallel_size=4)")

    def main():
        with pytest.raises(SystemExit, match="no model was split"):
            launch(2, tmp_path / "idle.py", 0)
        with pytest.raises(SystemExit, match=r"^3$"):
            launch(2, tmp_path / "idle.py", 3)
        with pytest.raises(SpcoreError, match="sequence_parallel_size=4, and the launcher for 2"):
            launch(2, tmp_path / "other.py")
        bad_options = [
            (2, "--sequence-parallel-options", text, "-m", "json")
            for text in ("[]", '{"tile": 1}', '{"tile_mlp": "no"}')
        ]
        for command in ((3, "idle.py"), (2, "absent.py"), *bad_options):
            with pytest.raises(SystemExit, match=r"^2$"):
                launch(*command)

    run_ranks(main, 2)
    errors = capfd.readouterr().err
    assert all(
        text in errors
        for text in (
            "does not divide the 2 ranks",
            "no script absent.py",
            "a JSON object",
            "no option tile;",
            "true or false",
        )
    )
