import pytest
import spcore_llama
import torch

import spcore
from spcore.testing import (
    assert_same_step,
    check_family,
    check_generation,
    example_batch,
    example_model,
    run_ranks,
    run_step,
)

FAMILIES = list(spcore_llama.examples)


@pytest.mark.parametrize("model_type", FAMILIES)
def test_family(model_type, check_on_two_ranks):
    check_on_two_ranks(model_type)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", FAMILIES)
def test_family_everywhere(model_type, check_everywhere):
    check_everywhere(model_type)


@pytest.mark.parametrize("model_type", ("llama", "gemma2"))
def test_generation(model_type):
    check_generation(model_type, ranks=2)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", [name for name in spcore_llama.examples if name != "phi3"])
def test_generation_of_every_type(model_type, group_sizes):
    check_generation(model_type, ranks=group_sizes)


@pytest.mark.slow
def test_phi3_generates_past_its_rope_switch_unless_stock_loses_the_text_there():
    stock = example_model("phi3").eval()
    prompt = example_batch(stock, 22)["input_ids"]
    settings = {"min_new_tokens": 6, "max_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True}
    cached, uncached = (stock.generate(prompt, use_cache=flag, **settings).logits[-1] for flag in (True, False))
    if torch.allclose(cached, uncached, atol=1e-4):
        check_generation("phi3", ranks=(2, 3))
    else:
        with pytest.raises(spcore.SpcoreError, match="one entry for each token"):
            check_generation("phi3", ranks=2)
        check_generation(example_model("phi3", original_max_position_embeddings=16), ranks=(2, 3))


@pytest.mark.parametrize("cap", ["attn_logit_softcapping", "final_logit_softcapping"])
def test_the_gemma2_example_would_notice_a_dropped_cap(cap):
    model = example_model("gemma2")
    batch = example_batch(model)
    with pytest.raises(AssertionError):
        assert_same_step(run_step(example_model("gemma2", **{cap: None}), batch), run_step(model, batch))


def test_gemma3_with_bidirectional_attention():
    check_family(example_model("gemma3_text", use_bidirectional_attention=True), ranks=2, cases=["plain"])


@pytest.mark.slow
@pytest.mark.every_version
def test_four_dimensional_masks():
    model = example_model("qwen2")
    batch = example_batch(model, 15)
    torch.manual_seed(0)
    visible = (torch.rand(2, 6, 15, 15) > 0.5) | torch.eye(15, dtype=torch.bool)
    masks = [visible[:, :1], torch.randn(2, 6, 15, 15).masked_fill(~visible, torch.finfo(torch.float32).min)]
    cases = [(given := {**batch, "attention_mask": mask}, run_step(model, given)) for mask in masks]

    def run():
        for strategy in ("ulysses", "ring"):
            spcore.parallelize(spcore.restore(model), strategy=strategy)
            for given, expected in cases:
                assert_same_step(run_step(model, given), expected)

    run_ranks(run, 2)
