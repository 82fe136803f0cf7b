"""Runs a user's function once a group: on the first rank, which tells the others what came of it."""

from __future__ import annotations

import asyncio
import functools
import inspect
import pickle
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from accelerate.utils import send_to_device
from torch import nn
from transformers import PreTrainedModel

import spcore
from spcore import SpcoreError
from spcore_train.groups import Groups
from spcore_train.models import is_whole

Convert = Callable[[Any], Any]


@dataclass
class _Outcome:
    pickled_value: bytes = b""
    error: Exception | None = None


class Once:
    """Makes functions that every rank of a group calls, in the same order, and that only the first one runs.

    All ranks get the result, or an error with the same text, and go on with the first rank's random generators.

    Args:
        groups: The groups.
        models: The split models, which such a function may call though the other ranks do not take part.
    """

    def __init__(self, groups: Groups, models: Iterable[nn.Module]) -> None:
        self._groups = groups
        self._models = models
        self._running = 0  # coroutines overlap
        self._alone = ExitStack()
        self._turn = asyncio.Lock()

    def __call__(self, function: Callable[..., Any], convert: Convert = lambda value: value) -> Callable[..., Any]:
        """`convert` turns the function's result into what the caller needs of it, which must be picklable."""
        is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
        wrapper = self._awaited(function, convert) if is_async else self._called(function, convert)
        return functools.update_wrapper(wrapper, function, updated=())

    def _called(self, function: Callable[..., Any], convert: Convert) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            if self._running:  # from another such function, so the other ranks are not here
                return function(*args, **kwargs)
            outcome = _Outcome()
            if self._groups.is_first:
                with self._attempt(outcome):
                    outcome.pickled_value = _pickled(convert(function(*args, **kwargs)))
            return self._share(outcome)

        return call

    def _awaited(self, function: Callable[..., Any], convert: Convert) -> Callable[..., Any]:
        async def run(*args: Any, **kwargs: Any) -> _Outcome:
            outcome = _Outcome()
            if self._groups.is_first:
                with self._attempt(outcome):
                    outcome.pickled_value = _pickled(convert(await function(*args, **kwargs)))
            return outcome

        async def call(*args: Any, **kwargs: Any) -> Any:
            running = asyncio.ensure_future(run(*args, **kwargs))
            # Coroutines end in any order. Their results are shared in the order of the calls, which all ranks know.
            async with self._turn:
                outcome = await running
                with self._groups.on_device():  # this is the event loop's thread
                    return self._share(outcome)

        return call

    @contextmanager
    def _attempt(self, outcome: _Outcome) -> Iterator[None]:
        """Around the function, on the first rank. It keeps an error for `_share`, since the other ranks are waiting."""
        self._running += 1
        try:
            if self._running == 1:
                self._groups.first_is_alone = True
                for model in self._models:
                    self._alone.enter_context(_usable_alone(model))
            yield
        except Exception as error:
            outcome.error = error
        finally:
            self._running -= 1
            if self._running == 0:
                self._groups.first_is_alone = False
                self._alone.close()

    def _share(self, outcome: _Outcome) -> Any:
        error = outcome.error
        failure = None if error is None else (str(error), f"Rank {dist.get_rank()} raised {type(error).__name__}.")
        groups = self._groups
        was_alone, groups.first_is_alone = groups.first_is_alone, False  # other coroutines may be waiting
        try:
            pickled_value, failure = groups.first_ranks((outcome.pickled_value, failure))
            groups.share_generators()
        finally:
            groups.first_is_alone = was_alone
        if failure is None:
            return pickle.loads(pickled_value)
        if error is None:
            text, origin = failure
            error = SpcoreError(text)  # the very same text, since TRL shows a tool's error to the model
            error.add_note(origin)
        raise error


def _pickled(value: object) -> bytes:
    return pickle.dumps(send_to_device(value, "cpu"))


@contextmanager
def _usable_alone(model: nn.Module) -> Iterator[None]:
    """A model with whole weights runs unsplit. One with sharded weights would wait for the other ranks, and raises."""
    with spcore.unsplit(model), ExitStack() as hooks:
        if not all(map(is_whole, model.parameters())):
            for module in model.modules():
                if module is model or isinstance(module, PreTrainedModel):
                    hooks.enter_context(module.register_forward_pre_hook(_refuse_call, prepend=True))
        yield


def _refuse_call(module: nn.Module, args: object) -> None:
    raise SpcoreError(
        f"A reward function or a tool has called {type(module).__name__}, whose weights are sharded. Such functions "
        "run on one rank of each group. Give the function a model of its own, or pass a model in `reward_funcs`."
    )
