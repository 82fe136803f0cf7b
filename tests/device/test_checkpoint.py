"""A published checkpoint trains through spcore-cuda."""

import copy

import pytest
import simulated
import torch
import transformers
from simulated import DEVICE

import spcore
from spcore.testing import Step, assert_same_step

CHECKPOINT = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "A long text is cut into shards, one for each rank, and attention alone looks across the cuts between them."


def train(model, tokens):
    """Three steps of SGD: each one's loss, and the last one's gradients."""
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=1e-3), {}
    for step in range(3):
        optimizer.zero_grad()
        loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        losses[f"loss {step}"] = loss.detach()
    return Step(losses, {name: parameter.grad for name, parameter in model.named_parameters()})


@pytest.mark.slow
def test_a_published_checkpoint_trains_as_stock_does():
    stock = transformers.AutoModelForCausalLM.from_pretrained(CHECKPOINT, dtype=torch.float32).train()
    tokens = transformers.AutoTokenizer.from_pretrained(CHECKPOINT)(TEXT, return_tensors="pt").input_ids
    expected = train(copy.deepcopy(stock), tokens)
    assert expected.outputs["loss 2"] < expected.outputs["loss 0"]

    def on_rank():
        model = spcore.parallelize(stock.to(DEVICE), backend="cuda")  # which raises if the backend declines
        assert_same_step(train(model, tokens.to(DEVICE)), expected)

    simulated.run_ranks(on_rank, 2, kernels="cuda")
