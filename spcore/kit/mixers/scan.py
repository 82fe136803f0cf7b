"""A recurrence on a shard. After an all-to-all, each rank runs its share of the heads over whole documents."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from spcore.distributed.layout import Layout
from spcore.errors import SpcoreError
from spcore.kit.mixers.checked_scan import CheckedScan
from spcore.kit.mixers.handover import Handover, scan_with_handover, should_hand_over
from spcore.kit.mixers.segments import Segments
from spcore.kit.mixers.state import CarriedState, all_gather_heads, head_shares, new_document_lengths
from spcore.kit.mixers.whole_documents import Documents, scan_documents
from spcore.kit.shard import Shard


@torch.compiler.disable
def recurrent_scan(
    shard: Shard,
    scan: Callable[[list[Tensor], slice, Tensor | None], tuple[Tensor, Tensor]],
    inputs: Sequence[Tensor],
    *,
    scan_packed: Callable[[list[Tensor], slice, Tensor, Tensor], Tensor | None] | None = None,
    handover: Handover | None = None,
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
        handover: Lets the tokens stay where they are, and only states travel. `scan` then runs on this rank's tokens,
            for all heads, and gradients must flow to the state that it is given. `strategy="ring"` takes this way,
            `"ulysses"` the all-to-all, and any other the one that is predicted to be faster.

    Returns:
        `[n, heads, ...]`.

    Raises:
        SpcoreError: The inputs, or the results of `scan` or `scan_packed`, have other shapes than these. The state
            is looked at only in a call with a cache.
    """
    layout, forward = shard.layout, shard.forward
    head_count = _count_heads(inputs, layout)
    carried = CarriedState(shard, "scan")

    if handover is not None and layout.size > 1:
        segments = Segments.of(shard, inputs[0].device)
        if should_hand_over(shard, handover, inputs, head_count, segments):
            checked = CheckedScan(scan, scan_packed, needs_state=False)
            return scan_with_handover(checked, handover, list(inputs), head_count, segments, carried)

    shares = head_shares(head_count, layout.size)
    heads = shares[layout.rank]
    device = inputs[0].device
    if (Documents, device) not in forward.memo:
        forward.memo[Documents, device] = Documents(new_document_lengths(forward).tolist(), device)
    documents: Documents = forward.memo[Documents, device]

    received = list(inputs) if layout.size == 1 else _all_to_all(layout, inputs, shares, head_count)
    checked = CheckedScan(scan, scan_packed, needs_state=carried.is_kept)
    with checked.failing_together(shard, inputs, shares):
        if heads.start == heads.stop:
            out, state = _scan_no_heads(checked, inputs, received, documents)
        else:
            out, state = scan_documents(checked, received, heads, documents, carried.previous)
    if state is not None:
        carried.keep(all_gather_heads(layout, state, heads, head_count))
    return out if layout.size == 1 else layout.columns_to_tokens(out, shares, head_count)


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


def _scan_no_heads(
    scan: CheckedScan, inputs: Sequence[Tensor], received: list[Tensor], documents: Documents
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
