"""Averaging follows the graph: what `forward` returns, and where a loss or a weight comes from, does not matter."""

import copy
import gc
import weakref
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributions import Categorical
from transformers import LlamaForCausalLM

import spcore
from spcore import RankMismatchError, SpcoreError
from spcore.testing import Step, assert_same_step, example_batch, example_model, run_ranks
from spcore.testing.families import enable_checkpointing


def same(program, stock=None, ranks=3):
    """`program(model)` must leave the same gradients as on the stock model, and return the same tensors."""
    stock = stock or example_model("llama")

    def step(model):
        results = {str(index): tensor.detach() for index, tensor in enumerate(program(model) or ())}
        return Step(results, {name: parameter.grad for name, parameter in model.named_parameters()})

    expected = step(copy.deepcopy(stock))
    assert expected.outputs or any(grad is not None for grad in expected.gradients.values())
    run_ranks(lambda: assert_same_step(step(spcore.parallelize(stock)), expected), ranks, timeout=60)


def loss(model, ids):
    return model(ids, labels=ids, use_cache=False).loss


class Hiding(LlamaForCausalLM):
    def forward(self, ids, how):
        output = super().forward(ids, labels=ids if how == "stored" else None, use_cache=False)
        self.stored = output.loss
        if how == "distribution":
            return Categorical(logits=output.logits)
        return SimpleNamespace(logits=output.logits) if how == "object" else None


@pytest.mark.parametrize("functional", [False, True])
@pytest.mark.parametrize("how", ["distribution", "object", "stored"])
def test_whatever_forward_returns(tokens, how, functional):
    ids, stock = tokens(2, 7), example_model("llama")
    stock.__class__ = Hiding

    def program(model):
        result = model(ids, how)
        if how == "distribution":
            total = result.log_prob(ids).mean()
        else:
            total = result.logits.square().mean() if how == "object" else model.stored
        return torch.autograd.grad(total, list(model.parameters())) if functional else total.backward()

    same(program, stock)


@pytest.mark.parametrize("frozen_embeddings", [False, True])
@pytest.mark.parametrize("where", ["model", "model.layers.0.mlp", "model.layers.1"])
def test_a_loss_that_comes_only_from_a_hook(tokens, where, frozen_embeddings):
    def program(model):
        model.model.embed_tokens.requires_grad_(not frozen_embeddings)
        projection, losses = torch.linspace(-1, 1, 96).view(48, 2).requires_grad_(), []

        def hook(module, args, output):
            losses.append((output[0] @ projection).square().mean())  # the shards are equal, so their means add up

        model.get_submodule(where).register_forward_hook(hook)
        model(tokens(1, 16), use_cache=False)
        losses[-1].backward()
        return [projection.grad]

    same(program, ranks=2)


def test_a_loss_that_a_module_keeps(tokens):
    class Keeping(nn.Linear):
        def forward(self, hidden):
            output = super().forward(hidden)
            self.kept = output.square().mean()
            return output

    def program(model):
        model(tokens(1, 16), use_cache=False)
        model.model.layers[0].self_attn.q_proj.kept.backward()

    stock = example_model("llama")
    stock.model.embed_tokens.requires_grad_(False)
    stock.model.layers[0].self_attn.q_proj.__class__ = Keeping
    same(program, stock, ranks=2)


def test_functional_call_with_computed_weights(tokens):
    def program(model):
        weights = {name: 0.9 * weight for name, weight in model.named_parameters()}
        weights["lm_head.weight"].retain_grad()
        torch.func.functional_call(model, weights, (tokens(),), {"labels": tokens()}).loss.backward()
        return [weights["lm_head.weight"].grad]

    same(program)


@pytest.mark.slow
@pytest.mark.parametrize("checkpointing", [None, "plain", "reentrant"])
def test_tensors_that_hooks_bring_in(tokens, checkpointing):
    ids = tokens(2, 6)

    def program(model):
        if checkpointing:
            enable_checkpointing(model, reentrant=checkpointing == "reentrant")
        perturbation, seen = torch.zeros(2, 6, 48, requires_grad=True), []
        # The same shape as a shard of hidden states, and still a weight.
        table = torch.linspace(-1, 1, 4 * 48).view(1, 4, 48).requires_grad_()
        scale = nn.Parameter(torch.tensor(0.7))
        doubled = 2 * scale

        def perturb(module, args, output):
            seen.append(output + perturbation)
            seen[-1].retain_grad()
            return seen[-1]

        model.model.embed_tokens.register_forward_hook(perturb)
        model.model.layers[0].mlp.register_forward_hook(lambda *args: args[2] + table.sum(1))
        model.model.layers[1].mlp.register_forward_hook(lambda *args: args[2] * doubled)
        loss(model, ids).backward()
        return perturbation.grad, seen[-1].grad, table.grad, scale.grad

    same(program)


