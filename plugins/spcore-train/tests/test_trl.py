"""TRL's trainers with the mixin against the stock ones with the same global batch."""

import datasets
import numpy as np
import peft
import pytest
import tokenizers
import torch
import torch.distributed as dist
from spcore_train import SequenceParallelMixin
from transformers import PreTrainedTokenizerFast
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from spcore.testing import example_model, run_ranks


class SplitSFT(SequenceParallelMixin, SFTTrainer):
    pass


class SplitDPO(SequenceParallelMixin, DPOTrainer):
    pass


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(128)}, unk_token="w1"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", bos_token="w1", eos_token="w2")


def texts(seed, count=48):
    rng = np.random.default_rng(seed)
    return ["".join(f"w{word} " for word in rng.integers(3, 128, rng.integers(2, 12))) for _ in range(count)]


def run(trainer):
    """The history and weights, and how many tokens this rank's head was given."""
    rows = []
    trainer.model.get_output_embeddings().register_forward_pre_hook(
        lambda head, args: rows.append(args[0].shape[:-1].numel())
    )
    trainer.train()
    return trainer.state.log_history, trainer.model.state_dict(), rows


def lora():
    torch.manual_seed(dist.get_rank())  # the first rank's adapters count
    return peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj", "down_proj"], init_lora_weights=False)


SHORT = {"max_steps": 2, "eval_strategy": "steps", "eval_steps": 2}


def sft(settings, size, changes, adapter=False, model_type="llama"):
    data = datasets.Dataset.from_dict({"text": texts(0)})
    trainer = (SplitSFT if size else SFTTrainer)(
        model=example_model(model_type),
        args=SFTConfig(**settings(size or 1, **SHORT, pad_to_multiple_of=None, **changes)),
        train_dataset=data,
        eval_dataset=data.select(range(7)),
        processing_class=tokenizer(),
        peft_config=lora() if adapter else None,
        **({"sequence_parallel_size": size} if size else {}),
    )
    return run(trainer)


def dpo(settings, size, changes, adapter=False):
    data = datasets.Dataset.from_dict({"prompt": texts(1), "chosen": texts(2), "rejected": texts(3)})
    folder = settings(size or 1)["output_dir"] + f"-data{dist.get_world_size()}"
    if dist.get_rank() == 0:
        data.save_to_disk(folder)
    dist.barrier()
    data = datasets.load_from_disk(folder)
    trainer = (SplitDPO if size else DPOTrainer)(
        model=example_model("llama"),
        ref_model=None if adapter else example_model("llama", seed=1),
        args=DPOConfig(**settings(size or 1, **SHORT, **changes)),
        train_dataset=data,
        eval_dataset=data.select(range(7)),
        processing_class=tokenizer(),
        peft_config=lora() if adapter else None,
        **({"sequence_parallel_size": size} if size else {}),
    )
    return run(trainer)


def test_one_model_serves_a_second_trainer(settings):
    def main():
        model, data = example_model("llama"), datasets.Dataset.from_dict({"text": texts(0, 4)})
        args = SFTConfig(**settings(2, pad_to_multiple_of=None))
        options = {"train_dataset": data, "eval_dataset": data, "processing_class": tokenizer()}
        return [SplitSFT(model, args, **options, sequence_parallel_size=2).evaluate()["eval_loss"] for _ in range(2)]

    first, second = run_ranks(main, 2)[0]
    assert first == second > 0


slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("trainer", "changes", "options"),
    [
        (sft, {"packing": True, "max_length": 24}, {}),
        pytest.param(dpo, {}, {}, marks=[slow, pytest.mark.every_version]),
        pytest.param(sft, {"padding_free": True, "max_length": None}, {"adapter": True}, marks=slow),
        pytest.param(sft, {}, {"model_type": "mixtral"}, marks=slow),
        pytest.param(sft, {"loss_type": "dft"}, {"model_type": "gemma3_text"}, marks=slow),
        pytest.param(dpo, {}, {"adapter": True}, marks=slow),
        pytest.param(dpo, {"precompute_ref_log_probs": True}, {}, marks=slow),
    ],
)
def test_same_metrics_and_weights(settings, assert_same_run, trainer, changes, options):
    expected = run_ranks(lambda: trainer(settings, 0, changes, **options), 2)[0]
    for actual in run_ranks(lambda: trainer(settings, 2, changes, **options), 4):
        assert_same_run(actual, expected)
        assert 0 < max(actual[2]) <= 16  # the head ran on tiles of this rank's tokens
