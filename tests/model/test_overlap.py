"""Without a wrapper, each layer's gradients are averaged while the backward pass goes on."""

import copy
import itertools
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.distributed._composable import replicate
from torch.nn.parallel import DistributedDataParallel

import spcore
from spcore.distributed import averaging
from spcore.distributed.group import Group
from spcore.model.gradients import overlap
from spcore.testing import Step, assert_same_step, example_batch, example_model, run_ranks

LAYERS = 3


class Traffic:
    """On a rank: logs the start and the end of each overlapped reduction, in order with the transfers."""

    def __init__(self):
        self.events, self.elements = [], 0
        start_sum, plain_sum, transfer = Group.start_all_reduce_, Group.all_reduce_, Group.transfer

        def logged_start(group, tensor):
            self.events.append(("start", tensor.numel()))
            self.elements += tensor.numel()
            started = start_sum(group, tensor)
            wait = started.wait
            started.wait = lambda: (self.events.append(("wait", tensor.numel())), wait())
            return started

        def logged_sum(group, tensor):
            self.elements += tensor.numel() if tensor.is_floating_point() and tensor.ndim else 0
            return plain_sum(group, tensor)

        def logged_transfer(group, *args):
            self.events.append(("transfer", 0))
            return transfer(group, *args)

        Group.start_all_reduce_, Group.all_reduce_, Group.transfer = logged_start, logged_sum, logged_transfer

    def kinds(self):
        return [kind for kind, _ in self.events]

    def check(self, program, stock, *, starts, once=True):
        """`program` must give stock's gradients, with the same calls in the same order on every rank."""
        stock = copy.deepcopy(stock)
        model = spcore.parallelize(copy.deepcopy(stock), strategy="ulysses")
        self.events, self.elements = [], 0
        program(model)
        program(stock)
        assert_same_step(gradients(model), gradients(stock))
        everyone = Group.of(None).all_gather_objects(self.events)
        assert all(events == self.events for events in everyone)
        reductions = [kind for kind in self.kinds() if kind != "transfer"]
        assert reductions == ["start", "wait"] * starts  # so one layer is in flight at most
        if once:
            assert self.elements <= sum(weight.numel() for weight in model.parameters() if weight.requires_grad)


def gradients(model):
    return Step({}, {name: parameter.grad for name, parameter in model.named_parameters()})


def loss(model, ids):
    return model(input_ids=ids, labels=ids, use_cache=False).loss


def llama(**options):
    return example_model("llama", num_hidden_layers=LAYERS, **options)


def no_sync(model):
    try:
        spcore.explain(model)
    except spcore.SpcoreError:
        return nullcontext()
    return spcore.no_sync(model)


def test_a_layer_is_reduced_while_the_one_before_it_computes(tokens):
    def rank():
        traffic = Traffic()

        def program(model):
            first = model.model.layers[0].mlp.up_proj
            first.register_full_backward_hook(lambda *_: traffic.events.append(("first layer", 0)))
            loss(model, tokens(2, 9)).backward()

        program(spcore.parallelize(llama()))
        kinds = [kind for kind in traffic.kinds() if kind != "transfer"]
        assert kinds == ["start", "wait", "start", "first layer", "wait", "start", "wait"]

    run_ranks(rank, 2, timeout=60)


@pytest.mark.slow
def test_ways_to_run_a_step(tokens):
    ids, other = tokens(2, 9), tokens(1, 14)

    def plain(model):
        loss(model, ids).backward()

    def with_a_rank_without_tokens(model):
        # Both tokens are scored. The first sees one key, so alone it gives the queries no gradient to compare.
        model(input_ids=ids[:1, :2], labels=ids[:1, :2], shift_labels=ids[:1, 1:3], use_cache=False).loss.backward()

    def two_calls(model):
        (loss(model, ids) + loss(model, other)).backward()

    def postponing(model):
        first = loss(model, ids)
        with no_sync(model):
            first.backward()
        loss(model, other).backward()

    def accumulating_in_place(model):
        plain(model)
        before = [parameter.grad for parameter in model.parameters()]
        loss(model, other).backward()
        assert all(parameter.grad is grad for parameter, grad in zip(model.parameters(), before, strict=True))

    def with_a_penalty_that_arrives_last(model):
        penalty = sum(layer.mlp.up_proj.weight.square().sum() for layer in model.model.layers)
        (penalty + loss(model, ids)).backward()

    def rank():
        traffic, stock = Traffic(), llama(tie_word_embeddings=True)
        for program in (plain, with_a_rank_without_tokens, two_calls, postponing):
            traffic.check(program, stock, starts=LAYERS)
        traffic.check(accumulating_in_place, stock, starts=2 * LAYERS, once=False)
        traffic.check(with_a_penalty_that_arrives_last, stock, starts=LAYERS, once=False)
        for reentrant in (False, True):
            stock.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
            traffic.check(two_calls, stock, starts=LAYERS)

    run_ranks(rank, 3, timeout=90)