@pytest.mark.parametrize("rows", [5, 48])  # of a shard. 48 is the vectors' length too.
def test_weights_that_a_hook_makes_on_first_use(tokens, rows):
    def program(model):
        made, earlier = [], torch.zeros(48)

        def steer(module, args, output):
            if not made:
                made.extend([torch.zeros(48, requires_grad=True), output.new_zeros(1, 1, 48, requires_grad=True)])
                made.extend([nn.Parameter(torch.zeros(1, rows, 48)), earlier.requires_grad_()])
            return output + made[0] + made[1] + made[2].sum(1) + made[3]

        model.model.layers[0].mlp.register_forward_hook(steer)
        loss(model, tokens(1, 3 * rows)).backward()
        return [weight.grad for weight in made]

    same(program)


def test_the_gradient_of_a_computed_steering_vector(tokens):
    def program(model):
        vector = 0.1 * torch.ones(48, requires_grad=True)
        model.model.layers[0].mlp.register_forward_hook(lambda *args: args[2] + vector)
        return torch.autograd.grad(loss(model, tokens()), vector)

    same(program)


@pytest.mark.parametrize("length", [16, 17])
def test_a_leaf_for_each_token_stays_its_ranks_own(tokens, length):
    def gradient(model, gather):
        probes, gathers = [], []

        def add_probe(module, args, output):
            probes.append(torch.zeros_like(output, requires_grad=True))
            return output + probes[-1]

        model.model.layers[0].mlp.register_forward_hook(add_probe)
        model.model.layers[1].register_forward_hook(lambda *args: gathers.append(gather()))
        loss(model, tokens(1, length)).backward(inputs=probes[:1])
        return gathers[0](probes[0].grad)

    expected = gradient(example_model("llama"), lambda: torch.clone)

    def main():
        whole = gradient(spcore.parallelize(example_model("llama")), lambda: spcore.current_shard().gather)
        torch.testing.assert_close(whole / 2, expected)  # the mean over the ranks, of which one has each token

    run_ranks(main, 2, timeout=60)


@pytest.mark.parametrize("reentrant", [None, True])
def test_a_leaf_that_a_replaced_forward_makes_from_the_shard(tokens, reentrant):
    def program(model):
        if reentrant:
            enable_checkpointing(model, reentrant=True)
        mlp = model.model.layers[0].mlp
        mlp.forward = lambda hidden: type(mlp).forward(mlp, hidden).detach().requires_grad_()
        loss(model, tokens()).backward()

    same(program)


def test_a_tensor_that_could_be_a_weight_or_a_shard_is_refused(tokens):
    def main():
        model, matrix = spcore.parallelize(example_model("llama")), torch.ones(8, 48, requires_grad=True)
        mlp = model.model.layers[0].mlp
        mlp.forward = lambda hidden: hidden + matrix.sum(0)
        with pytest.raises(SpcoreError, match=r"\[8, 48\].*nn\.Parameter"):
            loss(model, tokens(1, 16))
        matrix = nn.Parameter(matrix)
        loss(model, tokens(1, 16)).backward()

    run_ranks(main, 2, timeout=60)


def halve(grad):
    return grad / 2


def watch_gradients(module, args, output):
    output.retain_grad()
    output.register_hook(halve)


def test_a_hook_that_only_touches_gradients(tokens):
    def program(model):
        model.model.layers[0].register_forward_hook(watch_gradients)
        loss(model, tokens()).backward()

    same(program)


def test_computed_weights_are_freed_after_each_step(tokens):
    def main():
        model, ids = spcore.parallelize(example_model("llama")), tokens()
        gc.disable()
        for _ in range(6):
            weights = {name: 0.9 * weight for name, weight in model.named_parameters()}
            head = weakref.ref(weights["lm_head.weight"])
            torch.func.functional_call(model, weights, (ids,), {"labels": ids}).loss.backward()
            del weights
            assert head() is None

    run_ranks(main, 2, timeout=60)


def test_a_weight_in_a_replaced_forward_is_averaged_or_refused(tokens):
    def program(model, reentrant=False):
        enable_checkpointing(model, reentrant=reentrant)
        mlp, vector = model.model.layers[1].mlp, torch.linspace(-1, 1, 48).requires_grad_()
        mlp.forward = lambda hidden: type(mlp).forward(mlp, hidden) + vector
        loss(model, tokens()).backward()
        return [vector.grad]

    def refused():
        with pytest.raises(SpcoreError, match=r"re-entrant.*\[48\].*Register it"):
            program(spcore.parallelize(example_model("llama")), reentrant=True)

    same(program)
    run_ranks(refused, 2)


