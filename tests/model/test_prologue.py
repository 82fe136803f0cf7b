"""Embeddings, rotary tables and image features stay on the shard, and are exact there."""

import ast
import copy
import functools
import re
from pathlib import Path

import peft
import pytest
import spcore_falcon
import spcore_llama
import spcore_moe
import spcore_qwen2vl
import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.modules.module import register_module_forward_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import spcore
from spcore.cli.plan.simulate import ImaginaryGroup
from spcore.kit.lazy import Lazy
from spcore.testing import assert_same_step, example_batch, example_model, run_ranks, run_step

VISION_LANGUAGE = [*spcore_qwen2vl.examples, "qwen3_5"]
DECODERS = [*spcore_llama.examples, *spcore_falcon.examples, *spcore_moe.examples, "qwen3_next"]
SAMPLE = {
    **dict.fromkeys([("llama", True), ("qwen3_moe", False), ("qwen3_vl", False)], ()),
    **dict.fromkeys(
        [("gemma3_text", False), ("falcon", False), ("mpt", False), ("qwen2_5_vl", True)], pytest.mark.slow
    ),
}
# A delta net uses an all-to-all under every strategy, so these models get attention in its place.
ONLY_ATTENTION = {"layer_types": ["full_attention"] * 3}
CHANGES = {"mpt": {"max_seq_len": 1 << 15}, "qwen3_next": ONLY_ATTENTION, "qwen3_5": {"text_config": ONLY_ATTENTION}}
# Otherwise the bucket of their gradients, or the sample of their weights, would be the largest tensor.
CHANGES |= {"gemma3n_text": {"intermediate_size": 8}, "llama4": {"vision_config": {"num_hidden_layers": 1}}}


class LargestFloats(TorchDispatchMode):
    """Finds the float tensor with the most values that an operation makes."""

    def __init__(self, given):
        super().__init__()
        self.given = {tensor.untyped_storage().data_ptr() for tensor in given}
        self.values, self.what = 0, None

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and not isinstance(tensor, Lazy) and tensor.is_floating_point():
                storage = tensor.untyped_storage()
                values = storage.nbytes() // tensor.element_size()
                if values > self.values and storage.data_ptr() not in self.given:
                    self.values, self.what = values, (operation, tensor.shape)
        return result


class SilentGroup(ImaginaryGroup):
    """Its imaginary peers send zeros, so that real tensors can be used."""

    def transfer(self, sends, receives):
        for tensor in receives.values():
            tensor.zero_()
        return super().transfer(sends, receives)


