"""SigLIP's towers, and the vision-language models built on them. Decoders belong to their own families' plugins."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import spcore
from spcore import Patch, Projector, Tower
from spcore_siglip._examples import examples

if TYPE_CHECKING:
    from torch import Tensor, nn
    from transformers import PreTrainedModel

__all__ = ["examples"]

_VISION = Tower(layers="encoder.layers", kind="vision", tokenwise=("post_layernorm",))
_TEXT = Tower(layers="encoder.layers", tokenwise=("final_layer_norm",))
# A connector needs whole images, for its pixel shuffle or its perceiver. The projection inside it does not.
_CONNECTOR = Projector(path="connector")
_PROJECTION = Projector(path="modality_projection", tokenwise=True)
_FAMILY = spcore.Family(
    {
        "SiglipVisionModel": _VISION,
        "SiglipTextModel": _TEXT,
        "Siglip2VisionModel": _VISION,
        "Siglip2TextModel": _TEXT,
        "PaliGemmaModel": Projector(path="multi_modal_projector", tokenwise=True),
        "Gemma3Model": Projector(path="multi_modal_projector"),  # pools each image's grid first
        "Idefics2VisionTransformer": _VISION,
        "Idefics2Model": _CONNECTOR,
        "Idefics2Connector": _PROJECTION,
        "Idefics2PerceiverResampler": Tower(kind="vision", replicated=True, by_sample=True),
        "Idefics3VisionTransformer": _VISION,
        "Idefics3Model": _CONNECTOR,
        "Idefics3Connector": _PROJECTION,
        "SmolVLMVisionTransformer": _VISION,
        "SmolVLMModel": _CONNECTOR,
        "SmolVLMConnector": _PROJECTION,
    }
)
# For a vision tower's model type, the model that merges its features into the text.
_MERGING_MODELS = {
    "idefics2_vision": "Idefics2Model",
    "idefics3_vision": "Idefics3Model",
    "smolvlm_vision": "SmolVLMModel",
}


@spcore.hookimpl
def spcore_detect(model: nn.Module) -> list[Tower | Projector]:
    return _FAMILY.detect(model)


@spcore.hookimpl
def spcore_patch(tower: Tower) -> list[Patch] | None:
    if tower.model_type not in _MERGING_MODELS:
        return None
    import transformers

    model_class = getattr(transformers, _MERGING_MODELS[tower.model_type])
    # Where the method is gone, transformers counts the tokens itself.
    if not hasattr(model_class, "inputs_merger"):
        return None
    return [Patch((model_class, "inputs_merger"), _merge_counted)]


def _merge_counted(
    original: Callable[..., Tensor],
    model: PreTrainedModel,
    input_ids: Tensor | None,
    inputs_embeds: Tensor,
    image_hidden_states: Tensor,
) -> Tensor:
    """Around `inputs_merger`: refuses features without an image token, which transformers 5.17 silently drops."""
    import torch

    if input_ids is None:
        token = torch.tensor(model.config.image_token_id, device=inputs_embeds.device)
        is_image = (inputs_embeds == model.get_input_embeddings()(token)).all(-1)
    else:
        is_image = input_ids == model.config.image_token_id
    tokens = int(is_image.sum())
    features = image_hidden_states.shape[:-1].numel()
    if tokens != features:
        raise spcore.SpcoreError(
            f"Image features and image tokens do not match, tokens: {tokens}, features: {features}. "
            "Pass the text and the images from one call of the processor, and do not truncate image tokens."
        )
    return original(model, input_ids, inputs_embeds, image_hidden_states)
