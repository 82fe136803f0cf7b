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
    """Try a kernel on a small input before a backend's `spcore_kernel` hook offers it.

    The trial is `check_kernel`. A failure logs a warning to the logger `spcore.trial`. It runs once a process for
    configs that differ only in what does not choose an op's code, such as the number of heads.

    Args:
        kind: The kernel's class, or another function that makes one. Results are cached by it, so pass the same one.
        config: The config that the hook was asked about.
        device: The device that the hook was asked about.
        *trials: The tiles of each call to try. By default, every shape of tile.

    Returns:
        Whether the kernel passed. If not, the hook should decline, or offer a slower kernel.

    Raises:
        SpcoreError: One of `trials` has no tile with both a query and a key.
        torch.OutOfMemoryError: The device is full. That is no verdict on the kernel, so it is not cached.
    """
    for tiles in trials:
        require_tiles(tiles)  # the caller's mistake, which must not pass for the kernel's
    return _verdict(kind, _smallest_like(config), device, trials)


def _smallest_like(config: AttentionConfig) -> AttentionConfig:
    """A config with few heads, for which an op runs the same code as for `config`."""
    if config.top_k is not None:
        # In sparse attention, the heads of one KV head are the rows of the op's matrix products, so they must stay.
        kv_heads = min(config.kv_heads, 2)
        heads = config.heads // config.kv_heads * kv_heads
    else:
        kv_heads = 2
        heads = 2 if config.heads == config.kv_heads else 4
    return AttentionConfig(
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
        dropout=config.dropout,
    )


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
