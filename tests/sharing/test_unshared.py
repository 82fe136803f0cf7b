"""Where sharing would change the result, a batch runs unshared, with one warning. What shows too late is refused."""

import copy
import logging
from contextlib import ExitStack
from functools import partial
from logging.handlers import BufferingHandler
from types import MethodType
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from shared_batches import in_rows, prompt_with_answers, saved_tokens

import spcore
from spcore.nested import list_tensors
from spcore.testing import assert_same_step, example_batch, example_model, run_ranks, run_step
from spcore.testing.comparison import relative_error
from spcore.testing.shrink import shrink_config

BATCH = in_rows(prompt_with_answers(10, [4, 3, 4]), "right")


def shared(stock):
    return spcore.parallelize(copy.deepcopy(stock), share_prefixes=True)


def assert_unshared(model, cause, step=lambda model: run_step(model, BATCH)):
    """Returns the result of the second of two steps."""
    handler = BufferingHandler(100)
    logging.getLogger("spcore.plan").addHandler(handler)
    results = [step(model) for _ in range(2)]
    logging.getLogger("spcore.plan").removeHandler(handler)
    (warning,) = (record.getMessage() for record in handler.buffer if record.levelno == logging.WARNING)
    assert "runs_unshared" in warning and cause in warning, warning
    assert cause in repr(spcore.explain(model)) and saved_tokens(model) == 0
    return results[-1]


def with_draws():
    for model_type, settings, cause in [
        ("llama", {"attention_dropout": 0.1}, "attention_dropout=0.1"),
        ("phi3", {"resid_pdrop": 0.1}, "Dropout has p=0.1"),
        ("mixtral", {"router_jitter_noise": 0.1}, "jitter_noise=0.1"),
    ]:
        stock = example_model(model_type, **settings)
        model = shared(stock)
        assert_unshared(model, cause)
        assert_same_step(run_step(model.eval(), BATCH), run_step(stock.eval(), BATCH))
        assert saved_tokens(model) == 20


def test_dropout_and_jitter_are_shared_only_in_evaluation():
    run_ranks(with_draws, 2, timeout=100)


def with_a_sampling_router(stock):
    assert_unshared(shared(stock), "Router draws random numbers")


@pytest.mark.slow
def test_a_draw_that_no_setting_shows_is_found_by_a_probe():
    config = shrink_config(transformers.PhimoeConfig())  # its router samples in training, even without jitter
    run_ranks(with_a_sampling_router, 2, transformers.AutoModelForCausalLM.from_config(config), timeout=100)


def with_other_layers():
    for model_type, cause in [("qwen3_next", "may keep a state"), ("bloom", "ALiBi")]:
        stock = example_model(model_type)
        assert_same_step(assert_unshared(shared(stock), cause), run_step(stock, BATCH))


@pytest.mark.full
def test_recurrent_layers_and_alibi_run_unshared():
    run_ranks(with_other_layers, 2, timeout=100)


def with_masks(stock):
    gap = BATCH | {"attention_mask": BATCH["attention_mask"].index_fill(1, torch.tensor([4]), 0)}
    assert_same_step(assert_unshared(shared(stock), "gaps", lambda model: run_step(model, gap)), run_step(stock, gap))

    # A caller's own mask counts as history: the second row stops seeing the first token at its seventh.
    mask = torch.ones(3, 1, 14, 14, dtype=torch.bool).tril()
    mask[1, :, 6:, 0] = False
    model, own = shared(stock), BATCH | {"attention_mask": mask}
    assert_same_step(run_step(model, own), run_step(stock, own))
    assert saved_tokens(model) == 6 + 10

    # Equal tokens at other positions, or of a model that looks ahead, are not the same.
    moved = BATCH | {"position_ids": torch.arange(14) + torch.tensor([[0], [0], [1]])}
    assert_same_step(run_step(model, moved), run_step(stock, moved))
    assert saved_tokens(model) == 10
    both_ways = {"input_ids": BATCH["input_ids"], "is_causal": False}
    assert_same_step(run_step(model, both_ways), run_step(stock, both_ways))
    assert saved_tokens(model) == 0


def test_masks_and_positions_decide_what_is_shared():
    run_ranks(with_masks, 2, example_model("llama"), timeout=100)


