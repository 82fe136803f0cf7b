"""Runs a recurrence over documents that this rank holds whole, in as few calls as it can."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from spcore.kit.mixers.checked_scan import CheckedScan

_SHORTEST = 0.8  # of the longest document in a batch: a bound on the work spent on padding


def scan_documents(
    scan: CheckedScan, inputs: list[Tensor], heads: slice, documents: Documents, previous: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Each input is `[total, h, ...]`, and so is the output. With a cache, there is a final state too."""
    if documents.are_equally_long:  # as they always are with a cache
        initial = None if previous is None else previous[:, heads].contiguous()
        out, state = scan([tensor.unflatten(0, (len(documents.lengths), -1)) for tensor in inputs], heads, initial)
        return out.flatten(0, 1), state
    if scan.takes_packed:
        packed = scan.packed([tensor[None] for tensor in inputs], heads, *documents.offsets)
        if packed is not None:
            return packed[0], None
    return _scan_in_batches(scan, inputs, heads, documents), None


def _scan_in_batches(scan: CheckedScan, inputs: list[Tensor], heads: slice, documents: Documents) -> Tensor:
    """Documents of like length run as one padded batch. Returns `[total, this rank's heads, ...]`."""
    batches = documents.batches
    sizes = [count * length for count, length in batches.shapes]
    padded = [tensor.index_select(0, batches.sources).split(sizes) for tensor in inputs]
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


class Documents:
    """Documents that follow each other. All layers of a pass share what is worked out here."""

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
