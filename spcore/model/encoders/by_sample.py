"""Runs the stock tower on this rank's samples, and gathers all ranks' results."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from spcore.distributed import runs
from spcore.distributed.group import Group
from spcore.distributed.layout import Layout
from spcore.errors import SpcoreError, UnsupportedModelError
from spcore.model.encoders.independence import SampleDims
from spcore.model.encoders.samples import Samples
from spcore.model.encoders.stock import EncoderCall, Results
from spcore.model.gradients.origins import own_leaf
from spcore.model.patching.hooks import user_hooks
from spcore.model.wrappers.gathering import gathers_inside
from spcore.nested import list_tensors, map_tensors


class _Form(NamedTuple):
    """Of one of a rank's results."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    takes_gradient: bool


def run_by_sample(
    tower: EncoderCall, label: str, samples: Samples, shares: Sequence[Sequence[int]], dims: SampleDims
) -> Results:
    """`shares` has each rank's samples."""
    graph, group = tower.call.graph, tower.call.parallel.group
    if torch.is_grad_enabled():
        samples = replace(samples, arguments=map_tensors(samples.arguments, graph.with_true_gradient))
    # A rank without a sample runs one all the same, so that it joins in gathering the weights and reducing gradients.
    own = shares[group.rank] or [samples.sizes.index(min(samples.sizes))]
    try:
        with graph.watching(list(user_hooks(tower.module))), tower.call.randomness.own():
            results = tower.run_stock(samples.take(own))
    except Exception as error:
        # One bad sample must not leave the other ranks waiting. If they wait for a sharded weight, though, telling
        # them would only keep this rank waiting too, with its error unseen.
        if not gathers_inside(tower.module):
            group.all_gather_objects(f"{type(error).__name__}: {error}")
        raise
    local_tensors = list_tensors(results)
    by_rank = _exchange_forms(group, label, local_tensors, dims)
    graph.note_own_leaves(local_tensors, len(own))

    gathered = []
    busiest = max(range(group.size), key=lambda rank: len(shares[rank]))
    for index, (local, dim) in enumerate(zip(local_tensors, dims, strict=True)):
        lengths = [forms[index].shape[dim] if share else 0 for forms, share in zip(by_rank, shares, strict=True)]
        if not local.requires_grad and any(forms[index].takes_gradient for forms in by_rank):
            local = own_leaf(local)  # its samples have used no trained weight, but the others wait for it in backward
        gathered.append(_gather(group, local, dim, lengths, by_rank[busiest][index].strides))
        graph.note(gathered[-1])
    in_order = iter(gathered)
    return map_tensors(results, lambda _: next(in_order))


def _exchange_forms(group: Group, label: str, local_tensors: list[Tensor], dims: SampleDims) -> list[list[_Form]]:
    """Those of every rank's results. They must fit together, as they did in the proof."""
    own: list[_Form] | str = [
        _Form(tuple(tensor.shape), tensor.stride(), tensor.requires_grad) for tensor in local_tensors
    ]
    by_rank: list[list[_Form]] = []
    for rank, forms in enumerate(group.all_gather_objects(own)):
        if isinstance(forms, str):
            raise SpcoreError(f"{label} failed on the samples of rank {rank}, and so on all ranks. {forms}")
        by_rank.append(forms)

    def other_sizes(forms: list[_Form]) -> list[tuple[int, ...]]:
        return [form.shape[:dim] + form.shape[dim + 1 :] for form, dim in zip(forms, dims, strict=True)]

    if not all(len(forms) == len(dims) and other_sizes(forms) == other_sizes(by_rank[0]) for forms in by_rank):
        shapes = [[list(form.shape) for form in forms] for forms in by_rank]
        raise UnsupportedModelError(
            f"{label} was split by sample, but the shapes of the ranks' results do not fit together: {shapes}. "
            "Pass samples of one size, or make this call inside spcore.unsplit(model)."
        )
    return by_rank


def _gather(group: Group, local: Tensor, dim: int, lengths: list[int], strides: tuple[int, ...]) -> Tensor:
    """All ranks' tensors end to end along `dim`, where they have these `lengths`.

    The model may `view` the result, so its dimensions lie in memory in the order of `strides`. Those must be the same
    on all ranks, though a convolution may lay one sample out otherwise than several.
    """
    rows = local.movedim(dim, 0)
    if lengths[group.rank] == 0:  # the layout's dummy row, which keeps this rank in the backward pass
        rows = torch.cat([rows[:0], rows.new_zeros(1, *rows.shape[1:])])
    ends = itertools.accumulate(lengths)
    layout = Layout(group, [runs.span(end - length, end) for length, end in zip(lengths, ends, strict=True)])
    if dim != 0:
        return layout.gather(rows).movedim(0, dim).contiguous()
    order = [0, *sorted(range(1, local.ndim), key=lambda other: -strides[other])]
    return layout.gather(rows.permute(order)).permute([order.index(other) for other in range(local.ndim)])
