"""A tiny twin of a transformers config, with each of its kinds of layer and its features. Fields are known by name."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedConfig

_VOCABULARY, _WIDTH, _HEADS, _HEAD_SIZE, _EXPERTS = 256, 64, 4, 16, 8
_PATCHES_A_SIDE = 4

# The first pattern that matches a field's whole name gives its ceiling, so a smaller value (one KV head) stays.
_CEILINGS = {
    r"num_experts_per_tok(en)?|moe_k|moe_top_?k|top_k_experts|n_groups?|num_expert_group|o_groups": 2,
    r"topk_group|.*shared_experts?": 1,
    r".*_experts|zero_expert_num": _EXPERTS,
    r".*vocab(_size.*)?": _VOCABULARY,
    r"index(er)?_(n|num)_heads": 16,  # with fewer, the top keys are often a tie
    r"index_topk|indexer_budget": 8,
    r".*(sliding_window|attention_window|keep_window)(_size|_len)?|attention_chunk_size|local_attention": 6,
    r"(mamba_)?chunk_size|floor_scale": 8,
    r"linear_num_key_heads": _HEADS // 2,
    r".*heads|n_head|num_query_groups": _HEADS,
    r"qk_(rope|nope)_head_dim|rotary_dim": _HEAD_SIZE // 2,
    r".*head_?(dim|size)|.*d_head|dim_head|d_kv|kv_channels|query_pre_attn_scalar": _HEAD_SIZE,
    r".*rank|.*state_size|.*d_state|hidden_size_per_layer_input": 16,
    r"(moe|expert|shared).*(intermediate|ffn).*(size|dim)": 32,
    r".*(intermediate|ffn|feed_forward).*(size|dim|mlp)|d_?ff|dim_ff|[dn]_inner|mlp_dim": 96,
    r".*(hidden|embed|embedding|emb|proj|projection|pooler_output|_in|_out|put)_(size|dim)(_global)?": _WIDTH,
    r"d_model|n_embd|dim|lru_width": _WIDTH,
    r".*multiple_of": 8,
    r"mm_tokens_per_image|resampler_n_latents": 4,
    r"num_patches|num_position_embeddings": _PATCHES_A_SIDE**2,
    r".*_(period|interval|every_n_layers|pattern)|.*_step": 2,
    r".*layer_offset": 1,
}
_DEPTHS = r"(num_(hidden_|decoder_|encoder_|global_)?|n_|decoder_|encoder_)layers?|num_blocks|(resampler_)?depth"
_LAYER_NUMBERS = r".*(_layers|_indexes|_idxs|_layer_ids|layers?_indices)"
_LEADING_LAYERS = r"first_k_dense_replace|(num|n)_dense_layers|max_window_layers|moe_layer_start_index"
_TRAILING_LAYERS = r".*kv_shared_layers"
_RANDOM = r".*(drop(out)?|drop_path|jitter|noise)(_(prob|p|rate|ratio|noise|eps))?|dropout_.*|.*jitter.*"
_BACKBONE_STAGES = ("stage_names", "out_features", "out_indices")  # derived again from the new depth
_TOKEN_IDS = r".*token_(ids?|index)"


def shrink_config(config: Any) -> Any:
    """A config of the same class whose model is built in a moment. `config` is not changed.

    It keeps one layer of each kind, grouped heads and experts. Windows become short enough to matter in a few dozen
    tokens, special tokens move to the end of a small vocabulary, and dropout and quantisation are off.
    """
    return type(config)(**_shrink(config, {}))


def _shrink(config: Any, token_ids: dict[int, int]) -> dict[str, Any]:
    real = config.to_dict()
    for name in ("transformers_version", "quantization_config", "dtype", *_BACKBONE_STAGES):
        real.pop(name, None)
    tiny = {name: _shrink_field(name, value, token_ids) for name, value in real.items()}
    for name, value in vars(config).items():
        if isinstance(value, PreTrainedConfig) and name in real:
            tiny[name] = _shrink(value, token_ids)
    _fit_heads(real, tiny)
    _fit_rotary(tiny)
    _keep_each_kind_of_layer(real, tiny)
    if _is_count(real.get("image_size")) and _is_count(real.get("patch_size")):
        tiny["image_size"] = min(real["image_size"], _PATCHES_A_SIDE * real["patch_size"])
    return tiny


def _is_count(value: Any) -> bool:
    return type(value) is int and value > 0


def _shrink_field(name: str, value: Any, token_ids: dict[int, int]) -> Any:
    if isinstance(value, dict):
        return {key: _shrink_field(str(key), item, token_ids) for key, item in value.items()}
    if isinstance(value, list):
        return [_shrink_field(name.removesuffix("_per_layer"), item, token_ids) for item in value]
    if type(value) in (int, float) and re.fullmatch(_RANDOM, name):
        return type(value)(0)
    if name == "partial_rotary_factor" and value and value < 1:
        return 0.5  # an even number of a small head's features
    if not _is_count(value):
        return value
    if re.fullmatch(_TOKEN_IDS, name):
        return value if value < 3 else token_ids.setdefault(value, _VOCABULARY - 1 - len(token_ids))
    return min(value, next((ceiling for pattern, ceiling in _CEILINGS.items() if re.fullmatch(pattern, name)), value))


def _fit_heads(real: Mapping[str, Any], tiny: dict[str, Any]) -> None:
    """Keep the relations between fields that the ceilings lose."""
    for name, value in real.items():
        if _is_count(value) and (match := re.fullmatch(r"(.*?)(num_key_value_heads|num_kv_heads|kv_n_heads)", name)):
            heads = real.get(f"{match[1]}num_attention_heads")
            tiny[name] = tiny[name] if value == heads else min(value, _HEADS // 2)
    if _is_count(real.get("qk_rope_head_dim")):
        rope, nope = tiny["qk_rope_head_dim"], tiny.get("qk_nope_head_dim") or 0
        if real.get("head_dim") == real["qk_rope_head_dim"]:
            tiny["head_dim"] = rope
        if "qk_head_dim" in real:
            tiny["qk_head_dim"] = rope + nope
    if _is_count(real.get("attention_hidden_size")):
        tiny["attention_hidden_size"] = tiny["hidden_size"] * real["attention_hidden_size"] // real["hidden_size"]
    # State-space mixers cut their widened features into heads.
    expand = real.get("mamba_expand") or real.get("expand")
    for heads, size in (
        ("mamba_n_heads", "mamba_d_head"),
        ("n_mamba_heads", "mamba_headdim"),
        ("num_heads", "head_dim"),
    ):
        if expand and _is_count(real.get(heads)) and _is_count(real.get(size)):
            tiny[size] = expand * tiny["hidden_size"] // tiny[heads]
            if real.get("mamba_d_ssm"):
                tiny["mamba_d_ssm"] = tiny[size] * tiny[heads]


def _fit_rotary(tiny: dict[str, Any]) -> None:
    """Fit the lists that have an entry for each rotary frequency, or that share the frequencies out."""
    rope = tiny.get("rope_parameters")
    if not isinstance(rope, dict):
        return
    for settings in [item for item in rope.values() if isinstance(item, dict)] or [rope]:
        size = tiny.get("head_dim") or tiny.get("hidden_size", _WIDTH) // tiny.get("num_attention_heads", _HEADS)
        frequencies = int(size * (settings.get("partial_rotary_factor") or 1)) // 2
        for name in ("short_factor", "long_factor"):
            if name in settings:
                settings[name] = settings[name][-frequencies:]
        if sections := settings.get("mrope_section"):
            share = round(frequencies / len(sections))
            settings["mrope_section"] = [*[share] * (len(sections) - 1), frequencies - share * (len(sections) - 1)]


def _keep_each_kind_of_layer(real: Mapping[str, Any], tiny: dict[str, Any]) -> None:
    """A layer's kind is all that the config says about it. Keep the first of each, and at least two layers."""

    def named(pattern: str, kind: type) -> list[str]:
        return [name for name, value in real.items() if type(value) is kind and re.fullmatch(pattern, name)]

    depths = named(_DEPTHS, int)
    lists = named(r".*(layer|block|type|pattern|list|idxs|indexes|intermediate).*", list)
    depth = max((real[name] for name in depths), default=0) or max((len(real[name]) for name in lists), default=0)
    numbers = [name for name in named(_LAYER_NUMBERS, list) if _are_layer_numbers(real[name])]
    tables = [name for name in lists if len(real[name]) == depth and name not in numbers]
    leading, trailing = named(_LEADING_LAYERS, int), named(_TRAILING_LAYERS, int)
    overrides = {int(layer): fields for layer, fields in (tiny.get("per_layer_config") or {}).items()}

    def kind(layer: int) -> str:
        return repr(
            [tiny[name][layer] if type(tiny[name][layer]) is not float else tiny[name][layer] > 0 for name in tables]
            + [layer in real[name] for name in numbers]
            + [layer < real[name] for name in leading]
            + [layer >= depth - real[name] for name in trailing]
            + [overrides.get(layer)]
        )

    kept = sorted({kind(layer): layer for layer in reversed(range(depth))}.values())
    # Some stacks must end in the kind that they end in now.
    if depth > 1 and (len(kept) == 1 or (overrides and kind(kept[-1]) != kind(depth - 1))):
        kept.append(depth - 1)
    tiny.update({name: min(real[name], len(kept)) for name in depths})
    tiny.update({name: [tiny[name][layer] for layer in kept] for name in tables})
    tiny.update({name: [new for new, layer in enumerate(kept) if layer in real[name]] for name in numbers})
    tiny.update({name: sum(layer < real[name] for layer in kept) for name in leading})
    tiny.update({name: sum(layer >= depth - real[name] for layer in kept) for name in trailing})
    if overrides:
        tiny["per_layer_config"] = {new: overrides[layer] for new, layer in enumerate(kept) if layer in overrides}


def _are_layer_numbers(values: list[Any]) -> bool:
    return all(type(value) is int for value in values) and values == sorted(set(values))
