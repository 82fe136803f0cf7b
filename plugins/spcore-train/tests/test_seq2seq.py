"""A sequence-parallel `Seq2SeqTrainer` against the stock one."""

import numpy as np
import pytest
import torch
import transformers
from spcore_train import SequenceParallelMixin
from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments

from spcore.testing import enlarge_weights, run_ranks, shrink_config


class Split(SequenceParallelMixin, Seq2SeqTrainer):
    pass


def bart():
    torch.manual_seed(0)
    model = transformers.BartForConditionalGeneration(shrink_config(transformers.BartConfig()))
    enlarge_weights(model)
    return model


def pairs(count):
    rng = np.random.default_rng(count)

    def text():
        return rng.integers(3, 90, rng.integers(2, 12)).tolist()

    return [{"input_ids": text(), "labels": text()} for _ in range(count)]


def collate(rows):
    def padded(name, value):
        return torch.tensor([row[name] + [value] * (12 - len(row[name])) for row in rows])

    tokens = padded("input_ids", 1)
    return {"input_ids": tokens, "attention_mask": (tokens != 1).long(), "labels": padded("labels", -100)}


@pytest.mark.full
def test_training_and_predicting_with_generate(settings, assert_same_run):
    def run(size):
        generation = {"predict_with_generate": True, "generation_max_length": 5, "generation_num_beams": 2}
        args = Seq2SeqTrainingArguments(**settings(size or 1, num_train_epochs=1, **generation))
        arguments = {"model": bart(), "args": args, "train_dataset": pairs(16), "data_collator": collate}
        trainer = Split(**arguments, sequence_parallel_size=size) if size else Seq2SeqTrainer(**arguments)
        trainer.train()
        predicted = trainer.predict(pairs(4))
        return (trainer.state.log_history, trainer.model.state_dict()), predicted

    ((expected, expected_texts),) = run_ranks(run, 1, 0, timeout=240)
    for actual, texts in run_ranks(run, 2, 2, timeout=240):
        assert_same_run(actual, expected)
        np.testing.assert_array_equal(texts.predictions, expected_texts.predictions)
        assert texts.metrics["test_loss"] == pytest.approx(expected_texts.metrics["test_loss"], rel=1e-4)
