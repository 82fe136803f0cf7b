"""Contexts around the calls of a split model, for scripts that call it as they would call the stock one."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from types import MethodType
from typing import Any

import torch
from torch import nn
from transformers import GenerationMixin, PreTrainedModel

import spcore

logger = logging.getLogger(__name__)

_steps_running = 0


@contextmanager
def step() -> Iterator[None]:
    """Around a trainer's own use of its models, in which all ranks of a group take part."""
    global _steps_running
    _steps_running += 1
    try:
        yield
    finally:
        _steps_running -= 1


def keep_logits_in_evaluation(model: nn.Module) -> None:
    """The model returns its logits beside the loss, unless it is being trained."""
    _AroundCalls(model, _logits_in_evaluation)


def run_whole_outside_steps(model: nn.Module) -> None:
    """A script or a callback may call the model on the main process alone, to print a sample for instance."""
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            _AroundCalls(module, _whole_outside_steps)
        if isinstance(module, GenerationMixin):
            _wrap_generate(module)


@contextmanager
def if_parallel(context: Callable[[nn.Module], AbstractContextManager[None]], model: nn.Module) -> Iterator[None]:
    """One of spcore's contexts, unless the user has restored the model."""
    with ExitStack() as stack:
        with suppress(spcore.SpcoreError):
            stack.enter_context(context(model))
        yield


@contextmanager
def _logits_in_evaluation(model: nn.Module) -> Iterator[None]:
    if model.training and torch.is_grad_enabled():
        yield
        return
    with if_parallel(spcore.keep_logits, model):
        yield


@contextmanager
def _whole_outside_steps(model: nn.Module) -> Iterator[None]:
    if _steps_running:
        yield
        return
    _warn_of_whole_calls()
    with if_parallel(spcore.unsplit, model):
        yield


@functools.cache
def _warn_of_whole_calls() -> None:
    logger.warning(
        "The model is called outside the trainer's steps, and runs whole there. To split such calls too, use "
        "spcore_train.SequenceParallelMixin in place of the launcher, and make them on all ranks."
    )


def _wrap_generate(module: Any) -> None:
    # Kept on the module, so that a deep copy calls its own; one entry for each trainer that has had the model.
    originals = vars(module).setdefault("_generates_before_launcher", [])
    index = len(originals)
    originals.append(module.generate)

    @functools.wraps(type(module).generate)
    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        with _whole_outside_steps(self):
            return self._generates_before_launcher[index](*args, **kwargs)

    module.generate = MethodType(generate, module)


class _AroundCalls:
    """Hooks that hold `context(module)` during each call of the module."""

    def __init__(self, module: nn.Module, context: Callable[[nn.Module], AbstractContextManager[None]]) -> None:
        self._context = context
        self._entered = ExitStack()
        module.register_forward_pre_hook(self._enter)
        module.register_forward_hook(self._leave, always_call=True, prepend=True)

    @torch.compiler.disable
    def _enter(self, module: nn.Module, args: object) -> None:
        self._entered.enter_context(self._context(module))

    @torch.compiler.disable
    def _leave(self, module: nn.Module, args: object, output: object) -> None:
        self._entered.close()
