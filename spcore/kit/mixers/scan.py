"""A recurrence on a shard. After an all-to-all, each rank runs its share of the heads over whole documents."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from spcore.distributed.layout import Layout
from spcore.errors import SpcoreError
from spcore.kit.mixers.checked_scan import CheckedScan
from spcore.kit.mixers.state import CarriedState, new_document_lengths
from spcore.kit.shard import Shard

_SHORTEST = 0.8  # of the longest document in a batch: a bound on the work spent on padding


@torch.compiler.disable
def recurrent_scan(
    shard: Shard,
    scan: Callable[[list[Tensor], slice, Tensor | None], tuple[Tensor, Tensor]],
    inputs: Sequence[Tensor],
    *,
    scan_packed: Callable[[list[Tensor], slice, Tensor, Tensor], Tensor | None] | None = None,
) -> Tensor:
    """A causal recurrence with independent heads, run over the whole sequence and returned for this rank's tokens.

    An all-to-all gives each rank all tokens for its share of the heads, `scan` runs on those, and a second all-to-all
    returns the output. Any head count works on any number of ranks. Each batch row and packed document starts
    afresh. In a call with a cache, the final state of each row is kept there, and the next call continues from it.
    For a recurrence whose channels are independent, pass the channels as heads.

    This is a differentiable collective: every rank must call it, and use its result, in the same order.

    Args:
        shard: This rank's, from `current_shard`.
        scan: `scan(inputs, heads, state) -> (out, state)`, which must not communicate. `heads` is the slice of all
            heads that this rank runs, `h` of them: index per-head parameters with it. The inputs are
            `[batch, length, h, ...]`, and so is `out`. A state is one tensor `[batch, h, ...]`; the given one is None
            at the start of a document. It may be called several times, on documents of like length: the shorter ones
            are then padded at their ends with copies of their last token, and those outputs are dropped.
        inputs: The shard's tensors, each `[n, heads, ...]`. One may have fewer heads than the others, each shared by
            a group of consecutive heads, as in grouped-query attention. `scan` then gets it with a number of heads
            that divides `h`, grouped in the same way.
        scan_packed: For a kernel that takes packed documents: `scan_packed(inputs, heads, offsets, offsets_cpu) ->
            out`, on `[1, total, h, ...]`. It is tried first when the documents' lengths differ, and may return None
            to leave them to `scan`. The offsets are int64 `[documents + 1]`, from 0 to `total`, on the device and on
            the CPU. All layers of a pass get the same two tensors.

    Returns:
        `[n, heads, ...]`.

    Raises:
        SpcoreError: The inputs, or the results of `scan` or `scan_packed`, have other shapes than these. The state
            is looked at only in a call with a cache.
    """
    layout, forward = shard.layout, shard.forward
    head_count = _count_heads(inputs, layout)
    bounds = [head_count * rank // layout.size for rank in range(layout.size + 1)]
    shares = [slice(start, stop) for start, stop in pairwise(bounds)]
    heads = shares[layout.rank]

    device = inputs[0].device
    if (_Documents, device) not in forward.memo:
        forward.memo[_Documents, device] = _Documents(new_document_lengths(forward).tolist(), device)
    documents: _Documents = forward.memo[_Documents, device]
    carried = CarriedState(shard, "scan")

    received = list(inputs) if layout.size == 1 else _all_to_all(layout, inputs, shares, head_count)
    checked = CheckedScan(scan, scan_packed, needs_state=carried.is_kept)
    with checked.failing_together(shard, inputs, shares):
        out, state = _scan_share(checked, inputs, received, heads, documents, carried.previous)
    if state is not None:
        carried.keep(_all_gather_heads(layout, state.detach(), heads, head_count))
    return out if layout.size == 1 else layout.columns_to_tokens(out, shares, head_count)


def _scan_share(
    scan: CheckedScan,
    inputs: Sequence[Tensor],
    received: list[Tensor],
    heads: slice,
    documents: _Documents,
    previous: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    """The output `[total, this rank's heads, ...]`, and the final state if there is a cache to keep it."""
    if heads.start == heads.stop:
        return _scan_no_heads(scan, inputs, received, documents)
    if documents.are_equally_long:  # as they always are with a cache
        initial = None if previous is None else previous[:, heads].contiguous()
        out, state = scan([tensor.unflatten(0, (len(documents.lengths), -1)) for tensor in received], heads, initial)
        return out.flatten(0, 1), state
    if scan.takes_packed:
        packed = scan.packed([tensor[None] for tensor in received], heads, *documents.offsets)
        if packed is not None:
            return packed[0], None
    return _scan_in_batches(scan, received, heads, documents), None


def _count_heads(inputs: Sequence[Tensor], layout: Layout) -> int:
    if inputs and all(tensor.ndim >= 2 and len(tensor) == layout.rows for tensor in inputs):
        counts = [tensor.shape[1] for tensor in inputs]
        most = max(counts)
        if all(count > 0 and most % count == 0 for count in counts):
            return most
    raise SpcoreError(
        f"recurrent_scan got inputs of shapes {[list(tensor.shape) for tensor in inputs]}. Pass the shard's tokens as "
        "[n, heads, ...], with head counts that divide the largest."
    )


def _all_to_all(layout: Layout, inputs: Sequence[Tensor], shares: list[slice], head_count: int) -> list[Tensor]:
    """Each `[n, heads, ...]` -> `[total, this rank's heads, ...]`."""
    # Inputs of one dtype and head count travel in one message.
    messages: dict[tuple[torch.dtype, int], list[int]] = defaultdict(list)
    for index, tensor in enumerate(inputs):
        messages[tensor.dtype, tensor.shape[1]].append(index)

    received: dict[int, Tensor] = {}
    for (_, count), members in messages.items():
        group_size = head_count // count
        flat = [inputs[index].reshape(layout.rows, count, -1) for index in members]
        message = torch.cat(flat, dim=2) if len(flat) > 1 else flat[0]
        # A shared head travels once to each rank that needs it.
        arrived = layout.tokens_to_columns(message, [_groups_of(share, group_size) for share in shares])
        arrived = _match_groups(arrived, shares[layout.rank], group_size)
        parts = arrived.split([tensor.shape[2] for tensor in flat], dim=2) if len(flat) > 1 else [arrived]
        for index, part in zip(members, parts, strict=True):
            received[index] = part.reshape(*part.shape[:2], *inputs[index].shape[2:])
    return [received[index] for index in range(len(inputs))]


def _groups_of(heads: slice, group_size: int) -> slice:
    """The groups that these heads belong to."""
    if heads.start == heads.stop:
        return slice(0, 0)
    return slice(heads.start // group_size, math.ceil(heads.stop / group_size))


def _match_groups(groups: Tensor, heads: slice, group_size: int) -> Tensor:
    """`[total, groups, size]`, repeated for each head if the rank holds only a part of one of several groups."""
    holds_whole_groups = heads.start % group_size == 0 and heads.stop % group_size == 0
    if holds_whole_groups or groups.shape[1] <= 1:
        return groups
    first = heads.start % group_size
    return groups.repeat_interleave(group_size, dim=1).narrow(1, first, heads.stop - heads.start)


def _all_gather_heads(layout: Layout, state: Tensor, heads: slice, head_count: int) -> Tensor:
    """`[batch, this rank's heads, ...]` -> `[batch, heads, ...]`. The shares may be uneven, so it is a sum."""
    padding = [0, 0] * (state.ndim - 2) + [heads.start, head_count - heads.stop]
    return layout.sum(F.pad(state, padding))


def _scan_no_heads(
    scan: CheckedScan, inputs: Sequence[Tensor], received: list[Tensor], documents: _Documents
) -> tuple[Tensor, Tensor | None]:
    """The empty output and state of a rank that has no heads, because there are more ranks than heads.

    It scans one token of one head, and keeps nothing of the result. That tells it the shapes. It also gives the rank
    the same graph as the others, through the exchanges and any parameters, so that it joins their backward pass.
    """
    samples = []
    for local, empty in zip(inputs, received, strict=True):
        samples.append(torch.cat([empty[:1], local[:1, :1].detach()], dim=1)[None])
    out, state = scan(samples, slice(0, 1), None)
    out = out[0, :, :0].expand(sum(documents.lengths), *[-1] * (out.ndim - 2))
    if state is None:
        return out, None
    return out, state.new_zeros(len(documents.lengths), 0, *state.shape[2:])


def _scan_in_batches(scan: CheckedScan, received: list[Tensor], heads: slice, documents: _Documents) -> Tensor:
    """Documents of like length run as one padded batch. Returns `[total, this rank's heads, ...]`."""
    batches = documents.batches
    sizes = [count * length for count, length in batches.shapes]
    padded = [tensor.index_select(0, batches.sources).split(sizes) for tensor in received]
    outs = []
    for number, shape in enumerate(batches.shapes):
        out, _ = scan([parts[number].unflatten(0, shape) for parts in padded], heads, None)
        outs.append(out.flatten(0, 1))
    return torch.cat(outs).index_select(0, batches.places)


@dataclass(frozen=True)
class _Batches:
    """Packed documents, rearranged as padded batches that lie one after another.

    Attributes:
        shapes: Each batch's `(documents, length)`.
        sources: The token at each position. Padding repeats its document's last token, which is a valid input.
        places: The position of each token.
    """

    shapes: list[tuple[int, int]]
    sources: Tensor
    places: Tensor


class _Documents:
    """The documents of one pass. All of its layers share what is worked out here."""

    def __init__(self, lengths: list[int], device: torch.device) -> None:
        self.lengths = lengths
        self.are_equally_long = min(lengths) == max(lengths)
        self._device = device

    @cached_property
    def offsets(self) -> tuple[Tensor, Tensor]:
        """On the device, and on the CPU, where a kernel can read them without waiting for the device."""
        # A kernel may remember its plan for a tensor of offsets, which it cannot do for an inference tensor.
        with torch.inference_mode(False):
            on_cpu = torch.tensor([0, *accumulate(self.lengths)], dtype=torch.int64, device="cpu")
            return on_cpu.to(self._device, non_blocking=True), on_cpu

    @cached_property
    def batches(self) -> _Batches:
        lengths = self.lengths
        starts = [0, *accumulate(lengths)]
        shapes, sources = [], []
        places = np.empty(starts[-1], dtype=np.int64)
        position = 0
        for batch in _group_by_length(lengths):
            longest = lengths[batch[0]]
            shapes.append((len(batch), longest))
            for document in batch:
                start, length = starts[document], lengths[document]
                sources.append(start + np.minimum(np.arange(longest), length - 1))
                places[start : start + length] = position + np.arange(length)
                position += longest
        return _Batches(shapes, self._upload(np.concatenate(sources)), self._upload(places))

    def _upload(self, index: np.ndarray) -> Tensor:
        return torch.from_numpy(index).to(self._device, non_blocking=True)


def _group_by_length(lengths: list[int]) -> list[list[int]]:
    """The documents' numbers, longest first, in batches of like length."""
    batches: list[list[int]] = []
    for document in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        if batches and lengths[document] >= _SHORTEST * lengths[batches[-1][0]]:
            batches[-1].append(document)
        else:
            batches.append([document])
    return batches
