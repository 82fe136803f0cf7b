"""Shrinks a transformers config to a tiny one that keeps its features, and each of its kinds of layer.

Fields are recognised by their names. Throughout, `real` is the given config as a dict, and `tiny` is the result.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedConfig

from spcore.testing.examples import FIRST_WORD_ID

_VOCABULARY = 256
_WIDTH = 64
_HEADS = 4
_KV_HEADS = 2
_HEAD_SIZE = 16
_EXPERTS = 8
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
    r"linear_num_key_heads": _KV_HEADS,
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
_LAYER_LISTS = r".*(layer|block|type|pattern|list|idxs|indexes|intermediate).*"
_LAYER_NUMBERS = r".*(_layers|_indexes|_idxs|_layer_ids|layers?_indices)"
_LEADING_LAYERS = r"first_k_dense_replace|(num|n)_dense_layers|max_window_layers|moe_layer_start_index"
_TRAILING_LAYERS = r".*kv_shared_layers"
_RANDOM = r".*(drop(out)?|drop_path|jitter|noise)(_(prob|p|rate|ratio|noise|eps))?|dropout_.*|.*jitter.*"
_DROPPED = ("transformers_version", "quantization_config", "dtype")
_BACKBONE_STAGES = ("stage_names", "out_features", "out_indices")  # derived again from the new depth
_TOKEN_IDS = r".*token_(ids?|index)"
_KV_HEAD_COUNTS = r"(?P<prefix>.*?)(num_key_value_heads|num_kv_heads|kv_n_heads)"
# The fields for the number of a state-space mixer's heads, and for their size.
_STATE_SPACE_HEADS = {"mamba_n_heads": "mamba_d_head", "n_mamba_heads": "mamba_headdim", "num_heads": "head_dim"}


def shrink_config(config: PreTrainedConfig) -> PreTrainedConfig:
    """Make a tiny config of the same class, whose model is built in a moment.

    It keeps one layer of each kind, grouped heads and experts. Windows become short enough to matter in a few dozen
    tokens, special tokens move to the end of a small vocabulary, and dropout and quantisation are off.

    Args:
        config: Any config of transformers, with or without sub-configs. It is not changed.

    Returns:
        The tiny config. Fields are recognised by name, so one with an unusual name keeps its value.
    """
    return type(config)(**_shrink(config, token_ids={}))


def _shrink(config: PreTrainedConfig, token_ids: dict[int, int]) -> dict[str, Any]:
    """`token_ids` maps the special tokens' real ids to their tiny ones. A config shares it with its sub-configs."""
    real = config.to_dict()
    for name in (*_DROPPED, *_BACKBONE_STAGES):
        real.pop(name, None)
    tiny = {name: _shrink_field(name, value, token_ids) for name, value in real.items()}
    for name, value in vars(config).items():
        if isinstance(value, PreTrainedConfig) and name in real:
            tiny[name] = _shrink(value, token_ids)

    # Each field was capped alone. Restore the relations between them.
    _fit_attention_heads(real, tiny)
    _fit_state_space_heads(real, tiny)
    _fit_rotary(tiny)
    _keep_each_kind_of_layer(real, tiny)
    if _is_count(real.get("image_size")) and _is_count(real.get("patch_size")):
        tiny["image_size"] = min(real["image_size"], _PATCHES_A_SIDE * real["patch_size"])
    return tiny


def _is_count(value: object) -> bool:
    return type(value) is int and value > 0  # `isinstance` would accept a bool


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
        return _tiny_token_id(value, token_ids)
    for pattern, ceiling in _CEILINGS.items():
        if re.fullmatch(pattern, name):
            return min(value, ceiling)
    return value


def _tiny_token_id(real_id: int, token_ids: dict[int, int]) -> int:
    """The lowest ids stay. Each other one takes the last free id of the tiny vocabulary."""
    if real_id < FIRST_WORD_ID:
        return real_id
    if real_id not in token_ids:
        token_ids[real_id] = _VOCABULARY - 1 - len(token_ids)
    return token_ids[real_id]


def _fit_attention_heads(real: Mapping[str, Any], tiny: dict[str, Any]) -> None:
    # Heads that were grouped stay grouped.
    for name, value in real.items():
        match = re.fullmatch(_KV_HEAD_COUNTS, name)
        if match and _is_count(value) and value != real.get(f"{match['prefix']}num_attention_heads"):
            tiny[name] = min(value, _KV_HEADS)

    # A head of latent attention has a rotary part, and a part without positions.
    if _is_count(real.get("qk_rope_head_dim")):
        rotary_size = tiny["qk_rope_head_dim"]
        if real.get("head_dim") == real["qk_rope_head_dim"]:
            tiny["head_dim"] = rotary_size
        if "qk_head_dim" in real:
            tiny["qk_head_dim"] = rotary_size + (tiny.get("qk_nope_head_dim") or 0)

    if _is_count(real.get("attention_hidden_size")):
        tiny["attention_hidden_size"] = tiny["hidden_size"] * real["attention_hidden_size"] // real["hidden_size"]


