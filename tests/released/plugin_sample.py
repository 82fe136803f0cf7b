"""A sample of the conformance kit. `test_plugins.py` runs it in a process that has the released plugins installed."""

import os
import sys
from pathlib import Path

import pytest
import transformers

import spcore
from spcore.testing import check_family, check_generation, enlarge_weights

# One model type for each piece of code that a family has beyond its declaration.
TRAINED = {
    "llama": "spcore-llama",
    "deepseek_v3": "spcore-moe",
    "falcon": "spcore-falcon",
    "mpt": "spcore-falcon",
    "glm_moe_dsa": "spcore-glm-dsa",
    "qwen3_next": "spcore-qwen3next",
    "llava": "spcore-clip",
    "idefics3": "spcore-siglip",
    "internvl": "spcore-internvl",
    "qwen2_5_vl": "spcore-qwen2vl",
}
# These store, read or number the entries of a cache themselves.
GENERATED = ["deepseek_v3", "mpt", "glm_moe_dsa", "qwen3_next"]


@pytest.mark.parametrize("model_type", TRAINED)
def test_training(model_type):
    assert TRAINED[model_type] in plugins_of(spcore.testing.example_model(model_type))
    strategy = ("ulysses", "ring")[list(TRAINED).index(model_type) % 2]
    check_family(model_type, ranks=2, strategies=[strategy], cases=["plain", "padded", "packed", "checkpointed"])


@pytest.mark.parametrize("model_type", GENERATED)
def test_generation(model_type):
    check_generation(model_type, ranks=2, new_tokens=3)


def test_the_fallback():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.Olmo2Config(vocab_size=128, eos_token_id=2, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    enlarge_weights(model)
    assert plugins_of(model) == {"spcore-generic"}
    check_family(model, ranks=2, strategies=["ring"])


def plugins_of(model):
    return {tower.plugin for tower in spcore.detect(model).towers}


def test_the_plugins_were_the_released_ones_and_the_core_was_todays():
    """It comes last, to see the modules that the other tests have imported."""
    released = Path(os.environ["RELEASED_PLUGINS"])
    modules = {name: Path(module.__file__) for name, module in sys.modules.items() if name.startswith("spcore_")}
    assert {package.name for package in released.glob("spcore_*") if package.suffix == ""} <= modules.keys()
    assert [name for name, file in modules.items() if not file.is_relative_to(released)] == []
    assert spcore.__file__ == os.environ["TODAYS_CORE"]
