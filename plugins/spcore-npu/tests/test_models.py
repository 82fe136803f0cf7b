"""Whole models on real ranks: gloo ones through the double, and HCCL ones where there is an NPU."""

import copy

import pytest
import torch
from torch.overrides import TorchFunctionMode

import spcore
from spcore.testing import (
    assert_same_step,
    check_family,
    check_generation,
    example_batch,
    example_model,
    run_ranks,
    run_step,
)

VISION_MODELS = ["qwen2_vl", "qwen2_5_vl"]


def on(device, batch, dtype=torch.float32):
    return {name: tensor.to(device, dtype if tensor.is_floating_point() else None) for name, tensor in batch.items()}


def matches_stock(stock, batch, device):
    stock, batch = stock.to(device), on(device, batch)
    expected = run_step(stock, batch)
    for strategy in ("ulysses", "ring"):
        model = spcore.parallelize(copy.deepcopy(stock), strategy=strategy, backend="npu", keep_logits=True)
        assert_same_step(run_step(model, batch), expected)


def infers_as_well_as_unsplit(stock, batch, device):
    stock = stock.to(device, torch.bfloat16).eval()
    with torch.no_grad():
        exact = copy.deepcopy(stock).float()(**on(device, batch), use_cache=False).logits
        batch = on(device, batch, torch.bfloat16)
        unsplit = stock(**batch, use_cache=False).logits
        split = spcore.parallelize(stock, strategy="ulysses", backend="npu", keep_logits=True)(**batch).logits
    assert (split - exact).norm() <= 2 * (unsplit - exact).norm()


@pytest.fixture
def launch(device, ranks_on_device):
    def run(check, model_type):
        stock = example_model(model_type)
        ranks_on_device(check, stock, example_batch(stock), device)

    return run


@pytest.mark.parametrize("model_type", ["qwen2", *VISION_MODELS])
@pytest.mark.slow
def test_a_model_matches_stock(launch, model_type):
    launch(matches_stock, model_type)


def test_vision_inference_on_the_unpad_op(launch, monkeypatch):
    monkeypatch.setenv("SPCORE_NPU_UNPAD", "1")
    launch(infers_as_well_as_unsplit, "qwen2_5_vl")


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["mistral", pytest.param("qwen2_vl", marks=pytest.mark.full), "qwen2_5_vl"])
def test_padding_packing_and_checkpointing(double, hccl_rules, model_type):
    check_family(model_type, ranks=3, backend="npu")


def test_generation(double):
    check_generation("mistral", ranks=2, new_tokens=3, backend="npu")


def test_a_declined_layer_runs_on_the_portable_kernel(double):
    check_family("gemma2", ranks=2, strategies=["ring"], cases=["plain"])
    stock = example_model("gemma2")
    with pytest.raises(spcore.SpcoreError, match="spcore-npu declines"):
        spcore.parallelize(stock, backend="npu")(**example_batch(stock))


@pytest.mark.parametrize("model_type", VISION_MODELS)
def test_the_vision_tower_uses_the_fused_ops(double, monkeypatch, model_type):
    monkeypatch.setenv("SPCORE_NPU_UNPAD", "1")
    stock = example_model(model_type).bfloat16()
    batch = on("cpu", example_batch(stock), torch.bfloat16)
    vision = stock.config.vision_config.depth * sum(name.startswith("pixel_values") for name in batch)  # images, videos
    model = spcore.parallelize(copy.deepcopy(stock))
    model(**batch)  # the trials

    def count(model, backward):
        double.calls.clear()
        run_step(model, batch, backward=backward)
        ops = [op for op, *_ in double.calls]
        return [ops.count(op) for op in ("rotary", "unpad", "fusion", "fusion_grad")]

    text = stock.config.get_text_config().num_hidden_layers
    assert count(model, backward=True) == [2 * vision, 0, vision + text, vision + text]
    assert count(model, backward=False) == [2 * vision, vision, text, 0]
    assert count(stock, backward=True) == count(spcore.restore(model), backward=True) == [0, 0, 0, 0]


@pytest.mark.slow
def test_collectives_keep_to_hccls_rules(double, hccl_rules):
    stock = example_model("qwen2_vl")
    batch = example_batch(stock)
    short = {"input_ids": torch.tensor([[5, 6, 7]]), "labels": torch.tensor([[5, 6, 7]])}  # one rank has no token

    def main():
        for strategy, dtype in (("ulysses", torch.float32), ("ring", torch.bfloat16), ("hybrid", torch.float32)):
            model = spcore.parallelize(copy.deepcopy(stock).to(dtype), strategy=strategy)
            run_step(model, on("cpu", batch, dtype))
            run_step(model, short)
            spcore.token_logprobs(model, input_ids=short["input_ids"]).sum().backward()
        return hccl_rules

    for called in run_ranks(main, 4):
        assert called >= {"all_reduce", "batch_isend_irecv"} and any(name.startswith("all_gather") for name in called)


def test_the_rules_catch_what_gloo_forgives(hccl_rules):
    def main():
        for tensor in (torch.ones(2, dtype=torch.float64), torch.ones(2, 3).T):
            with pytest.raises(AssertionError, match="all_reduce"):
                torch.distributed.all_reduce(tensor)

    run_ranks(main, 1)


def test_lengths_reach_the_host_once_a_forward_not_once_a_layer(double):
    class Reads(TorchFunctionMode):
        count = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            # The real lengths are several. Each layer is also handed one length, which never was on the device.
            self.count += function.__name__ in ("tolist", "cpu", "numpy") and args[0].numel() > 1
            return function(*args, **(kwargs or {}))

    def reads(depth):
        model = spcore.parallelize(example_model("qwen2_5_vl", vision_config={"depth": depth}))
        batch = example_batch(model)
        model(**batch)  # the trials
        with Reads() as mode:
            model(**batch)
        return mode.count

    assert 0 < reads(3) == reads(6)
