"""Models that no batch could be split in are refused by `parallelize`, for their true cause."""

import pytest
from sweep.kinds import KINDS, classes
from sweep.tiny import tiny_model

import spcore
from spcore.host import registry


@pytest.mark.parametrize(
    ("model_type", "cause"),
    [
        ("bridgetower", "One `forward` runs both"),
        ("diffusion_gemma", "read their encoder's keys from its cache"),
        ("fsmt", "call transformers' attention interface, and finds none"),
        ("inkling2", "compute a bias for each pair of tokens"),
        ("inkling_mm_model", "compute a bias for each pair of tokens"),
        ("lightglue", "a second sequence that they make themselves"),
    ],
)
def test_parallelize_names_the_cause(model_type, cause):
    if not any(model_type in classes(kind) for kind in KINDS):
        pytest.skip("not a type of this transformers")
    model = tiny_model(model_type)
    with pytest.raises(spcore.UnsupportedModelError, match=cause):
        spcore.parallelize(model)


def test_the_fallback_names_the_plugin_that_is_missing(monkeypatch):
    monkeypatch.setenv(registry.ALLOW_LIST, "generic")
    monkeypatch.setattr(registry, "_registry", None)
    with pytest.raises(spcore.UnsupportedModelError, match=r"compute a bias.*Install spcore-relative-bias"):
        spcore.parallelize(tiny_model("t5"))
