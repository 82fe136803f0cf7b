"""InternLM2 is Llama under other names, with Q, K and V fused. Its checkpoints load without their remote code.

transformers is imported inside the functions, so that the plugin can be listed without it.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import spcore

if TYPE_CHECKING:
    from torch import Tensor, nn
    from transformers import LlamaConfig, LlamaForCausalLM

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_WEIGHT_FILES = [
    "model.safetensors.index.json",
    "model.safetensors",
    "pytorch_model.bin.index.json",
    "pytorch_model.bin",
]
# The settings that both configs have, with InternLM2's defaults.
_SHARED_SETTINGS = {
    "vocab_size": 103168,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": None,
    "hidden_act": "silu",
    "max_position_embeddings": 2048,
    "initializer_range": 0.02,
    "rms_norm_eps": 1e-6,
    "use_cache": True,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "tie_word_embeddings": False,
}
_LLAMA_NAMES = {
    "tok_embeddings": "embed_tokens",
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attention.wo": "self_attn.o_proj",
    "feed_forward.w1": "mlp.gate_proj",
    "feed_forward.w3": "mlp.up_proj",
    "feed_forward.w2": "mlp.down_proj",
    "output": "lm_head",
}
_RENAMED = re.compile(rf"\b({'|'.join(map(re.escape, _LLAMA_NAMES))})\b")


def refuse_internlm2(model: nn.Module) -> None:
    """Raise if the model runs InternLM2's remote code, and point to `load_internlm2`."""
    for module in model.modules():
        config = vars(module).get("config")  # its own, not one that a wrapper looks up in the model inside
        if getattr(config, "model_type", None) == "internlm2":
            raise spcore.UnsupportedModelError(
                f"{type(module).__name__} is InternLM2's remote code, whose attention spcore cannot reach. Load the "
                "checkpoint with spcore_llama.load_internlm2(name_or_folder), which gives an equal LlamaForCausalLM."
            )


def load_internlm2(name_or_folder: str | os.PathLike[str], **options: Any) -> LlamaForCausalLM:
    """An InternLM2 or InternLM2.5 checkpoint as a `LlamaForCausalLM` with the same results. No remote code runs.

    Args:
        name_or_folder: The checkpoint's name on the hub, or its folder.
        **options: Those of `from_pretrained`, such as `dtype`, `device_map` and `revision`.
    """
    from transformers import GenerationConfig, LlamaForCausalLM

    source = os.fspath(name_or_folder)
    hub = {name: options.pop(name) for name in _HUB_OPTIONS if name in options}
    options.pop("trust_remote_code", None)
    settings = json.loads(Path(_find(source, ["config.json"], hub)).read_text())
    if settings.get("model_type") != "internlm2":
        raise spcore.SpcoreError(
            f"{source} has model type {settings.get('model_type')!r}, not 'internlm2'. Load it with transformers."
        )
    config = _llama_config(settings)
    # As in `from_pretrained`, an option that names a setting of the config overrides it.
    overridden = [name for name in options if name in vars(config) and name != "dtype"]
    config.update({name: options.pop(name) for name in overridden})
    weights = _llama_weights(_read_weights(source, hub), config)
    model, report = LlamaForCausalLM.from_pretrained(
        None, config=config, state_dict=weights, output_loading_info=True, ignore_mismatched_sizes=True, **options
    )
    for kind in ("missing", "unexpected", "mismatched"):
        names = sorted(str(key) for key in report[f"{kind}_keys"])
        if names:
            raise spcore.SpcoreError(
                f"{source} has {len(names)} {kind} weights, such as {names[0]}. "
                "Pass a complete checkpoint of a plain InternLM2ForCausalLM."
            )
    with contextlib.suppress(OSError):  # the file is optional
        model.generation_config = GenerationConfig.from_pretrained(source, **hub)
    return model


def _llama_config(settings: dict[str, Any]) -> LlamaConfig:
    from transformers import LlamaConfig

    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": float(settings.get("rope_theta", 10000))}
    if scaling := settings.get("rope_scaling"):
        if scaling.get("type") not in ("linear", "dynamic") or "factor" not in scaling:
            raise spcore.SpcoreError(
                f"InternLM2 has no rope_scaling of {scaling}. In config.json, give it a `type` of "
                '"linear" or "dynamic", and a `factor`.'
            )
        rope.update(rope_type=scaling["type"], factor=float(scaling["factor"]))
    return LlamaConfig(
        **{name: settings.get(name, default) for name, default in _SHARED_SETTINGS.items()},
        attention_bias=settings.get("bias", True),
        rope_parameters=rope,
        dtype=settings.get("dtype") or settings.get("torch_dtype"),
    )


def _find(source: str, names: list[str], hub: dict[str, Any]) -> str:
    """The local path of the first of these files that the checkpoint has."""
    from transformers.utils import cached_file

    failure = None
    for name in names:
        try:
            if path := cached_file(source, name, **hub):
                return path
        except OSError as error:
            failure = error
    raise spcore.SpcoreError(
        f"Found no {' or '.join(names)} in {source}. Pass the folder or the name of an InternLM2 checkpoint."
    ) from failure


def _read_weights(source: str, hub: dict[str, Any]) -> dict[str, Tensor]:
    from transformers.modeling_utils import load_state_dict

    path = _find(source, _WEIGHT_FILES, hub)
    if not path.endswith(".index.json"):
        return load_state_dict(path, weights_only=True)
    weights = {}
    for file_name in sorted(set(json.loads(Path(path).read_text())["weight_map"].values())):
        weights.update(load_state_dict(_find(source, [file_name], hub), weights_only=True))
    return weights


def _llama_weights(weights: dict[str, Tensor], config: LlamaConfig) -> dict[str, Tensor]:
    """The weights under Llama's names. Empties `weights`, so that each fused tensor is freed as its parts are made."""
    converted = {}
    while weights:
        name, tensor = weights.popitem()
        if ".attention.wqkv." in name:
            for letter, part in zip("qkv", _split_qkv(name, tensor, config), strict=True):
                converted[name.replace("attention.wqkv", f"self_attn.{letter}_proj")] = part
        elif not name.endswith("rotary_emb.inv_freq"):
            converted[_RENAMED.sub(lambda match: _LLAMA_NAMES[match[1]], name)] = tensor
    return converted


def _split_qkv(name: str, fused: Tensor, config: LlamaConfig) -> list[Tensor]:
    """The rows of a fused weight or bias come in KV groups: a group's query heads, then its key, then its value."""
    groups = config.num_key_value_heads
    size = config.head_dim
    queries_per_group = config.num_attention_heads // groups
    if len(fused) != groups * (queries_per_group + 2) * size:
        raise spcore.SpcoreError(
            f"{name} has {len(fused)} rows, which does not fit {config.num_attention_heads} heads and {groups} "
            f"KV heads of size {size}. Pass the config.json that belongs to these weights."
        )
    parts = fused.unflatten(0, (groups, -1)).split([queries_per_group * size, size, size], dim=1)
    return [part.flatten(0, 1).clone() for part in parts]
