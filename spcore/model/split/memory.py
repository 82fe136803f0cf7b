"""Two exact ways to trade time for length: MLPs that run in tiles, and checkpoints that wait in host memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from spcore.compat.torch import CHECKPOINT_FUNCTION, in_backward
from spcore.distributed.runs import even_bounds
from spcore.errors import SpcoreError
from spcore.model.discovery.detect import mixers
from spcore.model.patching.overrides import Override
from spcore.model.patching.replay import checkpoint_tiles
from spcore.model.scope import scope
from spcore.model.split import recompute
from spcore.model.wrappers.gathering import gathers_inside

if TYPE_CHECKING:
    from spcore.kit.shard import Shard
    from spcore.model.split.state import Parallel

# With this many, a tile's activations are small beside the layer's. More would add up more rounded weight gradients.
_MAX_TILES = 8
_MLP_NAMES = ("mlp", "feedforward", "experts")


def tile_mlps(parallel: Parallel) -> Iterator[Override]:
    """The overrides that make the MLPs of all split layers run in tiles."""
    mlps: dict[nn.Module, None] = {}
    for tower in parallel.towers:
        for layer in tower.layers:
            mlps.update(dict.fromkeys(_find_mlps(layer, {mixer for _, mixer in mixers(tower.spec, layer)})))
    if not mlps:
        raise SpcoreError(
            f"tile_mlp=True, but no layer of {type(parallel.root).__name__} has a module whose class name ends in "
            "MLP, FeedForward or Experts. Leave the option out."
        )
    for mlp in mlps:
        yield Override(mlp, "forward", _Tiled())


def _find_mlps(module: nn.Module, skipped: set[nn.Module]) -> Iterator[nn.Module]:
    """The innermost ones, which leaves a router outside: its logits and losses concern all the tokens."""
    for child in module.children():
        if child not in skipped:
            named = type(child).__name__.lower().endswith(_MLP_NAMES)
            yield from list(_find_mlps(child, skipped)) or [child] * named


class _Tiled:
    """The override of an MLP's `forward`. Only each tile's input is kept; the backward pass computes the rest again."""

    def __init__(self) -> None:
        self.rows, self.tiles = 0, 1

    def __call__(self, module: nn.Module, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        shard = scope.shard
        hidden = next(value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
        if shard is not None:
            # The same number on all ranks, in case hooks inside communicate. Those that gather weights span
            # data-parallel groups, whose lengths differ, so with them the length must not count.
            useful = _MAX_TILES if gathers_inside(module) else math.ceil(min(shard.layout.counts) / hidden.shape[-1])
            self.rows, self.tiles = shard.layout.rows, min(useful, _MAX_TILES)
        elif not in_backward():  # else a checkpoint recomputes the last call without its shard
            self.rows, self.tiles = 0, 1
        leading, tiles = hidden.shape[:-1], self.tiles
        if tiles < 2 or leading not in ((self.rows,), (1, self.rows)):
            return original(*args, **kwargs)

        def cut(value: Any) -> Any:
            if not isinstance(value, Tensor) or value.shape[: len(leading)] != leading:
                return [value] * tiles
            parts = value.split([size for size in sizes if size], len(leading) - 1)
            return [*parts, *parts[:1] * (tiles - len(parts))]  # not every MLP takes an empty input

        def run(*values: Any) -> Tensor:
            result = original(*values[:positional], **dict(zip(names, values[positional:], strict=True)))
            if not isinstance(result, Tensor):
                raise SpcoreError(f"{type(module).__name__} returns more than a tensor. Leave tile_mlp out.")
            return result

        # `run` outlives this call, so it must not hold the arguments.
        positional, names = len(args), tuple(kwargs)
        sizes = [stop - start for start, stop in even_bounds(self.rows, tiles)]
        bound = run if shard is None else partial(recompute.call_bound, shard, run)
        parts = zip(*map(cut, (*args, *kwargs.values())), strict=True)
        # Hooks that gather weights keep their own books on the modules, which must not be turned back.
        steady = () if gathers_inside(module) else module.modules()
        result = torch.cat(checkpoint_tiles(bound, parts, steady), len(leading) - 1)
        return result if all(sizes) else result.narrow(len(leading) - 1, 0, self.rows).clone()


def offloading(shard: Shard, layer: nn.Module, hidden: Tensor) -> AbstractContextManager[Any]:
    """For one call of a layer: keep the input that its checkpoint saves in host memory, until the backward pass."""
    parallel = shard.cut.parallel
    if not (parallel.options.offload_activations and layer.training and torch.is_grad_enabled()):
        return nullcontext()
    if is_checkpointed(layer):
        return torch.autograd.graph.saved_tensors_hooks(partial(to_host, hidden.shape), from_host)
    if not any(is_checkpointed(other) for tower in parallel.towers for other in tower.layers):
        raise SpcoreError(
            "offload_activations=True moves the inputs of checkpointed layers to the host, and no layer is "
            "checkpointed. Call model.gradient_checkpointing_enable() or use checkpoint_wrapper, or leave it out."
        )
    return nullcontext()


def is_checkpointed(layer: nn.Module) -> bool:
    """By transformers, or by torch's `checkpoint_wrapper`."""
    return any(vars(m).get("gradient_checkpointing") or CHECKPOINT_FUNCTION in vars(m) for m in layer.modules())


def to_host(shape: torch.Size, tensor: Tensor) -> tuple[Tensor, torch.device]:
    if tensor.shape != shape:  # such as the rotary tables, which all layers share
        return tensor.detach(), tensor.device
    # Both copies are queued on the tensor's own stream, so the host never waits, and their order is safe.
    copy = torch.empty_like(tensor, device="cpu", pin_memory=tensor.device.type != "cpu")
    return copy.copy_(tensor.detach(), non_blocking=True), tensor.device


def from_host(saved: tuple[Tensor, torch.device]) -> Tensor:
    return saved[0].to(saved[1], non_blocking=True)
