import copy

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import spcore
from spcore.testing import assert_same_step, example_model, run_ranks, run_step
from spcore.testing.comparison import step_errors


def biased(model):
    model.lm_head.bias = nn.Parameter(torch.linspace(-1, 1, model.lm_head.out_features))
    return model


def hooked(model):
    model.lm_head.register_forward_pre_hook(lambda module, args: args[0].tanh())
    model.lm_head.register_forward_hook(lambda module, args, logits: logits * 1.5 + logits.sin())
    return model


def normalised(model):
    nn.utils.parametrize.register_parametrization(model.lm_head, "weight", nn.Tanh())
    return model


def frozen_head(model):
    model.lm_head.requires_grad_(False)
    return model


def head_alone(model):
    model.model.requires_grad_(False)
    return model


@pytest.mark.slow
def test_kinds_of_head(tokens, exact):
    def rank():
        ids = tokens(2, 21)
        labels = ids.masked_fill(torch.arange(21) < 8, -100)
        models = [change(example_model("llama")) for change in (biased, hooked, normalised, frozen_head, head_alone)]
        for model in (*models, example_model("gemma2")):  # the last is tied, and scaled inside a soft cap
            exact(model, {"input_ids": ids, "labels": labels}, strategies=["auto"])
            exact(model.double(), {"input_ids": ids[:1, :2], "labels": ids[:1, :2]}, strategies=["auto"])

    run_ranks(rank, 3)


@pytest.mark.parametrize("change", [biased, hooked])
def test_loss_arguments(tokens, exact, change):
    def rank():
        ids = tokens(2, 12)
        one = torch.full_like(ids, -100)
        one[1, 0] = 5
        batches = [
            {"labels": ids, "shift_labels": ids.flip(1)},
            {"labels": ids, "num_items_in_batch": 70},
            {"labels": ids, "num_items_in_batch": torch.tensor(70)},
            {"labels": ids.masked_fill(ids > 60, 7), "ignore_index": 7},
        ]
        exact(change(example_model("llama")), *({"input_ids": ids, **b} for b in batches), strategies=["auto"])
        first = {"input_ids": ids, "labels": ids, "shift_labels": one}
        exact(change(example_model("llama")).double(), first, strategies=["auto"])

        model = spcore.parallelize(change(example_model("llama")))
        nothing = {"input_ids": ids, "labels": torch.full_like(ids, -100)}
        assert run_step(model, nothing).outputs["loss"].isnan()
        step = run_step(model, {**nothing, "num_items_in_batch": 4})
        assert step.outputs["loss"] == 0 and not any(grad.any() for grad in step.gradients.values())

    run_ranks(rank, 2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_low_precision_is_as_close_as_stock(tokens, dtype):
    def worst(model, batch, autocast, expected):
        with torch.autocast("cpu", dtype, enabled=autocast):
            step = run_step(model if autocast else model.to(dtype), batch)
        assert step.outputs["loss"].dtype == torch.float32
        errors = step_errors(step, expected)
        return max(error for name, error in errors.items() if name != "logits")

    def rank():
        batch = {"input_ids": tokens(2, 21), "labels": tokens(2, 21)}
        for stock in (biased(example_model("llama")), hooked(example_model("llama"))):
            expected = run_step(stock, batch)
            for autocast in (True, False):
                unsplit = worst(copy.deepcopy(stock), batch, autocast, expected)
                assert worst(spcore.parallelize(copy.deepcopy(stock)), batch, autocast, expected) < 2 * unsplit < 0.3

    run_ranks(rank, 2)


class VocabularyRows(TorchDispatchMode):
    """The most rows of any tensor as wide as the vocabulary."""

    most = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if type(tensor) is torch.Tensor and tensor.ndim > 1 and tensor.shape[-1] == 131:
                self.most = max(self.most, tensor.numel() // 131)
        return result


def test_logits_exist_a_tile_at_a_time(tokens):
    def rank():
        ids = tokens(1, 640)
        programs = [lambda m: m(ids, labels=ids).loss, lambda m: spcore.token_logprobs(m, input_ids=ids).sum()]
        for model_type, program in [("llama", programs[0]), ("gemma2", programs[0]), ("llama", programs[1])]:
            model = spcore.parallelize(example_model(model_type, vocab_size=131, num_attention_heads=2))
            with VocabularyRows() as rows:
                program(model).backward()
            assert 0 < rows.most <= 640 / 2 / 4
        with VocabularyRows() as rows, torch.no_grad():
            model(ids)
        assert rows.most == 640

    run_ranks(rank, 2)


def test_a_loss_function_of_the_users_gets_whole_logits(tokens):
    def rank():
        stock = example_model("llama")
        stock.loss_function = lambda logits, labels, **_: logits.logsumexp(1).square().mean()
        batch = {"input_ids": tokens(2, 13), "labels": tokens(2, 13)}
        assert_same_step(run_step(spcore.parallelize(copy.deepcopy(stock)), batch), run_step(stock, batch))

    run_ranks(rank, 2)
