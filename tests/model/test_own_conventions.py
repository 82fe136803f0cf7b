"""Decoders that hand their layers a dict of masks, or that have a name of their own for their cache."""

import copy
import inspect
from types import SimpleNamespace

import pytest
import torch
from transformers import DynamicCache, LlamaModel
from transformers.masking_utils import create_causal_mask
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

import spcore
from spcore.testing import example_model

pytestmark = pytest.mark.skipif(
    "cache" not in inspect.signature(LlamaModel.forward).parameters, reason="the layers here name their cache `cache`"
)
TOKENS = torch.arange(3, 12)[None]


class Layer(LlamaDecoderLayer):
    def forward(self, hidden_states, attention_mask, **kwargs):
        return super().forward(hidden_states, attention_mask=attention_mask["causal"], **kwargs)


class Decoder(LlamaModel):
    def forward(self, input_ids, attention_mask=None, memory=None, use_cache=None):
        hidden = self.embed_tokens(input_ids)
        positions = torch.arange(input_ids.shape[1])[None] + (0 if memory is None else memory.get_seq_length())
        mask = create_causal_mask(
            config=self.config,
            inputs_embeds=hidden,
            attention_mask=attention_mask,
            cache=memory,
            position_ids=positions,
        )
        tables = self.rotary_emb(hidden, positions)
        for layer in self.layers:
            hidden = layer(hidden, {"causal": mask, "other": None}, position_embeddings=tables, cache=memory)
        return self.norm(hidden), memory


@pytest.fixture
def decoders():
    """The stock one and a parallel one."""
    stock = example_model("llama").model.eval()
    stock.__class__ = Decoder
    for layer in stock.layers:
        layer.__class__ = Layer
    family = spcore.Family({f"{__name__}.Decoder": spcore.Tower(cache_argument="memory", priority=1)})
    plugin = SimpleNamespace(spcore_detect=spcore.hookimpl(lambda model: family.detect(model)))
    spcore.register_plugin(plugin, name="own-conventions")
    yield stock, spcore.parallelize(copy.deepcopy(stock))
    spcore.unregister_plugin("own-conventions")


def test_a_mask_in_a_dict_is_the_layers_mask(decoders):
    mask = (TOKENS != 5).long()
    expected, actual = (decoder(TOKENS, mask, use_cache=False)[0] for decoder in decoders)
    torch.testing.assert_close(actual, expected)


@torch.no_grad()
def test_a_cache_is_taken_under_the_towers_name_for_it(decoders):
    stock, decoder = decoders
    expected = stock(TOKENS)[0][:, 5:]
    _, memory = decoder(TOKENS[:, :5], use_cache=True)
    assert isinstance(memory, spcore.SplitCache)
    with pytest.raises(spcore.SpcoreError, match="has no items"):
        memory[0]
    with spcore.unsplit(decoder), pytest.raises(spcore.SpcoreError, match="one rank's share"):
        decoder(TOKENS[:, 5:], memory=memory)
    torch.testing.assert_close(decoder(TOKENS[:, 5:], memory=memory)[0], expected)

    _, memory = decoder(TOKENS[:, :5], memory=DynamicCache())
    torch.testing.assert_close(decoder(TOKENS[:, 5:], memory=memory)[0], expected)
