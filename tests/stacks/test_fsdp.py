import copy
from contextlib import contextmanager
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import spcore
from spcore.testing import assert_same_step, example_model, run_ranks
from spcore.testing.comparison import step_errors


@contextmanager
def switched_off(switch):
    switch(False)
    yield
    switch(True)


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
        expected, world = kit.train(example_model("llama"), steps=steps), kit.world()
        for layout in layouts:
            mesh = kit.mesh(*layout)
            model = kit.shard(spcore.parallelize(example_model("llama"), mesh["sp"]), world)
            assert_same_step(kit.train(model, mesh, steps=steps), expected)

    run_ranks(rank, 4)


@pytest.mark.slow
def test_any_mesh_with_accumulation(kit):
    def rank():
        mesh, stock = kit.mesh(2, 2), example_model("llama")
        expected = kit.train(copy.deepcopy(stock), steps=2, accumulation=2)
        transposed = DeviceMesh("cpu", mesh.mesh.T.contiguous(), mesh_dim_names=("sp", "dp"))
        cases = [
            (kit.world(), "set_requires_gradient_sync", True),
            (mesh["dp"], "set_requires_gradient_sync", "auto"),
            (mesh["dp"], None, "auto"),
            (mesh, "set_requires_all_reduce", "auto"),
            (transposed, "set_requires_gradient_sync", "auto"),
        ]
        for over, switch, sync in cases:
            model = spcore.parallelize(kit.shard(copy.deepcopy(stock), over), mesh["sp"], sync_gradients=sync)
            postpone = partial(switched_off, getattr(model, switch)) if switch else partial(spcore.no_sync, model)
            assert_same_step(kit.train(model, mesh, steps=2, accumulation=2, postpone=postpone), expected)

        # The mesh has half of the group's ranks.
        model = kit.shard(spcore.parallelize(copy.deepcopy(stock)), mesh["sp"])
        kit.check(model, kit.expected(stock))

    run_ranks(rank, 4)


def test_gradients_travel_once(kit):
    def rank():
        mesh, sizes = kit.mesh(2, 2), kit.count_reduced()
        model = kit.shard(spcore.parallelize(example_model("llama"), mesh["sp"]), kit.world())
        kit.loss(model, 0, mesh).backward()
        assert not sizes

        model = kit.shard(spcore.parallelize(example_model("llama"), mesh["sp"]), mesh["dp"])
        with switched_off(model.set_requires_gradient_sync):
            kit.loss(model, 0, mesh).backward()
        assert not sizes
        kit.loss(model, 1, mesh).backward()
        assert sum(sizes) == sum(parameter.numel() for parameter in model.parameters())

    run_ranks(rank, 4)


class Outer(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.inner = model

    def forward(self, **batch):
        return self.inner(**batch)


PLANS = {
    "head": lambda model: [model.model.embed_tokens, model.lm_head],
    "norm and head": lambda model: [[model.model.norm, model.lm_head]],
    "inner model": lambda model: [model.model],
    "inner model and head": lambda model: [model.model, model.lm_head],
}


@pytest.mark.slow
@pytest.mark.parametrize("model_type", [pytest.param("llama", marks=pytest.mark.every_version), "gemma2"])
def test_separately_sharded_parts(kit, model_type):
    """The data-parallel groups have different lengths, and so different numbers of tiles. Gemma 2 caps its logits."""
    stock = example_model(model_type, tie_word_embeddings=False)

    def rank():
        mesh, world, expected = kit.mesh(2, 2), kit.world(), kit.expected(stock)
        for index, plan in enumerate(PLANS.values()):
            model = spcore.parallelize(copy.deepcopy(stock), mesh["sp"])
            kit.shard(model, mesh["dp"] if index == 3 else world, *plan(model))
            for _ in range(2):
                kit.check(model, expected, mesh)

    run_ranks(rank, 4, timeout=90)


@pytest.mark.slow
def test_logprobs_and_loss_from_a_sharded_norm_and_head(kit):
    def objective(model, batch, logits):
        output = model(**batch, use_cache=False)
        return output.loss + logits(output).sin().sum() / 50

    def rank():
        mesh, stock = kit.mesh(2, 2), example_model("llama")
        for part in range(2):
            batch = {**kit.batch(0, part, 2), "attention_mask": None}
            (objective(stock, batch, lambda output: output.logits.logsumexp(-1)) / 2).backward()
        model = spcore.parallelize(copy.deepcopy(stock), mesh["sp"])
        model.zero_grad()
        kit.shard(model, kit.world(), [model.model.norm, model.lm_head])
        batch = {**kit.batch(0, mesh["dp"].get_local_rank(), 2), "attention_mask": None}
        with spcore.reduce_logits(model, lambda logits, tokens: logits.logsumexp(-1)):
            objective(model, batch, lambda output: output.logits).backward()
        assert_same_step(kit.gradients(model), kit.gradients(stock))

    run_ranks(rank, 4, timeout=90)


@pytest.mark.slow
def test_unusual_wrappings(kit):
    def rank():
        mesh, world, stock = kit.mesh(2, 2), kit.world(), example_model("llama")
        expected = kit.expected(stock)

        def split():
            return spcore.parallelize(copy.deepcopy(stock), mesh["sp"])

        for over in (world, mesh["dp"]):
            outer = kit.shard(Outer(split()), over)
            kit.loss(outer, 0, mesh).backward()
            assert_same_step(kit.gradients(outer.inner), expected)

        # FSDP2 leaves an ignored parameter to the user to average over the data dimension.
        model = split()
        kit.shard(model, world, ignored_params={model.model.norm.weight})
        kit.loss(model, 0, mesh).backward()
        dist.all_reduce(model.model.norm.weight.grad.div_(2), group=mesh["dp"].get_group())
        assert_same_step(kit.gradients(model), expected)

        model = split()
        for index, layer in enumerate(model.model.layers):
            model.model.layers[index] = fully_shard(checkpoint_wrapper(layer), mesh=world)
        kit.check(fully_shard(model, mesh=world, reshard_after_forward=True), expected, mesh)

        for reentrant in (False, True):
            model = kit.shard(split(), mesh["dp"], reshard_after_forward=not reentrant)
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
            kit.check(model, expected, mesh)

    run_ranks(rank, 4, timeout=90)


@pytest.mark.slow
def test_mixed_precision_is_as_close_as_without_splitting(kit):
    def rank():
        world, stock = kit.world(), example_model("llama")
        expected = kit.expected(stock, 0, 1)
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)

        def worst_error(mesh, over):
            model = copy.deepcopy(stock)
            kit.shard(spcore.parallelize(model, mesh["sp"]) if over else model, over or world, mp_policy=policy)
            with switched_off(model.set_requires_gradient_sync):
                kit.loss(model, 0, mesh).backward()
            kit.loss(model, 1, mesh).backward()
            return max(step_errors(kit.gradients(model), expected).values())

        mesh = kit.mesh(2, 2)
        unsplit = worst_error(mesh, None)
        assert worst_error(mesh, world) < 2 * unsplit < 0.2
        assert worst_error(mesh, mesh["dp"]) < 2 * unsplit

    run_ranks(rank, 4)


