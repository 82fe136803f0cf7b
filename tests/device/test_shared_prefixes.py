"""Shared prefixes on the simulated accelerator: its kernels take the tree's tiles, and no layer waits for it."""

import copy

import pytest
import simulated
import torch
from layer_waits import layers_must_not_wait
from simulated import DEVICE

import spcore
from spcore.testing import assert_same_step, example_model, run_step
from spcore.testing.comparison import batch_on


@pytest.mark.slow
def test_a_shared_step_and_a_shared_generation_are_exact():
    stock = example_model("mistral", sliding_window=12)
    tokens = torch.randint(3, 128, (3, 30), generator=torch.Generator().manual_seed(0))
    tokens[1:, :19] = tokens[0, :19]
    batch = {"input_ids": tokens, "labels": tokens}
    expected = run_step(stock, batch)
    options = {"max_new_tokens": 4, "num_beams": 2, "do_sample": False}
    text = copy.deepcopy(stock).eval().generate(tokens, **options)

    def on_rank():
        model = spcore.parallelize(copy.deepcopy(stock).to(DEVICE), share_prefixes=True)
        with layers_must_not_wait(stock, batch):
            step = run_step(model, batch_on(DEVICE, batch))
        assert_same_step(step, expected)
        (tower,) = spcore.explain(model).towers
        assert tower.saved_tokens == 2 * 19 and all(plan.kernel != "portable" for plan in tower.layers.values())
        assert torch.equal(model.eval().generate(tokens.to(DEVICE), **options).cpu(), text)

    simulated.run_ranks(on_rank, 2, kernels="cuda")
