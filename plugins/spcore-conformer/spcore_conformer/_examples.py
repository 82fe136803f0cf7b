"""Tiny encoders. Each batch is one clip, so that the ranks have to exchange halos and keys."""

from __future__ import annotations

from typing import Any

from spcore import Example

_MEL_BINS = 16
_LAYERS: dict[str, Any] = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_PARAKEET: dict[str, Any] = {
    **_LAYERS,
    "intermediate_size": 48,
    "num_mel_bins": _MEL_BINS,
    "subsampling_conv_channels": 8,
    "convolution_bias": False,  # before a batch norm in training, its gradient is only rounding noise
    **dict.fromkeys(["dropout", "layerdrop", "activation_dropout", "attention_dropout"], 0.0),
}
_WAV2VEC2: dict[str, Any] = {
    **_LAYERS,
    "intermediate_size": 48,
    "vocab_size": 32,
    "conv_depthwise_kernel_size": 7,
    "apply_spec_augment": False,
    **dict.fromkeys(["hidden_dropout", "activation_dropout", "attention_dropout", "conformer_conv_dropout"], 0.0),
    **dict.fromkeys(["final_dropout", "layerdrop"], 0.0),
}


def _gemma4_batch(config: Any, length: int) -> dict[str, Any]:
    import torch

    frames = torch.randn(1, 4 * length, config.subsampling_conv_channels[0])
    return {"input_features": frames, "attention_mask": torch.arange(4 * length)[None] < 3 * length}


def _gemma3n_batch(config: Any, length: int) -> dict[str, Any]:
    import torch

    frames = torch.randn(1, 4 * length, config.input_feat_size)
    return {"audio_mel": frames, "audio_mel_mask": torch.arange(4 * length)[None] >= 3 * length}


examples = {
    "gemma4_audio": Example(
        config={
            **_LAYERS,
            "subsampling_conv_channels": [_MEL_BINS, 4],
            "output_proj_dims": 24,
            "attention_chunk_size": 4,
            "attention_context_left": 5,
        },
        model_class="AutoModel",
        batch=_gemma4_batch,
    ),
    "gemma3n_audio": Example(
        config={
            "hidden_size": 32,
            "input_feat_size": _MEL_BINS,
            "sscp_conv_channel_size": [8, 4],
            "conf_num_hidden_layers": 2,
            "conf_num_attention_heads": 4,
            "conf_attention_chunk_size": 4,
            "conf_attention_context_left": 5,
        },
        model_class="AutoModel",
        batch=_gemma3n_batch,
    ),
    "parakeet_ctc": Example(
        config={
            "vocab_size": 32,
            "pad_token_id": 31,
            "encoder_config": {**_PARAKEET, "subsampling_factor": 2, "scale_input": False},
        },
        model_class="AutoModelForCTC",
    ),
    "lasr_ctc": Example(
        config={"vocab_size": 32, "encoder_config": {**_PARAKEET, "conv_kernel_size": 6}}, model_class="AutoModelForCTC"
    ),
    "wav2vec2-bert": Example(
        config={
            **_WAV2VEC2,
            "feature_projection_input_dim": _MEL_BINS,
            "output_hidden_size": 32,
            "left_max_position_embeddings": 6,
            "right_max_position_embeddings": 3,
        },
        model_class="AutoModelForCTC",
    ),
    "wav2vec2-conformer": Example(
        config={
            **_WAV2VEC2,
            "conv_dim": [16, 16],
            "conv_stride": [3, 2],
            "conv_kernel": [4, 3],
            "num_conv_pos_embeddings": 8,
            "num_conv_pos_embedding_groups": 2,
            "max_source_positions": 64,
        },
        model_class="AutoModelForCTC",
    ),
}