def test_meta_device_initialisation(kit):
    def rank():
        mesh, stock = kit.mesh(2, 2), example_model("llama")
        with torch.device("meta"):
            model = type(stock)(stock.config)
        kit.shard(spcore.parallelize(model, mesh["sp"]), mesh["dp"]).to_empty(device="cpu")
        model.model.rotary_emb = copy.deepcopy(stock.model.rotary_emb)

        with torch.no_grad():
            for parameter in model.parameters():
                parameter.to_local().fill_(dist.get_rank())
        with pytest.raises(spcore.RankMismatchError, match="different weights"):
            kit.loss(model, 0, mesh)
        if hasattr(model, "reset_iter_state"):
            model.reset_iter_state()
        else:  # torch 2.11
            model.set_reshard_after_forward(True)
            model.reshard()

        set_model_state_dict(model, stock.state_dict(), options=StateDictOptions(full_state_dict=True))
        kit.check(model, kit.expected(stock), mesh)

    run_ranks(rank, 4)


@pytest.mark.slow
@pytest.mark.every_version
@pytest.mark.skipif(not hasattr(FSDPModule, "reset_iter_state"), reason="torch 2.11 cannot reset FSDP2")
def test_the_step_after_a_failed_backward_pass(kit):
    def fail(module, grad_output):
        raise MemoryError

    def rank():
        stock = example_model("llama")
        for over in (kit.world(), kit.mesh(1, 3)["dp"]):
            model = kit.shard(spcore.parallelize(copy.deepcopy(stock)), over)
            with model.model.layers[0].mlp.register_full_backward_pre_hook(fail), pytest.raises(MemoryError):
                kit.loss(model, 0).backward()
            model.zero_grad()
            model.reset_iter_state()
            model.zero_grad()
            kit.check(model, kit.expected(stock))

    run_ranks(rank, 3)


