import json
from types import SimpleNamespace

import pytest
import transformers

import spcore


def test_a_huge_model_needs_only_its_config(report, tmp_path):
    sizes = {"hidden_size": 16384, "intermediate_size": 53248, "num_attention_heads": 128, "num_hidden_layers": 126}
    transformers.LlamaConfig(**sizes).save_pretrained(tmp_path)
    found = report(f"inspect {tmp_path}")
    (tower,) = found["towers"]
    assert found["class"] == "LlamaForCausalLM" and found["parameters"] > 400e9
    assert (tower["name"], tower["plugin"], tower["layers"]) == ("model", "spcore-llama", 126)
    assert tower["attention"][125] == {"name": "model.layers.125.self_attn", "class": "LlamaAttention"}


def test_the_class_comes_from_the_config(report, tmp_path):
    transformers.LlamaConfig(num_hidden_layers=1, architectures=["LlamaForTokenClassification"]).save_pretrained(
        tmp_path
    )
    assert report(f"inspect {tmp_path / 'config.json'}")["class"] == "LlamaForTokenClassification"


def test_a_vision_language_model(cli, report):
    found = report("inspect llava")
    towers = {tower["kind"]: tower for tower in found["towers"]}
    assert (towers["vision"]["plugin"], towers["vision"]["class_token"]) == ("spcore-clip", True)
    assert (towers["text"]["plugin"], towers["text"]["class_token"]) == ("spcore-llama", False)
    assert {module["class"] for module in towers["vision"]["attention"]} == {"CLIPAttention"}
    assert found["projectors"][0]["name"] == "model.multi_modal_projector" and found["projectors"][0]["split"]
    text = " ".join(cli("inspect llava").stdout.split())
    assert "attention model.language_model.layers.{0-1}.self_attn (LlamaAttention)" in text
    assert "class token yes" in text and "Projector model.multi_modal_projector" in text


def test_patches_and_notes(cli, report, only_plugins):
    only_plugins()
    family = spcore.Family({"LlamaModel": spcore.Tower(note="All layers use an exchange of their own.")})
    target = "transformers.models.llama.modeling_llama.apply_rotary_pos_emb"
    template = spcore.Template("rotary", [spcore.Patch(target, lambda original, *args: original(*args), device="xpu")])
    plugin = SimpleNamespace(
        spcore_detect=spcore.hookimpl(lambda model: family.detect(model)),
        spcore_patch=spcore.hookimpl(lambda tower: spcore.PatchTable({"llama": [template]}).patches(tower)),
    )
    spcore.register_plugin(plugin, "mine")
    patch = {"target": target, "plugin": "mine", "template": "rotary", "device": "xpu"}
    assert report("inspect llama")["patches"] == [patch]
    text = " ".join(cli("inspect llama").stdout.split())
    assert f"{target} mine, template rotary, on xpu only" in text
    assert "note All layers use an exchange of their own." in text


def test_a_missing_plugin_is_named(refusal, only_plugins):
    only_plugins("llama")
    assert "Install spcore-moe" in refusal("inspect mixtral")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("lama", "Did you mean llama?"),
        ("''", "is not a folder, a hub name"),
        ("./missing/folder", "is not a folder, a hub name"),
        ("empty", "has no config.json"),
        ("model.safetensors", "Name the folder"),
        ("nobody/nothing", "There is no such folder either"),
    ],
)
def test_a_wrong_model_argument(refusal, tmp_path, monkeypatch, name, message):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    (tmp_path / "model.safetensors").touch()
    assert message in refusal(f"inspect {name}")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"model_type": "llama",}', "It must be JSON in UTF-8"),
        ("[1, 2]", "It must be JSON in UTF-8"),
        ("{}", "has the model_type None"),
        (json.dumps({"model_type": "custom", "auto_map": {"AutoConfig": "code.Config"}}), "runs no remote code"),
        (json.dumps({"model_type": "llama", "hidden_size": "wide"}), "hidden_size"),
        (json.dumps({"model_type": "llama", "hidden_act": "unheard_of"}), "unheard_of"),
    ],
)
def test_a_bad_config(refusal, tmp_path, content, message):
    (tmp_path / "config.json").write_text(content)
    assert message in refusal(f"inspect {tmp_path}")
