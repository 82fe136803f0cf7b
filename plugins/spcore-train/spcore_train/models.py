"""Splits the models of a trainer or an accelerator over their group."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

import spcore
from spcore_train.calls import if_parallel
from spcore_train.groups import Groups
from spcore_train.model_parallel import axis_size, check_tensor_axis, keep_adapters_equal
from spcore_train.request import Request

logger = logging.getLogger(__name__)


class SplitModels:
    """The models that one trainer or accelerator has split."""

    def __init__(self, request: Request) -> None:
        self.options = request.options
        self._groups = request.groups
        self._report = request.report
        self._models: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._with_logits: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._whole: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    def __iter__(self) -> Iterator[nn.Module]:
        return iter(self._models)

    def __contains__(self, model: nn.Module) -> bool:
        """Whether it has been dealt with. It may since have been wrapped."""
        return model in self._whole or any(module in self._models for module in model.modules())

    def split(
        self, model: nn.Module, role: str, *, under_fsdp: bool, keep_logits: bool = False, share_prefixes: bool = False
    ) -> None:
        """Parallelize `model`. `role` names it in the report, and the user's options overrule the last two."""
        options: dict[str, Any] = {"keep_logits": keep_logits, "share_prefixes": share_prefixes}
        if under_fsdp and self.options.get("check_inputs", True):
            options["check_weights"] = "deferred"  # FSDP may load them on one rank alone, and hand them out later
        options.update(self.options)

        groups = self._groups
        check_tensor_axis(model, groups)
        group = groups.within if dist.is_initialized() else None
        if axis_size(model, "tp_size") > 1:
            group = groups.sequence
            keep_adapters_equal(model, groups)
        if groups.size > 1 and not under_fsdp:
            _share_new_weights(model, groups)
        spcore.restore(model)  # an earlier trainer may have had it
        spcore.parallelize(model, group, **options)
        self._models.add(model)
        if options["keep_logits"]:
            self._with_logits.add(model)
        self._report(
            f"Split the {role}, {_name(model)}, over each group of {groups.size} ranks ({groups.count} in all)."
        )

    @contextmanager
    def keeping_logits(self) -> Iterator[None]:
        """For those that were split to keep them, since another trainer may have split them again."""
        with ExitStack() as stack:
            for model in self._with_logits:
                stack.enter_context(if_parallel(spcore.keep_logits, model))
            yield

    def runs_whole(self, model: nn.Module) -> bool:
        return model in self._whole

    def leave_whole(self, model: nn.Module, role: str, error: Exception) -> None:
        self._whole.add(model)
        logger.warning("The %s, %s, runs whole on every rank. %s", role, _name(model), error)


def _name(model: nn.Module) -> str:
    """That of the transformers model, inside any wrappers."""
    inner = next((module for module in model.modules() if isinstance(module, PreTrainedModel)), model)
    return type(inner).__name__


def is_whole(parameter: nn.Parameter) -> bool:
    """Whether this rank holds all of it, as it does not under FSDP2 or ZeRO-3."""
    is_plain = not isinstance(parameter, DTensor)
    return is_plain and parameter.numel() > 0 and not parameter.is_meta


@torch.no_grad()
def _share_new_weights(model: nn.Module, groups: Groups) -> None:
    """New heads and adapters are drawn before the Trainer sets its seed. DDP, too, would take the first rank's."""
    for parameter in model.parameters():
        if parameter.requires_grad and type(parameter) is nn.Parameter and is_whole(parameter):
            shared = parameter.to(groups.device).contiguous()
            dist.broadcast(shared, group=groups.within, group_src=0)
            parameter.copy_(shared)
