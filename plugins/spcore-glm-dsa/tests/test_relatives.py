"""The models that add something to GLM-DSA's attention: gates, windows, sinks, shared latents and pooled keys."""

import dataclasses
from unittest import mock

import pytest
import spcore_glm_dsa
import torch
import torch.distributed as dist
import transformers
from spcore_glm_dsa.indexer import Scores
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers.models.glm5_next import modeling_glm5_next

import spcore
from spcore.testing import (
    Step,
    assert_same_step,
    check_family,
    check_generation,
    example_batch,
    example_model,
    run_ranks,
    run_step,
)

slow, full = pytest.mark.slow, pytest.mark.full
TYPES = [name for name in spcore_glm_dsa.examples if name not in ("glm_moe_dsa", "deepseek_v32")]
POOLS_IN_A_FUNCTION = hasattr(modeling_glm5_next, "prepare_compression_groups")
CASES = ["plain", "padded", "packed", "checkpointed", "reentrant"]


def is_split(model_type):
    return model_type in transformers.CONFIG_MAPPING and (model_type != "glm5_next" or POOLS_IN_A_FUNCTION)


def tiny(model_type, **config):
    if not is_split(model_type):
        pytest.skip("needs a later transformers")
    return example_model(model_type, **config)


def types(quick=(), slower=()):
    """All types. Those that are not named run only with --full."""
    return [pytest.param(name, marks=() if name in quick else slow if name in slower else full) for name in TYPES]


def text(rows, length, **more):
    tokens = torch.randint(3, 64, (rows, length), generator=torch.Generator().manual_seed(length))
    return {"input_ids": tokens, "labels": tokens, **more}


@pytest.mark.parametrize("model_type", types(quick=["hy_v4"], slower=["dots3_note", "mistral_large4", "glm5_next"]))
def test_training(model_type):
    check_family(tiny(model_type), ranks=2, strategies=["ring"], cases=["padded", "packed", "checkpointed"])


@pytest.mark.parametrize("model_type", types(quick=["glm5_next"], slower=["hy_v4_vl", "mistral_large4"]))
def test_generation(model_type):
    check_generation(tiny(model_type), ranks=2, new_tokens=4)


@full
@pytest.mark.parametrize("model_type", TYPES)
def test_larger_groups(model_type):
    model = tiny(model_type)
    # With shared latents, stock's own backward pass raises under reentrant checkpointing.
    cases = [case for case in CASES if (model_type, case) != ("mistral_large4", "reentrant")]
    check_family(model, ranks=3, strategies=["ulysses"], cases=cases)
    check_family(model, ranks=4, strategies=["hybrid"], cases=cases)
    check_generation(model, ranks=3)


def padded(mask):
    """No target is predicted from padding, where the result means nothing."""
    batch = text(*mask.shape, attention_mask=mask)
    return batch | {"labels": batch["labels"].masked_fill(mask * mask.roll(1, 1) == 0, -100)}


@pytest.mark.parametrize("model_type", types(slower=["glm5_next"]))
def test_awkward_batches(model_type):
    stock = tiny(model_type)
    left, holes = torch.ones(1, 24, dtype=int), torch.ones(2, 24, dtype=int)
    left[0, :19] = holes[0, 3:9] = holes[1, 11] = holes[1, 20:] = 0
    batches = {"a rank without tokens": text(1, 2), "only padding": padded(left), "holes": padded(holes)}
    expected = {name: run_step(stock, batch) for name, batch in batches.items()}

    tokens, offsets = text(1, 24)["input_ids"], torch.tensor([0, 13, 14, 24], dtype=torch.int32)
    positions = torch.cat([torch.arange(length) for length in offsets.diff()])[None]
    with torch.no_grad():
        apart = torch.cat([stock(part).logits for part in tokens.tensor_split([13, 14], dim=1)], dim=1)

    def on_rank():
        model = spcore.parallelize(stock)
        for name, batch in batches.items():
            try:
                assert_same_step(run_step(model, batch), expected[name])
            except AssertionError as error:
                raise AssertionError(f"{name}: {error}") from error
        packed = model(tokens, position_ids=positions, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets, use_cache=False)
        assert_same_step(Step({"logits": packed.logits.detach()}, {}), Step({"logits": apart}, {}))

    run_ranks(on_rank, 3)


@pytest.mark.parametrize("with_tail", [True, pytest.param(False, marks=full)])
def test_groups_are_finished_across_calls(with_tail):
    """Each call ends at another place in a group, and so does each row. The first ones finish none."""
    stock = tiny("glm5_next", text_config={"index_kpool_always_select_tail": with_tail}).eval()
    tokens = text(2, 31)["input_ids"]
    mask = torch.ones_like(tokens)
    mask[0, 0] = mask[1, 4:6] = 0

    @torch.no_grad()
    def converse(model):
        cache, logits = None, []
        for start, stop in [(0, 2), (2, 3), (3, 13), (13, 14), (14, 18), (18, 31)]:
            output = model(tokens[:, start:stop], attention_mask=mask[:, :stop], cache=cache, use_cache=True)
            cache = output.cache
            logits.append(output.logits)
        return Step({"logits": torch.cat(logits, dim=1)[mask.bool()]}, {})

    expected = converse(stock)
    run_ranks(lambda: assert_same_step(converse(spcore.parallelize(stock)), expected), 3)


