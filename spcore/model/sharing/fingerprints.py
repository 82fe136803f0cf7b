"""A 64-bit hash of each token's part of a layer's arguments. Only the hashes travel between the ranks."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from spcore.compat.torch import view_base
from spcore.kit.lazy import Lazy, assemble
from spcore.kit.selected import Selected, Split
from spcore.kit.shard import token_dim
from spcore.model.sharing.tree import combine

_WORDS = {1: torch.int8, 2: torch.int16}  # by the size of a value. Any wider one is read as int32.
_WORDS_AT_ONCE_ON_CPU = 1 << 16
_WORDS_AT_ONCE_ON_DEVICE = 1 << 24


class PerToken(NamedTuple):
    """A tensor whose `(batch size or 1, length)` dimensions, or only that of its tokens, start at `dim`."""

    tensor: Tensor
    dim: int = 0

    @classmethod
    def find(cls, tensor: Tensor, token_shape: tuple[int, ...]) -> PerToken | None:
        """None if it has no entry for each token."""
        if isinstance(tensor, Split) and tensor.token_shape == token_shape:
            return cls(tensor)
        if len(token_shape) == 1:
            return cls(tensor) if tensor.shape[:1] == token_shape else None
        dim = token_dim(tensor, token_shape)
        if dim is not None:
            return cls(tensor, dim)
        return cls(tensor[None]) if tensor.shape[:1] == token_shape[1:] else None

    def widened(self) -> PerToken:
        """The tensor of whose features this is a view, if there is one. Each layer may get its own such view."""
        tensor = self.tensor
        if self.dim != 0 or tensor.ndim < 3:
            return self
        if isinstance(tensor, Selected) and tensor.is_split and isinstance(base := tensor.viewed, Split):
            has_same_tokens = np.array_equal(base.selection().rows, tensor.selection().rows)
            return PerToken(base) if has_same_tokens else self
        plain_base = None if isinstance(tensor, Lazy) else view_base(tensor)
        if plain_base is None or not plain_base.is_contiguous():
            return self
        has_same_tokens = plain_base.shape[:2] == tensor.shape[:2] and plain_base.stride()[:2] == tensor.stride()[:2]
        return PerToken(plain_base) if has_same_tokens else self

    def fingerprints(self, token_shape: tuple[int, ...]) -> np.ndarray:
        """One for each token of the batch. A collective, which waits for the device."""
        tensor, dims = self.tensor, len(token_shape)
        if isinstance(tensor, Split) and tensor.is_split and self.dim == 0 and len(tensor.token_shape) == dims:
            selection = tensor.selection()
            hashes = selection.layout.gather(_hash_rows(selection.local)).cpu().numpy()[selection.rows]
        else:
            tokens_first = (
                assemble(tensor).detach().movedim(tuple(range(self.dim, self.dim + dims)), tuple(range(dims)))
            )
            hashes = _hash_rows(tokens_first.flatten(0, dims - 1)).cpu().numpy().reshape(tokens_first.shape[:dims])
        return np.broadcast_to(hashes, token_shape).ravel()


def _hash_rows(values: Tensor) -> Tensor:
    """`[n, ...]` -> int64 `[n]`: a sum of each row's bits with odd weights, which wraps round."""
    rows = values.detach().reshape(len(values), -1)
    hashes = []
    limit = _WORDS_AT_ONCE_ON_CPU if rows.is_cpu else _WORDS_AT_ONCE_ON_DEVICE
    for chunk in rows.split(max(limit // max(rows.shape[1], 1), 1)):
        if chunk.is_floating_point() or chunk.is_complex():
            dense = chunk.clone(memory_format=torch.contiguous_format)  # `view` needs a last stride of 1
            chunk = dense.view(_WORDS.get(chunk.dtype.itemsize, torch.int32))
        hashes.append((chunk * _weights(chunk.shape[1], chunk.device)).sum(1))
    return torch.cat(hashes)


@lru_cache(maxsize=16)
def _weights(count: int, device: torch.device) -> Tensor:
    odd = combine(np.arange(count)) | np.uint64(1)
    return torch.from_numpy(odd.view(np.int64)).to(device, non_blocking=True)
