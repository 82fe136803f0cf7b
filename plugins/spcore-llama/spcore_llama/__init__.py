"""Llama, Gemma and their kin, whose layers mix tokens only through transformers' attention interface."""

from __future__ import annotations

from typing import TYPE_CHECKING

import spcore
from spcore import Patch, Projector, Tower
from spcore_llama._examples import examples
from spcore_llama.internlm2 import load_internlm2, refuse_internlm2

if TYPE_CHECKING:
    from torch import nn

__all__ = ["examples", "load_internlm2"]

_DECODER = Tower(tokenwise=("norm",))
_FAMILY = spcore.Family(
    {
        "LlamaModel": _DECODER,
        "MistralModel": _DECODER,
        "Qwen2Model": _DECODER,
        "Qwen3Model": _DECODER,
        "GemmaModel": _DECODER,
        "Gemma2Model": _DECODER,
        "Gemma3TextModel": _DECODER,
        "Phi3Model": _DECODER,
        "GPTNeoXModel": Tower(tokenwise=("final_layer_norm",)),
        # These yield to any other plugin that knows them.
        "Llama4TextModel": Tower(tokenwise=("norm",), priority=-1),
        "Llama4VisionModel": Tower(
            layers="model.layers", kind="vision", tokenwise=("layernorm_post",), class_token=True, priority=-1
        ),
        "Llama4VisionPixelShuffleMLP": Projector(path="mlp", tokenwise=True),
        "Llama4ForConditionalGeneration": Projector(path="multi_modal_projector", tokenwise=True),
        "Gemma3nTextModel": Tower(
            tokenwise=(
                "per_layer_model_projection",
                "per_layer_projection_norm",
                "altup_projections",
                "altup_unembed_projections",
                "norm",
            ),
            stream_dim=0,
            priority=-1,
        ),
    }
)


@spcore.hookimpl
def spcore_detect(model: nn.Module) -> list[Tower | Projector]:
    refuse_internlm2(model)
    return _FAMILY.detect(model)


@spcore.hookimpl
def spcore_wrap(tower: Tower) -> spcore.Wrap | None:
    if not _FAMILY.owns(tower):
        return None
    from spcore_llama.gemma3n import SharedKeysWrap
    from spcore_llama.llama4 import DecoderWrap, VisionWrap

    wraps = {"llama4_text": DecoderWrap, "llama4_vision_model": VisionWrap, "gemma3n_text": SharedKeysWrap}
    return wraps[tower.model_type]() if tower.model_type in wraps else None


@spcore.hookimpl
def spcore_patch(tower: Tower) -> list[Patch] | None:
    if not _FAMILY.owns(tower):
        return None
    from spcore_llama.gemma3n import EMBEDDER
    from spcore_llama.llama4 import ATTENTION

    return {"llama4_text": [ATTENTION], "gemma3n_text": [EMBEDDER]}.get(tower.model_type)
