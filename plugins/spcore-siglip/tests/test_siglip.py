import dataclasses

import pytest
import spcore_siglip
import torch

from spcore.testing import check_family, check_generation, example_batch, example_model

LANGUAGE_MODELS = ["paligemma", "gemma3", "idefics2", "idefics3", "smolvlm"]


@pytest.mark.parametrize("model_type", spcore_siglip.examples)
def test_family(model_type, check_on_two_ranks):
    check_on_two_ranks(model_type)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", spcore_siglip.examples)
def test_family_everywhere(model_type, check_everywhere):
    check_everywhere(model_type)


def test_generation():
    check_generation("gemma3", ranks=2)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", LANGUAGE_MODELS)
def test_generation_of_every_type(model_type, group_sizes):
    check_generation(model_type, ranks=group_sizes)


@pytest.mark.parametrize(
    ("model_type", "model_class"),
    [("siglip", "SiglipForImageClassification"), ("siglip2", "Siglip2ForImageClassification")],
)
def test_image_classifiers(model_type, model_class):
    example = dataclasses.replace(spcore_siglip.examples[model_type], model_class=model_class)
    model = example_model(model_type, example=example, num_labels=3)
    images = {name: value for name, value in example_batch(model).items() if name not in ("input_ids", "return_loss")}
    check_family(model, {**images, "labels": torch.arange(3)}, ranks=2, cases=["plain"])


def test_text_is_pooled_at_a_padded_position():
    model = example_model("siglip")
    batch = example_batch(model)
    mask = (torch.arange(33) < torch.tensor([[33], [4], [20]])).long()
    check_family(model, {**batch, "attention_mask": mask}, ranks=2, cases=["plain"])


@pytest.mark.slow
@pytest.mark.every_version
def test_paligemma_2_has_a_prefix_inside_windows():
    text = {"model_type": "gemma2", "sliding_window": 6, "query_pre_attn_scalar": 8, "attn_logit_softcapping": 2.0}
    check_family(example_model("paligemma", text_config=text), ranks=3, cases=["plain"])


@pytest.mark.slow
@pytest.mark.every_version
def test_paligemma_with_sdpa():
    model = example_model("paligemma")
    model.set_attn_implementation("sdpa")
    batch = example_batch(model)
    check_family(model, batch, ranks=2, cases=["plain"])
    del batch["token_type_ids"]  # stock then attends in both directions throughout
    check_family(model, batch, ranks=2, cases=["plain"])
