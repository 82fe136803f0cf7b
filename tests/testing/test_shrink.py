"""A twin is tiny, runs, and keeps what makes its type different."""

import pytest
import torch
import transformers
from transformers import AutoConfig

from spcore.testing import shrink_config


def twin(model_type, **settings):
    return shrink_config(AutoConfig.for_model(model_type, **settings))


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "gemma3_text", "deepseek_v3", "qwen3_next", "gemma3", "llava"])
def test_the_twin_is_tiny_and_runs(model_type):
    config = AutoConfig.for_model(model_type)
    before = config.to_dict()
    tiny = shrink_config(config)
    assert type(tiny) is type(config) and config.to_dict() == before
    model = transformers.AutoModel.from_config(tiny)
    assert model.num_parameters() < 10**6
    assert model(input_ids=torch.arange(3, 12)[None], use_cache=False).last_hidden_state.isfinite().all()


def test_each_kind_of_layer_stays():
    assert twin("gemma3_text").layer_types == ["sliding_attention", "full_attention"]
    assert twin("qwen3_next").layer_types == ["linear_attention", "full_attention"]
    mixed = twin("qwen3_moe", mlp_only_layers=[7, 9])
    assert (mixed.num_hidden_layers, mixed.mlp_only_layers) == (2, [1])
    leading = twin("deepseek_v3")
    assert (leading.num_hidden_layers, leading.first_k_dense_replace) == (2, 1)
    sharing = twin("gemma3n_text")
    assert set(sharing.layer_types[-sharing.num_kv_shared_layers :]) == {"sliding_attention", "full_attention"}


@pytest.mark.parametrize(("kv_heads", "kept"), [(32, 4), (8, 2), (1, 1)])
def test_heads_stay_grouped_as_they_were(kv_heads, kept):
    config = twin("llama", num_key_value_heads=kv_heads)
    assert (config.num_attention_heads, config.num_key_value_heads) == (4, kept)


def test_windows_and_experts_still_matter():
    assert twin("mistral").sliding_window < 10
    assert twin("mistral", sliding_window=None).sliding_window is None
    config = twin("qwen3_moe")
    assert 1 < config.num_experts_per_tok < config.num_experts < 10


def test_nothing_is_random_or_quantised():
    config = twin("gpt2", quantization_config={"quant_method": "awq"})
    assert config.attn_pdrop == config.resid_pdrop == config.embd_pdrop == 0
    assert not hasattr(config, "quantization_config")


def test_special_tokens_stay_distinct_and_in_the_vocabulary():
    config = twin("qwen2_vl")
    ids = {config.image_token_id, config.video_token_id, config.vision_start_token_id, config.text_config.eos_token_id}
    assert len(ids) == 4 and max(ids) < config.text_config.vocab_size


def test_rotary_lists_fit_the_smaller_head():
    text = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}}
    assert twin("qwen2_vl", text_config=text).text_config.rope_parameters["mrope_section"] == [3, 3, 2]
    factors = {"rope_type": "longrope", "short_factor": [1.0] * 48, "long_factor": [2.0] * 48}
    assert twin("phi3", rope_parameters=factors).rope_parameters["long_factor"] == [2.0] * 8


def test_a_vision_backbone_shrinks():
    config = twin("dinov2")
    output = transformers.AutoModel.from_config(config)(torch.zeros(1, 3, config.image_size, config.image_size))
    assert output.last_hidden_state.shape == (1, 17, 64)
