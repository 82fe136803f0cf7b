"""A recurrence whose tokens stay on their rank. Only states travel, so any number of ranks shares the work.

1. Each rank summarises its segments, without knowing the states that enter them.
2. After an all-to-all of the summaries, each rank chains all segments for a share of the heads. A second all-to-all
   brings each segment the state that enters it.
3. Each rank scans its segments from those states.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from spcore.attention.planning import cost
from spcore.distributed.agreement import describe
from spcore.errors import SpcoreError
from spcore.kit.mixers.checked_scan import CheckedScan, scan_runner
from spcore.kit.mixers.segments import Segments
from spcore.kit.mixers.state import CarriedState, all_gather_heads, head_shares
from spcore.kit.mixers.whole_documents import Documents, scan_documents
from spcore.kit.shard import Shard

# The bytes of input that a scan takes in a second, forward and backward. Round figures, like the planner's.
_SCAN_RATE_ON_CPU = 2e7
_SCAN_RATE_ON_DEVICE = 6e10
_TRIPS = 4  # there and back, in each pass


@dataclass(frozen=True)
class Handover:
    """How a recurrence crosses a stretch of tokens in one step: the `handover` of `recurrent_scan`.

    Attributes:
        summarize: `summarize(inputs) -> [batch, heads, ...]`: what these tokens do to any state, such as their decay
            and the state that they leave from zero. The inputs are those of `scan`, with all heads.
        advance: `advance(summary, state) -> state`, after those tokens. `state` is None at the start of a document.
            It is given only some of the heads, so the summary must hold all that it needs.
        work: The time of `summarize` over that of `scan`.
    """

    summarize: Callable[[list[Tensor]], Tensor]
    advance: Callable[[Tensor, Tensor | None], Tensor]
    work: float = 1.0


def should_hand_over(
    shard: Shard, handover: Handover, inputs: Sequence[Tensor], head_count: int, segments: Segments
) -> bool:
    """Whether to take this way, and not the all-to-all. It uses only what all ranks know."""
    strategy = shard.tower_pass.strategy
    if strategy in ("ring", "ulysses"):
        return strategy == "ring"

    layout = shard.layout
    machine, scan_rate = (cost.CPU, _SCAN_RATE_ON_CPU) if inputs[0].is_cpu else (cost.ACCELERATOR, _SCAN_RATE_ON_DEVICE)
    link_rate = machine.local_bytes if len(set(layout.group.nodes)) == 1 else machine.remote_bytes
    token_bytes = sum(math.prod(tensor.shape[1:]) * tensor.element_size() for tensor in inputs)
    shard_bytes = max(layout.counts) * token_bytes
    # A state is taken to be a square of float32 for each head, as wide as the widest input.
    state_bytes = 4 * head_count * max(math.prod(tensor.shape[2:]) for tensor in inputs) ** 2

    busiest_share = math.ceil(head_count / layout.size) / head_count
    all_to_all = layout.total * token_bytes * busiest_share / scan_rate
    all_to_all += _TRIPS * shard_bytes * (1 - 1 / layout.size) / link_rate

    handing_over = shard_bytes * (1 + handover.work) / scan_rate
    handing_over += _TRIPS * max(segments.layout.counts) * state_bytes / link_rate
    handing_over += segments.layout.total * machine.latency  # the chain takes one step after another
    return handing_over < all_to_all


def scan_with_handover(
    scan: CheckedScan,
    handover: Handover,
    inputs: list[Tensor],
    head_count: int,
    segments: Segments,
    carried: CarriedState,
) -> Tensor:
    """Each input is the shard's `[n, heads, ...]`, and so is the output."""
    split_inputs = [tensor.split(segments.sizes) for tensor in inputs]
    parts = [(part, [pieces[place] for pieces in split_inputs]) for place, part in enumerate(segments.parts)]
    linked = {part: [piece[None] for piece in pieces] for part, pieces in parts if isinstance(part, int)}

    entering: dict[int, Tensor | None] = {}
    received = None
    if segments.layout.total:
        dummy = [tensor[None, :1] for tensor in inputs]  # for a rank without a linked segment
        summaries = [_summarize(handover, pieces, head_count) for pieces in list(linked.values()) or [dummy]]
        received = _exchange_states(handover, torch.cat(summaries), segments, carried)
        for number, state in zip(linked, received.split(1), strict=False):  # a dummy's is left over
            if not segments.is_first[number]:
                entering[number] = state
            elif carried.previous is not None:
                entering[number] = carried.previous[segments.documents[number]][None]

    heads = slice(0, head_count)
    outs = []
    for part, pieces in parts:
        if isinstance(part, Documents):
            out, _ = scan_documents(scan, pieces, heads, part, None)
        else:
            out, _ = scan(linked[part], heads, entering.get(part))
            out = out[0]
        outs.append(out)
    if received is not None:  # a rank that uses no state must still join the backward pass of their exchange
        outs.append(_nothing_of(received, like=outs[0]))
    return torch.cat(outs)


def _summarize(handover: Handover, inputs: list[Tensor], head_count: int) -> Tensor:
    runner = scan_runner.value
    summary = handover.summarize(inputs) if runner is None else runner.summarize(handover.summarize, inputs)
    _check("summarize", summary, head_count)
    return summary


def _exchange_states(handover: Handover, summaries: Tensor, segments: Segments, carried: CarriedState) -> Tensor:
    """From the summaries of this rank's linked segments to the states that enter them: `[segments, heads, ...]`."""
    layout = segments.layout
    head_count = summaries.shape[1]
    shares = head_shares(head_count, layout.size)
    heads = shares[layout.rank]

    # All ranks make this same call, so a wrong result is refused on all, before any transfer.
    sample = handover.advance(summaries[:1].detach(), None)
    _check("advance", sample, head_count)
    blank = sample.new_zeros(1, heads.stop - heads.start, *sample.shape[2:])

    all_summaries = layout.tokens_to_columns(summaries, shares)
    entering, final = [_nothing_of(all_summaries, like=blank)], {}
    state = None
    for summary, document, is_first in zip(all_summaries.split(1), segments.documents, segments.is_first, strict=True):
        if is_first:
            state = None if carried.previous is None else carried.previous[document, heads][None]
        entering.append(blank if state is None else state.to(blank.dtype))
        state = handover.advance(summary, state) if heads.start < heads.stop else blank
        final[document] = state.to(blank.dtype)
    if carried.is_kept:
        carried.keep(all_gather_heads(layout, torch.cat(list(final.values())), heads, head_count))
    return layout.columns_to_tokens(torch.cat(entering), shares, head_count)


def _nothing_of(tensor: Tensor, *, like: Tensor) -> Tensor:
    """No rows. Joined to `like`, they bring `tensor` into its graph."""
    return tensor.flatten()[:0].reshape(0, *like.shape[1:]).to(like.dtype)


def _check(function: str, result: object, head_count: int) -> None:
    if not isinstance(result, Tensor) or result.shape[:2] != (1, head_count):
        raise SpcoreError(
            f"`{function}` returned {describe(result, contents=False)}. Return one tensor [batch, heads, ...], "
            f"which here is [1, {head_count}, ...]."
        )
