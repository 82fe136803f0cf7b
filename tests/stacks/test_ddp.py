import copy
import subprocess
import sys
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel as DDP

import spcore
from spcore.testing import Step, assert_same_step, example_model, run_ranks


@pytest.mark.parametrize(
    ("layouts", "steps"),
    [
        ([(2, 2)], 3),
        pytest.param([(2, 2)], 20, marks=[pytest.mark.slow, pytest.mark.every_version]),
        pytest.param([(4, 1), (1, 4)], 3, marks=pytest.mark.slow),
        pytest.param([(4, 1), (1, 4)], 20, marks=pytest.mark.full),
    ],
)
def test_training_is_the_same_in_every_layout(kit, layouts, steps):
    def rank():
        expected = kit.train(example_model("llama"), steps=steps)
        assert (expected.outputs["norms"] > 2.5).any()
        for layout in layouts:
            mesh = kit.mesh(*layout)
            model = DDP(spcore.parallelize(example_model("llama"), mesh["sp"]))
            assert_same_step(kit.train(model, mesh, steps=steps), expected)

    run_ranks(rank, 4)


@pytest.mark.slow
@pytest.mark.parametrize("over", ["world", pytest.param("data", marks=pytest.mark.every_version)])
def test_options_and_orders_of_wrapping(kit, over):
    def rank():
        mesh, stock = kit.mesh(2, 2), example_model("llama")
        expected = kit.train(copy.deepcopy(stock), steps=2, accumulation=2)
        wrap = partial(DDP, process_group=None if over == "world" else mesh["dp"].get_group())
        split = partial(spcore.parallelize, group=mesh["sp"])

        def inner_last(model):
            wrapper = wrap(model, find_unused_parameters=True)
            split(wrapper.module)
            return wrapper

        def with_hook(model):
            wrapper = wrap(split(model))
            wrapper.register_comm_hook(wrapper.process_group, allreduce_hook)
            return wrapper

        builds = [
            lambda model: wrap(split(model), gradient_as_bucket_view=True, bucket_cap_mb=0.02),
            lambda model: split(wrap(model), sync_gradients=True),
            inner_last,
            with_hook,
        ]
        for index, build in enumerate(builds):
            model = build(copy.deepcopy(stock))
            postpone = partial(spcore.no_sync, model) if index == 1 else model.no_sync
            assert_same_step(kit.train(model, mesh, steps=2, accumulation=2, postpone=postpone), expected)

    run_ranks(rank, 4)


def test_gradients_travel_once(kit):
    def rank():
        mesh, sizes = kit.mesh(2, 2), kit.count_reduced()
        model = DDP(spcore.parallelize(example_model("llama"), mesh["sp"]))
        kit.loss(model, 0, mesh).backward()
        assert not sizes

        model = DDP(spcore.parallelize(example_model("llama"), mesh["sp"]), process_group=mesh["dp"].get_group())
        with model.no_sync():
            kit.loss(model, 0, mesh).backward()
        assert not sizes
        kit.loss(model, 1, mesh).backward()
        assert sum(sizes) == sum(parameter.numel() for parameter in model.parameters())

    run_ranks(rank, 4)


def test_gradients_that_ddp_leaves_alone_are_averaged(kit):
    def rank():
        stock = example_model("llama")
        expected = kit.expected(stock)

        bypassed = DDP(spcore.parallelize(copy.deepcopy(stock)))
        kit.check(bypassed.module, expected)
        grads = torch.autograd.grad(kit.loss(bypassed), list(bypassed.parameters()))
        assert_same_step(Step({}, dict(zip(expected.gradients, grads, strict=True))), expected)

        ignoring = spcore.parallelize(copy.deepcopy(stock))
        DDP._set_params_and_buffers_to_ignore_for_model(ignoring, ["lm_head.weight"])
        kit.check(DDP(ignoring), expected)

        thawed = spcore.parallelize(copy.deepcopy(stock))
        thawed.model.layers[0].requires_grad_(False)
        wrapper = DDP(thawed)
        thawed.requires_grad_(True)
        kit.check(wrapper, expected)

        copied = copy.deepcopy(spcore.parallelize(DDP(copy.deepcopy(stock))).module)
        kit.check(copied, expected)

    run_ranks(rank, 2)


@pytest.mark.slow
def test_a_checkpoint_of_a_split_model_loads_without_spcore(kit, tmp_path):
    def rank():
        model = DDP(spcore.parallelize(example_model("llama")))
        kit.train(model, steps=2)
        tokens = kit.batch()["input_ids"]
        with torch.no_grad():
            logits = model.eval()(tokens).logits
        if dist.get_rank() == 0:
            torch.save((tokens, logits), tmp_path / "expected.pt")
        model.module.save_pretrained(tmp_path / "model")

    run_ranks(rank, 2)
    script = f"""
import sys
sys.modules["spcore"] = None  # any import of it fails
import torch, transformers
model, info = transformers.AutoModelForCausalLM.from_pretrained({str(tmp_path / "model")!r}, output_loading_info=True)
assert not any(info.values()), info
tokens, logits = torch.load({str(tmp_path / "expected.pt")!r})
torch.testing.assert_close(model(tokens).logits, logits, rtol=1e-4, atol=1e-4)
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)
    assert "spcore" not in (tmp_path / "model" / "config.json").read_text()
