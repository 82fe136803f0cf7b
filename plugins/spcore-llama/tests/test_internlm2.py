import json
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from spcore_llama import load_internlm2
from torch import nn
from transformers import AutoModelForCausalLM, LlamaForCausalLM, PreTrainedConfig

import spcore
from spcore.testing import check_family

SETTINGS = {
    "model_type": "internlm2",
    "architectures": ["InternLM2ForCausalLM"],
    "auto_map": {"AutoConfig": "modeling_internlm2.InternLM2Config"},
    "vocab_size": 64,
    "hidden_size": 48,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 16,
    "rms_norm_eps": 1e-2,
    "rope_theta": 500,
    "bias": False,
    "torch_dtype": "float32",
}
TOKENS = torch.randint(3, 64, (23,), generator=torch.Generator().manual_seed(0))


def make_weights(settings):
    fused = 48 + 2 * 8 * settings["num_key_value_heads"]
    layer = {"attention.wqkv.weight": (fused, 48), "attention.wo.weight": (48, 48)}
    layer |= {"attention_norm.weight": (48,), "ffn_norm.weight": (48,), "feed_forward.w2.weight": (48, 40)}
    layer |= {"feed_forward.w1.weight": (40, 48), "feed_forward.w3.weight": (40, 48)}
    if settings["bias"]:
        layer |= {"attention.wqkv.bias": (fused,), "attention.wo.bias": (48,)}
    shapes = {f"model.layers.{index}.{name}": shape for index in range(2) for name, shape in layer.items()}
    shapes |= {"model.tok_embeddings.weight": (64, 48), "model.norm.weight": (48,)}
    shapes |= {} if settings.get("tie_word_embeddings") else {"output.weight": (64, 48)}
    torch.manual_seed(0)
    return {name: torch.randn(shape) * 0.2 + ("norm" in name) for name, shape in shapes.items()}


