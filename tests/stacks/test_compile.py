import copy
import importlib
import shutil

import accelerate.utils
import peft
import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.utils import counters
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.parallel import DistributedDataParallel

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
    """A backend that counts the graphs that it compiles, and the matrix products that they run.

    Unless it `lowers` them through AOTAutograd, as Inductor does, it is quicker.
    """

    def __init__(self, lowers=True):
        self.lowers = lowers
        self.graphs = self.products = 0
        self.ran = []

    def __call__(self, graph, inputs):
        self.graphs += 1
        products = sum(node.target is torch._C._nn.linear for node in graph.graph.nodes)
        compiled = aot_autograd(fw_compiler=lambda graph, inputs: graph)(graph, inputs) if self.lowers else graph

        def run(*args):
            self.products += products
            self.ran.append(graph)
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


def compiled_in_place(module, backend):
    module.compile(backend=backend)
    return module


def with_a_compiled_decoder(model, backend):
    compiled_in_place(model.model, backend)
    return model


def reentrant(model):
    model.gradient_checkpointing_enable({"use_reentrant": True})
    return model


def with_lora(model):
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, config)


def check_compiled_steps(kit, model, stock, backend, products=2 * 7):
    """Two packings of one length: both exact, with the layers' products compiled, and the second compiles nothing."""
    graphs = []
    for lengths in [(24,), (5, 7, 12)]:
        backend.products, loss = 0, stock(**packed(*lengths), use_cache=False).loss
        actual = model(**packed(*lengths)).loss
        assert backend.products == products
        torch.testing.assert_close(actual, loss)
        (loss + actual).backward()
        assert_same_step(kit.gradients(model), kit.gradients(stock))
        graphs.append(backend.graphs)
    assert graphs[0] == graphs[1]


WHOLE_MODELS = {
    "before, re-entrant": lambda model, backend, kit: spcore.parallelize(
        torch.compile(reentrant(model), backend=backend)
    ),
    "in place": lambda model, backend, kit: compiled_in_place(spcore.parallelize(model), backend),
    "the decoder alone": lambda model, backend, kit: with_a_compiled_decoder(spcore.parallelize(model), backend),
    "around DDP": lambda model, backend, kit: torch.compile(
        DistributedDataParallel(checkpointed(spcore.parallelize(model))), backend=backend
    ),
    "accelerate's regions, FSDP2": lambda model, backend, kit: kit.shard(
        accelerate.utils.other.compile_regions_fsdp2(spcore.parallelize(model), backend=backend), kit.world()
    ),
}


@pytest.mark.parametrize(
    "build", [pytest.param(name, marks=[] if "re-entrant" in name else pytest.mark.full) for name in WHOLE_MODELS]
)
def test_a_compiled_model_compiles_its_layers(kit, build):
    def rank():
        stock, backend = example_model("llama"), Counting()
        check_compiled_steps(kit, WHOLE_MODELS[build](copy.deepcopy(stock), backend, kit), stock, backend)

    run_ranks(rank, 2, timeout=300)


@pytest.mark.every_version
def test_a_compiled_model_with_lora_checkpointing_and_fsdp(kit):
    stock = with_lora(example_model("llama"))

    def rank():
        backend = Counting()
        model = torch.compile(spcore.parallelize(checkpointed(copy.deepcopy(stock))), backend=backend)
        check_compiled_steps(kit, kit.shard(model, kit.world()), stock, backend, products=2 * (7 + 4))
        assert backend.products == 2 * 2 * (7 + 4)  # the recomputation is compiled too

    run_ranks(rank, 2, timeout=300)


@pytest.mark.parametrize("sharded", [True, pytest.param(False, marks=pytest.mark.full)])
def test_a_layer_with_a_hook_or_a_setting_of_its_own_does_not_run_anothers_graphs(kit, sharded):
    def rank():
        stock, backend = example_model("llama", num_hidden_layers=3), Counting(lowers=False)
        stock.model.layers[1].mlp.register_forward_hook(lambda module, args, output: 1.5 * output)
        stock.model.layers[2].input_layernorm.variance_epsilon = 0.5
        model = spcore.parallelize(copy.deepcopy(stock))
        if sharded:  # torch drops some guards for FSDP2's modules
            kit.shard(model, kit.world())
        check_compiled_steps(kit, torch.compile(model, backend=backend), stock, backend, products=3 * 7)

    run_ranks(rank, 2 if sharded else 1, timeout=300)


def test_a_recomputation_takes_the_graphs_of_its_own_call(kit):
    """The second length brings dynamic graphs, which fit the first call too, and may save other tensors."""

    def rank():
        stock = example_model("llama", num_hidden_layers=1)
        backend = Counting(lowers=False)
        model = torch.compile(spcore.parallelize(checkpointed(copy.deepcopy(stock))), backend=backend)
        loss = model(**packed(12)).loss
        first_call = list(backend.ran)
        model(**packed(20))
        assert backend.graphs > len(first_call) > 0
        backend.ran.clear()
        (loss + stock(**packed(12)).loss).backward()
        assert backend.ran == first_call
        assert_same_step(kit.gradients(model), kit.gradients(stock))

    run_ranks(rank, 1, timeout=300)


def test_only_a_call_through_the_compiler_is_compiled_and_with_its_options(kit):
    counting, settings = Counting(lowers=False), set()

    def backend(graph, inputs, options):
        is_dynamic = any(isinstance(value, torch.SymInt) for value in inputs)
        settings.add((options["level"], is_dynamic))
        return counting(graph, inputs)

    def attributes(model):
        return [set(vars(module)) for module in model.modules()]

    def rank():
        model = example_model("llama", num_hidden_layers=1)
        compiled = torch.compile(model, backend=backend, dynamic=True, options={"level": 3})
        stock_attributes, limit = attributes(model), torch._dynamo.config.recompile_limit
        spcore.parallelize(model)
        with torch.no_grad():
            loss = compiled(**packed(24)).loss
            assert settings == {(3, True)} and counting.products == 7
            torch.testing.assert_close(model(**packed(24)).loss, loss)
        assert counting.products == 7
        assert attributes(spcore.restore(model)) == stock_attributes
        assert torch._dynamo.config.recompile_limit == limit

    run_ranks(rank, 1, timeout=300)


def test_a_model_that_is_compiled_in_place_generates(kit):
    def rank():
        stock, backend = example_model("llama", num_hidden_layers=1), Counting(lowers=False)
        model = compiled_in_place(spcore.parallelize(copy.deepcopy(stock)), backend)
        assert_same_step(kit.generate(model), kit.generate(stock))
        assert backend.products >= 5 * 7

    run_ranks(rank, 2, timeout=300)


def test_accelerates_regions_are_shallow_copies_that_run_split(kit):
    def rank():
        stock, backend = example_model("llama"), Counting(lowers=False)
        source = spcore.parallelize(checkpointed(copy.deepcopy(stock)))
        model = accelerate.utils.compile_regions(DistributedDataParallel(source), backend=backend)
        lengths = []
        source.model.layers[0].register_forward_pre_hook(lambda _, args: lengths.append(args[0].shape[1]))
        kit.check(model, kit.expected(stock))
        assert backend.products >= 2 * 2 * 7 and 0 < max(lengths) < kit.batch()["input_ids"].numel()
        with torch.compiler.set_stance("force_eager"):
            assert_same_step(kit.generate(model.module), kit.generate(stock))
            spcore.restore(source)
            torch.testing.assert_close(kit.loss(model.module), kit.loss(stock))

    run_ranks(rank, 2, timeout=300)
