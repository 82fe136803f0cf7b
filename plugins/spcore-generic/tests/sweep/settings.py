"""What some types need before their default config gives a tiny model that runs, and that has their usual layers."""


def _rope(**settings):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, **settings}}


def _vocabulary(name_of):
    """For images that become words: 32 codes, and the markers."""
    return {"<image>": 120, "<|extra_200|>": 121, **{name_of(code): 130 + code for code in range(32)}}


_EXPERTS = {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2}
_HEAD = {"head_dim": 128}
_SMALL = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "head_dim": 16}
# Scales are stored divided by this. At its default, large weights put stock eager and stock sdpa 1% apart.
_MILD = {"initializer_range": 1.0}
_WINDOWED = {**_SMALL, "num_key_value_heads": 2, "sliding_window": 6}
_GLM_ROPE = _rope(mrope_section=[8, 12, 12], partial_rotary_factor=0.5)
_QWEN_ROPE = _rope(mrope_section=[16, 24, 24])
_MOE_OCR = {**_EXPERTS, "mlp_layer_types": ["dense"] + ["sparse"] * 31}
_TILES = {"image_grid_pinpoints": [[56, 112], [112, 56], [56, 56]]}
_WITHOUT_TIMM = {"backbone_config": {"model_type": "resnet", "out_features": ["stage4"]}}
_LONGER_TEXT = {"text_config": {"max_position_embeddings": 32}}
_THREE_STAGES = {
    "backbone_config": {"out_features": ["stage2", "stage3", "stage4"], "out_indices": [2, 3, 4]},
    "encoder_in_channels": [64] * 3,
    "decoder_in_channels": [64] * 3,
}
_FORECAST = {"prediction_length": 8}
_SWIN_HEADS = {"num_heads": [2, 2, 4, 4]}
_FIXED_POSITIONS = {"pos_embed_rescale": None}  # training would draw a scale
_LAST_TWO = {"adapter_config": {"vision_feature_layer": [-1, -2]}}
_VQ = {"base_channels": 32, "channel_multiplier": [1, 1], "num_res_blocks": 1}
_TOKENIZER = {"num_filters": 8, "downsampling_ratios": [2, 4], "depths": [1, 1, 1]}
_EARLY_MERGER = {"insert_layer_id": 0, "vision_config": {"insert_layer_id": 0}}
_AUDIO_MERGED_BY_4 = {"audio_config": {"intermediate_size": 256}}

