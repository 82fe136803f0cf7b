from dataclasses import replace

from torch import nn

import spcore
from spcore import Family, Projector, Tower
from spcore.testing import example_model

FAMILY = Family({"LlamaModel": Tower(), "LlamaForCausalLM": Projector(path="lm_head")})


def test_a_family_owns_the_towers_that_it_claims():
    model = example_model("llama")
    (tower,) = spcore.detect(model).towers
    assert FAMILY.owns(tower)
    assert not Family({"MistralModel": Tower()}).owns(tower)
    assert not FAMILY.owns(replace(tower, layers="other_layers"))
    assert not FAMILY.owns(replace(tower, module=model)), "that class has a projector's claim, and holds a tower"


def test_a_fallback_claim_does_not_own_the_tower_that_it_has_yielded():
    (tower,) = spcore.detect(example_model("llama")).towers
    fallback = Family({"LlamaModel": Tower(fallback=True)})
    assert not fallback.owns(tower) and fallback.owns(replace(tower, fallback=True))


def test_a_subclass_is_owned_and_remote_code_of_the_same_name_is_not():
    stock = example_model("llama").model
    subclass, remote = type("Mine", (type(stock),), {}), type("LlamaModel", (nn.Module,), {})
    assert FAMILY.owns(Tower(module=subclass(stock.config)))
    assert not FAMILY.owns(Tower(module=remote(), model_type="llama"))
