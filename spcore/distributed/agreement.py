"""Checks that the ranks were given the same things, before a difference can hang or abort a collective."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from spcore.distributed.decoding_channel import DecodingChannel
from spcore.distributed.group import Group
from spcore.errors import RankMismatchError

_HASHED_BYTES = 1 << 16  # up to this size, a tensor's own bytes are hashed
_GRID_COLUMNS = 4093  # a prime, so that rows of the usual sizes do not line up
_GRID_ROWS_ON_CPU = 32  # summed at a time, so that the second sum finds them in the CPU's cache
_JOINED_BYTES = 1 << 26  # small tensors are concatenated up to about this size
_SHOWN_FACTS = 3
_SHOWN_CHARACTERS = 200


def agree(
    group: Group,
    facts: Mapping[str, str],
    *,
    what: str,
    remedy: str | Callable[[list[str]], str],
    numbers: Sequence[int] = (),
    channel: DecodingChannel | None = None,
) -> list[list[int]]:
    """Raise `RankMismatchError` on every rank unless all hold the same `facts`.

    This takes one all-gather of a fixed size, and a second only to word the error.

    Args:
        group: the ranks.
        facts: text by name, mostly from `describe`.
        what: ends the sentence "The ranks have different ...".
        remedy: the error's advice, or a function that gives it for the names of the facts that differ.
        numbers: these travel along with the facts' hash, and may differ. All ranks pass equally many.
        channel: the model's, for a check that may run inside `generate`, or be the first after a failed one.

    Returns:
        Every rank's `numbers`.
    """
    if group.size == 1:
        return [list(numbers)]
    group.finish_transfers()
    message = [digest(repr(sorted(facts.items()))), *numbers]
    messages = group.all_gather_ints(message) if channel is None else channel.all_gather_ints(message)
    hashes = {theirs[0] for theirs in messages}
    if len(hashes) == 1:
        return [theirs[1:] for theirs in messages]
    names, details = _first_difference(group.all_gather_objects(dict(facts)))
    advice = remedy if isinstance(remedy, str) else remedy(names)
    raise RankMismatchError(f"The ranks have different {what}: {details}. {advice}")


def _first_difference(facts_by_rank: Sequence[Mapping[str, str]]) -> tuple[list[str], str]:
    """For the first rank that differs from rank 0: the names of the facts that differ, and words for the user."""
    first = facts_by_rank[0]
    rank = next(rank for rank, theirs in enumerate(facts_by_rank) if theirs != first)
    other = facts_by_rank[rank]
    names = [name for name in {**first, **other} if first.get(name) != other.get(name)]
    clauses = []
    for name in names[:_SHOWN_FACTS]:
        on_first = first.get(name, "missing")[:_SHOWN_CHARACTERS]
        on_other = other.get(name, "missing")[:_SHOWN_CHARACTERS]
        clauses.append(f"{name} is {on_first} on rank 0 but {on_other} on rank {rank}")
    details = "; ".join(clauses)
    if len(names) > _SHOWN_FACTS:
        details += f" (and {len(names) - _SHOWN_FACTS} more)"
    return names, details


def describe(value: object, *, contents: bool = True) -> str:
    """Text that is equal on two ranks when their values are. Of an unknown kind of object, it gives only the class.

    Without `contents`, a tensor is described by its dtype and shape alone.
    """
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":  # bools, integers and floats
        value = torch.tensor(value)
    if isinstance(value, Tensor):
        text = f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
        if contents and not value.is_meta:
            text += f" #{checksum(value):014x}"
        if value.requires_grad and torch.is_grad_enabled():
            text += " with gradient"
        return text
    if isinstance(value, Mapping):
        items = sorted((str(key), describe(item, contents=contents)) for key, item in value.items())
        return "{" + ", ".join(f"{key}: {item}" for key, item in items) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(describe(item, contents=contents) for item in value) + "]"
    if value is None or isinstance(value, bool | int | float | str | torch.dtype | np.generic):
        return repr(value)
    return type(value).__name__


def digest(data: bytes | str) -> int:
    """A hash that is the same in every process. Its 56 bits fit into an int64 tensor."""
    raw = data.encode() if isinstance(data, str) else data
    return int.from_bytes(hashlib.blake2b(raw, digest_size=7).digest(), "big")


def checksum(tensor: Tensor) -> int:
    """A hash of a tensor's bits. A large tensor is first reduced, on its device, to row and column sums."""
    # A copy, since `numpy` would fix the size of the tensor's own storage, which FSDP2 may have to free.
    return digest(_summary(_as_bytes(tensor)).to("cpu", copy=True).numpy().tobytes())


def joint_checksum(vectors: Iterable[Tensor]) -> int:
    """One hash of many 1-D tensors, with few kernels, and one wait for each device."""
    summaries: dict[torch.device, list[Tensor]] = defaultdict(list)
    for bucket in _buckets(vectors):
        summaries[bucket[0].device].append(_summary(_as_bytes(torch.cat(bucket))))
    downloaded = [torch.cat(parts).cpu().numpy().tobytes() for parts in summaries.values()]
    return digest(b"".join(downloaded))


def _buckets(vectors: Iterable[Tensor]) -> list[list[Tensor]]:
    """Lists of tensors of one device and dtype, each small enough to concatenate."""
    buckets: list[list[Tensor]] = []
    open_buckets: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    open_bytes: dict[tuple[torch.device, torch.dtype], int] = {}
    for vector in vectors:
        kind = (vector.device, vector.dtype)
        if kind not in open_buckets or open_bytes[kind] > _JOINED_BYTES:
            open_buckets[kind] = []
            open_bytes[kind] = 0
            buckets.append(open_buckets[kind])
        open_buckets[kind].append(vector)
        open_bytes[kind] += vector.nbytes
    return buckets


def _as_bytes(tensor: Tensor) -> Tensor:
    flat = tensor.detach().contiguous().reshape(-1)
    # A tensor of one element is contiguous at any stride, but `view` needs a stride of 1.
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)


def _summary(raw: Tensor) -> Tensor:
    """Bytes that change when these do: they themselves if few, or else the wrapping sums of an int64 grid of them."""
    if len(raw) <= _HASHED_BYTES:
        return raw
    if raw.storage_offset() % 8:  # not aligned for int64
        raw = raw.clone()
    row_bytes = 8 * _GRID_COLUMNS
    grid_bytes = len(raw) // row_bytes * row_bytes
    grid = raw[:grid_bytes].view(torch.int64).view(-1, _GRID_COLUMNS)
    column_sums = grid.new_zeros(_GRID_COLUMNS)
    row_sums = []
    for strip in grid.split(_GRID_ROWS_ON_CPU if raw.is_cpu else len(grid)):
        column_sums += strip.sum(0)
        row_sums.append(strip.sum(1))
    sums = torch.cat([column_sums, *row_sums]).view(torch.uint8)
    return torch.cat([sums, raw[grid_bytes:]])
