"""`tile_mlp`: each MLP runs on one chunk of the shard's tokens at a time, and again in the backward pass."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from spcore.compat.distributed_config import dispatches_tokens
from spcore.compat.torch import in_backward
from spcore.distributed.group import Group
from spcore.distributed.runs import even_bounds
from spcore.distributed.selective import hidden_from_checkpoint
from spcore.errors import SpcoreError
from spcore.kit.shard import Shard, running_shard
from spcore.model.discovery.towers import mixers
from spcore.model.hf.attention import probe_attention
from spcore.model.patching.overrides import Override
from spcore.model.patching.replay import checkpoint_chunks
from spcore.model.split.recompute import call_on_shard
from spcore.model.split.state import Parallel
from spcore.model.wrappers.gathering import gathers_inside
from spcore.model.wrappers.model_parallel import find_axes, planned_forward, shares_experts

# With this many, a chunk's activations are small beside the layer's. More would add up more rounded weight gradients.
_MAX_CHUNKS = 8
_MLP_NAMES = ("mlp", "feedforward", "layerff", "experts")


def chunk_mlps(parallel: Parallel) -> Iterator[Override]:
    """The overrides that make the MLPs of all split layers run in chunks."""
    mlps = []
    for tower in parallel.towers:
        for layer in tower.layers:
            mlps += find_mlps(layer, skipped=mixers(tower.spec, layer))
    if not mlps:
        raise SpcoreError(
            f"tile_mlp=True, but no layer of {type(parallel.root).__name__} has a module that takes each token "
            "alone, and whose class name ends in MLP, FeedForward, LayerFF or Experts. Leave the option out."
        )
    axes = find_axes(parallel.root.modules())
    sharing = axes.experts if axes is not None and shares_experts(axes, parallel.group) else None
    for mlp in dict.fromkeys(mlps):  # layers may share one
        has_experts = sharing is not None and any(map(_dispatches, mlp.modules()))
        yield Override(mlp, "forward", _ChunkedForward(sharing if has_experts else None))


def _dispatches(module: nn.Module) -> bool:
    planned = planned_forward(module)
    return planned is not None and dispatches_tokens(planned.forward)


def find_mlps(module: nn.Module, skipped: list[nn.Module]) -> list[nn.Module]:
    """The innermost ones, which leaves a router outside: its logits and losses concern all the tokens."""
    mlps = []
    for child in module.children():
        if child in skipped:
            continue
        inner = find_mlps(child, skipped)
        if inner:
            mlps += inner
        elif type(child).__name__.lower().endswith(_MLP_NAMES):
            mlps.append(child)
    return mlps


class _ChunkedForward:
    """The override of an MLP's `forward`. Only each chunk's input is kept for the backward pass.

    It remembers the last call's sizes, since a checkpoint may recompute that call without its shard.

    Args:
        sharing: The ranks that exchange tokens in each call of the MLP, if some of them have another batch.
    """

    def __init__(self, sharing: Group | None) -> None:
        self.sharing = sharing
        self.tokens = 0
        self.chunks = 1

    def __call__(self, module: nn.Module, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if probe_attention.value is not None:
            return original(*args, **kwargs)
        shard = running_shard.value
        values = (*args, *kwargs.values())
        hidden = next(value for value in values if isinstance(value, Tensor))
        if shard is not None:
            self.tokens, self.chunks = shard.layout.rows, _count_chunks(module, shard, hidden.shape[-1])
        elif not in_backward():
            self.tokens, self.chunks = 0, 1
        token_shape = hidden.shape[:-1]
        count = self._agree(self.chunks if token_shape in ((self.tokens,), (1, self.tokens)) else None, hidden.device)
        if count < 2:
            return original(*args, **kwargs)

        # `run` outlives this call, so it must not hold the arguments.
        positional, names = len(args), tuple(kwargs)

        def run(*chunk: Any) -> Tensor:
            result = original(*chunk[:positional], **dict(zip(names, chunk[positional:], strict=True)))
            if not isinstance(result, Tensor):
                raise SpcoreError(f"{type(module).__name__} returns more than a tensor. Leave tile_mlp out.")
            return result

        sizes = [stop - start for start, stop in even_bounds(self.tokens, count)]
        chunks = zip(*(_into_chunks(value, token_shape, sizes) for value in values), strict=True)
        function = run if shard is None else partial(call_on_shard, shard, run)
        # Hooks that gather weights keep their own books on the modules, which must not be turned back.
        replayed_modules = () if gathers_inside(module) else module.modules()
        token_dim = len(token_shape) - 1
        result = torch.cat(checkpoint_chunks(function, chunks, replayed_modules), token_dim)
        has_repeats = 0 in sizes
        return result.narrow(token_dim, 0, self.tokens).clone() if has_repeats else result

    def _agree(self, wanted: int | None, device: torch.device) -> int:
        """The number of chunks: the most that any sharing rank wants. None is for a call that cannot be cut."""
        if self.sharing is None:
            return wanted or 1
        counts = _gather_counts(self.sharing, -1 if wanted is None else wanted, device)
        return 1 if -1 in counts else max(counts)


@torch.compiler.disable
def _gather_counts(group: Group, count: int, device: torch.device) -> list[int]:
    group.use_device(device)
    with hidden_from_checkpoint():
        return [theirs for (theirs,) in group.all_gather_ints([count])]


def _count_chunks(mlp: nn.Module, shard: Shard, width: int) -> int:
    """The same number on all ranks, in case hooks inside communicate."""
    if gathers_inside(mlp):  # those hooks span data-parallel groups, whose lengths differ
        return _MAX_CHUNKS
    return min(math.ceil(min(shard.layout.counts) / width), _MAX_CHUNKS)


def _into_chunks(argument: object, token_shape: tuple[int, ...], sizes: list[int]) -> list[object]:
    """The argument's part for each chunk. One without an entry for each token goes whole to all."""
    if not isinstance(argument, Tensor) or argument.shape[: len(token_shape)] != token_shape:
        return [argument] * len(sizes)
    parts = argument.split([size for size in sizes if size], len(token_shape) - 1)
    repeats = [parts[0]] * (len(sizes) - len(parts))  # in place of empty chunks, which not every MLP takes
    return [*parts, *repeats]
