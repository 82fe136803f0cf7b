"""Times a step of TRL's GRPO and DPO trainers with and without `share_prefixes`, and compares the trained weights.

    python tests/benchmarks/shared_trainers.py

The model is that of the other benchmarks, on 2 ranks. GRPO samples 8 answers to one prompt, and a step includes that.
DPO takes 2 prompts, and a step includes the reference model's pass.
"""

from __future__ import annotations

import argparse
import statistics
import tempfile
import time

import datasets
import numpy as np
import tokenizers
import torch
import transformers
from cases import CASES, DECODER
from spcore_train import SequenceParallelMixin
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer

from spcore.testing import run_ranks
from spcore.testing.comparison import relative_error


class GRPO(SequenceParallelMixin, GRPOTrainer):
    pass


class DPO(SequenceParallelMixin, DPOTrainer):
    pass


class Clock(transformers.TrainerCallback):
    def __init__(self, read):
        self.read = read
        self.times = []

    def on_step_end(self, *args, **kwargs):
        self.times.append(self.read())


def tokenizer():
    names = ["<pad>", "<s>", "</s>", *(f"w{number}" for number in range(3, DECODER["vocab_size"]))]
    vocabulary = {name: number for number, name in enumerate(names)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<s>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="</s>")


def texts(length, seed):
    words = np.random.default_rng(seed).integers(3, DECODER["vocab_size"], (16, length))
    return ["".join(f"w{word} " for word in text) for text in words]


def reward(completion_ids, **_):
    return [float(sum(ids) % 7) for ids in completion_ids]


def new_model():
    return CASES["dense"].model(torch.device("cpu"))


def make_trainer(name, options, share, folder):
    settings = dict(
        output_dir=folder, use_cpu=True, bf16=False, max_steps=options.steps + 1, gradient_checkpointing=False
    )
    settings |= dict(
        report_to=[], save_strategy="no", logging_strategy="no", disable_tqdm=True, ddp_find_unused_parameters=False
    )
    split = dict(sequence_parallel_size=2, sequence_parallel_options={"share_prefixes": share})
    columns = {"prompt": texts(options.prompt, seed=0)}
    if name == "GRPO":
        args = GRPOConfig(**settings, per_device_train_batch_size=8, max_completion_length=options.answer)
        trainer_class, own = GRPO, {"reward_funcs": reward}
    else:
        args = DPOConfig(**settings, per_device_train_batch_size=2, max_length=None)
        columns |= {"chosen": texts(options.answer, seed=1), "rejected": texts(options.answer, seed=2)}
        trainer_class, own = DPO, {"ref_model": new_model()}
    data = datasets.Dataset.from_dict(columns)
    return trainer_class(model=new_model(), args=args, train_dataset=data, processing_class=tokenizer(), **own, **split)


def train(name, options, share):
    """The median time of the steps after the first, and how the weights have changed."""
    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as folder:
        trainer = make_trainer(name, options, share, folder)
        trainer.optimizer_cls_and_kwargs = (torch.optim.SGD, {"lr": 0.05})  # Adam would magnify rounding
        clock = Clock(time.process_time if options.cpu_time else time.perf_counter)
        trainer.add_callback(clock)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    after, before = (torch.nn.utils.parameters_to_vector(each.parameters()) for each in (trainer.model, new_model()))
    return statistics.median(np.diff(clock.times)), (after - before).detach()


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--prompt", type=int, default=2048, help="tokens in a prompt")
    parser.add_argument("--answer", type=int, default=256, help="tokens in an answer")
    parser.add_argument("--steps", type=int, default=1, help="timed steps, after one that warms up")
    parser.add_argument("--cpu-time", action="store_true", help="count the first rank's CPU time, on a busy machine")
    options = parser.parse_args(arguments)
    print("| Trainer | Without | With `share_prefixes` | Gain | Error of the update |\n| --- | --- | --- | --- | --- |")
    errors = {}
    for name in ("GRPO", "DPO"):
        (slow, expected), (fast, actual) = (
            run_ranks(train, 2, name, options, share, timeout=1800)[0] for share in (False, True)
        )
        errors[name] = relative_error(actual, expected)
        print(f"| {name} | {slow:.2f} s | {fast:.2f} s | {slow / fast:.2f}x | {errors[name]:.1g} |")
    return errors


if __name__ == "__main__":
    main()