def video_batch(config, frames, side):
    """An image and a video, of `side x side` tokens a frame. Returns the batch and its number of patches."""
    start, end = config.vision_start_token_id, config.vision_end_token_id
    spans = 1 if config.model_type in ("qwen2_vl", "qwen2_5_vl") else frames
    row = [5, start, *[config.image_token_id] * side**2, end]
    row += [start, *[config.video_token_id] * (frames * side**2 // spans), end] * spans + [6] * 64
    tokens = torch.tensor([row])
    types = (tokens == config.image_token_id) + 2 * (tokens == config.video_token_id)
    vision = config.vision_config
    values = vision.in_channels * vision.temporal_patch_size * vision.patch_size**2
    batch = {"input_ids": tokens, "mm_token_type_ids": types, "labels": tokens.masked_fill(types > 0, -100)}
    for kind, name, count in (("image", "pixel_values", 1), ("video", "pixel_values_videos", frames)):
        batch[f"{kind}_grid_thw"] = torch.tensor([[count, 2 * side, 2 * side]])
        batch[name] = torch.randn(count * 4 * side**2, values, dtype=torch.float16)  # the model has to cast them
    return batch, 4 * side**2 * (frames + 1)


def with_lora_and_checkpointing(model):
    model.gradient_checkpointing_enable({"use_reentrant": True})
    model.enable_input_require_grads()
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    if model.config.model_type.startswith("llama4"):
        config.exclude_modules = ["router"]  # a `Linear` that returns a tuple, which PEFT cannot adapt
    return peft.get_peft_model(model, config)


def floor_cases():
    for model_type in DECODERS + VISION_LANGUAGE:
        for adapted in (False, True):
            marks = SAMPLE.get((model_type, adapted), pytest.mark.full)
            yield pytest.param(model_type, adapted, marks=marks, id=f"{model_type}-{'lora' if adapted else 'plain'}")


@pytest.mark.parametrize(("model_type", "adapted"), list(floor_cases()))
def test_no_float_tensor_has_more_than_four_values_for_each_token(model_type, adapted):
    model = example_model(model_type, **CHANGES.get(model_type, {}))
    if model_type in VISION_LANGUAGE:
        batch, tokens = video_batch(model.config, frames=127, side=8)
    else:
        batch, tokens = example_batch(model, 1 << 13), 1 << 14
    if "moe" in model_type or model_type in ("mixtral", "gpt_oss"):
        batch["output_router_logits"] = True
    if model_type == "bloom":  # without a mask, its own `forward` builds a bias with a value for each head and token
        batch["attention_mask"] = torch.ones_like(batch["input_ids"])
    if adapted:
        model = with_lora_and_checkpointing(model)
    spcore.parallelize(model, SilentGroup(1, 256), strategy="ring", gather_outputs=False)
    with LargestFloats(filter(torch.is_tensor, batch.values())) as largest:
        model(**batch).loss.backward()
    assert largest.values <= 4 * tokens, largest.what
    assert not spcore.explain(model).whole


@pytest.mark.parametrize("model_type", ["qwen2_5_vl", pytest.param("qwen3_vl_moe", marks=pytest.mark.slow)])
def test_outputs_that_stay_split_are_exact_when_read(model_type):
    def main():
        stock = with_lora_and_checkpointing(example_model(model_type))
        batch = {**example_batch(example_model(model_type), 40), "output_hidden_states": True}
        if "moe" in model_type:
            batch["output_router_logits"] = True
        model = spcore.parallelize(copy.deepcopy(stock), gather_outputs=False)
        assert isinstance(model(**batch).hidden_states[1], Lazy)
        for given in (batch, {name: value for name, value in batch.items() if name != "labels"}):
            assert_same_step(run_step(model, given), run_step(stock, given))

    run_ranks(main, 3)


def test_fsdp_units_around_the_tables_and_the_towers_gather_nothing(monkeypatch):
    def main():
        stock = example_model("qwen3_vl")
        batch = example_batch(stock, 40)
        expected = run_step(stock, batch)
        model = spcore.parallelize(copy.deepcopy(stock), gather_outputs=False)
        decoder, policy = model.model.language_model, MixedPrecisionPolicy(param_dtype=torch.float64)
        for module in (decoder.embed_tokens, *decoder.layers, decoder, model.model.visual, model.model, model):
            fully_shard(module, mp_policy=policy)
        monkeypatch.setattr(Lazy, "whole", lambda lazy: pytest.fail(f"read {type(lazy)} {lazy.shape}"))
        loss = model(**batch).loss
        loss.backward()
        gradients = {name: weight.grad.full_tensor() for name, weight in model.named_parameters()}
        actual = spcore.testing.Step({"loss": loss.detach()}, gradients)
        assert_same_step(actual, spcore.testing.Step({"loss": expected.outputs["loss"]}, expected.gradients))

    run_ranks(main, 3)


def test_dynamic_rotary_scaling_sees_the_whole_length(tokens):
    def main():
        rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 10.0}
        stock = example_model("llama", max_position_embeddings=16, rope_parameters=rope)
        model = spcore.parallelize(copy.deepcopy(stock))
        first_row_is_later = {"position_ids": torch.arange(32) + torch.tensor([[9], [0]])}
        for length, extra in ((40, {}), (24, {}), (12, {}), (32, first_row_is_later)):
            batch = {"input_ids": tokens(2, length), "labels": tokens(2, length), **extra}
            assert_same_step(run_step(model, batch), run_step(stock, batch))

    run_ranks(main, 3)


def test_embeddings_with_adapters_or_options_are_exact(exact):
    def main():
        configs = [
            peft.LoraConfig(r=2, target_modules=["embed_tokens", "q_proj"], init_lora_weights=False),
            peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["embed_tokens"]),
            peft.LoraConfig(r=2, target_modules=["q_proj"], trainable_token_indices=[5, 70]),
        ]
        batch = example_batch(example_model("llama"), 41)
        for config in configs:
            exact(peft.get_peft_model(example_model("llama"), config), batch, strategies=["ring"])
        for option in ({"scale_grad_by_freq": True}, {"max_norm": 0.01}):
            stock = example_model("llama")
            vars(stock.model.embed_tokens).update(option)
            exact(stock, batch, strategies=["ring"])

    run_ranks(main, 3)


def watch(how, module, seen):
    """Record the module's output, or the gradient of that."""

    def wrapper(*args, original=module.forward):
        seen.append(original(*args))
        return seen[-1]

    if how == "forward":
        module.register_forward_hook(lambda _, args, output: seen.append(output))
    elif how == "backward":
        module.register_full_backward_pre_hook(lambda _, grads: seen.append(grads[0]))
    elif how == "global":
        register_module_forward_hook(lambda called, args, output: seen.append(output) if called is module else None)
    else:
        module.forward = wrapper


@pytest.mark.parametrize("how", ["forward", "backward", "global", "wrapper"])
def test_a_hook_on_one_ranks_embedding_sees_all_tokens_and_is_reported(how):
    def main():
        stock = example_model("llama")
        batch = example_batch(stock, 20)
        model, seen, expected = spcore.parallelize(copy.deepcopy(stock)), [], []
        if dist.get_rank() == 1:
            watch(how, model.model.embed_tokens, seen)
            watch(how, stock.model.embed_tokens, expected)
        assert_same_step(run_step(model, batch), run_step(stock, batch))
        torch.testing.assert_close(seen, expected)
        return len(seen), [part.what for part in spcore.explain(model).whole]

    whole = ["the embeddings and rotary tables"]
    assert run_ranks(main, 2) == [(0, whole), (1, whole)]


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["llava", "qwen2_5_vl"])
def test_a_hook_on_one_rank_may_read_the_image_features(model_type):
    def main():
        stock = example_model(model_type)
        batch = example_batch(stock, 40)
        model, norms = spcore.parallelize(copy.deepcopy(stock), gather_outputs=False), []
        if dist.get_rank() == 0 and model_type == "llava":
            model.model.multi_modal_projector.register_forward_pre_hook(lambda _, args: norms.append(args[0].norm()))
        elif dist.get_rank() == 0:
            model.model.visual.register_forward_hook(lambda _, args, output: norms.append(output.pooler_output.norm()))
        assert_same_step(run_step(model, batch), run_step(stock, batch))
        return bool(norms)

    assert run_ranks(main, 2) == [True, False]


