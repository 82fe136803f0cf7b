"""Whole models on real ranks: gloo ones through the doubles, and NCCL ones where there is a GPU."""

import copy

import pytest
import torch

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


@pytest.mark.parametrize(
    ("check", "model_type"), [(single_precision, "qwen2"), (single_precision, "gemma2"), (half_precision, "qwen2")]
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
