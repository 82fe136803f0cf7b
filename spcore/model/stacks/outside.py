"""The weights from outside the model that a call has used on its shards, such as a hook's steering vector."""

from __future__ import annotations

from operator import itemgetter

from torch import Tensor

from spcore.compat.fsdp import whole_parameters
from spcore.distributed.agreement import agree, describe
from spcore.model.stacks.graph import CallGraph
from spcore.model.stacks.overlap import Boundaries
from spcore.model.stacks.survey import Survey
from spcore.model.weights import has_values

_REMEDY = "Use the same hooks on every rank, with the same tensors in them, whatever tokens a shard holds."


def agree_on_outside_weights(
    graph: CallGraph, found: Survey, boundaries: Boundaries | None, *, averages: bool, compares_values: bool
) -> dict[str, Tensor]:
    """The weights, by names that are equal on all ranks. All ranks compare their graphs, whatever each has found."""
    own = [*found.parameters.values(), *found.buffers.values(), *whole_parameters(found.shards.values())]
    described = [
        (describe(weight, contents=compares_values and _is_readable(weight)), weight)
        for weight in graph.outside_weights(own)
    ]
    described.sort(key=itemgetter(0))
    averaged = [text for text, _ in described] if averages else []
    facts = {
        "the list of tensors from outside the model that take a gradient": str(averaged),
        "the number of exchanges in the backward pass": str(graph.exchanges),
        "the list of layers whose input takes a gradient": str(boundaries and boundaries.marked),
    }
    agree(graph.group, facts, what="graphs", remedy=_REMEDY)
    return {f"outside weight {text}, number {index}": weight for index, (text, weight) in enumerate(described)}


def _is_readable(weight: Tensor) -> bool:
    """FSDP2 frees the memory of a gathered weight after its module has run."""
    return has_values(weight) and weight.untyped_storage().nbytes() > 0
