"""Where sharing would change the result, a batch runs unshared, with one warning. What shows too late is refused."""

import copy
import logging
from logging.handlers import BufferingHandler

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
    with model.model.layers[0].register_forward_hook(
        lambda m, a, output: output + spcore.current_shard().split(steering)
    ):
        assert_same_step(assert_unshared(model, "asks for the shard"), run_step(reference, BATCH))

    # These hide what they do behind a table, so it shows only once they run.
    functions = {"shard": spcore.current_shard, "draw": torch.rand_like}
    for hook, cause in [
        (lambda module, args, output: output + functions["shard"]().split(steering), "splits a tensor of its own"),
        (lambda module, args, output: output * functions["shard"]().layout.tokens(output.device)[:, None], "layout"),
        (lambda module, args, output: output + functions["draw"](output) * (dist.get_rank() > 1), "has drawn"),
    ]:
        with model.model.layers[0].register_forward_hook(hook), pytest.raises(spcore.SpcoreError, match=cause):
            model(**BATCH)
    assert_same_step(run_step(model, BATCH), run_step(stock, BATCH))
    assert saved_tokens(model) == 20


def test_a_hook_that_goes_by_token_runs_unshared_or_is_refused():
    run_ranks(with_hooks, 2, example_model("llama"), timeout=100)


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
