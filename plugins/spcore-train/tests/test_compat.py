"""The private names that spcore-train uses exist, and a missing one stops only what needs it."""

from types import MethodType

import pytest
import torch
from accelerate import Accelerator
from spcore_train import SequenceParallelMixin, compat
from transformers import Trainer, TrainingArguments
from trl import DPOTrainer

from spcore import SpcoreError
from spcore.testing import example_model, run_ranks


class SplitTrainer(SequenceParallelMixin, Trainer):
    pass


def test_the_names_exist():
    def rank():
        accelerator = Accelerator(cpu=True)
        loader = torch.utils.data.DataLoader(range(4))
        assert not compat.is_prepared(loader) and compat.is_prepared(accelerator.prepare(loader))
        compat.register_loader(accelerator, loader)
        del accelerator._dataloaders
        with pytest.raises(SpcoreError, match=r"_dataloaders`.*accelerate \d.*accelerate>="):
            compat.register_loader(accelerator, loader)

    assert hasattr(Trainer, "_wrap_model") and hasattr(DPOTrainer, "_precompute_ref_logps")
    run_ranks(rank, 2)


def test_missing_methods_of_the_trainer(settings):
    def rank():
        del Trainer._wrap_model
        args = TrainingArguments(**settings(2))
        SplitTrainer(example_model("llama"), args, sequence_parallel_size=2)
        with pytest.raises(SpcoreError, match=r"_wrap_model` for model_init.*transformers \d.*transformers>="):
            SplitTrainer(args=args, model_init=lambda: example_model("llama"), sequence_parallel_size=2)
        args.precompute_ref_log_probs = True
        with pytest.raises(SpcoreError, match=r"_precompute_ref_logps`.*trl \d.*trl>="):
            SplitTrainer(example_model("llama"), args, sequence_parallel_size=2)

    run_ranks(rank, 2)


def test_a_fused_head_whose_settings_have_moved_is_refused():
    model, home = example_model("llama"), {"__name__": "trl.trainer.utils"}
    assert compat.find_fused_head(model) is None
    exec("def forward(self, fused_lm_head=False): pass", home)
    model.forward = MethodType(home["forward"], model)
    with pytest.raises(SpcoreError, match=r"`outputs` for splitting TRL's fused head.*trl>="):
        compat.find_fused_head(model)
