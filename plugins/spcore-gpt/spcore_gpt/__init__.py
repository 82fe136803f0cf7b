"""GPT-Neo, XGLM and other decoders that compute attention inline."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import spcore
from spcore import Patch, Tower
from spcore_gpt._examples import examples as examples

if TYPE_CHECKING:
    from torch import Tensor, nn


def _tower(model_type: str, layers: str, attention: str, *tokenwise: str) -> Tower:
    return Tower(model_type=model_type, layers=layers, attention=(attention,), tokenwise=tokenwise, priority=-1)


def _bart_decoder(model_type: str, *tokenwise: str) -> Tower:
    return replace(
        _tower(model_type, "layers", "self_attn", *tokenwise),
        attention=("self_attn", "encoder_attn"),
        memory="encoder_hidden_states",
        memory_mask="encoder_attention_mask",
    )


_FAMILY = spcore.Family(
    {
        "GPTNeoModel": _tower("gpt_neo", "h", "attn.attention", "ln_f"),
        "GPTNeoXJapaneseModel": _tower("gpt_neox_japanese", "layers", "attention", "final_layer_norm"),
        "OpenAIGPTModel": _tower("openai-gpt", "h", "attn"),
        "XGLMModel": _bart_decoder("xglm", "layer_norm"),
        "TrOCRDecoder": _bart_decoder("trocr"),
        "MvpDecoder": _bart_decoder("mvp", "layernorm_embedding"),
        "MvpEncoder": _tower("mvp", "layers", "self_attn", "layernorm_embedding"),
        "MegatronBertModel": _tower("megatron-bert", "encoder.layer", "attention.self", "encoder.ln"),
        "RemBertModel": _tower("rembert", "encoder.layer", "attention.self", "encoder.embedding_hidden_mapping_in"),
        "RoFormerModel": _tower("roformer", "encoder.layer", "attention.self"),
        "BigBirdModel": _tower("big_bird", "encoder.layer", "attention.self"),
        "GitModel": _tower("git", "encoder.layer", "attention.self"),
        "BlipTextModel": replace(
            _bart_decoder("blip"), layers="encoder.layer", attention=("attention.self", "crossattention.self")
        ),
    }
)
_MODELING = "transformers.models.{model_type}.modeling_{model_type}"
_BLIP = "transformers.models.blip.modeling_blip_text"


def _attend_to_itself(
    original: Any, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, *_: Any
) -> tuple[Tensor, None]:
    """For the guard, in place of `_attn`: a token's result comes from its own query, key and value."""
    return q * k + v, None


def _attention(method: str, replacement: str, **options: Any) -> list[Patch]:
    return [Patch(f"{_MODELING}.{method}", f"spcore_gpt.attention:{replacement}", shares_prefixes=True, **options)]


_PATCHES = spcore.PatchTable(
    {
        "gpt_neo": _attention("GPTNeoSelfAttention._attn", "neo_attend", stand_in=_attend_to_itself),
        "gpt_neox_japanese": _attention("GPTNeoXJapaneseAttention._attn", "neox_attend", stand_in=_attend_to_itself),
        "openai-gpt": _attention("Attention._attn", "openai_attend"),
        "xglm": _attention("XGLMAttention.forward", "bart_forward"),
        "trocr": _attention("TrOCRAttention.forward", "bart_forward"),
        "mvp": _attention("MvpAttention.forward", "bart_forward"),
        "megatron-bert": _attention("MegatronBertSelfAttention.forward", "bert_forward"),
        "rembert": _attention("RemBertSelfAttention.forward", "bert_forward"),
        "roformer": _attention("RoFormerSelfAttention.forward", "roformer_forward"),
        "big_bird": _attention("BigBirdSelfAttention.forward", "bert_forward"),
        "git": _attention("GitSelfAttention.forward", "bert_forward"),
        "blip": [
            Patch(f"{_BLIP}.BlipTextSelfAttention.forward", "spcore_gpt.attention:blip_forward"),
            Patch(f"{_BLIP}.create_bidirectional_mask", "spcore_gpt.wraps:blip_mask"),
            Patch(f"{_BLIP}.BlipTextLMHeadModel.forward", "spcore_gpt.refusals:check_targets"),
        ],
    }
)


@spcore.hookimpl
def spcore_detect(model: nn.Module) -> list[Tower | spcore.Projector]:
    return _FAMILY.detect(model)


@spcore.hookimpl
def spcore_wrap(tower: Tower) -> spcore.Wrap | None:
    if not _FAMILY.owns(tower):
        return None
    from spcore_gpt.refusals import check_settings
    from spcore_gpt.wraps import WRAPS, InlineWrap

    check_settings(tower)
    return WRAPS.get(tower.model_type, InlineWrap)()


@spcore.hookimpl
def spcore_patch(tower: Tower) -> list[Patch]:
    if not _FAMILY.owns(tower):
        return []
    from spcore_generic.chunking import chunking_patches

    patches = [*_PATCHES.patches(tower), *chunking_patches(tower)]
    if tower.model_type == "git":  # its labels need no check: the loss needs an image, which all padding sees
        return [*patches, Patch(f"{_MODELING}.create_causal_mask", "spcore_gpt.wraps:git_mask", shares_prefixes=True)]
    if tower.model_type == "blip":
        return patches
    causal_lm = "OpenAIGPT*Head*Model" if tower.model_type == "openai-gpt" else "*ForCausalLM"
    return [*patches, Patch(f"{_MODELING}.{causal_lm}.forward", "spcore_gpt.refusals:check_targets")]
