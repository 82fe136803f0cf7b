"""A call that fails on every rank, in the same layer, as it would when memory runs out."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from drawn_batches import Batch
from torch import nn
from ways_of_use import Setup, first_tensor

import spcore

# A layer's number, and which of its runs: a tower runs once for images and once for videos, and a checkpoint reruns it.
Run = tuple[int, int]
Point = tuple[str, Run]  # with the kind of error


class InjectedError(torch.OutOfMemoryError):
    pass


def fail_once(setup: Setup, batch: Batch) -> None:
    chosen = _choose_point(setup, batch)

    def fail(point: Point) -> None:
        if point == chosen:
            raise InjectedError(f"injected at {point}")

    try:
        with _watching(setup.all_layers(), fail):
            setup.step(batch)
    except InjectedError:
        return
    raise AssertionError(f"The error that was injected at {chosen} did not reach the caller.")


def _choose_point(setup: Setup, batch: Batch) -> Point:
    kind, random, layers = setup.case.use.error, setup.case.random("error"), setup.all_layers()
    in_last_tower = "forward hook", (layers.index(random.choice(setup.layers[setup.last_tower.name])), 0)
    if kind == "forward hook" and random.random() < 0.7:
        return in_last_tower  # it needs no trial, so the model's very first call fails
    # A rank without queries calls no kernel, and a frozen layer has no backward pass. A trial shows who gets where.
    reached: set[Point] = set()
    with _watching(layers, reached.add):
        setup.step(batch)
    by_rank: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(by_rank, reached)
    common = sorted(point for point in set.intersection(*by_rank) if point[0] == kind)
    return random.choice(common) if common else in_last_tower


@contextmanager
def _watching(layers: list[nn.Module], visit: Callable[[Point], None]) -> Iterator[None]:
    """Calls `visit` at each point where an error can be injected."""
    current: dict[str, Run | None] = {"forward": None, "backward": None}
    runs = [0] * len(layers)

    def before_layer(number: int, module: nn.Module, args: Any) -> None:
        current["forward"] = number, runs[number]
        runs[number] += 1

    def after_layer(number: int, module: nn.Module, args: Any, output: Any) -> None:
        run, current["forward"] = (number, runs[number] - 1), None
        visit(("forward hook", run))
        if first_tensor(output).requires_grad:
            first_tensor(output).register_hook(partial(before_backward, run))

    def before_backward(run: Run, gradient: torch.Tensor) -> None:
        current["backward"] = run
        visit(("gradient hook", run))

    def watched(direction: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            if (run := current[direction]) is not None:
                visit((f"{direction} kernel", run))
            return method(*args, **kwargs)

        return call

    kernel = type(spcore.portable_kernel)
    with ExitStack() as stack:
        for number, layer in enumerate(layers):
            stack.enter_context(layer.register_forward_pre_hook(partial(before_layer, number)))
            stack.enter_context(layer.register_forward_hook(partial(after_layer, number)))
        for direction in current:
            stack.enter_context(mock.patch.object(kernel, direction, watched(direction, getattr(kernel, direction))))
        yield
