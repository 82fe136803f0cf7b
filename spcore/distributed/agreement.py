"""Checks that the ranks were given the same things, before a difference can hang or abort a collective."""

from __future__ import annotations

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spcore.distributed.decoding_channel import DecodingChannel
from spcore.distributed.group import Group
from spcore.errors import RankMismatchError

_COLUMNS = 4093  # a prime, so that rows of the usual sizes do not line up
_HASHED_BYTES = 1 << 16  # up to which the bytes themselves are hashed
_ROWS_ON_HOST = 32  # summed at a time, so that the second sum finds them in the CPU's cache
_JOINED_BYTES = 1 << 26


def digest(data: bytes | str) -> int:
    raw = data.encode() if isinstance(data, str) else data
    return int.from_bytes(hashlib.blake2b(raw, digest_size=7).digest(), "big")


def checksum(tensor: Tensor) -> int:
    """A hash of a tensor's bits. A large tensor is first reduced, on its device, to row and column sums."""
    return digest(_summary(_bytes(tensor)).cpu().numpy().tobytes())


def joint_checksum(vectors: Iterable[Tensor]) -> int:
    """One hash of many 1-D tensors, with few kernels, and one wait for each device."""
    batches: dict[tuple[torch.device, torch.dtype], list[list[Tensor]]] = {}
    sizes: Counter[tuple[torch.device, torch.dtype]] = Counter()
    for vector in vectors:
        kind = vector.device, vector.dtype
        if kind not in batches or sizes[kind] > _JOINED_BYTES:
            batches.setdefault(kind, []).append([])
            sizes[kind] = 0
        batches[kind][-1].append(vector)
        sizes[kind] += vector.nbytes
    summaries: dict[torch.device, list[Tensor]] = defaultdict(list)
    for (device, _), lists in batches.items():
        summaries[device] += [_summary(_bytes(torch.cat(batch))) for batch in lists]
    return digest(b"".join(torch.cat(parts).cpu().numpy().tobytes() for parts in summaries.values()))


def _bytes(tensor: Tensor) -> Tensor:
    flat = tensor.detach().contiguous().reshape(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)


def _summary(raw: Tensor) -> Tensor:
    """Bytes that change when these do: they themselves if few, or else the wrapping sums of a grid of them."""
    if len(raw) <= _HASHED_BYTES:
        return raw
    raw = raw.clone() if raw.storage_offset() % 8 else raw
    body = len(raw) // (8 * _COLUMNS) * (8 * _COLUMNS)
    grid = raw[:body].view(torch.int64).view(-1, _COLUMNS)
    strips = grid.split(_ROWS_ON_HOST if raw.is_cpu else len(grid))
    columns, rows = grid.new_zeros(_COLUMNS), []
    for strip in strips:
        columns += strip.sum(0)
        rows.append(strip.sum(1))
    return torch.cat([torch.cat([columns, *rows]).view(torch.uint8), raw[body:]])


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


def agree(
    group: Group,
    facts: Mapping[str, str],
    *,
    what: str,
    remedy: str | Callable[[list[str]], str],
    numbers: Sequence[int] = (),
    channel: DecodingChannel | None = None,
) -> list[list[int]]:
    """Raise `RankMismatchError` on every rank unless all hold the same `facts`. Returns every rank's `numbers`.

    One collective of a fixed size, and a second only to word the error. `remedy` may depend on the facts that differ.
    """
    if group.size == 1:
        return [list(numbers)]
    group.finish_transfers()
    rows = (channel or group).all_gather_ints([digest(repr(sorted(facts.items()))), *numbers])
    if len({row[0] for row in rows}) == 1:
        return [row[1:] for row in rows]
    everyone = group.all_gather_objects(dict(facts))
    rank = next(rank for rank, theirs in enumerate(everyone) if theirs != everyone[0])
    first, other = everyone[0], everyone[rank]
    names = [name for name in {**first, **other} if first.get(name) != other.get(name)]
    details = [
        f"{name} is {first.get(name, 'missing')[:200]} on rank 0 but {other.get(name, 'missing')[:200]} on rank {rank}"
        for name in names[:3]
    ]
    more = f" (and {len(names) - 3} more)" if len(names) > 3 else ""
    advice = remedy if isinstance(remedy, str) else remedy(names)
    raise RankMismatchError(f"The ranks have different {what}: {'; '.join(details)}{more}. {advice}")
