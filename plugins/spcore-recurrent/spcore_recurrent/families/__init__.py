"""Recurrent models that share no function with others, and so are known by name."""

from __future__ import annotations

from importlib import import_module
from types import ModuleType

import spcore
from spcore import Tower
from spcore_recurrent.families._examples import examples

__all__ = ["FAMILY", "examples", "patches", "wrap"]

_SCAN = "recurrences take an all-to-all, or hand their states from rank to rank"

# Each `model_type` is the name of the module here that has its patches, and its `LayerWrap` if it needs one.
FAMILY = spcore.Family(
    {
        "MiniMaxModel": Tower(
            model_type="minimax", attention=("self_attn",), tokenwise=("norm",), priority=-1, note=_SCAN
        ),
        "RecurrentGemmaModel": Tower(
            model_type="recurrent_gemma",
            attention=("temporal_block",),
            tokenwise=("final_norm",),
            priority=-1,
            note=f"convolutions fetch a halo; {_SCAN}",
        ),
        "RwkvModel": Tower(
            model_type="rwkv",
            layers="blocks",
            attention=("attention", "feed_forward"),
            tokenwise=("ln_out",),
            cache_argument="state",
            priority=-1,
            note=f"token shifts fetch a halo; {_SCAN}",
        ),
        "xLSTMModel": Tower(
            model_type="xlstm",
            layers="blocks",
            attention=("mlstm_layer",),
            tokenwise=("out_norm",),
            priority=-1,
            note=_SCAN,
        ),
        "ZayaModel": Tower(model_type="zaya", tokenwise=("norm",), priority=-1, note="convolutions fetch a halo"),
    }
)


def wrap(tower: Tower) -> spcore.Wrap | None:
    wrap_class = getattr(_module_for(tower), "LayerWrap", None)
    return None if wrap_class is None else wrap_class()


def patches(tower: Tower) -> list[spcore.Patch]:
    return _module_for(tower).patches(tower)


def _module_for(tower: Tower) -> ModuleType:
    return import_module(f"{__name__}.{tower.model_type}")  # only now, since it imports torch
