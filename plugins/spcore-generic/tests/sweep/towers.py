"""Measures how a model's stacks of layers run. It asks no plugin, so it also sees those that none claims."""

from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from spcore.kit.shard import running_shard

BY_TOKEN, BY_SAMPLE, WHOLE = "by token", "by sample", "whole"
_LARGEST_SHARE = 0.75  # of three samples, one rank may get two


@dataclass
class Work:
    """What the stacks have been given on one rank.

    Attributes:
        elements: For each stack, the size of its layers' hidden states. The stack that has run last comes last.
        on_shard: The stacks whose layers have run on a shard of tokens.
    """

    elements: Counter = field(default_factory=Counter)
    on_shard: set = field(default_factory=set)


@contextmanager
def measuring(model):
    work = Work()

    def count(stack, layer, args, kwargs, output):
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)]
        hidden_states = kwargs.get("hidden_states", next((t for t in tensors if t.is_floating_point()), None))
        if isinstance(hidden_states, torch.Tensor):
            # A Q-Former's first layer gets one row of queries, and broadcasts it over the batch.
            result = output[0] if isinstance(output, tuple) else output
            size = max(hidden_states.numel(), result.numel() if isinstance(result, torch.Tensor) else 0)
            work.elements[stack] = work.elements.pop(stack, 0) + size
            if running_shard.value is not None:
                work.on_shard.add(stack)

    with ExitStack() as hooks:
        for name, stack in _stacks("", model):
            for layer in _called_modules(stack):
                hooks.enter_context(layer.register_forward_hook(partial(count, name), with_kwargs=True))
        yield work


def how_towers_ran(work, stock_work):
    """On each rank: `BY_TOKEN`, `BY_SAMPLE` or `WHOLE` for each stack that the stock model has run."""
    works = [None] * dist.get_world_size()
    dist.all_gather_object(works, work)
    towers = {}
    for stack, whole in stock_work.elements.items():
        largest = max(rank.elements[stack] for rank in works)
        # A stack that no hook has seen may have run in any way.
        if not 0 < largest <= _LARGEST_SHARE * whole:
            towers[stack] = WHOLE
        else:
            towers[stack] = BY_TOKEN if any(stack in rank.on_shard for rank in works) else BY_SAMPLE
    return towers


def _stacks(prefix, module, has_attention=False):
    """`has_attention` is about the stacks of the nearest transformers model around `module`."""
    if isinstance(module, PreTrainedModel):
        has_attention = any(isinstance(inner, nn.ModuleList) and _attends(inner) for inner in module.modules())
    for name, child in module.named_children():
        if isinstance(child, nn.ModuleList) and _holds_layers(child, has_attention):
            yield prefix + name, child
        else:
            yield from _stacks(f"{prefix}{name}.", child, has_attention)


def _holds_layers(stack, beside_attention):
    def holds(kind):
        return any(isinstance(module, kind) for module in stack.modules())

    if holds(PreTrainedModel):
        return False  # a list of models, each with its own stacks
    if _attends(stack):
        return True
    if holds(nn.Linear):
        return holds(GradientCheckpointingLayer | nn.Conv1d | nn.Conv2d)
    # Plain convolutions before a model's attention layers are its embedding. Without those, they are the tower.
    return holds(nn.Conv1d | nn.Conv2d) and not beside_attention


def _attends(stack):
    return any("Attention" in type(module).__name__ or "Attn" in type(module).__name__ for module in stack.modules())


def _called_modules(container):
    for child in container.children():
        if type(child).forward is nn.Module.forward:
            yield from _called_modules(child)
        else:
            yield child
