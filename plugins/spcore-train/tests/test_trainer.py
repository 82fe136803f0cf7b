"""A sequence-parallel Trainer against the stock one with the same global batch."""

import os
import random
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist
from accelerate import ParallelismConfig
from accelerate.utils import gather_object
from spcore_train import SequenceParallelMixin
from stacks import STACKS, fsdp, prepare_deepspeed, whole_weights
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset
from transformers import Trainer, TrainerCallback, TrainingArguments

import spcore
from spcore.testing import example_model, run_ranks


class Split(SequenceParallelMixin, Trainer):
    pass


def samples(count):
    rng = np.random.default_rng(count)
    return [{"input_ids": rng.integers(3, 128, rng.choice([2, 5, 10, 16])).tolist()} for _ in range(count)]


def collate(rows):
    ids = torch.tensor([row["input_ids"] + [0] * (16 - len(row["input_ids"])) for row in rows])
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


class Stream(IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return iter(samples(self.count))


def build(settings, size, classes=(Trainer, Split), changes=None, **arguments):
    """`size` 0 is the stock trainer."""
    arguments = {"model": example_model("llama"), "train_dataset": samples(40), "data_collator": collate, **arguments}
    args = TrainingArguments(
        **settings(size or 1, **{"include_num_input_tokens_seen": "non_padding", **(changes or {})})
    )
    return classes[bool(size)](args=args, **arguments, **({"sequence_parallel_size": size} if size else {}))


def train(*args, resume=None, **kwargs):
    trainer = build(*args, **kwargs)
    trainer.train(resume_from_checkpoint=resume)
    return trainer.state.log_history, trainer.model.state_dict()


@pytest.mark.parametrize(
    ("sizes", "epochs"),
    [
        ((2,), 1),
        pytest.param((2,), 4, marks=pytest.mark.slow),
        pytest.param((1, 4), 1, marks=[pytest.mark.slow, pytest.mark.every_version]),
        pytest.param((1, 4), 4, marks=pytest.mark.full),
    ],
)
def test_training_is_the_same_in_every_layout(settings, assert_same_run, sizes, epochs):
    options = {"changes": {"num_train_epochs": epochs}}
    [expected] = run_ranks(lambda: train(settings, 0, **options), 1)
    assert expected[0][-1]["step"] == 5 * epochs
    for results in run_ranks(lambda: [train(settings, size, **options) for size in sizes], 4):
        for actual in results:
            assert_same_run(actual, expected)


@pytest.mark.slow
@pytest.mark.parametrize("stack", STACKS)
def test_sharded_weights(settings, assert_same_run, sharding, stack):
    if "zero" in stack:
        prepare_deepspeed()

    def main(size):
        changes = {"max_steps": 3, "eval_strategy": "steps", "eval_steps": 2, **STACKS[stack]}
        trainer = build(settings, size, changes=changes, model=model, eval_dataset=samples(7))
        trainer.train()
        assert trainer.is_deepspeed_enabled if "zero" in stack else trainer.is_fsdp_enabled
        return trainer.state.log_history, whole_weights(model)

    model = example_model("llama")
    expected = run_ranks(main, 2, 0)[0]
    for actual in run_ranks(main, 4, 2):
        assert_same_run(actual, expected)


class Shuffling(Split):
    def compute_loss(self, model, inputs, *args, **kwargs):
        inputs = {name: value.roll(dist.get_rank(), 0) for name, value in inputs.items()}
        return super().compute_loss(model, inputs, *args, **kwargs)


def test_batches_are_compared_under_fsdp(settings, sharding):
    def main():
        trainer = build(settings, 2, classes=(None, Shuffling), changes=fsdp())
        assert trainer.is_fsdp_enabled
        with pytest.raises(spcore.RankMismatchError, match="different batches: input_ids"):
            trainer.train()

    run_ranks(main, 2, timeout=90)


@pytest.mark.slow
@pytest.mark.every_version
@pytest.mark.parametrize("fails_in", ["forward", "backward"])
def test_auto_find_batch_size(settings, assert_same_run, fails_in):
    def out_of_memory(*args):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    def main(size):
        model, rows = example_model("llama"), []

        def fail_on_large_batches(layer, args, output):
            if rows[-1] > 2:
                out_of_memory() if fails_in == "forward" else output.register_hook(out_of_memory)

        model.model.embed_tokens.register_forward_hook(lambda module, args, output: rows.append(len(output)))
        model.model.layers[0].register_forward_hook(fail_on_large_batches)
        result = train(settings, size, model=model, changes={"max_steps": 3, "auto_find_batch_size": True})
        assert rows[0] == 4 and rows[-1] == 2
        return result

    [expected] = run_ranks(main, 1, 0)
    for actual in run_ranks(main, 3, 3, timeout=90):
        assert_same_run(actual, expected)


class Weighted(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss, output = super().compute_loss(model, inputs, True, num_items_in_batch)
        return loss + output.logits.square().mean() / 10


class SplitWeighted(SequenceParallelMixin, Weighted):
    pass


def test_a_second_trainer_leaves_the_first_its_logits(settings):
    def main():
        first = build(settings, 2, classes=(None, SplitWeighted), changes={"max_steps": 1})
        build(settings, 2, model=first.model).evaluate(samples(2))
        return first.train().global_step

    assert run_ranks(main, 2) == [1, 1]


def squares(output, labels, num_items_in_batch):
    return (output.logits.square().mean(-1) * (labels > 0)).sum() / num_items_in_batch


@pytest.mark.slow
def test_other_losses_and_datasets(settings, assert_same_run):
    short = {"max_steps": 3}
    variants = [
        lambda: {"changes": {**short, "label_smoothing_factor": 0.1}},
        lambda: {"changes": {**short, "average_tokens_across_devices": False}},
        lambda: {"changes": {**short, "gradient_checkpointing": True}, "train_dataset": Stream(40)},
        lambda: {"changes": short, "compute_loss_func": squares},
        lambda: {"changes": short, "classes": (Weighted, SplitWeighted)},
        lambda: {"changes": short, "model": None, "model_init": lambda: example_model("llama")},
        lambda: {"changes": short, "model": example_model("mixtral", output_router_logits=True)},
    ]
    expected = run_ranks(lambda: [train(settings, 0, **variant()) for variant in variants], 2)[0]
    for results in run_ranks(lambda: [train(settings, 2, **variant()) for variant in variants], 4):
        for actual, reference in zip(results, expected, strict=True):
            assert_same_run(actual, reference)


def test_random_collators_and_unseeded_new_weights(settings):
    def main():
        model, rng = example_model("llama"), random.Random(dist.get_rank())
        model.lm_head.weight.data += dist.get_rank()

        def cropped(rows):
            length = rng.randint(4, 16)
            return {name: value[:, :length] for name, value in collate(rows).items()}

        changes = {"max_steps": 2, "eval_strategy": "steps", "eval_steps": 2, "dataloader_num_workers": 1}
        history, _ = train(settings, 2, changes=changes, model=model, data_collator=cropped, eval_dataset=samples(3))
        return [entry.get("loss", entry.get("eval_loss")) for entry in history[:3]]

    first, second = run_ranks(main, 2)
    assert first == second and all(loss > 0 for loss in first)


def test_evaluate_and_predict_see_each_sample_once_in_order(settings):
    def main(size):
        seen, trainer = [], build(settings, size)
        trainer.model.register_forward_hook(lambda module, args, output: seen.append(output.logits is None))
        loss, dropped = trainer.evaluate(samples(7))["eval_loss"], all(seen)
        outputs = [trainer.predict(data) for data in (samples(7), *([Stream(7), Stream(5)] if size else []))]
        return loss, dropped, [(output.predictions, output.label_ids) for output in outputs]

    expected_loss, _, _ = run_ranks(main, 2, 0)[0]
    for loss, dropped, outputs in run_ranks(main, 4, 2):
        assert loss == pytest.approx(expected_loss, rel=1e-5) and dropped
        for (logits, labels), count in zip(outputs, (7, 7, 5), strict=True):
            batch = collate(samples(count))
            np.testing.assert_array_equal(labels, batch["labels"])
            np.testing.assert_allclose(logits, example_model("llama")(**batch).logits.detach(), atol=1e-4)


@pytest.mark.slow
def test_a_killed_run_ends_with_an_error_and_resumes_at_another_size(settings, assert_same_run, tmp_path):
    changes = {"max_steps": 8, "save_strategy": "steps", "save_steps": 3, "output_dir": str(tmp_path / "killed")}

    class Kill(TrainerCallback):
        def on_step_begin(self, args, state, control, model, **kwargs):
            if state.global_step == 4 and dist.get_rank() == 1:
                model.model.layers[1].register_forward_pre_hook(lambda *_: os.kill(os.getpid(), signal.SIGKILL))

    def survive():
        # The launcher would end the survivor as soon as a rank died, so the victim is a child of its rank.
        dist.destroy_process_group()
        rank = int(os.environ["RANK"])
        if rank == 1 and (child := os.fork()):
            return os.waitpid(child, 0)[1]
        dist.init_process_group("gloo", init_method=f"file://{tmp_path / 'store'}", rank=rank, world_size=2)
        started = time.monotonic()
        with pytest.raises(RuntimeError):
            train(settings, 2, changes=changes, callbacks=[Kill()])
        return time.monotonic() - started

    waited, status = run_ranks(survive, 2)
    assert status == signal.SIGKILL and waited < 120
    [expected] = run_ranks(lambda: train(settings, 0, changes={"max_steps": 8}), 1)
    checkpoint = str(tmp_path / "killed/checkpoint-3")
    for ranks, size in ((2, 2), (3, 3), (4, 2)):
        history, weights = run_ranks(
            lambda size=size: train(settings, size, changes={"max_steps": 8}, resume=checkpoint), ranks
        )[0]
        assert_same_run((history[:-1], weights), (expected[0][:-1], expected[1]))


@pytest.mark.slow
def test_a_saved_model_loads_without_spcore(settings, tmp_path):
    def main():
        trainer = build(settings, 2, changes={"max_steps": 2})
        trainer.train()
        trainer.save_model(tmp_path / "saved")
        return trainer.model.eval()(torch.arange(3, 12)[None]).logits.detach()

    torch.save(run_ranks(main, 2)[0], tmp_path / "logits.pt")
    script = (
        "import sys; sys.modules.update(spcore=None, spcore_train=None); import torch, transformers;"
        "model = transformers.AutoModelForCausalLM.from_pretrained('saved');"
        "logits = model(torch.arange(3, 12)[None]).logits;"
        "torch.testing.assert_close(logits, torch.load('logits.pt'), atol=1e-4, rtol=0)"
    )
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path, timeout=120).returncode == 0


class LoaderByRank(Split):
    def get_train_dataloader(self):
        return DataLoader(self.train_dataset, sampler=DistributedSampler(self.train_dataset), collate_fn=collate)


class SamplerByRank(Split):
    def _get_train_sampler(self, dataset):
        return DistributedSampler(dataset)

    _get_eval_sampler = _get_train_sampler


def test_outside_a_step_the_accelerators_counts_agree_with_each_other(settings):
    def main():
        accelerator = build(settings, 2).accelerator
        with accelerator.split_between_processes([0, 1, 2, 3]) as share:
            gathered = gather_object(share)
        return accelerator.reduce(torch.tensor(10.0), "sum").item() / accelerator.num_processes, gathered

    assert run_ranks(main, 2) == [(10, [0, 1, 2, 3])] * 2


def test_refusals(settings):
    def main():
        for name in ("cp_size", "sp_size"):
            config = ParallelismConfig()
            setattr(config, name, 2)
            with pytest.raises(spcore.SpcoreError, match=f"{name} is 2.*sequence_parallel_size"):
                build(settings, 2, changes={"parallelism_config": config})
        loader, sampler = (build(settings, 2, classes=(None, cls)) for cls in (LoaderByRank, SamplerByRank))
        for run in (loader.train, sampler.train, lambda: sampler.evaluate(samples(4))):
            with pytest.raises(spcore.SpcoreError, match="makes 2 shares, and 1 groups"):
                run()
        with pytest.raises(spcore.SpcoreError, match=r"Choose from \[1, 2\]"):
            Split(example_model("llama"), TrainingArguments(**settings(2)), sequence_parallel_size=3)

    run_ranks(main, 2)


def test_a_checkpoint_with_a_file_of_generators_for_each_rank_gives_each_group_its_own(settings, tmp_path):
    """Version 0.1.0 saved them so."""

    def main():
        trainer = build(settings, 2)
        random.seed(dist.get_rank() // 2)
        Trainer._save_rng_state(trainer, tmp_path)
        expected = random.random()
        dist.barrier()
        trainer._load_rng_state(tmp_path)
        return random.random() == expected

    assert all(run_ranks(main, 4)) and len(list(tmp_path.glob("rng_state_*"))) == 4
