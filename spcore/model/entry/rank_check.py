"""What the ranks check at the start of a call, in one collective: their batch, mode, weights and generators."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import Cache

from spcore.attention.kernels.contract import autocast_dtype
from spcore.distributed.agreement import agree, describe
from spcore.kit.selected import is_split
from spcore.model.generation.cache_choice import cache_of
from spcore.model.generation.filling_pass import can_fill
from spcore.model.prologue.hooks import has_prologue_hooks
from spcore.model.prologue.pixels import Pixels
from spcore.model.replicas.randomness import host_fingerprint, offer_seed
from spcore.model.replicas.weights import Fingerprint, describe_weights
from spcore.model.split.state import Parallel
from spcore.model.wrappers.survey import Survey
from spcore.nested import map_tensors

_METHOD = "the method"
_MODE = "the mode"
_TRAINABLE = "the set of trainable weights"


class Agreed(NamedTuple):
    """What the ranks have learnt of each other. The defaults are for a call that compares nothing.

    Attributes:
        seed: For torch's generators, from the first rank.
        host_fingerprints: Each rank's, of Python's and NumPy's generators.
        can_fill: Whether all ranks can fill the caller's cache in a split pass.
        has_prologue_hooks: Whether any rank has a hook that needs the embeddings whole.
    """

    seed: int | None = None
    host_fingerprints: tuple[int, ...] = ()
    can_fill: bool = False
    has_prologue_hooks: bool = False


def compare_ranks(
    parallel: Parallel,
    module: nn.Module,
    method: str,
    arguments: Mapping[str, Any],
    survey: Survey,
    device: torch.device,
) -> Agreed:
    """Raises `RankMismatchError` on every rank if they differ."""
    cache = cache_of(parallel, arguments)
    past = cache.get_seq_length() if isinstance(cache, Cache) else 0
    contents = parallel.options.check_inputs
    given = map_tensors({name: value for name, value in arguments.items() if value is not None}, _unread)
    facts = {name: describe(value, contents=contents) for name, value in given.items()}
    facts[_METHOD] = f"{type(module).__name__}.{method}"
    facts["the cache's length"] = str(past)
    facts[_MODE] = _describe_mode(module, parallel, device.type)
    facts[_TRAINABLE] = describe_weights(survey)

    sliced = not past or torch.is_grad_enabled()  # a decoding step is too short to read a share of the weights
    weights = parallel.weights.fingerprint(survey, sliced=sliced)
    abilities = [can_fill(parallel, module, cache, arguments), has_prologue_hooks(parallel, module)]
    numbers = [offer_seed(), host_fingerprint(), *abilities, *weights]
    by_rank = agree(
        parallel.peers, facts, what="batches", remedy=_remedy, numbers=numbers, channel=parallel.peers_channel
    )

    seeds, host_fingerprints, can_fills, have_hooks, *weights_by_field = zip(*by_rank, strict=True)
    weights_by_rank = [Fingerprint(*fields) for fields in zip(*weights_by_field, strict=True)]
    parallel.weights.check(survey, weights_by_rank, sliced=sliced)
    return Agreed(seeds[0], host_fingerprints, all(can_fills), any(have_hooks))


def _unread(tensor: Tensor) -> Tensor | str:
    """What to describe in the place of a lazy tensor."""
    if isinstance(tensor, Pixels) and tensor.is_split:
        return tensor.given
    return f"a split tensor of shape {list(tensor.shape)}" if is_split(tensor) else tensor


def _remedy(differing: list[str]) -> str:
    alone = "For a call that is this rank's own, use spcore.unsplit(model)."
    if _METHOD in differing or _MODE in differing:
        return f"Make the same calls, in the same mode, on every rank of the group. {alone}"
    if differing == [_TRAINABLE]:
        return "Add, freeze and replace the same weights on every rank of the group."
    return (
        "Give every rank of the group the same, whole batch: with a Trainer, use spcore_train.SequenceParallelMixin, "
        f"and in a loop of your own, spcore_train.make_loader. {alone}"
    )


def _describe_mode(module: nn.Module, parallel: Parallel, device_type: str) -> str:
    """All else that decides which collectives run, and on what sizes."""
    layers = (layer for tower in parallel.towers for layer in tower.layers)
    checkpointed = sum(1 for layer in layers if getattr(layer, "gradient_checkpointing", False))
    return (
        f"device={device_type}, training={module.training}, grad={torch.is_grad_enabled()}, "
        f"autocast={autocast_dtype(device_type)}, "
        f"checkpointed_layers={checkpointed}, reduce_logits={parallel.reducer is not None}, "
        f"keep_logits={parallel.options.keep_logits}"
    )