# The default config of these types lacks a kind of layer that checkpoints have, or does not run.
FROM_EXAMPLE = (
    *("bamba", "granitemoehybrid", "lfm2", "lfm2_moe", "recurrent_gemma", "zamba", "zamba2"),
    *("big_bird", "kolibri1_1", "minimax_m3_vl_text", "qwen4_exp", "qwen4_exp_text", "qwen4_moe", "qwen4_moe_text"),
)
MULTIMODAL_FROM_EXAMPLE = ("dots3_note", "glm5_next", "llama4", "minimax_m3_vl")
# With the usual weights, rounding alone puts some gradient of these at the tolerance. Theirs are halved.
ILL_CONDITIONED = ("markuplm", "mobilebert", "qwen4_exp", "qwen4_moe")
# Whole tiny configs, where the layers depend on each other in a way of the type's own.
WHOLE_CONFIGS = {
    "dory": {**_WINDOWED, "num_hidden_layers": 4, "n_input_layers": 1, "n_output_layers": 1, **_MILD},
    "reformer": {"vocab_size": 256, "hidden_size": 64, "axial_pos_embds": False, "is_decoder": True},
}
# Arguments of the full-size config. But for causal LMs, they also apply where the type is a part of another.
# The tables after this one are not for causal LMs at all.
DEFAULTS = {
    "beit": {"use_relative_position_bias": True},
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}},
    "data2vec-vision": {"use_relative_position_bias": True},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": {**_EXPERTS, "first_k_dense_replace": 1},
    "dots1": {**_EXPERTS, "first_k_dense_replace": 1},
    "esm": {"vocab_size": 128, "pad_token_id": 1, "mask_token_id": 120, "position_embedding_type": "rotary"},
    "gemma4_text": {"num_kv_shared_layers": 12},
    "hunyuan_v1_dense": _HEAD,
    "hunyuan_v1_moe": {**_HEAD, "num_experts": 8, "moe_topk": 2},
    "ministral": _HEAD,
    "nemotron": {"num_key_value_heads": 8},
    "wav2vec2-bert": {"vocab_size": 32},
    "wav2vec2-conformer": {"vocab_size": 32},
    "xmod": {"default_language": "en_XX"},
    **dict.fromkeys(("autoformer", "informer", "time_series_transformer"), _FORECAST),
    **dict.fromkeys(("conditional_detr", "dab-detr", "deformable_detr", "detr", "table-transformer"), _WITHOUT_TIMM),
}
# Changes to the full-size config once it is made, which leave a part's other fields as they are. They apply likewise.
CHANGES = {
    "apertus1p5": {
        "image_token_offset": 130,
        "audio_token_offset": 162,
        "vision_config": {**_VQ, "codebook_size": 32, "resolution": 8, "attn_resolutions": [4]},
        "audio_config": {"hidden_size": 64, "codebook_dim": 64, "codebook_size": 32, "num_filters": 4},
    },
    "cohere_asr_v2": {"alignment_head_config": {"word_timestamp_layer": 1, "word_boundary_layer": 0}},
    "deepseek_ocr2_text": _MOE_OCR,
    "dia": {"delay_pattern": [0, 1], "decoder_config": {"num_channels": 2}},
    "diffusion_gemma": {"vision_config": {}},
    "diffusion_gemma_text": {"num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 32},
    "ernie4_5_vl_moe_text": _rope(mrope_section=[22, 22, 20]),
    "fun_asr_nano": {
        "adaptor_config": {"intermediate_size": 16, "hidden_size": 64},
        "text_config": {"hidden_size": 64},
    },
    "gemma4": {"vision_config": {}, "audio_config": {}},
    "gemma4_unified": {"vision_config": {}, "audio_config": {}},
    "glm4v_moe_text": _GLM_ROPE,
    "glm4v_text": _GLM_ROPE,
    "glm_ocr_text": _GLM_ROPE,
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "2/4", "spatial_target_layers": [1] * 4},
    "hunyuan_vl_text": {**_HEAD, **_rope(mrope_section=[16, 16, 16, 16])},
    "kyutai_speech_to_text": {"num_codebooks": 4, "audio_pad_token_id": 0},
    "lfm2_vl": {"text_config": {"layer_types": ["conv", "full_attention"] * 16}},
    "mimi": {"upsample_groups": 64, "num_filters": 4, "num_quantizers": 4, "codebook_size": 128},
    "molmo2": _LAST_TWO,
    "molmo3": _LAST_TWO,
    "moonshine_streaming": {"num_key_value_heads": 8},
    "muse_spark_audio": {"patch_sizes": [4, 2], "hidden_sizes": [32, 64], "depths": [1, 1], "num_hidden_layers": 2},
    "nemotron_h_omni": {"audio_config": {"projection_hidden_size": 64, "projection_bias": False}},
    "paddleocr_vl_text": _QWEN_ROPE,
    "qwen2_5_omni_audio_encoder": {"n_window": 16},
    "qwen2_5_omni_text": _QWEN_ROPE,
    "qwen2_5_omni_thinker": {"vision_start_token_id": 151652},
    "qwen2_5_vl_text": _QWEN_ROPE,
    "qwen2_vl_text": _QWEN_ROPE,
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 151652},
    "reformer": {"axial_pos_embds": False, "axial_pos_embds_dim": [32, 32]},
    "step3p7": {"text_config": {"sliding_window": 512, "layer_types": ["full_attention", *["sliding_attention"] * 44]}},
    **dict.fromkeys(("donut-swin", "maskformer-swin", "swin", "swinv2"), _SWIN_HEADS),
}
# For the fields of towers that `shrink_config` leaves, because a checkpoint's processor depends on them.
CEILINGS = {
    r"max_source_positions": 48,
    r"n_window_infer": 200,
    r"context_size": 20,
    r"num_query_tokens|latent_query_num|resampler_num_latents|canvas_length": 8,
    r"pooling_kernel_size": 2,
    r"conv_dim|(output|latent|downsample|nemo_conv|post_conv_.*)_channels|.*_out_channel": 64,
    r"output_proj_dims|mm_embed_dim|codebook_dim": 64,
    r"num_conv_pos_embeddings": 16,
    r"apply_spec_augment|vae_std": 0,
    r"image_size": 128,
    r"(hidden|neck_hidden)_sizes|embed_dims|(mask|fpn)_feature_size|fusion_hidden_size": 64,
    r"depths|stage_num_blocks|num_block_repeats": 2,
    r"num_queries|num_detection_tokens": 10,
    r"num_filters": 8,
    r"speech_encoder_layers|t2u_.*coder_layers|conf_num_hidden_layers": 2,
    r"intra_bottleneck_size|true_hidden_size": 64,
}
# Changes to the tiny config.
TINY = {
    "aria": {"projector_patch_to_query_dict": {16: 4}},
    "chameleon": {
        "vocabulary_map": _vocabulary(
            lambda code: "IMGIMG" + "".join(chr(65 + int(digit)) for digit in str(code)) + "Z"
        ),
        "vq_config": {**_VQ, "num_embeddings": 32, "resolution": 8},
    },
    "dinov3_vit": _FIXED_POSITIONS,
    "emu3": {
        "vocabulary_map": _vocabulary(lambda code: f"<|visual token {code:06}|>"),
        "vq_config": {**_VQ, "codebook_size": 32, "attn_resolutions": [1], "hidden_size": 32},
    },
    "florence2": {"vision_config": {"depths": [1, 1, 1, 1]}},
    "glmasr": _AUDIO_MERGED_BY_4,
    "granite4_vision": {**_TILES, "vision_config": {"image_size": 56, "patch_size": 14}},
    "inkling_mm_model": {"vision_config": {"patch_size": 2, "n_layers": 3, "num_hidden_layers": 3}},  # fewer need scipy
    "internvl": {"vision_config": {"image_size": [56, 56]}},
    "janus": {"vq_config": {**_VQ, "num_embeddings": 32}},
    "layoutlmv3": {"coordinate_size": 8, "shape_size": 16, "input_size": 64},
    "llava_next": _TILES,
    "llava_next_video": _TILES,
    "llava_onevision": _TILES,
    "markuplm": {"max_depth": 2},  # the sum over 50 levels saturates attention
    "minicpm_ocr": _EARLY_MERGER,
    "minicpmv4_6": _EARLY_MERGER,
    "minicpmv4_7": _EARLY_MERGER,
    "mllama": {"vision_config": {"vision_output_dim": 128}},
    "muse_glimmer": {"out_hidden_size": 256},
    "muse_spark": {"out_hidden_size": 256},
    "owlv2": _LONGER_TEXT,
    "owlvit": _LONGER_TEXT,
    "phi4_multimodal": {"vision_config": {"crop_size": 56}, "audio_config": {"input_size": 80}},
    "qianfan_ocr": {"vision_config": {"image_size": [56, 56]}},
    "qwen2_5_omni": {"enable_audio_output": False},
    "qwen3_omni_moe": {"enable_audio_output": False},
    "rt_detr": _THREE_STAGES,
    "rt_detr_v2": _THREE_STAGES,
    "sapiens2": _FIXED_POSITIONS,
    "vibevoice_asr": {"acoustic_tokenizer_encoder_config": _TOKENIZER, "semantic_tokenizer_encoder_config": _TOKENIZER},
    "videoprism": {"vision_config": {"num_spatial_layers": 1, "num_temporal_layers": 1, "num_auxiliary_layers": 1}},
    "vipllava": {"vision_feature_layer": [-1, -2]},
    "voxtral": _AUDIO_MERGED_BY_4,
}
