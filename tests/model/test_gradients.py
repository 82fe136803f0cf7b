import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl, checkpoint_wrapper
from torch.nn.parallel import DistributedDataParallel

import spcore
from spcore.distributed import averaging
from spcore.testing import Step, assert_same_step, example_model, run_ranks


def taken(model):
    step = Step({}, dict(enumerate(parameter.grad for parameter in model.parameters())))
    model.zero_grad()
    return step


def same(program, stock=None, **options):
    """`program(model)` must leave the same gradients, and return the same tensors, on the parallel model."""
    stock = stock or example_model("llama")
    model = spcore.parallelize(copy.deepcopy(stock), **options)
    results = []
    for each in (model, stock):
        outputs = dict(enumerate(program(each) or ()))
        results.append(Step({str(n): tensor.detach() for n, tensor in outputs.items()}, taken(each).gradients))
    assert_same_step(*results)


def loss(model, ids):
    return model(ids, labels=ids, use_cache=False).loss


def test_ways_to_run_a_backward_pass(tokens):
    ids, other = tokens(2, 9), tokens(1, 14)

    def accumulating(model):
        loss(model, ids).backward()
        loss(model, other).backward()

    def twice_through_one_graph(model):
        total = loss(model, ids) + loss(model, other)
        total.backward(retain_graph=True)
        total.backward()

    def functional(model):
        return torch.autograd.grad(loss(model, ids), list(model.parameters()))

    def some_inputs(model):
        loss(model, ids).backward(inputs=[model.lm_head.weight, model.model.norm.weight])

    def output_changed_in_place(model):
        logits = model(ids).logits
        logits /= 3
        logits.square().mean().backward()

    def with_a_penalty(model):
        (loss(model, ids) + model.lm_head.weight.square().sum()).backward()

    def clipping_hook(model):
        model.lm_head.weight.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
        loss(model, ids).backward()

    def stepping_in_backward(model):
        def step(parameter):
            parameter.data -= parameter.grad
            parameter.grad = None

        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(step)
        loss(model, ids).backward()
        return list(model.parameters())

    def sparse_embedding(model):
        model.model.embed_tokens.sparse = True
        loss(model, ids).backward()
        weight = model.model.embed_tokens.weight
        assert weight.grad.is_sparse
        weight.grad = weight.grad.to_dense()

    def after_a_failed_pass(model):
        handle = model.model.embed_tokens.weight.register_hook(lambda grad: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            loss(model, ids).backward()
        handle.remove()
        model.zero_grad()
        loss(model, ids).backward()
        assert not model.model.embed_tokens.weight._backward_hooks

    def rank():
        averaging._BUCKET_ELEMENTS = 5000  # several buckets, and tensors larger than one
        for program in (accumulating, twice_through_one_graph, functional, some_inputs, output_changed_in_place):
            same(program)
        for program in (with_a_penalty, clipping_hook, stepping_in_backward, sparse_embedding, after_a_failed_pass):
            same(program)

    run_ranks(rank, 2)


def test_when_gradients_are_left_unaveraged(tokens):
    def mean(step):
        for grad in step.gradients.values():
            dist.all_reduce(grad.div_(2))
        return step

    def rank():
        stock, ids = example_model("llama"), tokens()
        loss(stock, ids).backward()
        expected = taken(stock)

        never = spcore.parallelize(copy.deepcopy(stock), sync_gradients=False)
        loss(never, ids).backward()
        assert not torch.allclose(never.lm_head.weight.grad, list(expected.gradients.values())[-1])
        assert_same_step(mean(taken(never)), expected)

        model = spcore.parallelize(copy.deepcopy(stock), sync_gradients=True)
        with spcore.no_sync(model):
            (loss(model, ids) / 2).backward()
            twin = copy.deepcopy(model)
        assert not torch.allclose(2 * model.lm_head.weight.grad, list(expected.gradients.values())[-1])
        (loss(model, ids) / 2).backward()
        assert_same_step(taken(model), expected)

        twin.zero_grad()
        loss(twin, ids).backward()
        assert_same_step(taken(twin), expected)
        assert model.lm_head.weight.grad is None

    run_ranks(rank, 2)


class OnLargeTokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.unused = nn.Parameter(torch.ones(48)), nn.Parameter(torch.ones(48))

    def forward(self, hidden):
        large = hidden[..., :1] > 3
        return hidden + large * self.used if large.any() else hidden


def test_gradients_that_are_none_on_some_or_all_ranks(tokens):
    def rank():
        stock, ids = example_model("llama"), tokens()
        stock.model.layers[0].post_attention_layernorm = OnLargeTokens()
        stock.model.embed_tokens.weight.data[1, 0], ids[0, 0] = 30, 1

        def plain(model):
            loss(model, ids).backward()
            norm = model.model.layers[0].post_attention_layernorm
            assert norm.unused.grad is None and norm.used.grad.any()

        def under_ddp(model):
            wrapper = DistributedDataParallel(model, process_group=dist.new_group(), find_unused_parameters=True)
            loss(wrapper, ids).backward()

        same(plain, stock)
        same(under_ddp, stock)
        model = spcore.parallelize(stock)
        with pytest.raises(spcore.RankMismatchError, match=r"parameters in use.*used"):
            torch.autograd.grad(loss(model, ids), list(model.parameters()), allow_unused=True)

    run_ranks(rank, 2, timeout=60)


def test_weights_that_come_to_differ_are_refused(tokens):
    def rank():
        model = spcore.parallelize(example_model("llama"))
        model.lm_head.requires_grad_(dist.get_rank() == 0)
        with pytest.raises(spcore.RankMismatchError, match="trainable"):
            loss(model, tokens())
        model.requires_grad_(True)

        model.lm_head.bias = nn.Parameter(torch.full((128,), float(dist.get_rank())))
        with pytest.raises(spcore.RankMismatchError, match=r"lm_head\.bias.*same seed"):
            loss(model, tokens())
        nn.init.zeros_(model.lm_head.bias)
        assert loss(model, tokens()).isfinite()

    run_ranks(rank, 2)


@pytest.mark.parametrize("target", ["layers", "children"])
def test_checkpoint_wrapper(tokens, target):
    def wrap(model, kind):
        for index, layer in enumerate(model.model.layers):
            if target == "layers":
                model.model.layers[index] = checkpoint_wrapper(layer, kind)
            else:
                layer.self_attn, layer.mlp = checkpoint_wrapper(layer.self_attn), checkpoint_wrapper(layer.mlp, kind)
        return model

    def program(model):
        (loss(model, tokens(2, 9)) + loss(model, tokens(1, 14))).backward()

    def rank():
        for kind in (CheckpointImpl.NO_REENTRANT, CheckpointImpl.REENTRANT)[: 1 if target == "layers" else 2]:
            same(program, wrap(example_model("llama"), kind))
            same(lambda model, kind=kind: program(wrap(model, kind)))

    run_ranks(rank, 2)