def write_checkpoint(folder, settings, weights, name="model.safetensors", shards=1):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(settings))
    (folder / "modeling_internlm2.py").write_text("raise AssertionError('remote code ran')")
    places = {key: name if shards == 1 else f"{index % shards}-{name}" for index, key in enumerate(weights)}
    for file in set(places.values()):
        part = {key: weights[key] for key in weights if places[key] == file}
        (torch.save if name.endswith(".bin") else save_file)(part, folder / file)
    if shards > 1:
        (folder / f"{name}.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


def internlm2_logits(settings, weights, tokens):
    """One head at a time, in float64, straight from InternLM2's own names and layout."""
    weights = {name: tensor.double() for name, tensor in weights.items()}
    count, theta, positions = len(tokens), settings["rope_theta"], torch.arange(len(tokens)).double()
    scaling = settings.get("rope_scaling") or {"type": None}
    if scaling["type"] == "linear":
        positions /= scaling["factor"]
    if scaling["type"] == "dynamic":
        theta *= (scaling["factor"] * (count / settings["max_position_embeddings"] - 1) + 1) ** (8 / 6)
    turns = torch.exp(1j * positions[:, None] * theta ** (-torch.arange(4).double() / 4))
    future = torch.ones(count, count).triu(1).bool()

    def linear(x, name):
        return F.linear(x, weights[f"{name}.weight"], weights.get(f"{name}.bias"))

    def norm(x, name):
        return F.rms_norm(x, (48,), weights[f"{name}.weight"], settings["rms_norm_eps"])

    x = weights["model.tok_embeddings.weight"][tokens]
    for layer in ("model.layers.0", "model.layers.1"):
        fused, heads = linear(norm(x, f"{layer}.attention_norm"), f"{layer}.attention.wqkv"), []
        for group in fused.chunk(settings["num_key_value_heads"], dim=1):
            *queries, key, value = group.split(8, dim=1)
            for query in queries:
                q, k = (torch.complex(t[:, :4], t[:, 4:]) * turns for t in (query, key))
                heads.append(((q @ k.conj().T).real / 8**0.5).masked_fill(future, -torch.inf).softmax(1) @ value)
        x = x + linear(torch.cat(heads, dim=1), f"{layer}.attention.wo")
        gate, up = (linear(norm(x, f"{layer}.ffn_norm"), f"{layer}.feed_forward.{w}") for w in ("w1", "w3"))
        x = x + linear(F.silu(gate) * up, f"{layer}.feed_forward.w2")
    return linear(norm(x, "model.norm"), "output" if "output.weight" in weights else "model.tok_embeddings")


@pytest.mark.parametrize(
    ("changes", "name", "shards"),
    [
        ({}, "model.safetensors", 1),
        ({"bias": True, "rope_scaling": {"type": "dynamic", "factor": 2.0}}, "model.safetensors", 3),
        ({"num_key_value_heads": 1, "rope_scaling": {"type": "linear", "factor": 3}}, "pytorch_model.bin", 1),
        ({"num_key_value_heads": 6, "tie_word_embeddings": True, "rope_scaling": None}, "pytorch_model.bin", 2),
    ],
)
def test_equals_internlm2_and_saves_as_llama(tmp_path, changes, name, shards):
    settings = SETTINGS | changes
    weights = make_weights(settings)
    stale = {"model.layers.0.attention.rotary_emb.inv_freq": torch.ones(4)}
    model = load_internlm2(write_checkpoint(tmp_path / "in", settings, weights | stale, name, shards))
    model.save_pretrained(tmp_path / "out")
    for loaded in (model, AutoModelForCausalLM.from_pretrained(tmp_path / "out")):
        assert type(loaded) is LlamaForCausalLM
        logits = loaded(TOKENS[None]).logits[0].double()
        torch.testing.assert_close(logits, internlm2_logits(settings, weights, TOKENS), atol=1e-4, rtol=1e-4)


def test_splits(tmp_path):
    settings = SETTINGS | {"bias": True, "rope_scaling": {"type": "dynamic", "factor": 2.0}}
    model = load_internlm2(write_checkpoint(tmp_path, settings, make_weights(settings)))
    check_family(model.train(), ranks=2, strategies=["auto"], cases=["plain"])


def test_by_name_with_options(tmp_path):
    repository, commit = tmp_path / "models--someone--internlm2", "0" * 40
    settings = SETTINGS | {"torch_dtype": "bfloat16"}
    folder = write_checkpoint(repository / "snapshots" / commit, settings, make_weights(settings), shards=2)
    (folder / "generation_config.json").write_text('{"eos_token_id": [2, 7]}')
    hub = {"cache_dir": tmp_path, "revision": commit, "local_files_only": True}
    model = load_internlm2("someone/internlm2", **hub)
    assert (model.dtype, model.generation_config.eos_token_id) == (torch.bfloat16, [2, 7])
    model = load_internlm2(
        "someone/internlm2", **hub, dtype=torch.float32, use_cache=False, attn_implementation="eager"
    )
    assert (model.dtype, model.config.use_cache, model.config._attn_implementation) == (torch.float32, False, "eager")


@pytest.mark.parametrize(
    ("changes", "extra", "message"),
    [
        ({"model_type": "llama"}, {}, "not 'internlm2'"),
        ({"rope_scaling": {"type": "yarn", "factor": 2}}, {}, "no rope_scaling"),
        ({"num_key_value_heads": 3}, {}, "does not fit"),
        ({"bias": True}, {}, "missing weights"),
        ({"vocab_size": 32}, {}, "mismatched weights"),
        ({}, {"v_head.weight": torch.ones(1, 48)}, "unexpected weights, such as v_head"),
    ],
)
def test_refuses_a_checkpoint_that_would_not_be_equal(tmp_path, changes, extra, message):
    with pytest.raises(spcore.SpcoreError, match=message):
        load_internlm2(write_checkpoint(tmp_path, SETTINGS | changes, make_weights(SETTINGS) | extra))


@pytest.mark.parametrize("file", ["config.json", "model.safetensors.index.json", "1-model.safetensors"])
def test_names_a_missing_file(tmp_path, file):
    (write_checkpoint(tmp_path, SETTINGS, make_weights(SETTINGS), shards=2) / file).unlink()
    with pytest.raises(spcore.SpcoreError, match=f"Found no {file}"):
        load_internlm2(tmp_path)


def test_a_live_remote_model_is_pointed_to_the_loader():
    class InternLM2Config(PreTrainedConfig):
        model_type = "internlm2"

    class InternLM2Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.config, self.layers = InternLM2Config(), nn.ModuleList([nn.Linear(2, 2)])

    with pytest.raises(spcore.UnsupportedModelError, match=r"spcore_llama\.load_internlm2"):
        spcore.parallelize(nn.Sequential(InternLM2Model()))


def test_the_plugin_imports_without_torch():
    code = "import sys, spcore_llama; sys.exit('torch' in sys.modules or 'transformers' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