def test_a_hooks_weight_under_fsdp(tokens):
    def step(model):
        vector = torch.linspace(-1, 1, 48).requires_grad_()
        model.model.layers[0].mlp.register_forward_hook(lambda *args: args[2] + vector)
        loss(model, tokens()).backward()
        return vector.grad

    def main():
        model = spcore.parallelize(example_model("llama"))
        for module in (*model.model.layers, model):
            fully_shard(module)
        torch.testing.assert_close(step(model), step(example_model("llama")))

    run_ranks(main, 3)


def test_outside_weights_that_differ_between_ranks_are_refused(tokens):
    def main():
        model, rank = spcore.parallelize(example_model("llama")), dist.get_rank()
        equal, unequal = (torch.full((48,), value, requires_grad=True) for value in (1.0, float(rank)))
        for hook in (lambda *args: args[2] + unequal, lambda *args: args[2] + equal if rank else None):
            refusal = pytest.raises(RankMismatchError, match=r"from outside the model.*same hooks")
            with model.model.layers[1].mlp.register_forward_hook(hook), refusal:
                loss(model, tokens())
        # Looking is another matter.
        if rank == 0:
            model.model.layers[1].mlp.register_forward_hook(lambda *args: print((args[2] @ unequal).sum().item()))
        loss(model, tokens()).backward()

    run_ranks(main, 2, timeout=60)


class OneExpert(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(48))

    def forward(self, hidden):
        chosen = hidden[..., :1] > 20
        return hidden / 30 + chosen * self.weight if chosen.any() else hidden / 30


def test_the_only_trained_weight_is_used_by_one_rank(tokens):
    stock, ids = example_model("llama").requires_grad_(False), tokens()
    stock.model.layers[0].post_attention_layernorm = OneExpert()
    stock.model.embed_tokens.weight.data[1, 0], ids[0, 0] = 30, 1
    same(lambda model: loss(model, ids).backward(), stock)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [3, 8])
def test_a_frozen_checkpointed_tower_with_an_odd_image(ranks):
    stock = example_model("qwen2_5_vl")
    stock.model.visual.requires_grad_(False)
    like = example_batch(stock)
    ids = torch.tensor([[5, stock.config.vision_start_token_id, *[stock.config.image_token_id] * 121, 6, 7, 8]])
    is_image = ids == stock.config.image_token_id
    batch = {
        "input_ids": ids,
        "labels": ids.masked_fill(is_image, -100),
        "mm_token_type_ids": is_image.int(),
        "image_grid_thw": torch.tensor([[1, 22, 22]]),
        "pixel_values": torch.randn(484, like["pixel_values"].shape[1], generator=torch.Generator().manual_seed(0)),
    }

    def program(model):
        enable_checkpointing(model)
        model.enable_input_require_grads()
        model(**batch).loss.backward()

    same(program, stock, ranks)


@pytest.mark.parametrize("ranks", [1, 2])
def test_second_derivatives_are_refused(tokens, ranks):
    def main():
        stock, ids = example_model("llama"), tokens()
        model = spcore.parallelize(copy.deepcopy(stock))
        attention = model.model.layers[0].self_attn
        embeds = stock.model.embed_tokens(ids).detach().requires_grad_()
        for first in (attention.q_proj.weight, model.lm_head.weight, embeds):
            total = model(inputs_embeds=embeds, labels=ids).loss
            (grad,) = torch.autograd.grad(total, first, create_graph=True)
            with pytest.raises(SpcoreError, match="second derivatives"):
                torch.autograd.grad(grad.square().sum(), attention.v_proj.weight, allow_unused=True)
        loss(model, ids).backward(create_graph=True)
        loss(stock, ids).backward()
        torch.testing.assert_close(model.lm_head.weight.grad, stock.lm_head.weight.grad)
        with pytest.raises(SpcoreError, match="second derivatives"):
            attention.q_proj.weight.grad.square().sum().backward()

        q = torch.randn(1, 4, 2, 8, requires_grad=True)
        out = spcore.distributed_attention(q, q, q, spcore.AttentionConfig(2, 8, dtype=torch.float32))
        (grad,) = torch.autograd.grad(out.sum() + q.square().sum(), q, create_graph=True)
        with pytest.raises(SpcoreError, match="second derivatives"):
            torch.autograd.grad(grad.square().sum(), q)

    run_ranks(main, ranks, timeout=60)


def test_gradients_that_are_turned_on_inside_the_call_are_refused(tokens):
    class Stubborn(LlamaForCausalLM):
        @torch.enable_grad()
        def forward(self, ids):
            return super().forward(ids, labels=ids).loss

    def main():
        model = example_model("llama")
        model.__class__ = Stubborn
        with torch.no_grad():
            total = spcore.parallelize(model)(tokens())
        with pytest.raises(SpcoreError, match="enable_grad"):
            total.backward()

    run_ranks(main, 2)