def test_pooled_keys_are_cached_evenly():
    """In an unpadded row, groups of four end at every fourth token, and those are all on one rank."""
    stock = tiny("glm5_next", text_config={"index_kpool": 4, "index_topk": 8}).eval()
    tokens = text(1, 32)["input_ids"]

    @torch.no_grad()
    def on_rank():
        cache = spcore.parallelize(stock)(tokens, use_cache=True).cache
        return cache.layers[1].state["pooled keys"][0].any(1).sum().item()

    assert run_ranks(on_rank, 2) == [4, 4]


@slow
def test_audio_reaches_the_decoder():
    stock = tiny("dots3_note")
    config = stock.config
    per_token = config.audio_config.samples_per_token
    batch = text(1, 20, input_features=torch.randn(2, 16, 48), chunk_sample_lengths=torch.tensor([6, 4]) * per_token)
    batch["input_ids"][0, 4:14] = config.audio_token_id
    check_family(stock, batch, ranks=2, strategies=["ring"], cases=["plain"])


@slow
@pytest.mark.every_version
def test_pixtral_is_split_before_another_decoder():
    large = spcore_glm_dsa.examples["mistral_large4"]
    sizes = {"vocab_size": 128, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 4}
    config = {"text_config": sizes, "vision_config": large.config["vision_config"], "image_token_index": 126}
    example = dataclasses.replace(large, config=config)
    stock = example_model("mistral3", example=example)
    check_family(stock, example_batch(stock, example=example), ranks=2, strategies=["ring"], cases=["checkpointed"])


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.elements = max([self.elements, *(t.numel() for t in tree_leaves(result) if torch.is_tensor(t))])
        return result


@pytest.mark.parametrize("model_type", types(slower=["glm5_next"]))
def test_no_tensor_grows_faster_than_the_length(model_type):
    model = spcore.parallelize(tiny(model_type))

    def largest(length):
        with Largest() as seen, torch.no_grad():
            model(**text(1, length))
        return seen.elements

    assert largest(3000) <= min(2.1 * largest(1500), 3000**2 / 4)


def test_only_latents_pooled_keys_and_halos_travel():
    layers = {"num_hidden_layers": 2, "layer_types": ["full_attention"] * 2, "mlp_layer_types": ["dense"] * 2}
    stock = tiny("glm5_next", text_config={**layers, "indexer_types": ["full", "shared"]})
    config = stock.config.text_config

    def on_rank():
        model = spcore.parallelize(stock)
        first_layer = model.model.language_model.layers[0]
        with (
            mock.patch.object(dist, "batch_isend_irecv", wraps=dist.batch_isend_irecv) as spy,
            first_layer.register_forward_pre_hook(lambda *_: spy.reset_mock()),  # the embeddings have moved
        ):
            model(**text(1, 64))
        tensors = [op.tensor for call in spy.call_args_list for op in call.args[0] if op.op is dist.isend]
        return [tuple(tensor.shape) for tensor in tensors if tensor.ndim > 1]

    for *halos, pooled, latent, next_latent in run_ranks(on_rank, 2):
        assert sum(tokens for tokens, _ in halos) <= 2 * (config.index_kpool - 1)
        assert pooled[0] <= 32 // config.index_kpool + 2 and pooled[1] == config.index_head_dim
        assert latent[1] == next_latent[1] == config.kv_lora_rank


@pytest.mark.skipif(POOLS_IN_A_FUNCTION, reason="this transformers is new enough")
def test_inline_pooling_is_refused():
    with pytest.raises(spcore.UnsupportedModelError, match="Upgrade transformers"):
        spcore.parallelize(example_model("glm5_next"))


@pytest.mark.parametrize("step", [torch.tanh, lambda scores: scores * -1.0, lambda scores: scores.sum(1)])
def test_other_scores_are_refused(step):
    with pytest.raises(spcore.UnsupportedModelError, match="does not follow"):
        step(torch.matmul(torch.ones(1, 3, 2, 4), Scores(torch.ones(1, 3, 4))))


def test_a_forward_that_is_not_stock_is_refused():
    stock = tiny("axk2")
    attention = stock.model.layers[0].self_attn

    class Smoothed(type(attention)):
        def forward(self, hidden_states, **kwargs):
            return super().forward(hidden_states + hidden_states.roll(1, 1), **kwargs)

    attention.__class__ = Smoothed
    with pytest.raises(spcore.UnsupportedModelError, match="Smoothed"):
        spcore.parallelize(stock)(**text(1, 8))
