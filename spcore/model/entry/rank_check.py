"""What the ranks check at the start of a call, in one collective: their batch, mode, weights and generators."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import Cache

from spcore.attention.kernels.contract import autocast_dtype
from spcore.distributed.agreement import agree, describe
from spcore.model.generation.filling_pass import can_fill
from spcore.model.replicas.randomness import host_fingerprint, offer_seed
from spcore.model.replicas.weights import Fingerprint, describe_weights
from spcore.model.split.state import Parallel
from spcore.model.wrappers.survey import Survey

_METHOD, _MODE, _CACHE, _TRAINABLE = "the method", "the mode", "the cache's length", "the set of trainable weights"


class Start(NamedTuple):
    """seed: for torch's generators, from the first rank. host: each rank's fingerprint of Python's and NumPy's.

    fills: whether all ranks can fill the caller's cache in a split pass.
    """

    seed: int | None = None
    host: tuple[int, ...] = ()
    fills: bool = False


def compare_ranks(
    parallel: Parallel,
    module: nn.Module,
    method: str,
    arguments: Mapping[str, Any],
    cache: Any,
    found: Survey,
    device: torch.device,
) -> Start:
    """Raises `RankMismatchError` on every rank if they differ."""
    contents = parallel.options.check_inputs
    past = cache.get_seq_length() if isinstance(cache, Cache) else 0
    facts = {name: describe(value, contents=contents) for name, value in arguments.items() if value is not None}
    facts[_METHOD] = f"{type(module).__name__}.{method}"
    facts[_CACHE] = str(past)
    facts[_MODE] = _mode(module, parallel, device.type)
    facts[_TRAINABLE] = describe_weights(found)
    sliced = not past or torch.is_grad_enabled()  # a decoding step is too short to read a share of the weights
    fills = can_fill(parallel, module, cache, arguments)
    numbers = [offer_seed(), host_fingerprint(), fills, *parallel.weights.fingerprint(found, sliced=sliced)]
    rows = agree(parallel.group, facts, what="batches", remedy=_remedy, numbers=numbers, channel=parallel.channel)
    seeds, host, fillers, *fingerprints = zip(*rows, strict=True)
    parallel.weights.check(found, list(map(Fingerprint, *fingerprints)), sliced=sliced)
    return Start(seeds[0], host, all(fillers))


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


def _mode(module: nn.Module, parallel: Parallel, kind: str) -> str:
    """All else that decides which collectives run, and on what sizes."""
    checkpointed = sum(
        bool(getattr(layer, "gradient_checkpointing", False)) for t in parallel.towers for layer in t.layers
    )
    return (
        f"device={kind}, training={module.training}, grad={torch.is_grad_enabled()}, "
        f"autocast={autocast_dtype(kind)}, "
        f"checkpointed_layers={checkpointed}, reduce_logits={parallel.reducer is not None}, "
        f"keep_logits={parallel.options.keep_logits}"
    )
