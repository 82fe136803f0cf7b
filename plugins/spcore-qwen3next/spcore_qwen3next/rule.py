"""The gated delta rule: after an all-to-all, each rank runs its share of the heads over whole documents."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from spcore import Layout

# rule(q, k, v, g=, beta=, initial_state=, output_final_state=) -> (out, state), on [batch, length, heads, ...]
Rule = Callable[..., tuple[Tensor, Tensor]]
_PIECE, _DEVICE_PIECE = 512, 4096  # tokens
_SHORTEST = 0.8  # of the longest document in a batch: a bound on the work spent on padding


@dataclass
class Documents:
    """One pass's documents. fla plans its chunks once for a tensor of offsets, so all layers share this object."""

    lengths: list[int]
    device: torch.device

    @cached_property
    def offsets(self) -> dict[str, Tensor]:
        """fla's keywords for a packed batch. It reads the host's copy, where it would else wait for the device."""
        with torch.inference_mode(False):  # fla remembers nothing about an inference tensor
            on_host = torch.tensor([0, *accumulate(self.lengths)], dtype=torch.int64, device="cpu")
            return {"cu_seqlens": on_host.to(self.device, non_blocking=True), "cu_seqlens_cpu": on_host}


def run_rule(
    rule: Rule, layout: Layout, documents: Documents, inputs: Sequence[Tensor], kept: dict[str, Tensor] | None
) -> Tensor:
    """`q, k [n, Hk, Dk]`, `v [n, H, Dv]` and `g, beta [n, H]` -> `[n, H, Dv]`.

    With a cache, the documents are the batch rows, and `kept` carries their state `[rows, H, Dk, Dv]` between calls.
    """
    q, k, v, g, beta = inputs
    lengths = documents.lengths
    heads, group = v.shape[1], v.shape[1] // k.shape[1]
    shares = [slice(*ends) for ends in pairwise(heads * rank // layout.size for rank in range(layout.size + 1))]
    # A key head travels once to each rank that needs it, in one column with its value heads.
    columns = [slice(s.start // group, -(-s.stop // group)) if s.start < s.stop else slice(0, 0) for s in shares]
    fused = layout.tokens_to_columns(torch.cat([q, k, v.unflatten(1, (-1, group)).flatten(2)], dim=2), columns)
    gates = layout.tokens_to_columns(torch.stack([g, beta.to(g.dtype)], dim=2), shares)
    mine = shares[layout.rank]
    within = slice(mine.start % group, mine.start % group + mine.stop - mine.start)
    sizes = [q.shape[2], k.shape[2], group * v.shape[2]]

    def piece(fused: Tensor, gates: Tensor, state: Tensor | None, **offsets: Tensor) -> tuple[Tensor, Tensor]:
        q, k, v = fused.split(sizes, dim=3)
        q, k = (tensor.repeat_interleave(group, dim=2)[:, :, within] for tensor in (q, k))
        v = v.unflatten(3, (group, -1)).flatten(2, 3)[:, :, within]
        g, strength = gates.unbind(3)
        return rule(q, k, v, g=g, beta=strength.to(beta.dtype), initial_state=state, output_final_state=True, **offsets)

    state = kept["recurrent"][:, mine].contiguous() if kept and "recurrent" in kept else None
    if mine.start == mine.stop:  # nothing to compute, but the backward pass has to reach both exchanges
        out = fused[..., -v.shape[2] :] * gates[..., :1].to(fused.dtype)
        state = q.new_zeros(len(lengths), 0, k.shape[2], v.shape[2])
    elif min(lengths) == max(lengths):
        shape = (len(lengths), -1)
        out, state = _scan(piece, fused.unflatten(0, shape), gates.unflatten(0, shape), state)
        out = out.flatten(0, 1)
    else:
        packed = _in_one_call(piece, documents, fused, gates) if _has_fused_rule() else None
        out = _in_batches(piece, lengths, fused, gates) if packed is None else packed
    if kept is not None:
        assert state is not None
        kept["recurrent"] = layout.sum(F.pad(state.detach().float(), (0, 0, 0, 0, mine.start, heads - mine.stop)))
    return layout.columns_to_tokens(out.to(v.dtype), shares, heads)


def _in_one_call(piece: Rule, documents: Documents, fused: Tensor, gates: Tensor) -> Tensor | None:
    """The packed batch with its offsets. None unless the function that ran kept the documents apart.

    transformers chooses between fla, a hub kernel and its own rule inside the call, and its own rule knows no offsets:
    5.27 raises, and 5.17 drops them silently. Only a rule that read them returns a final state for each document.
    """
    try:
        out, states = piece(fused[None], gates[None], None, **documents.offsets)
    except (TypeError, ValueError):  # an error that is not about the offsets comes again without them
        return None
    return out[0] if len(states) == len(documents.lengths) else None


def _in_batches(piece: Rule, documents: Sequence[int], fused: Tensor, gates: Tensor) -> Tensor:
    """Documents of like length run as one batch, filled up with zeros."""
    parts, outs = (fused.split(list(documents)), gates.split(list(documents))), {}
    for batch in _batches(documents):
        out, _ = _scan(piece, *(_filled([part[index] for index in batch]) for part in parts))
        outs.update({index: row[: documents[index]] for index, row in zip(batch, out.unbind(), strict=True)})
    return torch.cat([outs[index] for index in range(len(documents))])


def _batches(documents: Sequence[int]) -> Iterator[list[int]]:
    batch: list[int] = []
    for index in sorted(range(len(documents)), key=lambda index: -documents[index]):
        if batch and documents[index] < _SHORTEST * documents[batch[0]]:
            yield batch
            batch = []
        batch.append(index)
    yield batch


def _filled(parts: list[Tensor]) -> Tensor:
    return torch.stack([F.pad(part, (0, 0, 0, 0, 0, len(parts[0]) - len(part))) for part in parts])


def _scan(piece: Rule, fused: Tensor, gates: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
    """transformers' own rule takes time quadratic in the length to differentiate, so it gets short pieces."""
    length = _PIECE if fused.is_cpu else fused.shape[1] if _has_fused_rule() else _DEVICE_PIECE
    outs = []
    for part in zip(fused.split(length, dim=1), gates.split(length, dim=1), strict=True):
        out, state = piece(*part, state)
        outs.append(out)
    return torch.cat(outs, dim=1) if len(outs) > 1 else outs[0], state


def _has_fused_rule() -> bool:
    """Whether transformers has imported flash-linear-attention's rule. One that is installed may fail to load."""
    return "fla.ops.gated_delta_rule" in sys.modules
