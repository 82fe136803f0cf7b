"""Keeps a bias's table whole on its way to the layers, though one of its sizes may be the number of tokens."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import spcore
from spcore_relative_bias.beit import GridBias, is_real_mask, refuse_mask

_BIAS_METHODS = (
    "compute_bias",
    "_relative_position_bucket",
    "relative_position_bucket",
    "generate_relative_position_index",
    "_relative_position_lookup",
    "_cal_1d_pos_emb",
    "_cal_2d_pos_emb",
)


def require_stock_bias(tower: spcore.Tower) -> None:
    """The tables rest on what these methods do in transformers, such as giving all distant keys one bucket."""
    for module in tower.module.modules():
        for name in _BIAS_METHODS:
            method = getattr(module, name, None)
            if method is not None and not getattr(method, "__module__", "").startswith("transformers."):
                raise spcore.UnsupportedModelError(
                    f"{type(module).__name__}.{name} is not that of transformers, so spcore cannot turn its bias into "
                    "a table. Undo the change, or write a plugin for it. The config's buckets and distance may be any."
                )


class TableWrap(spcore.Wrap):
    """For layers whose `position_bias` is a table."""

    def split(self, shard: spcore.Shard, arguments: dict[str, Any]) -> dict[str, Any]:
        return super().split(shard, {name: value for name, value in arguments.items() if name != "position_bias"})


class T5Wrap(TableWrap):
    """The first block makes the table, and each returns it for the next.

    It has to go that way. Later, FSDP2 has freed the first block's weights, and a re-entrant checkpoint gives a
    gradient only to its arguments.
    """

    whole_results = frozenset({1})


class GridWrap(spcore.Wrap):
    """For BEiT's layers, which get the shared bias in place of their mask, and data2vec's."""

    def mask(self, forward: spcore.Forward, arguments: Mapping[str, Any]) -> spcore.Mask | None:
        config = forward.tower.module.config
        if not (config.use_relative_position_bias or config.use_shared_relative_position_bias):
            return None
        if forward.arguments.get("attention_mask") is not None or is_real_mask(arguments.get("attention_mask")):
            refuse_mask()
        height, width = (side // config.patch_size for side in arguments["resolution"])
        _, length = forward.shape
        if length != height * width + 1:
            raise spcore.UnsupportedModelError(
                f"The relative bias is for a class token and {height} x {width} patches, but the layers get {length} "
                "tokens. Take the added tokens out."
            )
        return forward.default_mask(causal=False)

    def split(self, shard: spcore.Shard, arguments: dict[str, Any]) -> dict[str, Any]:
        others = {name: value for name, value in arguments.items() if not isinstance(value, GridBias)}
        return super().split(shard, others)