def with_gradients(stock):
    def gradient_of_embeddings(model):
        embeddings = model.get_input_embeddings()(BATCH["input_ids"]).detach().requires_grad_()
        model(inputs_embeds=embeddings, labels=BATCH["labels"]).loss.backward()
        return embeddings.grad

    model = shared(stock)
    actual = assert_unshared(model, "`inputs_embeds` takes a gradient", gradient_of_embeddings)
    assert relative_error(actual, gradient_of_embeddings(stock)) < 1e-4
    with torch.no_grad():
        model(inputs_embeds=stock.get_input_embeddings()(BATCH["input_ids"]))
    assert saved_tokens(model) == 20

    def gradient_of_perturbation(model):
        zeros = torch.zeros(3, 14, model.config.hidden_size, requires_grad=True)
        with model.get_input_embeddings().register_forward_hook(lambda module, args, output: output + zeros):
            model(**BATCH).loss.backward()
        return zeros.grad

    actual = assert_unshared(model, "A hook or a wrapped `forward`", gradient_of_perturbation)
    assert relative_error(actual, gradient_of_perturbation(stock)) < 1e-4

    # Two tokens with equal embeddings, as new ones have, still get a gradient each.
    with torch.no_grad():
        stock.get_input_embeddings().weight[1] = stock.get_input_embeddings().weight[BATCH["input_ids"][0, 5]]
    batch = copy.deepcopy(BATCH)
    batch["input_ids"][2, 5] = 1
    model = shared(stock)
    model.enable_input_require_grads()
    assert_same_step(run_step(model, batch), run_step(stock, batch))
    assert saved_tokens(model) == 10 + 5


@pytest.mark.parametrize("ranks", [1, 2])
def test_equal_values_that_need_a_gradient_each_get_it(ranks):
    run_ranks(with_gradients, ranks, example_model("llama"), timeout=100)


def with_a_projector_of_zeros():
    stock = example_model("llava")
    torch.nn.init.zeros_(stock.model.multi_modal_projector.linear_2.weight)
    batch = {name: torch.cat([value] * 2) for name, value in example_batch(stock).items()}
    batch["pixel_values"][-1] += 0.5
    assert_same_step(run_step(shared(stock), batch), run_step(stock, batch))


@pytest.mark.slow
def test_other_pixels_are_not_shared_even_if_their_features_are_equal():
    run_ranks(with_a_projector_of_zeros, 2, timeout=100)


def saliency_of_image_features():
    stock = example_model("llava")
    batch = {name: torch.cat([value] * 2) for name, value in example_batch(stock).items()}
    output = shared(stock)(**batch)
    features = list_tensors([value for name, value in output.items() if name.startswith("image")])
    features = [tensor for tensor in features if tensor.requires_grad]
    assert features
    assert all(gradient is None for gradient in torch.autograd.grad(output.loss, features, allow_unused=True))


@pytest.mark.slow
def test_shared_image_features_get_no_gradient_in_place_of_a_wrong_one():
    run_ranks(saliency_of_image_features, 1, timeout=100)


def with_hooks(stock):
    steering = torch.randn(3, 14, stock.config.hidden_size, generator=torch.Generator().manual_seed(0))
    reference, model = copy.deepcopy(stock), shared(stock)
    reference.model.layers[0].register_forward_hook(lambda module, args, output: output + steering)
    functions = {"shard": spcore.current_shard}  # no reading of the hook's code shows what it does
    with model.model.layers[0].register_forward_hook(lambda m, a, out: out + functions["shard"]().split(steering)):
        assert_same_step(assert_unshared(model, "A hook"), run_step(reference, BATCH))

    # A statistic counts every row's tokens, even if only one rank keeps it.
    for name in ("model.layers.1.mlp", "model.norm", "lm_head"):
        counts = []
        with ExitStack() as stack:
            if dist.get_rank() == 0:
                count = partial(lambda counts, module, args: counts.append(args[0].shape[-2]), counts)
                stack.enter_context(model.get_submodule(name).register_forward_pre_hook(count))
            model(BATCH["input_ids"])
        assert saved_tokens(model) == 0 and counts[-1:] in ([], [21])
    assert_same_step(run_step(model, BATCH), run_step(stock, BATCH))
    assert saved_tokens(model) == 20


def test_a_hook_on_the_shard_sees_every_rows_tokens():
    run_ranks(with_hooks, 2, example_model("llama"), timeout=100)


STEERING = torch.randn(3, 14, 1, generator=torch.Generator().manual_seed(0))


class Steered(torch.nn.Module):
    def forward(self, hidden):
        return hidden + self.steering(hidden)

    def steering(self, hidden):
        try:
            return spcore.current_shard().split(STEERING)
        except spcore.SpcoreError:  # in the stock model, and in the guard's probes
            return STEERING if hidden.shape[:2] == (3, 14) else 0


