"""Cross-attention and attention dropout on the simulated accelerator."""

import copy

import pytest
import simulated
import torch
import transformers
from layer_waits import layers_must_not_wait
from simulated import DEVICE

import spcore
from spcore.testing import assert_same_step, enlarge_weights, run_step, shrink_config
from spcore.testing.comparison import batch_on


def bart(**settings):
    torch.manual_seed(0)
    config = shrink_config(transformers.BartConfig())
    config.update(settings)
    model = transformers.BartForConditionalGeneration(config)
    enlarge_weights(model)
    return model.train()


def texts(source, target):
    generator = torch.Generator().manual_seed(0)
    tokens, labels = (torch.randint(3, 90, (2, length), generator=generator) for length in (source, target))
    mask = torch.ones_like(tokens)
    mask[0, source // 2 :] = 0
    return {"input_ids": tokens, "attention_mask": mask, "labels": labels}


@pytest.mark.full
@pytest.mark.parametrize("kernels", ["cuda", "npu"])
def test_cross_attention_is_exact_and_no_layer_waits(kernels):
    stock, with_dropout = bart(), bart(attention_dropout=0.2)
    batches = [texts(19, 5), texts(4, 19)]  # the queries travel, and then the keys
    steps = [run_step(stock, batch) for batch in batches]
    prompt = {name: value for name, value in batches[0].items() if name != "labels"}
    options = {"num_beams": 2, "min_new_tokens": 3, "max_new_tokens": 3}
    text = copy.deepcopy(stock).eval().generate(**prompt, **options)

    def on_rank():
        model, dropping = (spcore.parallelize(copy.deepcopy(each).to(DEVICE)) for each in (stock, with_dropout))
        for batch, expected in zip(batches, steps, strict=True):
            on_device = batch_on(DEVICE, batch)
            assert_same_step(run_step(model, on_device), expected)
            run_step(dropping, on_device)  # the guard runs once
            with layers_must_not_wait(with_dropout, batch):
                run_step(dropping, on_device)
        assert torch.equal(model.eval().generate(**batch_on(DEVICE, prompt), **options).cpu(), text)

    simulated.run_ranks(on_rank, 2, kernels=kernels)
