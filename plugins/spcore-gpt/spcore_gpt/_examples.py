"""A tiny model of each type. Dropout is off, since a split model draws other numbers."""

from __future__ import annotations

from typing import Any

from spcore import Example

_TOKENS = {"vocab_size": 128, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_SIZES = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 6}
_BART = {**_TOKENS, "d_model": 48, "dropout": 0.0, "attention_dropout": 0.0, "scale_embedding": True}
_BART_DECODER = {**_BART, "decoder_layers": 2, "decoder_attention_heads": 6, "decoder_ffn_dim": 96}
_BERT = {**_TOKENS, **_SIZES, "intermediate_size": 96, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
_BERT_DECODER = {**_BERT, "is_decoder": True}
_GIT_VISION = {**_SIZES, "intermediate_size": 96, "image_size": 16, "patch_size": 4}


def _captioned_images(config: Any, length: int) -> dict[str, Any]:
    import torch

    tokens = torch.randint(3, config.vocab_size, (2, length))
    side = config.vision_config.image_size
    return {"input_ids": tokens, "pixel_values": torch.randn(2, 3, side, side), "labels": tokens.clone()}


examples = {
    "gpt_neo": Example(
        config={
            **_TOKENS,
            "hidden_size": 48,
            "num_layers": 2,
            "num_heads": 6,
            "attention_types": [[["global", "local"], 1]],
            "window_size": 6,
            "max_position_embeddings": 512,
        }
    ),
    "gpt_neox_japanese": Example(config={**_TOKENS, **_SIZES, "attention_dropout": 0.0}),
    "openai-gpt": Example(
        config={**_TOKENS, **_SIZES, "attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0},
    ),
    "xglm": Example(config={**_BART, "num_layers": 2, "attention_heads": 6, "ffn_dim": 96}),
    "trocr": Example(config=_BART_DECODER),
    "mvp": Example(config={**_BART_DECODER, "encoder_layers": 2, "encoder_attention_heads": 6, "encoder_ffn_dim": 96}),
    "megatron-bert": Example(config=_BERT_DECODER),
    "rembert": Example(config={**_BERT_DECODER, "input_embedding_size": 16, "output_embedding_size": 64}),
    "roformer": Example(config=_BERT_DECODER),
    "big_bird": Example(config={**_BERT_DECODER, "sep_token_id": 3, "attention_type": "original_full"}),
    "git": Example(config={**_BERT, "vision_config": _GIT_VISION}, batch=_captioned_images),
}
