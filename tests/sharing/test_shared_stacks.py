"""Shared prefixes with the rest of a training stack."""

import copy

import peft
import pytest
import torch
import transformers
from shared_batches import in_rows, prompt_with_answers, saved_tokens
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import spcore
from spcore.testing import assert_same_step, example_model, run_ranks, run_step
from spcore.testing.comparison import relative_error

BATCH = in_rows(prompt_with_answers(17, [6, 3, 6, 5]), "left")


def lora_under_fsdp(stock):
    torch.manual_seed(0)
    adapters = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj", "lm_head"], init_lora_weights=False)
    stock = peft.get_peft_model(stock, adapters)
    stock(**BATCH).loss.backward()
    model = copy.deepcopy(stock)
    model.zero_grad()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    for module in (*model.base_model.model.model.layers, model):
        fully_shard(module)
    spcore.parallelize(model, share_prefixes=True, tile_mlp=True, offload_activations=True)
    model(**BATCH).loss.backward()
    assert saved_tokens(model) >= 3 * 17
    for ours, theirs in zip(model.parameters(), stock.parameters(), strict=True):
        gradient = ours.grad.full_tensor() if isinstance(ours.grad, DTensor) else ours.grad
        assert relative_error(gradient, theirs.grad) < 1e-4


@pytest.mark.slow
def test_lora_with_checkpoints_under_fsdp():
    run_ranks(lora_under_fsdp, 3, example_model("llama"), timeout=200)


def autocast_errors(stock):
    expected = run_step(stock, BATCH)
    errors = []
    for model in (stock, spcore.parallelize(copy.deepcopy(stock), share_prefixes=True)):
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(**BATCH).loss
        loss.backward()
        errors.append(max(relative_error(p.grad, expected.gradients[name]) for name, p in model.named_parameters()))
    assert saved_tokens(model) >= 3 * 17
    return errors


@pytest.mark.full
def test_bfloat16_rounds_no_worse_than_twice_stock():
    for stock_error, error in run_ranks(autocast_errors, 2, example_model("llama"), timeout=100):
        assert error < 2 * stock_error


def rewards(config):
    torch.manual_seed(0)
    stock = transformers.AutoModelForSequenceClassification.from_config(config)
    batch = {name: value for name, value in BATCH.items() if name != "labels"}
    model = spcore.parallelize(copy.deepcopy(stock), share_prefixes=True)
    assert_same_step(run_step(model, batch), run_step(stock, batch))
    assert saved_tokens(model) >= 3 * 17


@pytest.mark.slow
def test_a_reward_model():
    run_ranks(rewards, 2, example_model("llama", num_labels=1).config, timeout=100)


def compiled(stock):
    model = spcore.parallelize(copy.deepcopy(stock), share_prefixes=True)
    model.compile(backend="aot_eager")
    assert_same_step(run_step(model, BATCH), run_step(stock, BATCH))
    assert saved_tokens(model) >= 3 * 17


@pytest.mark.full
def test_compiled_layers():
    run_ranks(compiled, 2, example_model("llama"), timeout=500)