def test_token_logprobs_gathers_no_image_features():
    model = example_model("qwen3_vl")
    batch, patches = video_batch(model.config, frames=63, side=8)
    spcore.parallelize(model, SilentGroup(1, 128), strategy="ring")
    with LargestFloats(batch.values()) as largest:
        spcore.token_logprobs(model, **batch)
    assert largest.values <= 4 * patches, largest.what


def test_a_vision_model_that_was_compiled_in_place_works_after_restore():
    model = example_model("qwen2_vl")
    batch = example_batch(model)
    expected = model(**batch).loss
    spcore.parallelize(model).compile(backend="eager")
    with torch.compiler.set_stance("force_eager"):
        assert spcore.restore(model)(**batch).loss == expected


def test_a_token_outside_the_vocabulary_fails_on_every_rank(tokens):
    def main():
        stock = example_model("llama")
        model, bad = spcore.parallelize(copy.deepcopy(stock)), tokens(1, 20)
        bad[0, -1] = stock.config.vocab_size
        with pytest.raises(IndexError):
            model(bad)
        batch = example_batch(stock, 20)
        assert_same_step(run_step(model, batch), run_step(stock, batch))

    run_ranks(main, 2)


def test_embedding_dropout_draws_afresh_for_each_shard():
    def main():
        model = spcore.parallelize(example_model("gpt_neox", hidden_dropout=0.5).train())
        dropped = model(torch.full((1, 20), 5), output_hidden_states=True).hidden_states[0][0] == 0
        assert 0.4 < dropped.float().mean() < 0.6 and not torch.equal(dropped[:10], dropped[10:])

    run_ranks(main, 2)


def test_the_loss_passes_through_the_image_features_that_are_returned():
    def saliency(model, batch):
        output = model(**batch)
        return torch.autograd.grad(output.loss, output.image_outputs.pooler_output)

    def main():
        stock = example_model("qwen3_vl")
        batch = example_batch(stock, 40)
        torch.testing.assert_close(saliency(spcore.parallelize(copy.deepcopy(stock)), batch), saliency(stock, batch))

    run_ranks(main, 2)


def rotary_forwards():
    """The body of each `forward(x, position_ids)` of a rotary module in transformers, without its docstring."""
    for path in Path(transformers.__file__).parent.glob("models/*/modeling_*.py"):
        for source in re.findall(r"^class \w+RotaryEmbedding\(.*\n(?:(?: .*)?\n)+", path.read_text(), re.MULTILINE):
            methods = (node for node in ast.parse(source).body[0].body if isinstance(node, ast.FunctionDef))
            for method in methods:
                if method.name == "forward" and {"x", "position_ids"} <= {name.arg for name in method.args.args}:
                    yield ast.unparse(method.body[bool(ast.get_docstring(method)) :])


def test_transformers_rotary_modules_go_by_each_position_and_the_highest():
    """That is what lets them run on a share of the positions, with a stand-in for the hidden states."""
    known = ["position_ids = position_ids.expand(", "position_ids[..., None]", "[position_ids]", "max(position_ids)"]
    bodies = list(rotary_forwards())
    assert len(bodies) > 200
    for body in bodies:
        rest = re.sub("|".join(map(re.escape, [*known, "x.dtype", "x.device"])), "", body)
        assert not re.search(r"\b(position_ids|x)\b", rest), body


def test_a_replaced_forward_gets_all_positions(exact):
    def main():
        stock = example_model("llama")
        rotary = type(stock.model.rotary_emb)
        original = rotary.forward

        @functools.wraps(original)
        def centred(module, x, position_ids):
            return original(module, x, position_ids * 8 / position_ids.float().mean())

        rotary.forward = centred  # in this forked rank alone
        exact(stock, example_batch(stock, 30), strategies=["ring"])

    run_ranks(main, 2)


def test_large_outputs_that_are_gathered_are_reported(monkeypatch):
    monkeypatch.setattr("spcore.model.prologue.outputs._NOTICEABLE_BYTES", 1000)

    def main():
        model = spcore.parallelize(example_model("qwen3_vl"), keep_logits=True)
        batch = example_batch(model, 40)
        with torch.inference_mode():
            model(input_ids=batch["input_ids"].clamp(max=100))
            assert not spcore.explain(model).whole
            model(**batch)
        return [part.what for part in spcore.explain(model).whole]

    assert run_ranks(main, 2) == [["the outputs"]] * 2
