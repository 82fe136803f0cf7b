"""Bad input raises on every rank, names the remedy, and leaves the model usable."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn

import spcore
from spcore import PluginError, RankMismatchError, SpcoreError, UnsupportedModelError
from spcore.host.registry import get_registry
from spcore.testing import assert_same_step, example_model, run_ranks, run_step


@pytest.fixture
def usable(tokens):
    batch = {"input_ids": tokens(), "labels": tokens()}
    expected = run_step(example_model("llama"), batch)
    return lambda model: assert_same_step(run_step(model, batch), expected)


def test_bad_calls(tokens, usable):
    def main():
        rank, ids = dist.get_rank(), tokens()
        model = spcore.parallelize(example_model("llama"))
        offsets = torch.tensor([0, 5, 16])
        for error, message, arguments in [
            (
                RankMismatchError,
                "input_ids is .* same, whole batch",
                {"input_ids": ids + rank * (torch.arange(16) == 9) * -1},
            ),
            (RankMismatchError, r"\[1, 16\].*\[1, 15\]", {"input_ids": ids[:, rank:]}),
            (RankMismatchError, "labels is missing", {"labels": ids if rank else None}),
            (SpcoreError, "output_attentions.*Leave it out", {"output_attentions": True}),
            (SpcoreError, "`position_bias`", {"position_bias": torch.zeros(1)}),
            (SpcoreError, "`temperature`.*leave it out", {"temperature": 2.0}),
            (SpcoreError, "outside the vocabulary", {"labels": ids.masked_fill(torch.arange(16) == 15, 128)}),
            (SpcoreError, "15 labels", {"labels": ids[:, 1:]}),
            (SpcoreError, "one entry for each token", {"attention_mask": torch.ones(1, 12)}),
            (SpcoreError, "detach", {"attention_mask": torch.zeros(1, 1, 16, 16, requires_grad=True)}),
            (SpcoreError, "rise from 0", {"cu_seq_lens_q": offsets[:2]}),
            (SpcoreError, "cu_seq_lens_k differs", {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets[::2]}),
            (SpcoreError, "no tokens", {"input_ids": ids[:0]}),
        ]:
            with pytest.raises(error, match=message):
                model(**{"input_ids": ids, **arguments})
        with pytest.raises(RankMismatchError, match="grad=False"), torch.set_grad_enabled(rank == 0):
            model(ids)
        with pytest.raises(SpcoreError, match=r"already parallel.*restore"):
            spcore.parallelize(model)
        with pytest.raises(SpcoreError, match="already parallel"):
            spcore.parallelize(model.model)
        with pytest.raises(SpcoreError, match="state_dict"):
            pickle.dumps(spcore.model.split.state.parallel_of(model).group)
        usable(model)

    run_ranks(main, 2)


def test_bad_options_and_weights(usable):
    def main():
        rank, model = dist.get_rank(), example_model("llama")
        for error, message, options in [
            (SpcoreError, r"ulysses_size=3 .*\[1, 2\]", {"ulysses_size": 3}),
            (SpcoreError, "impossible with strategy='ring'", {"strategy": "ring", "ulysses_size": 2}),
            (SpcoreError, "ulysses_size=3", {"ulysses_size": 3 if rank else 2}),
            (SpcoreError, "Choose from auto", {"strategy": "zigzag"}),
            (SpcoreError, "sync_gradients", {"sync_gradients": "yes"}),
            (PluginError, "no backend called 'tpu'", {"backend": "tpu"}),
            (SpcoreError, "ProcessGroup", {"group": 2}),
            (SpcoreError, "sequence dimension", {"group": dist.init_device_mesh("cpu", (1, 2))}),
            (RankMismatchError, "strategy is 'ring' on rank 0", {"strategy": ["ring", "ulysses"][rank]}),
        ]:
            with pytest.raises(error, match=message):
                spcore.parallelize(model, **options)
            assert "forward" not in vars(model)
        changed = copy.deepcopy(model)
        changed.lm_head.weight.data[5, 7] += rank * 1e-6
        with pytest.raises(RankMismatchError, match=r"lm_head\.weight.*same seed"):
            spcore.parallelize(changed)
        with pytest.raises(RankMismatchError, match="sliding_window"):
            spcore.parallelize(example_model("mistral", sliding_window=4 + rank))
        usable(spcore.parallelize(model))

    run_ranks(main, 2)


def test_attention_that_bypasses_the_interface_is_refused(tokens):
    def local_attention(hidden_states, **kwargs):
        return nn.functional.scaled_dot_product_attention(*[hidden_states] * 3, is_causal=True), None

    def main():
        model = example_model("llama")
        model.model.layers[1].self_attn.forward = local_attention
        with pytest.raises(UnsupportedModelError):
            spcore.parallelize(model)(tokens())

    run_ranks(main, 2)


def test_a_missing_plugin_is_named_even_if_one_rank_alone_lacks_it(tokens):
    def main():
        model = example_model("llama")
        expected = model(tokens()).logits
        if dist.get_rank():
            for plugin in list(get_registry().plugins):
                spcore.unregister_plugin(plugin.name)
        with pytest.raises(SpcoreError, match=r"No plugin knows .*model\.layers.*Install spcore-llama"):
            spcore.parallelize(model)
        assert torch.equal(model(tokens()).logits, expected)

    run_ranks(main, 2)


def test_a_model_without_a_tower():
    with pytest.raises(ValueError, match="No plugin knows Linear"):
        spcore.parallelize(nn.Linear(2, 2))
    for function in (spcore.explain, lambda model: spcore.no_sync(model).__enter__()):
        with pytest.raises(SpcoreError, match="not parallel"):
            function(nn.Linear(2, 2))


def test_two_claims_on_one_tower():
    class Rival:
        @spcore.hookimpl
        def spcore_detect(self, model):
            return spcore.Family({"LlamaModel": spcore.Tower()}).detect(model)

    spcore.register_plugin(Rival(), "rival")
    try:
        with pytest.raises(PluginError, match="rival and spcore-llama both claim"):
            spcore.detect(example_model("llama"))
    finally:
        spcore.unregister_plugin("rival")


def test_a_layer_added_afterwards(tokens):
    model = spcore.parallelize(example_model("llama"))
    model.model.layers.append(copy.deepcopy(model.model.layers[0]))
    with pytest.raises(SpcoreError, match=r"gained layers.*restore"):
        model(tokens())


def test_weights_that_are_resized_or_replaced_afterwards_are_compared_again(tokens):
    def main():
        resize = lambda model: model.resize_token_embeddings(140, mean_resizing=False)  # noqa: E731
        for change in (resize, lambda model: model.set_output_embeddings(nn.Linear(48, 128, bias=False))):
            model = spcore.parallelize(example_model("llama"))
            torch.manual_seed(dist.get_rank())
            change(model)
            with pytest.raises(RankMismatchError, match="same seed"):
                model(tokens())

    run_ranks(main, 2)
