"""Trainer's `torch_compile` and `use_liger_kernel`, against the stock Trainer on one rank."""

import importlib
import os

import pytest
import torch
import torch.distributed as dist
from accelerate import DistributedType, PartialState
from accelerate.state import AcceleratorState
from spcore_train import SequenceParallelMixin
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from transformers import Trainer, TrainingArguments

from spcore.testing import example_model, run_ranks

pytestmark = pytest.mark.slow
TOKENS = torch.randint(3, 128, (16, 6), generator=torch.Generator().manual_seed(0))
SAMPLES = [{"input_ids": row, "labels": row.masked_fill(row < 40, -100)} for row in TOKENS]
FSDP = {"use_cpu": False, "fsdp": True, "fsdp_config": {"version": 2}}


class Split(SequenceParallelMixin, Trainer):
    pass


def train(settings, model, **changes):
    """Split over the world, unless that is one rank. Returns the log and the weights."""
    ranks = dist.get_world_size()
    arguments = {"model": model, "args": TrainingArguments(**settings(ranks, max_steps=2, **changes))}
    if ranks == 1:
        trainer = Trainer(**arguments, train_dataset=SAMPLES)
    else:
        trainer = Split(**arguments, train_dataset=SAMPLES, sequence_parallel_size=ranks)
    trainer.train()
    weights = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    return trainer.state.log_history, weights


@pytest.mark.parametrize(
    ("sharded", "regional"),
    [
        (False, False),
        pytest.param(False, True, marks=pytest.mark.full),
        pytest.param(True, False, marks=pytest.mark.full),
        pytest.param(True, True, marks=pytest.mark.full),
    ],
)
def test_torch_compile_compiles_the_layers(settings, assert_same_run, sharded, regional):
    importlib.import_module("torch._inductor.compile_fx")  # once for all ranks
    model, products = example_model("llama"), []

    def counting(graph, inputs, **options):
        """Records the tokens of each of the layers' matrix products, as they run."""
        nodes = [node for node in graph.graph.nodes if node.target is torch._C._nn.linear]
        shapes = [node.meta["example_value"].shape for node in nodes]
        tokens = [shape[1] for shape in shapes if len(shape) == 3]  # the head's input has no batch dimension

        def run(*args):
            products.extend(tokens)
            return graph(*args)

        return run

    def main():
        # accelerate takes only the names of torch's own backends.
        torch._dynamo.backends.registry.lookup_backend("eager")
        torch._dynamo.backends.registry._COMPILER_FNS["eager"] = counting
        os.environ["ACCELERATE_DYNAMO_USE_REGIONAL_COMPILATION"] = str(regional)
        if sharded:  # accelerate shards only on accelerators, so it is told that the gloo ranks are such
            PartialState._prepare_backend = lambda *args: ("gloo", DistributedType.MULTI_GPU)
            os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
        run = train(settings, model, torch_compile=True, torch_compile_backend="eager", **(FSDP if sharded else {}))
        state = AcceleratorState()
        assert (state.is_fsdp2, state.dynamo_plugin.use_regional_compilation) == (sharded, regional)
        assert products == [4 * 6 // 2] * (4 * 2 * 7)  # half of a batch, in 4 passes through 2 layers
        return run

    [expected] = run_ranks(lambda: train(settings, model), 1, timeout=120)
    for actual in run_ranks(main, 2, timeout=300):
        assert_same_run(actual, expected)


def test_ligers_loss_runs_on_the_share(settings, assert_same_run):
    pytest.importorskip("liger_kernel.transformers.monkey_patch")
    kernels = importlib.import_module("liger_kernel.ops.fused_linear_cross_entropy")
    model, original, scored = example_model("llama"), kernels.fused_linear_cross_entropy_forward, []

    def counting(_input, **options):
        scored.append(len(_input))
        return original(_input, **options)

    def main():
        kernels.fused_linear_cross_entropy_forward = counting
        loss_alone = {"rope": False, "rms_norm": False, "swiglu": False}
        with importlib.import_module("triton_doubles").interpreted():
            run = train(settings, model, use_liger_kernel=True, liger_kernel_config=loss_alone)
        return run, scored

    [(expected, all_scored)] = run_ranks(main, 1, timeout=120)
    assert all_scored == [4 * 6] * 4
    for actual, own_scored in run_ranks(main, 2, timeout=120):
        assert_same_run(actual, expected)
        assert own_scored == [4 * 6 // 2] * 4
