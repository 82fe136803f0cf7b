import copy

import pytest
import spcore_llama
import torch
import transformers
from torch import nn
from transformers.modeling_outputs import BaseModelOutputWithPooling

import spcore
from spcore.testing import (
    assert_same_step,
    check_family,
    check_generation,
    enlarge_weights,
    example_batch,
    example_model,
    run_ranks,
    run_step,
)

IMAGE, AUDIO = 113, 121


@pytest.mark.slow
def test_few_tokens_and_keys_that_are_cached_once():
    stock = example_model("gemma3n_text")
    tokens = example_batch(stock, 16)["input_ids"]

    def main():
        model = spcore.parallelize(copy.deepcopy(stock))
        for ids in (tokens[:1, :2], tokens[0].view(4, 4)):
            batch = {"input_ids": ids, "labels": ids, "output_hidden_states": True}
            assert_same_step(run_step(model, batch), run_step(stock, batch))

        output = model.eval().generate(tokens, max_new_tokens=2, return_dict_in_generate=True)
        cache = next(value for value in output.values() if isinstance(value, transformers.Cache))
        assert [layer.keys is None for layer in cache.layers] == [False, False, True, True]
        assert cache.is_initialized

    run_ranks(main, 3)


class ImageTower(nn.Conv2d):
    """In the place of timm's MobileNet."""

    def forward(self, pixel_values, **kwargs):
        return BaseModelOutputWithPooling(last_hidden_state=super().forward(pixel_values))


@pytest.fixture
def multimodal(monkeypatch):
    from_config = transformers.AutoModel.from_config

    def without_timm(config, **kwargs):
        return (
            ImageTower(3, 16, 4, stride=4) if config.model_type == "gemma3n_vision" else from_config(config, **kwargs)
        )

    monkeypatch.setattr(transformers.AutoModel, "from_config", without_timm)
    embedder = {"hidden_size": 16, "vocab_size": 8}
    audio = {"input_feat_size": 8, "conf_num_attention_heads": 2, "conf_num_hidden_layers": 1}
    config = transformers.Gemma3nConfig(
        text_config={**spcore_llama.examples["gemma3n_text"].config, "vocab_size_per_layer_input": 112},
        vision_config=transformers.Gemma3nVisionConfig(**embedder, vocab_offset=112),
        audio_config={**embedder, **audio, "vocab_offset": 120, "sscp_conv_channel_size": (4, 4)},
        vision_soft_tokens_per_image=4,
        audio_soft_tokens_per_image=3,
        image_token_id=IMAGE,
        audio_token_id=AUDIO,
    )
    torch.manual_seed(0)
    model = transformers.Gemma3nForConditionalGeneration(config)
    enlarge_weights(model)
    tokens = torch.randint(3, 100, (2, 21))
    tokens[0, 8:13] = torch.tensor([IMAGE] * 4 + [112])  # the tokens that end an image or a clip have tables too
    tokens[1, 2:6] = torch.tensor([AUDIO] * 3 + [120])
    batch = {
        "input_ids": tokens,
        "labels": tokens.masked_fill(tokens >= 112, -100),
        "pixel_values": torch.randn(1, 3, 8, 8),
        "input_features": torch.randn(1, 32, 8),
        "input_features_mask": torch.ones(1, 32, dtype=torch.bool),
    }
    return model, batch


@pytest.mark.slow
def test_images_and_audio(multimodal):
    check_family(*multimodal, ranks=2, strategies=["ulysses"], cases=["plain", "checkpointed"])


@pytest.mark.slow
def test_the_embedders_get_a_share_of_the_text(multimodal, monkeypatch):
    stock, batch = multimodal
    lengths = []

    def embedding(indices, *args, lookup=nn.functional.embedding, **kwargs):
        lengths.append(indices.numel())
        return lookup(indices, *args, **kwargs)

    def main():
        model = spcore.parallelize(copy.deepcopy(stock))
        monkeypatch.setattr(nn.functional, "embedding", embedding)
        model(**batch)
        assert max(lengths) == batch["input_ids"].numel() // 2

    run_ranks(main, 2)


@pytest.mark.slow
def test_the_callers_own_cache_has_layers_without_keys(multimodal):
    stock, batch = multimodal

    def logits_of(model):
        cache = transformers.DynamicCache(config=model.config.text_config)
        options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
        return model.eval().generate(batch["input_ids"][:, 8:], past_key_values=cache, **options).logits

    def main():
        actual = logits_of(spcore.parallelize(copy.deepcopy(stock)))
        torch.testing.assert_close(actual, logits_of(stock), atol=1e-4, rtol=1e-4)

    run_ranks(main, 2)


@pytest.mark.full
def test_generation_from_images_and_audio(multimodal):
    check_generation(*multimodal, ranks=3)
