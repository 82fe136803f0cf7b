"""Lets a backend try a fused op on the device before it trusts it: such ops' conventions vary between versions."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from spcore.attention.config import AttentionConfig
from spcore.attention.tiles import Tile
from spcore.testing.kernels import check_kernel, require_tiles

log = logging.getLogger("spcore.trial")


def passes_trial(
    kind: Callable[[], Any], config: AttentionConfig, device: torch.device, *trials: tuple[Tile, ...]
) -> bool:
    """For `spcore_kernel`: whether `kind()` passes `check_kernel` on each of `trials`. A failure logs a warning.

    It runs once a process for configs that differ only in what picks no op's code, such as the number of heads.
    With `top_k`, the heads of one KV head are the rows of the op's matrix products, so their number does count.
    """
    for tiles in trials:
        require_tiles(tiles)  # the caller's mistake, which must not pass for the kernel's
    heads, kv_heads = (2, 2) if config.heads == config.kv_heads else (4, 2)
    if config.top_k is not None:
        kv_heads = min(config.kv_heads, 2)
        heads = config.heads // config.kv_heads * kv_heads
    small = AttentionConfig(
        heads,
        config.head_size,
        kv_heads=kv_heads,
        value_size=config.value_size,
        dtype=config.dtype,
        softcap=config.softcap,
        bias="bias" in config.needs,
        masking="asymmetric" if "allow" in config.needs else "causal",
        top_k=config.top_k,
        indexer=config.indexer,
    )
    return _verdict(kind, small, device, trials)


@cache
def _verdict(
    kind: Callable[[], Any], config: AttentionConfig, device: torch.device, trials: tuple[tuple[Tile, ...], ...]
) -> bool:
    try:
        for tiles in trials or [None]:
            check_kernel(kind(), config, device=device, tiles=tiles)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        name = getattr(kind, "__name__", kind)
        log.warning("%s failed its trial on %s, so a slower kernel takes its place: %s", name, device, error)
        return False
    return True