class Hiding(torch.nn.Module):
    """It acts only in a real call, and does not name what it does."""

    def __init__(self, action):
        super().__init__()
        self.action = action

    def forward(self, hidden):
        return hidden if hidden.shape[1] != 11 else self.action(hidden)


def with_own_modules(stock):
    def with_module(module):
        changed = copy.deepcopy(stock)
        changed.model.layers[0].mlp.act_fn = module
        return changed

    steered = with_module(Steered())
    assert_same_step(assert_unshared(shared(steered), "of your own"), run_step(steered, BATCH))
    for action, cause in [
        (lambda hidden: hidden + spcore.current_shard().split(STEERING), "splits a tensor of its own"),
        (lambda hidden: hidden * spcore.current_shard().layout.tokens(hidden.device)[:, None], "layout"),
        (lambda hidden: hidden + torch.rand_like(hidden) * (dist.get_rank() > 1), "has drawn"),
    ]:
        with pytest.raises(spcore.SpcoreError, match=f"{cause}.*sequence_parallel_options"):
            shared(with_module(Hiding(action)))(**BATCH)


def test_a_module_that_goes_by_token_runs_unshared_or_is_refused():
    run_ranks(with_own_modules, 2, example_model("llama"), timeout=100)


def with_a_wrap(stock, from_layer):
    """A plugin may take each token's entries by its number, and keep what it has split for later layers."""

    def split(wrap, shard, arguments):
        memo, tables = shard.forward.memo, arguments["position_embeddings"]
        if "cos" not in memo:
            memo["cos"] = shard.split(tables[0])
        sin = shard.split(tables[1])
        if shard.index >= from_layer:
            tokens = torch.cat([torch.arange(*run) for run in shard.layout.runs[shard.layout.rank]])
            sin = tables[1][:, tokens % 14]
        return {"position_embeddings": (memo["cos"], sin), "position_ids": None}

    with mock.patch.object(spcore.Wrap, "split", split):
        assert_same_step(assert_unshared(shared(stock), "shard's layout"), run_step(stock, BATCH))


@pytest.mark.parametrize("from_layer", [0, 1])
def test_a_plugin_that_splits_by_token_numbers_runs_unshared(from_layer):
    run_ranks(with_a_wrap, 2, example_model("llama"), from_layer, timeout=100)


def with_a_wrapped_forward(stock):
    given = []

    def forward(model, input_ids, **arguments):
        embeddings = model.get_input_embeddings()(input_ids) + given[-1]
        return type(model).forward(model, inputs_embeds=embeddings, **arguments)

    def gradient_of_perturbation(model):
        given.append(torch.zeros(3, 14, model.config.hidden_size, requires_grad=True))
        model(**BATCH).loss.backward()
        return given[-1].grad

    stock.forward = MethodType(forward, stock)
    actual = assert_unshared(shared(stock), "`inputs_embeds` takes a gradient", gradient_of_perturbation)
    assert relative_error(actual, gradient_of_perturbation(stock)) < 1e-4


def test_embeddings_from_a_wrapped_forward_get_each_rows_gradient():
    run_ranks(with_a_wrapped_forward, 1, example_model("llama"), timeout=100)


def diverging_after_a_layer():
    """Qwen3-VL's decoder adds features between its layers. The caller gives each row its own."""
    stock = example_model("qwen3_vl").model.language_model
    where = torch.zeros(3, 14, dtype=torch.bool).index_fill(1, torch.tensor([2, 3]), True)
    features = torch.randn(6, stock.config.hidden_size, generator=torch.Generator().manual_seed(0))
    batch = {"input_ids": BATCH["input_ids"], "visual_pos_masks": where, "deepstack_visual_embeds": [features]}
    model = shared(stock)
    model.gradient_checkpointing_enable()
    step = assert_unshared(model, "between its layers", lambda model: run_step(model, batch))
    assert_same_step(step, run_step(stock, batch))


def test_rows_that_part_between_layers_go_on_unshared():
    run_ranks(diverging_after_a_layer, 2, timeout=100)


def filling(stock):
    def fill(model):
        with torch.no_grad():
            cache = transformers.DynamicCache(config=stock.config)
            return model(BATCH["input_ids"], past_key_values=cache).logits

    assert relative_error(assert_unshared(shared(stock), "caller's own cache", fill), fill(stock)) < 1e-5


@pytest.mark.full
def test_a_callers_own_cache_is_filled_unshared():
    run_ranks(filling, 2, example_model("llama"), timeout=100)
