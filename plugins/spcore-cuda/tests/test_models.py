"""Whole models on real ranks: gloo ones through the doubles, and NCCL ones where there is a GPU."""

import copy

import pytest
import torch
from spcore_cuda import choice, flex

import spcore
from spcore.testing import assert_same_step, check_family, example_batch, example_model, run_ranks, run_step


def flat_gradients(model, batch):
    return torch.cat([grad.flatten().double() for grad in run_step(model, batch).gradients.values()])


def single_precision(stock, batch, device):
    stock, batch = stock.to(device), {name: tensor.to(device) for name, tensor in batch.items()}
    expected = run_step(stock, batch)
    for strategy in ("ulysses", "ring"):
        model = spcore.parallelize(copy.deepcopy(stock), strategy=strategy, backend="cuda", keep_logits=True)
        assert_same_step(run_step(model, batch), expected)


def half_precision(stock, batch, device):
    stock, batch = stock.to(device, torch.bfloat16), {name: tensor.to(device) for name, tensor in batch.items()}
    exact = flat_gradients(copy.deepcopy(stock).double(), batch)
    unsplit_error = (flat_gradients(stock, batch) - exact).norm()
    for strategy in ("ulysses", "ring"):
        model = spcore.parallelize(copy.deepcopy(stock), strategy=strategy, backend="cuda")
        assert (flat_gradients(model, batch) - exact).norm() <= 2 * unsplit_error


def generation(stock, batch, device):
    stock, lengths = stock.to(device).eval(), {"min_new_tokens": 4, "max_new_tokens": 4}
    model = spcore.parallelize(copy.deepcopy(stock), backend="cuda")
    expected = stock.generate(batch["input_ids"].to(device), **lengths).cpu()
    for home in dict.fromkeys([device, "cpu"]):
        assert torch.equal(model.generate(batch["input_ids"].to(home), **lengths).cpu(), expected)


@pytest.mark.parametrize(
    ("check", "model_type"),
    [(single_precision, "qwen2"), (single_precision, "gemma2"), (half_precision, "qwen2"), (generation, "qwen2")],
)
def test_a_model_matches_stock(device, check, model_type, request, monkeypatch):
    monkeypatch.syspath_prepend(request.config.rootpath)  # spawned ranks import this file
    stock = example_model(model_type)
    batch = example_batch(stock, 70 if device == "cpu" else 300)
    run_ranks(check, 2, stock, batch, device, device=device, timeout=500)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["mistral", "gemma2"])
def test_padding_packing_and_checkpointing(doubles, model_type):
    check_family(model_type, ranks=3, backend="cuda")


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["alibi", "holes", "dense"])
def test_the_masks_and_biases_of_models_trace(traced_flex, monkeypatch, variant):
    monkeypatch.setattr(choice, "choose_kernel", lambda config, device: flex.FlexKernel(may_fall_back=False))
    stock = example_model("mpt" if variant == "alibi" else "llama")
    model = spcore.parallelize(copy.deepcopy(stock), backend="cuda")
    for length in (40, 27):
        batch = example_batch(stock, length)
        if variant == "holes":
            batch["attention_mask"] = (torch.arange(length) % 5 != 3).expand(2, -1).long()
            batch["labels"][:, 4::5] = -100
        if variant == "dense":
            hidden = (torch.rand(2, 1, length, length) < 0.3) & ~torch.eye(length, dtype=torch.bool)
            batch["attention_mask"] = torch.randn(hidden.shape).masked_fill(hidden, torch.finfo(torch.float32).min)
        assert_same_step(run_step(model, batch), run_step(stock, batch))
