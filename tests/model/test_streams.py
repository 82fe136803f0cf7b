"""Hidden states with several residual streams, before or after the dimensions that count tokens."""

import copy
import inspect
import types

import pytest
import torch
from torch import nn
from transformers import DynamicCache, LlamaForCausalLM, LlamaModel
from transformers.masking_utils import create_causal_mask
from transformers.modeling_outputs import BaseModelOutputWithPast
from transformers.models.llama.modeling_llama import LlamaDecoderLayer
from transformers.utils.output_capturing import capture_outputs

import spcore
from spcore.kit.lazy import Lazy
from spcore.testing import assert_same_step, check_family, check_generation, example_model, run_ranks, run_step
from spcore.testing.families import enable_checkpointing

STREAMS = 4
pytestmark = pytest.mark.skipif(
    "cache" not in inspect.signature(LlamaModel.forward).parameters, reason="the decoder here names its cache `cache`"
)
both_forms = pytest.mark.parametrize("dim", [2, 0], ids=["streams after tokens", "streams first"])


def as_transformers(function):
    """Only transformers' own code keeps lazy tensors split."""
    home = {**function.__globals__, "__name__": "transformers.made_up"}
    return types.FunctionType(function.__code__, home, argdefs=function.__defaults__)


class Fold(nn.Module):
    """A weighted sum of the streams."""

    def __init__(self, width, dim):
        super().__init__()
        self.gate = nn.Linear(STREAMS * width, STREAMS)
        self.dim = dim

    def forward(self, streams):
        streams = streams.movedim(self.dim, 2)
        return (self.gate(streams.flatten(2)).sigmoid()[..., None] * streams).sum(2)


class Layer(LlamaDecoderLayer):
    def __init__(self, config, index, dim):
        super().__init__(config, index)
        self.fold = Fold(config.hidden_size, dim)
        self.shares = nn.Parameter(torch.randn(STREAMS, 1))

    def forward(self, hidden_states, **kwargs):
        hidden_states.view(-1)  # the stock model's are contiguous
        update = super().forward(self.fold(hidden_states), **kwargs)
        return hidden_states + (update.unsqueeze(2) * self.shares).movedim(2, self.fold.dim).contiguous()


class Decoder(LlamaModel):
    def __init__(self, config, dim):
        super().__init__(config)
        self.layers = nn.ModuleList(Layer(config, index, dim) for index in range(config.num_hidden_layers))
        self.head = Fold(config.hidden_size, dim)
        self.dim = dim

    @capture_outputs(tie_last_hidden_states=False)
    @as_transformers
    def forward(self, input_ids=None, attention_mask=None, position_ids=None, cache=None, use_cache=None, **kwargs):
        kwargs.pop("inputs_embeds", None)
        embeddings = self.embed_tokens(input_ids)
        if use_cache and cache is None:
            cache = DynamicCache(config=self.config)
        if position_ids is None:
            position_ids = torch.arange(input_ids.shape[1])[None] + (0 if cache is None else cache.get_seq_length())
        mask = create_causal_mask(self.config, embeddings, attention_mask, cache=cache, position_ids=position_ids)
        if self.dim == 2:
            hidden = embeddings.unsqueeze(2).expand(-1, -1, STREAMS, -1).contiguous()
        else:
            hidden = torch.stack([embeddings * (stream + 1) for stream in range(STREAMS)])
        tables = self.rotary_emb(hidden, position_ids=position_ids)
        for layer in self.layers:
            hidden = layer(hidden, attention_mask=mask, position_embeddings=tables, cache=cache, **kwargs)
        last_stream = hidden[:, :, -1] if self.dim == 2 else hidden[-1]
        hidden = self.head(hidden) + torch.mean(hidden, dim=self.dim) * last_stream
        return BaseModelOutputWithPast(last_hidden_state=self.norm(hidden), cache=cache)


class Plugin:
    declares_streams = True

    @spcore.hookimpl
    def spcore_detect(self, model):
        return [
            spcore.Tower(
                module=module,
                tokenwise=("head", "norm"),
                stream_dim=module.dim if self.declares_streams else None,
                priority=1,
            )
            for module in model.modules()
            if isinstance(module, Decoder)
        ]


@pytest.fixture(autouse=True)
def plugin():
    plugin = Plugin()
    spcore.register_plugin(plugin, "streams")
    yield plugin
    spcore.unregister_plugin("streams")


def with_streams(dim):
    config = example_model("llama").config
    model = LlamaForCausalLM(config)
    model.model = Decoder(config, dim)
    return model


@both_forms
def test_training(dim):
    check_family(with_streams(dim), ranks=3, strategies=["ring"])


@pytest.mark.slow
@both_forms
def test_generation(dim):
    check_generation(with_streams(dim), ranks=2, new_tokens=3)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 3])
@both_forms
def test_hidden_states_under_offloading_and_with_as_many_tokens_as_streams(dim, ranks, tokens):
    stock = with_streams(dim)
    enable_checkpointing(stock)

    def main():
        model = spcore.parallelize(copy.deepcopy(stock), offload_activations=True, tile_mlp=True)
        for shape in [(STREAMS, STREAMS), (1, 2), (1, 3 * STREAMS), (2, 13)]:
            batch = {"input_ids": tokens(*shape), "output_hidden_states": True}
            expected = run_step(stock, batch)
            assert expected.outputs["hidden_states.1"].shape[dim] == STREAMS
            assert_same_step(run_step(model, batch), expected)

    run_ranks(main, ranks)


@both_forms
def test_no_rank_reads_the_whole_streams(dim, tokens, monkeypatch):
    stock = with_streams(dim)

    def main():
        model = spcore.parallelize(stock)
        monkeypatch.setattr(Lazy, "whole", lambda lazy: pytest.fail(f"read {type(lazy)} {lazy.shape}"))
        model(input_ids=tokens(2, 16), labels=tokens(2, 16)).loss.backward()

    run_ranks(main, 2)


@both_forms
@pytest.mark.parametrize("path", ["layers.1.fold", "head"])
def test_the_guard_tells_tokens_from_streams(dim, path, tokens):
    stock = with_streams(dim)
    stock.model.get_submodule(path).register_forward_hook(lambda module, args, output: output.cumsum(1))

    def main():
        with pytest.raises(spcore.UnsupportedModelError, match="mixes tokens"):
            spcore.parallelize(stock)(input_ids=tokens())

    run_ranks(main, 2)


def test_streams_that_no_plugin_declares_are_refused(plugin, tokens):
    plugin.declares_streams = False
    stock = with_streams(0)

    def main():
        with pytest.raises(spcore.UnsupportedModelError, match="stream_dim=None"):
            spcore.parallelize(stock)(input_ids=tokens())

    run_ranks(main, 2)
