"""Learned biases for `check_kernel`."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from spcore.attention.bias import LearnedBias, distance_index, on_local_rows
from spcore.attention.kernels.contract import Work

_ENTRIES = 15


def random_learned_bias(
    shape: tuple[int, int, int], by_distance: bool, dtype: torch.dtype, device: torch.device, generator: torch.Generator
) -> LearnedBias:
    """For scores of `shape`, `[heads, queries, keys]`. As on a shard, the keys' positions have a gap."""
    heads, queries, keys = shape
    table = torch.randn(heads, _ENTRIES, generator=generator, device="cpu").to(device, dtype)
    if not by_distance:
        return LearnedBias(table, lambda query, key: (3 * query + key) % _ENTRIES)
    query_positions, key_positions = np.arange(queries) + 4, np.arange(keys)
    key_positions[keys // 2 :] += 9
    return on_local_rows(
        LearnedBias(table, distance_index(_ENTRIES), by_distance=True),
        slice(None),
        torch.from_numpy(query_positions).to(device),
        torch.from_numpy(key_positions).to(device),
        (query_positions, key_positions),
    )


def with_gradient(work: Work) -> tuple[Work, Tensor]:
    """The work of a backward pass that trains the bias, and its gradient. That starts at 1, to show an overwrite."""
    assert work.learned_bias is not None
    gradient = torch.ones_like(work.learned_bias.table)
    return replace(work, learned_bias=replace(work.learned_bias, gradient=gradient)), gradient