class Routed(nn.Module):
    """Experts of one size, of which a rank may use any: the third sees no token, the second those of one rank."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(48, 48) for _ in range(3))

    def forward(self, hidden):
        output = torch.zeros_like(hidden)
        for expert, chosen in zip(self.experts[:2], (hidden[..., 0] < 3, hidden[..., 0] >= 3), strict=True):
            if chosen.any():
                output[chosen] = expert(hidden[chosen])
        return output


def routed_model(kit):
    stock = example_model("llama")
    torch.manual_seed(0)
    stock.model.layers[0].mlp = Routed()
    stock.model.layers[0].post_attention_layernorm = nn.Identity()
    stock.model.embed_tokens.weight.data[1, 0] = 30
    tokens = kit.batch()["input_ids"][:1]
    tokens[0, 0] = 1
    return stock, tokens


def test_gradients_that_only_some_ranks_have(kit):
    def rank():
        stock, tokens = routed_model(kit)
        stock(tokens, labels=tokens).loss.backward()
        expected = kit.gradients(stock)
        assert [expected.gradients[f"model.layers.0.mlp.experts.{n}.bias"] is None for n in range(3)] == [0, 0, 1]
        for over in (kit.world(), kit.mesh(1, 2)["dp"]):
            model = kit.shard(spcore.parallelize(copy.deepcopy(stock)), over)
            model(tokens, labels=tokens).loss.backward()
            assert_same_step(kit.gradients(model), expected)

    run_ranks(rank, 2, timeout=60)


def test_replicas_round_alike_when_only_one_has_accumulated_a_gradient(kit):
    def rank():
        model, tokens = routed_model(kit)
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        kit.shard(spcore.parallelize(model), kit.mesh(1, 2)["dp"], mp_policy=policy)
        with switched_off(model.set_requires_gradient_sync):
            model(tokens, labels=tokens).loss.backward()
        model(tokens[:, 1:], labels=tokens[:, 1:]).loss.backward()
        return kit.gradients(model).gradients

    first, second = run_ranks(rank, 2, timeout=60)
    assert first["model.layers.0.mlp.experts.1.weight"].any() and first["model.layers.0.mlp.experts.2.weight"] is None
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.skipif(not hasattr(FSDPModule, "finalize_backward"), reason="needs a newer torch")
def test_reducing_after_the_backward_pass(kit):
    def rank():
        stock, tokens = routed_model(kit)
        stock(tokens, labels=tokens).loss.backward()
        expected = kit.gradients(stock)
        for over in (kit.world(), kit.mesh(1, 2)["dp"]):
            model = kit.shard(spcore.parallelize(copy.deepcopy(stock)), over)
            model.set_manual_backward_finalization(True)
            for during_the_pass in (False, True):
                model.set_requires_gradient_sync(during_the_pass)
                model(tokens, labels=tokens).loss.backward()
                model.set_requires_gradient_sync(True)
                model.finalize_backward()
                assert_same_step(kit.gradients(model), expected)

    run_ranks(rank, 2, timeout=60)


def test_restore_leaves_fsdp_as_it_was(kit):
    def rank():
        stock = example_model("llama")
        model = kit.shard(spcore.parallelize(copy.deepcopy(stock)), kit.world())
        expected = kit.expected(stock)
        kit.check(model, expected)
        spcore.restore(model)
        left = vars(model._get_fsdp_state()._fsdp_param_group)
        assert not {"pre_forward", "post_forward", "post_backward", "_spcore_overrides"} & set(left)
        kit.check(model, expected)

    run_ranks(rank, 2)


def test_refusals(kit):
    def rank():
        world = kit.world()
        model = kit.shard(spcore.parallelize(example_model("llama")), world)
        model.set_gradient_divide_factor(1.0)
        with pytest.raises(spcore.SpcoreError, match="set_gradient_divide_factor"):
            kit.loss(model)

        def tensor_parallel(model):
            plan = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel(), "down_proj": RowwiseParallel()}
            parallelize_module(model.model.layers[0].mlp, world, plan)
            return model

        def first_fsdp(model):
            return FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)

        for wrap, cause in [(tensor_parallel, "tensor or expert parallelism"), (first_fsdp, "FSDP1")]:
            with pytest.raises(spcore.SpcoreError, match=cause):
                spcore.parallelize(wrap(example_model("llama")))
            model = wrap(spcore.parallelize(example_model("llama")))
            with pytest.raises(spcore.SpcoreError, match=cause), torch.no_grad():
                kit.loss(model)

    run_ranks(rank, 2)


@pytest.mark.slow
@pytest.mark.every_version
def test_tiled_mlps_whose_parts_are_sharded_by_themselves(kit):
    stock = example_model("llama")

    def rank():
        mesh, model = kit.mesh(2, 2), copy.deepcopy(stock)
        kit.shard(model.model.layers[0].mlp.up_proj, kit.world())
        kit.shard(spcore.parallelize(model, mesh["sp"], tile_mlp=True), kit.world())
        kit.check(model, kit.expected(stock), mesh)

    run_ranks(rank, 4, timeout=60)


def test_generation_between_training_steps(kit):
    def rank():
        stock = example_model("llama")
        model, expected = kit.shard(spcore.parallelize(copy.deepcopy(stock)), kit.world()), kit.expected(stock)
        for _ in range(2):
            assert_same_step(kit.generate(model), kit.generate(stock))
            kit.check(model, expected)

    run_ranks(rank, 2)


def test_a_module_shared_with_a_sharded_model_is_not_taken_for_fsdp1(kit):
    """Some families have one activation module for all their models."""
    sharded, other = example_model("llama"), example_model("llama")
    other.model.layers[0].mlp.act_fn = sharded.model.layers[0].mlp.act_fn
    expected = kit.loss(other).detach()

    def rank():
        kit.shard(sharded, kit.world())
        torch.testing.assert_close(kit.loss(spcore.parallelize(other)), expected)

    run_ranks(rank, 2)
