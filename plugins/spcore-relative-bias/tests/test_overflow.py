"""In float16, one infinity makes T5's blocks and BART's encoder layers clamp the hidden states of all tokens."""

import copy
import dataclasses

import pytest
import spcore_relative_bias
import torch
import torch.distributed as dist
from transformers.models.bart.modeling_bart import BartConfig, BartEncoder

import spcore
from spcore.testing import example_model, run_ranks

LARGE = 65_024.0  # finite, but beyond the clamp
CLAMPED = 64_512.0  # the largest float16 less 1,000, rounded


def t5():
    example = dataclasses.replace(spcore_relative_bias.examples["t5"], model_class="T5EncoderModel")
    encoder = example_model("t5", example=example, num_layers=1).encoder
    return encoder, encoder.block[0], encoder.block[0].layer[-1]


def bart():
    sizes = {"vocab_size": 16, "d_model": 32, "encoder_layers": 1, "encoder_attention_heads": 4, "encoder_ffn_dim": 48}
    encoder = BartEncoder(BartConfig(**sizes, dropout=0.0))
    return encoder, encoder.layers[0], encoder.layers[0].final_layer_norm


def clamped_values(encoder, layer, last, first_value, length):
    """Token 0 gets `first_value`, the others LARGE. Returns this rank's results, and which take a gradient."""
    values = torch.tensor([first_value, *[LARGE] * (length - 1)], dtype=torch.float16, requires_grad=True)
    own, results = [], []

    def plant(module, args, out):
        own.append(spcore.current_shard().layout.tokens(out.device) if dist.is_initialized() else slice(None))
        if dist.is_initialized() and dist.get_rank() == 0:
            assert not torch.isinf(out).any()  # no collective
        return out * 0 + values[own[0], None]

    def keep(module, args, out):
        results.append(out[0] if isinstance(out, tuple) else out)

    with last.register_forward_hook(plant), layer.register_forward_hook(keep):
        encoder(input_ids=torch.arange(3, 3 + length)[None])
        result = results[0][0, :, 0]
        result.sum().backward()
    return own[0], result.detach(), values.grad[own[0]] != 0


@pytest.mark.parametrize("build", [t5, bart])
def test_an_infinity_on_one_rank_clamps_the_others(build):
    encoder, layer, last = build()
    encoder.half()
    cases = [(torch.inf, 6), (torch.inf, 1), (1.0, 6)]
    expected = [clamped_values(encoder, layer, last, *case) for case in cases]
    assert (expected[0][1][-1], expected[2][1][-1]) == (CLAMPED, LARGE)

    def rank():
        spcore.parallelize(encoder)
        for reentrant in (None, False, True):
            if reentrant is not None:
                enable = getattr(encoder, "activation_checkpointing_enable", encoder.gradient_checkpointing_enable)
                enable({"use_reentrant": reentrant})
            for (first, length), (_, results, gradients) in zip(cases, expected, strict=True):
                own, result, gradient = clamped_values(encoder, layer, last, first, length)
                if dist.get_rank() < length:
                    assert result.tolist() == results[own].tolist()
                    assert gradient.tolist() == gradients[own].tolist()

    run_ranks(rank, 2, timeout=120)


@pytest.mark.slow
def test_such_an_encoder_is_not_split_by_sample_in_float16():
    stock = example_model("longt5", encoder_attention_type="transient-global", global_block_size=4)
    tokens = torch.randint(3, 128, (2, 8))

    def rank():
        for dtype, by in ((torch.float32, "sample"), (torch.float16, "whole")):
            model = spcore.parallelize(copy.deepcopy(stock).to(dtype))
            model(input_ids=tokens, labels=tokens)
            (split,) = (split for split in spcore.explain(model).splits if split.name == "encoder")
            assert split.by == by
        assert "overflows" in split.why

    run_ranks(rank, 2, timeout=120)
