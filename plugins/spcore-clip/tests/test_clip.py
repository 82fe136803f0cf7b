import dataclasses

import pytest
import spcore_clip
import torch

from spcore.testing import check_family, check_generation, example_batch, example_model


@pytest.mark.parametrize("model_type", spcore_clip.examples)
def test_family(model_type, check_on_two_ranks):
    check_on_two_ranks(model_type)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", spcore_clip.examples)
def test_family_everywhere(model_type, check_everywhere):
    check_everywhere(model_type)


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_generation(ranks):
    check_generation("llava", ranks=ranks)


@pytest.mark.slow
@pytest.mark.every_version
@pytest.mark.parametrize(
    ("model_type", "model_class", "config", "inputs"),
    [
        ("clip", "CLIPForImageClassification", {"num_labels": 3}, {"labels": torch.arange(3)}),
        ("clip_vision_model", "CLIPVisionModelWithProjection", {}, {"output_hidden_states": True}),
        ("vit", "ViTForMaskedImageModeling", {"encoder_stride": 4}, {"bool_masked_pos": torch.eye(3, 16).bool()}),
        ("vit", "ViTModel", {}, {"attention_mask": 1 - torch.eye(3, 17, dtype=torch.long).roll(5, 1)}),
    ],
)
def test_heads(model_type, model_class, config, inputs):
    example = dataclasses.replace(spcore_clip.examples[model_type], model_class=model_class)
    model = example_model(model_type, example=example, **config)
    check_family(model, {"pixel_values": example_batch(model)["pixel_values"], **inputs}, ranks=2, cases=["plain"])


@pytest.mark.slow
@pytest.mark.every_version
@pytest.mark.parametrize(("model_type", "side"), [("vit", 14), ("clip_vision_model", 24)])
def test_one_image_of_prime_length(model_type, side):
    """197 and 577 tokens, with the positions interpolated to that size."""
    batch = {"pixel_values": torch.randn(1, 3, 4 * side, 4 * side), "interpolate_pos_encoding": True}
    check_family(model_type, batch, ranks=3, cases=["plain"])


@pytest.mark.slow
@pytest.mark.every_version
@pytest.mark.parametrize(
    "config",
    [
        {"vision_feature_layer": [0, -3, -1], "vision_feature_select_strategy": "full"},
        {"vision_feature_layer": -3},
    ],
    ids=["several", "early"],
)
def test_llava_reads_other_layers(config):
    check_family(example_model("llava", **config), ranks=2, cases=["checkpointed"])
