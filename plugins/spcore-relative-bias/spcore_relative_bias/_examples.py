"""Tiny models of each type, and their batches."""

from __future__ import annotations

from typing import Any

from spcore import Example

_TOKENS: dict[str, Any] = {"vocab_size": 128, "pad_token_id": 0, "eos_token_id": 1, "decoder_start_token_id": 0}
# So few buckets, over so short a distance, that a batch of a few tokens reaches them all.
_BIAS: dict[str, Any] = {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 12}
_STACK: dict[str, Any] = {
    **_TOKENS,
    **_BIAS,
    "d_kv": 8,
    "d_ff": 48,
    "num_heads": 4,
    "num_layers": 2,
    "dropout_rate": 0.0,
}
_T5: dict[str, Any] = {**_STACK, "d_model": 32, "num_decoder_layers": 2}
_ENCODER: dict[str, Any] = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "hidden_dropout_prob": 0.0,
    "attention_probs_dropout_prob": 0.0,
}
_BEIT: dict[str, Any] = {
    **_ENCODER,
    "image_size": 16,
    "patch_size": 4,
    "num_labels": 3,
    "drop_path_rate": 0.0,
    "layer_scale_init_value": 1.0,
    "use_relative_position_bias": True,
    "use_shared_relative_position_bias": True,
}
_PATCH_FEATURES = 12


def _padding(length: int) -> Any:
    """The mask of two rows, of which the second is shorter."""
    import torch

    return (torch.arange(length) < torch.tensor([[length], [length - length // 4]])).long()


def _words(config: Any, length: int) -> Any:
    import torch

    return torch.randint(3, config.get_text_config(decoder=True).vocab_size, (2, length))


def _masked_text(config: Any, length: int) -> dict[str, Any]:
    tokens = _words(config, length)
    return {"input_ids": tokens, "attention_mask": _padding(length), "labels": tokens.clone()}


def _translation(config: Any, length: int) -> dict[str, Any]:
    return {**_masked_text(config, length), "labels": _words(config, length // 2 + 3)}


def _document(config: Any, length: int) -> dict[str, Any]:
    import torch

    image = torch.randn(2, 3, config.image_size, config.image_size)
    return {**_translation(config, length), "bbox": torch.rand(2, length, 4), "pixel_values": image}


def _captioning(config: Any, length: int) -> dict[str, Any]:
    import torch

    places = torch.randint(1, 8, (2, length, 2))  # each patch's row and column
    patches = torch.cat([places, torch.randn(2, length, _PATCH_FEATURES)], dim=-1)
    return {"flattened_patches": patches, "attention_mask": _padding(length), "labels": _words(config, length // 2 + 3)}


def _page(config: Any, length: int) -> dict[str, Any]:
    import torch

    boxes = torch.randint(0, 500, (2, length, 2, 2)).cumsum(2).flatten(2)  # left, top, right, bottom
    image = torch.randn(2, 3, config.input_size, config.input_size)
    return {**_masked_text(config, length), "bbox": boxes, "pixel_values": image}


def _images(config: Any, length: int) -> dict[str, Any]:
    import torch

    return {"pixel_values": torch.randn(3, 3, config.image_size, config.image_size), "labels": torch.arange(3)}


def _seq2seq(model_class: str = "AutoModelForSeq2SeqLM", **config: Any) -> Example:
    return Example(config={**_T5, **config}, model_class=model_class, batch=_translation)


examples = {
    "t5": _seq2seq(),
    "mt5": _seq2seq(),
    "umt5": _seq2seq(),
    "longt5": _seq2seq(local_radius=5),
    "pop2piano": _seq2seq("Pop2PianoForConditionalGeneration"),
    "switch_transformers": _seq2seq(
        num_experts=3,
        expert_capacity=6,
        num_sparse_encoder_layers=1,
        num_sparse_decoder_layers=1,
        router_jitter_noise=0.0,
    ),
    "udop": Example(
        # The stock encoder fails with fewer buckets.
        config={**_T5, "relative_attention_num_buckets": 32, "relative_attention_max_distance": 40, "image_size": 32},
        model_class="UdopForConditionalGeneration",
        batch=_document,
    ),
    "pix2struct": Example(
        config={
            "text_config": {**_STACK, "hidden_size": 32},
            "vision_config": {
                "hidden_size": 32,
                "patch_embed_hidden_size": _PATCH_FEATURES,
                "d_ff": 48,
                "d_kv": 8,
                "num_hidden_layers": 2,
                "num_attention_heads": 4,
                "seq_len": 8,
            },
        },
        model_class="Pix2StructForConditionalGeneration",
        batch=_captioning,
    ),
    "mpnet": Example(config={**_ENCODER, "vocab_size": 128}, model_class="AutoModelForMaskedLM", batch=_masked_text),
    "layoutlmv3": Example(
        config={
            **_ENCODER,
            "vocab_size": 128,
            "coordinate_size": 4,
            "shape_size": 8,
            "input_size": 32,
            "num_labels": 128,
        },
        model_class="AutoModelForTokenClassification",
        batch=_page,
    ),
    "beit": Example(config=_BEIT, model_class="AutoModelForImageClassification", batch=_images),
    "data2vec-vision": Example(config=_BEIT, model_class="AutoModelForImageClassification", batch=_images),
}