def _fit_state_space_heads(real: Mapping[str, Any], tiny: dict[str, Any]) -> None:
    """A state-space mixer widens the hidden states by a factor, and its heads must divide that width."""
    expand = real.get("mamba_expand") or real.get("expand")
    if not expand:
        return
    for heads, head_size in _STATE_SPACE_HEADS.items():
        if _is_count(real.get(heads)) and _is_count(real.get(head_size)):
            tiny[head_size] = expand * tiny["hidden_size"] // tiny[heads]
            if real.get("mamba_d_ssm"):
                tiny["mamba_d_ssm"] = tiny[head_size] * tiny[heads]


def _fit_rotary(tiny: dict[str, Any]) -> None:
    """Fit the lists that have an entry for each rotary frequency, or that share the frequencies out."""
    rope = tiny.get("rope_parameters")
    if not isinstance(rope, dict):
        return
    head_size = tiny.get("head_dim") or tiny.get("hidden_size", _WIDTH) // tiny.get("num_attention_heads", _HEADS)
    by_layer_type = [settings for settings in rope.values() if isinstance(settings, dict)]
    for settings in by_layer_type or [rope]:
        rotated_share = settings.get("partial_rotary_factor") or 1
        frequencies = int(head_size * rotated_share) // 2
        for name in ("short_factor", "long_factor"):
            if name in settings:
                settings[name] = settings[name][-frequencies:]
        if settings.get("mrope_section"):
            count = len(settings["mrope_section"])
            sections = [round(frequencies / count)] * (count - 1)
            settings["mrope_section"] = [*sections, frequencies - sum(sections)]


@dataclass(frozen=True)
class _LayerFields:
    """The names of a config's fields that say how many layers there are, and how they differ.

    Attributes:
        depth: The real number of layers.
        depths: Fields that count the layers.
        tables: Lists with an entry for each layer.
        numbers: Lists of the layers that have some feature.
        leading: Counts of first layers that have some feature.
        trailing: Counts of last layers that have some feature.
    """

    depth: int
    depths: list[str]
    tables: list[str]
    numbers: list[str]
    leading: list[str]
    trailing: list[str]


def _layer_fields(real: Mapping[str, Any]) -> _LayerFields:
    def named(pattern: str, kind: type) -> list[str]:
        return [name for name, value in real.items() if type(value) is kind and re.fullmatch(pattern, name)]

    depths = named(_DEPTHS, int)
    lists = named(_LAYER_LISTS, list)
    depth = max((real[name] for name in depths), default=0)
    if not depth:
        depth = max((len(real[name]) for name in lists), default=0)
    numbers = [name for name in named(_LAYER_NUMBERS, list) if _are_layer_numbers(real[name])]
    tables = [name for name in lists if len(real[name]) == depth and name not in numbers]
    return _LayerFields(depth, depths, tables, numbers, named(_LEADING_LAYERS, int), named(_TRAILING_LAYERS, int))


def _are_layer_numbers(values: list[Any]) -> bool:
    return all(type(value) is int for value in values) and values == sorted(set(values))


def _keep_each_kind_of_layer(real: Mapping[str, Any], tiny: dict[str, Any]) -> None:
    """Keep the first layer of each kind, and at least two layers. Renumber the fields that speak of layers."""
    fields = _layer_fields(real)
    per_layer_config = tiny.get("per_layer_config") or {}
    overrides = {int(layer): settings for layer, settings in per_layer_config.items()}
    kinds = [_layer_kind(layer, fields, real, tiny, overrides) for layer in range(fields.depth)]

    kept = [layer for layer, kind in enumerate(kinds) if kind not in kinds[:layer]]
    if fields.depth > 1:
        # A model with settings for single layers may have to end in the kind that it ends in now.
        ends_differently = bool(overrides) and kinds[kept[-1]] != kinds[-1]
        if len(kept) == 1 or ends_differently:
            kept.append(fields.depth - 1)

    for name in fields.depths:
        tiny[name] = min(real[name], len(kept))
    for name in fields.tables:
        tiny[name] = [tiny[name][layer] for layer in kept]
    for name in fields.numbers:
        tiny[name] = [new for new, layer in enumerate(kept) if layer in real[name]]
    for name in fields.leading:
        tiny[name] = sum(layer < real[name] for layer in kept)
    for name in fields.trailing:
        tiny[name] = sum(layer >= fields.depth - real[name] for layer in kept)
    if overrides:
        tiny["per_layer_config"] = {new: overrides[layer] for new, layer in enumerate(kept) if layer in overrides}


def _layer_kind(
    layer: int, fields: _LayerFields, real: Mapping[str, Any], tiny: Mapping[str, Any], overrides: Mapping[int, Any]
) -> list[Any]:
    """All that the config says about one layer. Two layers are of one kind if these are equal."""
    traits = []
    for name in fields.tables:
        entry = tiny[name][layer]
        # A rate may differ in every layer. Only whether it is on makes another kind.
        traits.append(entry > 0 if type(entry) is float else entry)
    traits += [layer in real[name] for name in fields.numbers]
    traits += [layer < real[name] for name in fields.leading]
    traits += [layer >= fields.depth - real[name] for name in fields.trailing]
    traits.append(overrides.get(layer))
    return traits
