import pytest
import spcore_internvl

from spcore.testing import check_family, check_generation, example_model


@pytest.mark.parametrize("model_type", spcore_internvl.examples)
def test_family(model_type, check_on_two_ranks):
    check_on_two_ranks(model_type)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", spcore_internvl.examples)
def test_family_everywhere(model_type, check_everywhere):
    check_everywhere(model_type)


@pytest.mark.slow
def test_generation(group_sizes):
    check_generation("internvl", ranks=group_sizes)


def test_features_from_an_earlier_layer():
    model = example_model("internvl", vision_feature_layer=-2, vision_config={"norm_type": "rms_norm"})
    check_family(model, ranks=3, cases=["checkpointed"])
