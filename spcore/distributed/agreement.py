"""Checks that the ranks were given the same things, before a difference can hang or abort a collective."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spcore.distributed.group import Group
from spcore.errors import RankMismatchError

_COLUMNS = 4093  # a prime, so that rows of the usual sizes do not line up
_CHUNK = _COLUMNS * 1024


def digest(data: bytes | str) -> int:
    raw = data.encode() if isinstance(data, str) else data
    return int.from_bytes(hashlib.blake2b(raw, digest_size=7).digest(), "big")


def checksum(tensor: Tensor) -> int:
    """A hash of a tensor's bits. A large tensor is first reduced, on its device, to row and column sums."""
    flat = tensor.detach().contiguous().reshape(-1)
    raw = flat.as_strided(flat.shape, (1,)).view(torch.uint8)
    if len(raw) <= 1 << 20:
        return digest(raw.cpu().numpy().tobytes())
    words = raw.view(torch.int16) if tensor.element_size() > 1 else raw
    body = len(words) // _COLUMNS * _COLUMNS
    sums = [words[body:].int()]
    for chunk in words[:body].split(_CHUNK):
        grid = chunk.view(-1, _COLUMNS).int()
        sums += [grid.sum(0, dtype=torch.int32), grid.sum(1, dtype=torch.int32)]
    return digest(torch.cat(sums).cpu().numpy().tobytes())


def describe(value: Any, *, contents: bool = True) -> str:
    """Text that is equal on two ranks when their values are."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        value = torch.tensor(value)
    if isinstance(value, Tensor):
        text = f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
        if contents and not value.is_meta:
            text += f" #{checksum(value):014x}"
        return text + (" with gradient" if value.requires_grad and torch.is_grad_enabled() else "")
    if isinstance(value, Mapping):
        items = sorted((str(key), describe(item, contents=contents)) for key, item in value.items())
        return "{" + ", ".join(f"{key}: {item}" for key, item in items) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(describe(item, contents=contents) for item in value) + "]"
    if value is None or isinstance(value, bool | int | float | str | torch.dtype | np.generic):
        return repr(value)
    return type(value).__name__


def agree(group: Group, facts: Mapping[str, str], *, what: str, remedy: str, offer: int = 0) -> int:
    """Raise `RankMismatchError` on every rank unless all hold the same `facts`. Returns the first rank's `offer`.

    One collective of a fixed size, and a second only to word the error.
    """
    if group.size == 1:
        return offer
    fingerprints, offers = zip(*group.meet(digest(repr(sorted(facts.items()))), offer), strict=True)
    if len(set(fingerprints)) == 1:
        return offers[0]
    everyone = group.gather_objects(dict(facts))
    rank = next(rank for rank, theirs in enumerate(everyone) if theirs != everyone[0])
    first, other = everyone[0], everyone[rank]
    names = [name for name in {**first, **other} if first.get(name) != other.get(name)]
    details = [
        f"{name} is {first.get(name, 'missing')[:200]} on rank 0 but {other.get(name, 'missing')[:200]} on rank {rank}"
        for name in names[:3]
    ]
    more = f" (and {len(names) - 3} more)" if len(names) > 3 else ""
    raise RankMismatchError(f"The ranks have different {what}: {'; '.join(details)}{more}. {remedy}")
