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
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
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
    for module in model.modules():
        if getattr(vars(module).get("config"), "model_type", None) == "internlm2":
            raise spcore.UnsupportedModelError(
                f"{type(module).__name__} is InternLM2's remote code, whose attention spcore cannot reach. Load the "
                "checkpoint with spcore_llama.load_internlm2(name_or_folder), which gives an equal LlamaForCausalLM."
            )


def load_internlm2(name_or_folder: str | os.PathLike[str], **options: Any) -> LlamaForCausalLM:
    """An InternLM2 or InternLM2.5 checkpoint as a `LlamaForCausalLM` with the same results. No remote code runs.

    options: those of `from_pretrained`, such as `dtype`, `device_map` and `revision`.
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
    config.update({name: options.pop(name) for name in list(options) if name in vars(config) and name != "dtype"})
    weights = _llama_weights(_read_weights(source, hub), config)
    model, report = LlamaForCausalLM.from_pretrained(
        None, config=config, state_dict=weights, output_loading_info=True, ignore_mismatched_sizes=True, **options
    )
    for kind in ("missing", "unexpected", "mismatched"):
        if names := sorted(map(str, report[f"{kind}_keys"])):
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

    paths = [_find(source, [name + suffix for name in _WEIGHT_FILES for suffix in (".index.json", "")], hub)]
    if paths[0].endswith(".json"):
        shards = sorted(set(json.loads(Path(paths[0]).read_text())["weight_map"].values()))
        paths = [_find(source, [shard], hub) for shard in shards]
    return {name: tensor for path in paths for name, tensor in load_state_dict(path, weights_only=True).items()}


def _llama_weights(weights: dict[str, Tensor], config: LlamaConfig) -> dict[str, Tensor]:
    """Empties `weights`, so that each fused tensor is freed as its parts are made."""
    groups, size = config.num_key_value_heads, config.head_dim
    queries = config.num_attention_heads // groups
    converted = {}
    while weights:
        name, tensor = weights.popitem()
        if ".attention.wqkv." not in name:
            if not name.endswith("rotary_emb.inv_freq"):
                converted[_RENAMED.sub(lambda match: _LLAMA_NAMES[match[1]], name)] = tensor
            continue
        if len(tensor) != groups * (queries + 2) * size:
            raise spcore.SpcoreError(
                f"{name} has {len(tensor)} rows, which does not fit {config.num_attention_heads} heads and {groups} "
                f"KV heads of size {size}. Pass the config.json that belongs to these weights."
            )
        # Each KV group holds its query heads, then its key, then its value.
        parts = tensor.unflatten(0, (groups, -1)).split([queries * size, size, size], dim=1)
        for letter, part in zip("qkv", parts, strict=True):
            converted[name.replace("attention.wqkv", f"self_attn.{letter}_proj")] = part.flatten(0, 1).clone()
    return converted
