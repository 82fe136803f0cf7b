import copy
import importlib
import shutil

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.utils import counters
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import spcore
from spcore.testing import assert_same_step, example_model, run_ranks

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def inductor_is_imported():
    """Once, here, so that forked ranks need not."""
    importlib.import_module("torch._inductor.compile_fx")


def packed(*lengths):
    tokens = torch.randint(3, 128, (1, sum(lengths)), generator=torch.Generator().manual_seed(lengths[0]))
    return {"input_ids": tokens, "labels": tokens, "position_ids": torch.cat([torch.arange(n) for n in lengths])[None]}


class Counting:
    """A backend that counts the graphs that it compiles, and the matrix products that they run."""

    def __init__(self):
        self.graphs = self.products = 0

    def __call__(self, graph, inputs):
        self.graphs += 1
        products = sum(node.target is torch._C._nn.linear for node in graph.graph.nodes)
        compiled = aot_autograd(fw_compiler=lambda graph, inputs: graph)(graph, inputs)

        def run(*args):
            self.products += products
            return compiled(*args)

        return run


def in_place(model, backend):
    for layer in model.model.layers:
        layer.compile(backend=backend)
    return model


def wrapped(model, backend, inner=lambda layer: layer):
    for index, layer in enumerate(model.model.layers):
        model.model.layers[index] = torch.compile(inner(layer), backend=backend)
    return model


def checkpointed(model):
    model.gradient_checkpointing_enable()
    return model


BUILDS = {
    "in place, after": lambda model, backend, kit: in_place(spcore.parallelize(model), backend),
    "wrapped, before": lambda model, backend, kit: spcore.parallelize(wrapped(model, backend)),
    "checkpointed and sharded": lambda model, backend, kit: kit.shard(
        in_place(checkpointed(spcore.parallelize(model)), backend), kit.world()
    ),
    "around checkpoint_wrapper": lambda model, backend, kit: wrapped(
        spcore.parallelize(model), backend, checkpoint_wrapper
    ),
}


@pytest.mark.parametrize("build", BUILDS)
def test_compiled_layers(kit, build, request):
    stock = example_model("llama")
    # A second length compiles every graph again, with symbolic shapes. By default the most involved build tries it.
    changes_length = build == "checkpointed and sharded" or request.config.getoption("--full")

    def rank():
        backend, graphs = Counting(), []
        model = BUILDS[build](copy.deepcopy(stock), backend, kit)
        for lengths in [(24,), (5, 7, 12), (20, 4)]:
            backend.products, loss = 0, stock(**packed(*lengths), use_cache=False).loss
            actual = model(**packed(*lengths)).loss
            assert backend.products == 2 * 7  # all that the two layers have
            torch.testing.assert_close(actual, loss)
            (loss + actual).backward()
            assert_same_step(kit.gradients(model), kit.gradients(stock))
            graphs.append(backend.graphs)
        # The first norm, the projections, the output projection, and the rest: both layers share them.
        assert graphs == [4, 4, 4]
        assert all("function attention" in reason for reason in counters["graph_break"]), counters["graph_break"]

        if changes_length:
            stock(**packed(9, 30), use_cache=False).loss.backward()
            model(**packed(9, 30)).loss.backward()
            assert_same_step(kit.gradients(model), kit.gradients(stock))

    run_ranks(rank, 2, timeout=540)


@pytest.mark.skipif(shutil.which("g++") is None, reason="Inductor needs a compiler")
def test_layers_compiled_by_inductor(kit):
    def rank():
        stock = example_model("llama")
        kit.check(in_place(spcore.parallelize(copy.deepcopy(stock)), "inductor"), kit.expected(stock))

    run_ranks(rank, 2, timeout=600)


def test_a_compiled_whole_model_is_exact(kit):
    def rank():
        stock = example_model("llama")
        model = torch.compile(spcore.parallelize(copy.deepcopy(stock)), backend="aot_eager")
        kit.check(model, kit.expected(stock))

    run_ranks(rank, 2)
