"""What is refused in TRL, the sizes in its configs, and the memory of its losses."""

import re
from pathlib import Path

import pytest
import torch
import trl
from spcore_train import SequenceParallelMixin
from spcore_train.trl_support.trainers import SUPPORTED
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from trl.trainer import distillation_trainer, grpo_trainer
from trl_runs import Run, classes, save_models

from spcore import SpcoreError
from spcore.testing import example_model, run_ranks


def shipped_trainers():
    """The names of all the trainers in TRL's source."""
    source = "".join(path.read_text() for path in Path(trl.__file__).parent.rglob("*.py"))
    return set(re.findall(r"^class ([A-Z]\w*Trainer)\(", source, re.MULTILINE))


def test_every_trainer_is_supported_or_refused_and_the_docs_say_which():
    shipped = shipped_trainers()
    assert set(SUPPORTED) <= shipped
    for name in shipped - set(SUPPORTED):
        stock = type(name, (), {"__module__": "trl.experimental"})
        with pytest.raises(SpcoreError, match=f"{name} is not known to train exactly.*GRPOTrainer"):
            type("Mine", (SequenceParallelMixin, stock), {})(sequence_parallel_size=2)
    page = (Path(__file__).parents[3] / "docs/using/trainer.md").read_text()
    assert {name for name in shipped if f"`{name}`" not in page} == set()


def test_refusals(tmp_path):
    save_models(tmp_path)
    classes("GRPO")

    def main():
        def build(name="GRPO", **config):
            return Run(tmp_path, name, config).trainer(2)

        with pytest.raises(SpcoreError, match=r'Colocated.*vllm_mode="server"'):
            build(use_vllm=True, vllm_mode="colocate")
        with pytest.raises(SpcoreError, match="Continuous batching"):
            build(use_transformers_continuous_batching=True)
        with pytest.raises(SpcoreError, match="generation_batch_size is 2 over 1 groups of 2"):
            build(gradient_accumulation_steps=1)
        with pytest.raises(SpcoreError, match="evaluation's batch size is 2"):
            build(per_device_eval_batch_size=2)

        del distillation_trainer._chunked_divergence_loss
        with pytest.raises(SpcoreError, match=r"_chunked_divergence_loss`.*trl>="):
            build("Distillation")
        grpo_trainer.add_fused_lm_head = lambda *args, **kwargs: None
        with pytest.raises(SpcoreError, match=r"add_fused_lm_head`.*trl>="):
            build()
        del trl.GRPOTrainer._tool_call_loop
        with pytest.raises(SpcoreError, match=r"_tool_call_loop`.*trl>="):
            build()

    run_ranks(main, 2, timeout=90)


def test_the_size_that_was_given_is_kept(tmp_path):
    save_models(tmp_path)
    classes("RLOO")

    def main():
        sizes = []
        # The first two give the same config on two ranks.
        for given in ({}, {"generation_batch_size": 8}, {"steps_per_generation": 6}):
            run = Run(tmp_path, "RLOO", {**given, "eval_strategy": "no"})
            first = run.trainer(2)
            args, data, words = first.args, first.train_dataset, first.processing_class
            # A second trainer takes them as they are.
            type(first)(run.load("policy"), run.reward, args, data, processing_class=words, sequence_parallel_size=2)
            sizes.append((args.generation_batch_size, args.steps_per_generation))
        return sizes

    assert run_ranks(main, 2, timeout=90)[0] == [(4, 2), (8, 4), (12, 6)]


class Logits(TorchDispatchMode):
    """Counts the tokens in each tensor whose last dimension is the vocabulary."""

    def __init__(self, vocabulary, hidden):
        super().__init__()
        self.vocabulary, self.hidden, self.tokens = vocabulary, hidden, []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        output = function(*args, **(kwargs or {}))
        for tensor in tree_leaves(output):
            is_plain = type(tensor) is torch.Tensor and tensor.ndim > 1
            if is_plain and tensor.shape[-1] == self.vocabulary and tensor.shape[-2] != self.hidden:
                self.tokens.append(tensor.shape[:-1].numel())
        return output


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["GKD", *(pytest.param(name, marks=pytest.mark.full) for name in ("GRPO", "Distillation"))]
)
def test_no_rank_holds_the_logits_of_a_batch(tmp_path, name):
    for folder in ("policy", "teacher"):
        model = example_model("llama", vocab_size=131)
        model.save_pretrained(tmp_path / folder)
    config = {"max_steps": 1, "eval_strategy": "no", **({"lmbda": 0.0} if name == "GKD" else {})}
    run = Run(tmp_path, name, config)

    def main(size):
        with Logits(131, model.config.hidden_size) as seen:
            run(size)
        return max(seen.tokens)

    classes(name)
    [whole] = run_ranks(main, 1, 0)
    assert max(run_ranks(main, 2, 2)) <= 0.6 * whole
