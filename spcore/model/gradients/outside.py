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

    text: str  # its description, which is equal on ranks that hold the same tensor
    is_leaf: bool
    fits_shard: bool  # it may have an entry for each of this rank's tokens
    made_per_token: bool


def agree_on_outside_weights(
    graph: CallGraph, survey: Survey, boundaries: Boundaries | None, *, averages: bool, compares_values: bool
) -> dict[str, Tensor]:
    """The weights, by names that are equal on all ranks. All ranks compare their graphs, whatever each has found."""
    # 1. Walk the graph.
    own = [*survey.parameters.values(), *survey.buffers.values(), *whole_parameters(survey.shards.values())]
    tensors = graph.outside_tensors(own, averages=averages)
    facts = {
        "the number of exchanges in the backward pass": str(graph.exchanges),
        "the list of layers whose input takes a gradient": str(None if boundaries is None else boundaries.marked),
    }
    counts = agree(graph.group, facts, what="graphs", remedy=_REMEDY, numbers=[len(tensors)])
    if not averages or not any(count for (count,) in counts):
        return {f"outside weight {index}": tensor for index, tensor in enumerate(tensors)}

    # 2. Tell weights from the shards' own leaves.
    claims = [_claim(tensor, graph, compares_values) for tensor in tensors]
    shared = _shared(graph.group.all_gather_objects(claims))
    weights = []
    for claim, tensor in zip(claims, tensors, strict=True):
        is_plainly_a_weight = claim.is_leaf and not claim.fits_shard
        if is_plainly_a_weight or claim.text in shared:
            weights.append((claim.text, tensor))

    # 3. All ranks must have the same ones, in one order.
    weights.sort(key=itemgetter(0))
    facts = {"the list of tensors from outside the model that take a gradient": str([text for text, _ in weights])}
    agree(graph.group, facts, what="graphs", remedy=_REMEDY)
    return {f"outside weight {text}, number {index}": weight for index, (text, weight) in enumerate(weights)}


def _claim(tensor: Tensor, graph: CallGraph, compares_values: bool) -> _Claim:
    origin = origins.get(tensor)
    is_known_weight = isinstance(tensor, nn.Parameter) or (origin is Origin.BROUGHT and tensor.is_leaf)
    made_per_token = origin is Origin.PER_TOKEN
    # Routers and experts get the tokens without a batch dimension.
    token_shapes = graph.token_shapes | {shape[-1:] for shape in graph.token_shapes}
    fits_shard = made_per_token or (not is_known_weight and tensor.shape[:-1] in token_shapes)
    needs_values = compares_values or not is_known_weight
    text = describe(tensor, contents=needs_values and _is_readable(tensor))
    return _Claim(text, tensor.is_leaf, fits_shard, made_per_token)


def _shared(by_rank: list[list[_Claim]]) -> set[str]:
    """The tensors that every rank holds with the same values, and that on some rank are plainly not per token."""
    shared = set()
    texts_by_rank = [{claim.text for claim in claims} for claims in by_rank]
    for text in sorted(set.intersection(*texts_by_rank)):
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