class Experts(nn.Module):
    """One sees the tokens of a single rank, and one sees none."""

    def __init__(self):
        super().__init__()
        self.used, self.unused = nn.Parameter(torch.ones(48)), nn.Parameter(torch.ones(48))

    def forward(self, hidden):
        large = hidden[..., :1] > 10
        return hidden / 30 + large * self.used if large.any() else hidden / 30


def test_missing_shared_and_frozen_weights(tokens):
    ids = tokens(1, 12)
    ids[0, 0] = 1

    def program(model):
        loss(model, ids).backward()

    def rank():
        traffic = Traffic()
        routed = llama()
        routed.model.layers[0].post_attention_layernorm = Experts()
        routed.model.embed_tokens.weight.data[1, 0] = 30
        traffic.check(program, routed, starts=LAYERS)

        # Only one rank has used the expert, but the next layer's input takes a gradient on all.
        routed.requires_grad_(False)
        routed.model.layers[0].post_attention_layernorm.requires_grad_(True)
        for layer in routed.model.layers[1:]:
            layer.self_attn.requires_grad_(True)
        traffic.check(program, routed, starts=LAYERS - 1)

        shared = llama()
        shared.model.layers[2].mlp = shared.model.layers[0].mlp
        shared.model.norm.weight = shared.model.layers[1].input_layernorm.weight
        traffic.check(program, shared, starts=LAYERS)
        shared.train().gradient_checkpointing_enable({"use_reentrant": True})
        traffic.check(program, shared, starts=LAYERS)

        torch.manual_seed(0)
        adapted = get_peft_model(llama(), LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))
        traffic.check(program, adapted, starts=LAYERS - 1)  # the first layer's input takes no gradient

    run_ranks(rank, 2, timeout=60)


def test_two_towers_of_which_one_runs_twice():
    stock = example_model("qwen2_vl")
    batch = example_batch(stock)
    layers = len(stock.model.visual.blocks) + len(stock.model.language_model.layers)

    def rank():
        Traffic().check(lambda model: model(**batch, use_cache=False).loss.backward(), stock, starts=layers)

    run_ranks(rank, 2, timeout=60)


def test_an_error_leaves_nothing_in_flight(tokens):
    def program(model):
        handle = model.model.layers[1].mlp.register_full_backward_hook(lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            loss(model, tokens(2, 9)).backward()
        handle.remove()
        assert model.model.layers[2].mlp.up_proj.weight.grad.any()
        model.zero_grad()
        loss(model, tokens(2, 9)).backward()

    def rank():
        Traffic().check(program, llama(), starts=1 + LAYERS, once=False)

    run_ranks(rank, 2, timeout=60)


def test_a_retry_inside_the_handler_of_an_error_between_two_buckets(tokens, monkeypatch):
    monkeypatch.setattr(averaging, "_BUCKET_ELEMENTS", 1000)

    def rank():
        stock, ids, flatten = llama(), tokens(2, 9), overlap.flatten
        model, attempts = spcore.parallelize(copy.deepcopy(stock)), itertools.count()
        overlap.flatten = lambda *args, **kwargs: 1 / 0 if next(attempts) == 1 else flatten(*args, **kwargs)
        try:
            loss(model, ids).backward()
        except ZeroDivisionError:
            model.zero_grad(set_to_none=False)
            loss(model, ids).backward()
        loss(stock, ids).backward()
        assert next(attempts) > 2
        assert_same_step(gradients(model), gradients(stock))

    run_ranks(rank, 2, timeout=60)


def test_nothing_overlaps_where_ddp_may_be_reducing(tokens):
    ids = tokens(2, 9)

    def inside_and_outside(model):
        wrapper = DistributedDataParallel(model, process_group=dist.new_group(), gradient_as_bucket_view=True)
        (loss(model, ids) + loss(wrapper, ids)).backward()

    def composable(model):
        loss(replicate(model, gradient_as_bucket_view=True), ids).backward()

    def rank():
        traffic = Traffic()
        for program in (inside_and_outside, composable):
            traffic.check(program, llama(), starts=0)

    run_ranks(rank, 2, timeout=60)
