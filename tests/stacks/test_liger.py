"""Liger's own `forward` and kernels, in Triton's interpreter, against the same model unsplit."""

import copy
import importlib
from contextlib import contextmanager
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist

import spcore
from spcore.kit.lazy import Sharded
from spcore.testing import Step, assert_same_step, example_model, run_ranks

pytestmark = pytest.mark.slow
LOSS_ALONE = {"rope": False, "rms_norm": False, "swiglu": False}  # the interpreter is slow
STATISTICS = {"return_token_accuracy": True, "return_predicted_tokens": True}


@pytest.fixture
def liger():
    """Liger patches transformers' modules, so it is applied only on the forked ranks."""
    pytest.importorskip("liger_kernel.transformers.monkey_patch")
    with importlib.import_module("triton_doubles").interpreted():
        yield importlib.import_module("liger_kernel.transformers")


@contextmanager
def tokens_scored():
    """Yields how many tokens each call of Liger's kernel is given."""
    kernels, counts = importlib.import_module("liger_kernel.ops.fused_linear_cross_entropy"), []
    original = kernels.fused_linear_cross_entropy_forward

    def counting(_input, **options):
        counts.append(len(_input))
        return original(_input, **options)

    with mock.patch.object(kernels, "fused_linear_cross_entropy_forward", counting):
        yield counts


def batch(length=9, rows=2):
    tokens = torch.randint(3, 128, (rows, length), generator=torch.Generator().manual_seed(length))
    return {"input_ids": tokens, "labels": tokens.masked_fill(torch.arange(length) % 4 == 2, -100)}


def step(kit, model, arguments):
    output = model(**arguments)
    (0.7 * output.loss).backward()
    results = {name: output[name].detach().double() for name in output if torch.is_tensor(output[name])}
    return Step(results, kit.gradients(model).gradients)


def check_on_the_share(kit, model, stock, arguments):
    """Exact, with each token scored on one rank, and with the hidden states never gathered."""
    expected = step(kit, stock, arguments)
    with tokens_scored() as counts, mock.patch.object(Sharded, "_assemble", side_effect=AssertionError):
        actual = step(kit, model, arguments)
    assert_same_step(actual, expected)
    tokens, ranks = arguments["input_ids"].numel(), dist.get_world_size()
    total = torch.tensor(counts)
    dist.all_reduce(total)
    assert total.tolist() == [max(tokens, ranks)] and counts[0] < tokens  # a rank without tokens has a dummy
    assert not spcore.explain(model).whole
    return actual


def test_the_loss_runs_on_the_share(kit, liger):
    def rank():
        stock = example_model("llama").train()
        liger._apply_liger_kernel_to_instance(stock, **LOSS_ALONE)
        model = spcore.parallelize(copy.deepcopy(stock))
        # Labels that the model gets right in the first row, and none in the second, which leaves a rank without any.
        guesses = stock(batch()["input_ids"]).logits.argmax(-1)
        guesses[0, :3], guesses[1] = 5, -100
        shifted = {**batch(), "labels": None, "shift_labels": guesses, **STATISTICS}
        assert 0 < check_on_the_share(kit, model, stock, shifted).outputs["token_accuracy"] < 1
        check_on_the_share(kit, model, stock, {**batch(), "num_items_in_batch": torch.tensor(31), **STATISTICS})
        check_on_the_share(kit, model, stock, {**batch(), "label_smoothing": 0.1, "lse_square_scale": 0.01})
        # Both tokens are scored. The first sees one key, so alone it gives the queries no gradient to compare.
        two_tokens = {**batch(length=2, rows=1), "labels": None, "shift_labels": torch.tensor([[5, 7]])}
        check_on_the_share(kit, model, stock, two_tokens)

        unscored = model(**{**batch(), "labels": torch.full((2, 9), -100)}, **STATISTICS)
        assert unscored.loss == 0 and unscored.token_accuracy.isnan()  # as Liger has it

        weighted = {**batch(), "ce_weight": torch.linspace(0.5, 2, 128)}
        assert_same_step(step(kit, model, weighted), step(kit, stock, weighted))
        assert [part.what for part in spcore.explain(model).whole] == ["the loss"]

    run_ranks(rank, 3, timeout=180)


@pytest.mark.parametrize("reduction", ["none", pytest.param("mean", marks=pytest.mark.full)])
def test_a_direct_call_gets_all_its_results(kit, liger, reduction):
    class Scorer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.decoder, self.head = example_model("llama").model, torch.nn.Linear(48, 20)

        def forward(self, input_ids):
            hidden = self.decoder(input_ids, use_cache=False).last_hidden_state.flatten(0, 1)
            options = {"reduction": reduction, "lse_square_scale": 0.1, "return_z_loss": True, **STATISTICS}
            targets = (input_ids.flatten() % 20).masked_fill(input_ids.flatten() < 30, -100)
            return liger.functional.liger_fused_linear_cross_entropy(
                hidden, self.head.weight, targets, self.head.bias, **options
            )

    stock = Scorer()

    def run(model):
        output = model(batch()["input_ids"])
        output.loss.square().sum().backward()
        results = {name: value.detach().double() for name, value in vars(output).items()}
        return Step(results, kit.gradients(model).gradients)

    def rank():
        function = liger.functional.liger_fused_linear_cross_entropy
        expected = run(stock)
        with tokens_scored() as counts:
            assert_same_step(run(spcore.parallelize(stock)), expected)
        assert set(counts) == {9}
        assert liger.functional.liger_fused_linear_cross_entropy is function

    run_ranks(rank, 2, timeout=180)


def test_a_patched_class_with_lora_checkpointing_and_fsdp(kit, liger):
    def rank():
        # The interpreter lacks libdevice's functions, and cannot run the SwiGLU kernel.
        language = importlib.import_module("triton.language")
        importlib.import_module("liger_kernel.ops.rms_norm").rsqrt = lambda x: language.rsqrt(x)
        liger.apply_liger_kernel_to_llama(swiglu=False)
        config = peft.LoraConfig(r=2, target_modules=["v_proj", "up_proj"], init_lora_weights=False)
        torch.manual_seed(0)
        stock = peft.get_peft_model(example_model("llama"), config).train()
        model = spcore.parallelize(copy.deepcopy(stock))
        model.gradient_checkpointing_enable()
        check_on_the_share(kit, kit.shard(model, kit.world()), stock, batch(length=5))

    run_ranks(rank, 2, timeout=180)


def test_liger_applied_after_parallelize_says_what_to_do(kit, liger):
    def rank():
        stock = example_model("llama").train()
        model = spcore.parallelize(copy.deepcopy(stock))
        for each in (stock, model):
            liger._apply_liger_kernel_to_instance(each, **LOSS_ALONE)
        assert_same_step(step(kit, model, batch(length=4)), step(kit, stock, batch(length=4)))
        (part,) = spcore.explain(model).whole
        assert "Call spcore.restore, then parallelize again" in part.why
        check_on_the_share(kit, spcore.parallelize(spcore.restore(model)), stock, batch(length=4))

    run_ranks(rank, 2, timeout=180)
