"""The weights from outside the model that a call has used on its shards, such as a hook's steering vector.

Code on a shard may also make a leaf from its tokens, as `output.detach().requires_grad_()` does. That is its rank's
own. Where one rank cannot tell the two apart, the ranks compare what they hold, and refuse what is still in doubt.
"""

from __future__ import annotations

from operator import itemgetter
from typing import NamedTuple

from torch import Tensor, nn

from spcore.compat.fsdp import whole_parameters
from spcore.distributed.agreement import agree, describe
from spcore.errors import SpcoreError
from spcore.model.gradients.graph import CallGraph
from spcore.model.gradients.origins import Origin, origins
from spcore.model.gradients.overlap import Boundaries
from spcore.model.replicas.weights import has_values
from spcore.model.wrappers.survey import Survey

_REMEDY = "Use the same hooks on every rank, with the same tensors in them, whatever tokens a shard holds."


class _Claim(NamedTuple):
    """What one rank knows of a tensor."""

    text: str
    is_leaf: bool
    fits_shard: bool  # it may have an entry for each of this rank's tokens
    made_per_token: bool


def agree_on_outside_weights(
    graph: CallGraph, found: Survey, boundaries: Boundaries | None, *, averages: bool, compares_values: bool
) -> dict[str, Tensor]:
    """The weights, by names that are equal on all ranks. All ranks compare their graphs, whatever each has found."""
    own = [*found.parameters.values(), *found.buffers.values(), *whole_parameters(found.shards.values())]
    tensors = graph.outside_tensors(own, averages=averages)
    facts = {
        "the number of exchanges in the backward pass": str(graph.exchanges),
        "the list of layers whose input takes a gradient": str(boundaries and boundaries.marked),
    }
    counts = agree(graph.group, facts, what="graphs", remedy=_REMEDY, numbers=[len(tensors)])
    if not averages or not any(count for (count,) in counts):
        return {f"outside weight {index}": tensor for index, tensor in enumerate(tensors)}
    claims = [_claim(tensor, graph, compares_values) for tensor in tensors]
    shared = _shared(graph.group.all_gather_objects(claims))
    weights = [
        (claim.text, tensor)
        for claim, tensor in zip(claims, tensors, strict=True)
        if claim.text in shared or (claim.is_leaf and not claim.fits_shard)
    ]
    weights.sort(key=itemgetter(0))
    facts = {"the list of tensors from outside the model that take a gradient": str([text for text, _ in weights])}
    agree(graph.group, facts, what="graphs", remedy=_REMEDY)
    return {f"outside weight {text}, number {index}": weight for index, (text, weight) in enumerate(weights)}


def _claim(tensor: Tensor, graph: CallGraph, compares_values: bool) -> _Claim:
    origin, is_parameter = origins.get(tensor), isinstance(tensor, nn.Parameter)
    is_known_weight = is_parameter or (origin is Origin.BROUGHT and tensor.is_leaf)
    rows = {leading[-1:] for leading in graph.leading}  # routers and experts get the tokens without a batch dimension
    fits = origin is Origin.PER_TOKEN or (not is_known_weight and tensor.shape[:-1] in graph.leading | rows)
    text = describe(tensor, contents=(compares_values or not is_known_weight) and _is_readable(tensor))
    return _Claim(text, tensor.is_leaf, fits, origin is Origin.PER_TOKEN)


def _shared(by_rank: list[list[_Claim]]) -> set[str]:
    """The tensors that every rank holds with the same values, and that on some rank are plainly not per token."""
    shared = set()
    for text in sorted(set.intersection(*({claim.text for claim in claims} for claims in by_rank))):
        alike = [claim for claims in by_rank for claim in claims if claim.text == text]
        if not all(claim.fits_shard for claim in alike):
            shared.add(text)
        elif any(claim.is_leaf and not claim.made_per_token for claim in alike):
            raise SpcoreError(
                f"A layer uses a tensor ({text}) that is equal on all ranks, as a weight is, but has a row for each "
                "of a shard's tokens, so spcore cannot tell whether to average its gradient. Make a weight an "
                "nn.Parameter. Make a tensor for each token in a forward hook, with torch.zeros_like or detach."
            )
    return shared


def _is_readable(weight: Tensor) -> bool:
    """FSDP2 frees the memory of a gathered weight after its module has run."""
    return has_values(weight) and weight.untyped_storage().nbytes() > 0
