import copy

import pytest
import spcore_moe
import torch

import spcore
from spcore.testing import assert_same_step, check_generation, example_model, run_ranks, run_step


@pytest.mark.parametrize("model_type", spcore_moe.examples)
def test_family(model_type, check_on_two_ranks):
    check_on_two_ranks(model_type)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", spcore_moe.examples)
def test_family_everywhere(model_type, check_everywhere):
    check_everywhere(model_type)


@pytest.mark.parametrize("model_type", ("gpt_oss", "deepseek_v3"))
def test_generation(model_type):
    check_generation(model_type, ranks=2)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", spcore_moe.examples)
def test_generation_of_every_type(model_type, group_sizes):
    check_generation(model_type, ranks=group_sizes)


@pytest.mark.slow
@pytest.mark.every_version
@pytest.mark.parametrize("model_type", ["qwen3_moe", "mixtral", "gpt_oss"])
def test_the_balancing_loss_is_that_of_the_whole_batch(model_type):
    stock = example_model(model_type, output_router_logits=True, router_aux_loss_coef=1.0)
    tokens = torch.randint(3, 128, (3, 15), generator=torch.Generator().manual_seed(0))
    mask = torch.ones_like(tokens)
    mask[0, :9] = mask[2, 11:] = 0
    scored = mask.bool() & mask.roll(1, 1).bool()
    padded = {"input_ids": tokens, "attention_mask": mask, "labels": tokens.masked_fill(~scored, -100)}
    single = {"input_ids": tokens[:1, :1]}  # one rank has no token

    def step(model, batch, reentrant):
        model = copy.deepcopy(model)
        if reentrant is not None:
            enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
            enable({"use_reentrant": reentrant})
        return run_step(model, batch)

    # Under re-entrant checkpointing, the stock model's router logits carry no gradient either.
    cases = [(padded, None), (padded, False), (padded, True), (single, None)]
    expected = [step(stock, *case) for case in cases]
    assert all(reference.outputs["aux_loss"] > 0 for reference in expected)

    def run():
        spcore.parallelize(stock)
        for case, reference in zip(cases, expected, strict=True):
            assert_same_step(step(stock, *case), reference)

    run_ranks(run, 2)
