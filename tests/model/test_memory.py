"""Tiled MLPs and offloaded checkpoints: exact, and really smaller."""

import copy
import weakref

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import spcore
from spcore.cli.measuring import train_step
from spcore.cli.plan.fake_tensors import LiveBytes
from spcore.testing import assert_same_step, example_batch, example_model, run_ranks, run_step

BOTH = {"tile_mlp": True, "offload_activations": True}
LENGTH = 131  # two rows of it give each rank several uneven tiles


def checkpointed(model, how):
    if how == "wrapper":
        for index, layer in enumerate(model.model.layers):
            model.model.layers[index] = checkpoint_wrapper(layer)
    else:
        model.gradient_checkpointing_enable({"use_reentrant": how == "reentrant"})
    return model


def count_calls(module):
    calls = []
    module.register_forward_pre_hook(lambda module, args: calls.append(args[0].shape[-2]))
    return calls


def test_exact_under_every_kind_of_checkpoint(exact):
    def main():
        stock = example_model("llama")
        batch = example_batch(stock, LENGTH)
        exact(stock, batch, strategies=["ring"], tile_mlp=True)
        exact(copy.deepcopy(stock).double(), example_batch(stock, 2), strategies=["ring"], tile_mlp=True)
        for how in ("plain", "reentrant", "wrapper"):
            exact(checkpointed(copy.deepcopy(stock), how), batch, strategies=["ulysses"], **BOTH)

    run_ranks(main, 2)


def test_ranks_run_equally_many_tiles_and_restore_ends_them():
    def main():
        model = spcore.parallelize(example_model("llama"), tile_mlp=True)
        calls, width = count_calls(model.model.layers[0].mlp.down_proj), model.config.hidden_size
        tokens = torch.ones(1, 4 * width + 1, dtype=torch.long)  # one rank has a token more than two tiles' worth
        model(tokens)
        tiled = len(calls)
        with spcore.unsplit(model):
            model(tokens)
        spcore.restore(model)(tokens)
        assert calls[tiled:] == [4 * width + 1] * 2
        return tiled

    assert run_ranks(main, 2) == [2, 2]


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("gpt_oss", {"output_router_logits": True}),
        *(
            pytest.param(name, {}, marks=pytest.mark.slow)
            for name in ("mixtral", "deepseek_v3", "mpt", "falcon", "qwen3_next", "qwen2_5_vl", "siglip", "gemma3")
        ),
    ],
)
def test_exact_with_routers_residual_arguments_and_vision_towers(exact, model_type, config):
    stock = checkpointed(example_model(model_type, **config), "plain")
    run_ranks(lambda: exact(stock, example_batch(stock, LENGTH), strategies=["auto"], **BOTH), 2)


def test_two_forward_passes_before_one_backward_pass_and_autocast():
    stock = checkpointed(example_model("llama"), "plain")
    model = spcore.parallelize(copy.deepcopy(stock), **BOTH)
    for each in (stock, model):
        sum(each(**example_batch(stock, length), use_cache=False).loss for length in (LENGTH, 40)).backward()
    for mine, reference in zip(model.parameters(), stock.parameters(), strict=True):
        torch.testing.assert_close(mine.grad, reference.grad)
    with torch.autocast("cpu", torch.bfloat16):
        steps = [run_step(each, example_batch(stock, LENGTH)) for each in (model, stock)]
    assert_same_step(*steps, tolerance=0.05)


def test_tiles_lower_the_peak():
    def peak(**options):
        model = spcore.parallelize(checkpointed(example_model("llama", intermediate_size=512), "plain"), **options)
        batch = example_batch(model, 512)
        with LiveBytes(list(model.parameters())) as live:
            train_step(model, batch)
        return live.peak

    assert peak(tile_mlp=True) < 0.4 * peak()


@pytest.mark.parametrize("how", ["plain", "reentrant", "wrapper"])
@pytest.mark.parametrize("offload", [False, True])
def test_offloading_frees_each_layers_input(how, offload):
    model = checkpointed(example_model("llama", num_hidden_layers=3), how)
    spcore.parallelize(model, offload_activations=offload)
    inputs = []
    for layer in model.model.layers[1:]:
        layer.register_forward_pre_hook(lambda layer, args: inputs.append(weakref.ref(args[0].untyped_storage())))
    loss = model(**example_batch(model)).loss
    assert [held() is None for held in inputs] == [offload] * 2
    loss.backward()


def test_offloading_without_checkpoints_is_refused_and_leaves_the_model_usable():
    model = spcore.parallelize(example_model("llama"), offload_activations=True)
    batch = example_batch(model)
    with pytest.raises(spcore.SpcoreError, match="gradient_checkpointing_enable"):
        model(**batch)
    assert checkpointed(model, "plain")(**batch).loss.isfinite()


def test_a_model_without_mlps_is_refused():
    model = example_model("llama")
    for layer in model.model.layers:
        layer.mlp = torch.nn.Identity()
    with pytest.raises(spcore.SpcoreError, match="Leave the option out"):
        spcore.parallelize(model, tile_mlp=True)
    spcore.parallelize(model)
