"""Checks that the ranks along a tensor axis agree on the weights that they all hold, and on those weights' gradients.

transformers never averages these, so on an accelerator they may drift apart by rounding. The check therefore compares
samples, and looks only for gross differences: weights that each rank has drawn, and gradients that cover some heads.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from spcore.compat.fsdp import sharded_parameter
from spcore.compat.torch import is_dtensor
from spcore.distributed.group import Group
from spcore.errors import RankMismatchError, UnsupportedModelError
from spcore.model.wrappers.model_parallel import ranks_of
from spcore.model.wrappers.survey import Survey, take_survey

_SAMPLE = 512  # values of each tensor
_GROSS = 0.1  # of a sample's norm
_NOISE_FLOOR = 1e-3  # of the largest sample's norm. A gradient that is zero in theory is only rounding.
_PASSES = 3  # half of a new adapter gets no gradient before the first step


def check_weights(survey: Survey, peers: Group) -> None:
    """A collective of `peers`, the ranks that share a batch."""
    if survey.axes is None or survey.axes.tensor.size == 1:
        return
    name = _first_difference(_replicated(survey, survey.axes.tensor), survey.axes.tensor, peers)
    if name is not None:
        raise RankMismatchError(
            f"The ranks along the tensor axis have different values of {name}. Set the same seed on all of them "
            "before loading a model with a new head, or adding adapters."
        )


class GradientCheck:
    """Looks at `.grad` after the first backward passes of each set of trainable weights."""

    def __init__(self, peers: Group) -> None:
        self._peers = peers
        self._trainable: list[str] = []
        self._passes = 0

    def after_pass(self, root: nn.Module) -> None:
        """For a model with tensor parallelism."""
        survey = take_survey(root, self._peers)
        assert survey.axes is not None
        weights = _replicated(survey, survey.axes.tensor)
        trainable = [name for name, weight in weights.items() if weight.requires_grad]
        if trainable != self._trainable:
            self._trainable, self._passes = trainable, 0
        if self._passes >= _PASSES:
            return
        gradients = {name: weights[name].grad for name in trainable}
        # FSDP2 gives none while it accumulates.
        if not self._peers.any_rank(any(gradient is not None for gradient in gradients.values())):
            return
        name = _first_difference(gradients, survey.axes.tensor, self._peers)
        if name is not None:
            raise UnsupportedModelError(
                f"The ranks along the tensor axis have different gradients for {name}, which they all hold. The "
                "model's plan lacks a rule that sums over the heads or columns there. Freeze that weight, add "
                '"replicated_with_grad_allreduce" to the plan for its module, or set tp_size to 1.'
            )
        self._passes += 1


def _replicated(survey: Survey, tensor_axis: Group) -> dict[str, Tensor]:
    """The weights of which all ranks along the axis hold the same part."""
    weights = {**survey.parameters, **{name: sharded_parameter(shard) for name, shard in survey.shards.items()}}
    ranks = set(ranks_of(tensor_axis))
    return {name: weight for name, weight in weights.items() if not (weight.is_meta or _is_divided(weight, ranks))}


def _is_divided(weight: Any, ranks: set[int]) -> bool:
    if not is_dtensor(weight):
        return False
    mesh = weight.device_mesh
    dividing = (dim for dim, placement in enumerate(weight.placements) if not placement.is_replicate())
    return any(len(ranks.intersection(ranks_of(Group(mesh.get_group(dim))))) > 1 for dim in dividing)


@torch.no_grad()
def _first_difference(tensors: Mapping[str, Tensor | None], tensor_axis: Group, peers: Group) -> str | None:
    """The name of the tensor that differs most, if it does so grossly. All peers get the same answer."""
    if not tensors:
        return None
    samples = torch.zeros(len(tensors), _SAMPLE, device="cpu")
    for sample, tensor in zip(samples, tensors.values(), strict=True):
        if tensor is not None:
            flat = (tensor.to_local() if is_dtensor(tensor) else tensor).to_dense().reshape(-1)  # type: ignore[attr-defined]
            values = flat[:: len(flat) // _SAMPLE + 1]
            sample[: len(values)] = values
    everyone = tensor_axis.all_gather(samples)  # [ranks, tensors, sample]
    norms = everyone.norm(dim=-1).amax(0)
    differences = (everyone - everyone[0]).norm(dim=-1).amax(0)
    # An overflow, which a loss scale's first steps may have, is no difference.
    errors = (differences / norms.clamp_min(_NOISE_FLOOR * norms.max())).nan_to_num(0, 0, 0)
    error, name = max(peers.all_gather_objects(max(zip(errors.tolist(), tensors, strict=True))))
    return name if error > _GROSS else None
