"""The engine by itself, for model code that splits its own tokens."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spcore.api.shards import Batch, Lengths, Order, Shards, find_shards, group_of, meet, row_runs
from spcore.attention import rotary
from spcore.attention.config import AttentionConfig
from spcore.attention.engine import Engine
from spcore.attention.mask import Mask
from spcore.attention.planning.planner import ulysses_sizes
from spcore.distributed import runs
from spcore.distributed.agreement import describe
from spcore.distributed.first_order import depending_on, first_order
from spcore.distributed.group import Group
from spcore.errors import SpcoreError
from spcore.host.registry import get_registry
from spcore.model.discovery.backends import Backends

__all__ = ["distributed_attention", "gather_tokens", "split_tokens"]


@torch.compiler.disable
def distributed_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    config: AttentionConfig,
    group: Any = None,
    *,
    lengths: Lengths = None,
    order: Order = "contiguous",
    mask: Tensor | None = None,
    frequencies: Tensor | None = None,
    slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    strategy: str = "auto",
    ulysses_size: int | None = None,
    backend: str | None = None,
) -> Tensor:
    """Attention over all ranks' tokens, for this rank's queries. Every rank of the group calls it.

    q, k, v: this rank's tokens, not yet rotated: `[batch, tokens, heads, size]`, or `[tokens, heads, size]` with
        `lengths`. The result is shaped like `q`, with the values' size. A rank may hold no tokens.
    lengths: the whole length of each sequence of a ragged batch.
    order: how the tokens were dealt out; see `split_tokens`. Contiguous shards may have any sizes.
    mask: over the whole sequence, true for what is visible. For "symmetric" masking, bool `[S]` or `[batch, S]`. For
        "asymmetric", bool or additive `[S, S]`, `[batch, S, S]` or `[batch, heads, S, S]`.
    frequencies: `[rotary_size / 2]`, with `config.trained_frequencies`.
    slopes: `[heads]`, in place of ALiBi's usual ones.
    sinks: `[heads]`, with `config.sinks`.
    group, strategy, ulysses_size, backend: as for `parallelize`.

    Like any weight that all ranks hold, `frequencies` and `sinks` get this rank's part of their gradient.
    """
    ranks = group_of(group)
    _follow(ranks, q)
    extras = {"mask": mask, "frequencies": frequencies, "slopes": slopes, "sinks": sinks}

    def examine() -> tuple[Batch, int, dict[str, str]]:
        if not isinstance(config, AttentionConfig):
            raise SpcoreError(f"`config` is a {type(config).__name__}. Pass a spcore.AttentionConfig.")
        batch = Batch.of("q", q, lengths, order)
        ranks.check_can_send(q.device, "`q`")
        _check_config(config, batch)
        _check_shards(q, k, v, config, batch)
        _check_extras(extras, config, q.device)
        ulysses_sizes(strategy, ulysses_size, ranks.size)
        _engine(ranks, strategy, ulysses_size, backend)
        facts = {name: _outline(tensor, batch) for name, tensor in {"q": q, "k": k, "v": v}.items()}
        facts.update({name: describe(value, contents=ranks.size > 1) for name, value in extras.items()})
        facts.update({f"config.{name}": repr(value) for name, value in vars(config).items()})
        return batch, q.shape[batch.dim], {**facts, "the options": repr((strategy, ulysses_size, backend))}

    batch, shards = meet(ranks, examine)
    visible = _mask(mask, config, batch, shards)
    if config.positions == "alibi":
        visible = visible.with_bias(rotary.alibi(slopes, config, q.device))
    leading = q.shape[:-2]
    q, k, v, sinks = _first_order_inputs(q, k, v, sinks)
    q, k, v = (tensor.flatten(0, batch.dim) for tensor in (q, k, v))
    if config.positions in ("rotate_half", "rotate_every_other"):
        q, k = rotary.rotate(q, k, shards.positions(q.device), frequencies, config)
    asked = config
    if mask is not None:  # a mask that is only ranges, such as padding, needs no special kernel
        asked = replace(config, bias=visible.bias is not None, **visible.nearest_config)
    out, _ = _engine(ranks, strategy, ulysses_size, backend).attend(q, (k, v), shards.layout, visible, asked, sinks)
    return out.unflatten(0, leading).to(config.output_dtype)


def split_tokens(whole: Tensor, group: Any = None, *, lengths: Lengths = None, order: Order = "contiguous") -> Tensor:
    """This rank's shard of `[batch, S, ...]`, or with `lengths` of `[S, ...]`. Differentiable, with no traffic.

    order: "contiguous" gives each rank one stretch. "zigzag" cuts each sequence into 2P chunks, and gives rank r the
        r-th from each end. "balanced" also evens out causal work, but keeps most sequences of a ragged batch whole.
    """
    ranks, batch = group_of(group), Batch.of("whole", whole, lengths, order)
    counts = tuple(map(runs.count, row_runs(batch, whole.shape[batch.dim], ranks.size)))
    layout = find_shards(ranks, batch, counts).layout
    tokens = layout.tokens(whole.device)[: counts[ranks.rank]]  # the first row's, without a dummy
    return whole.index_select(batch.dim, tokens)


@torch.compiler.disable
def gather_tokens(local: Tensor, group: Any = None, *, lengths: Lengths = None, order: Order = "contiguous") -> Tensor:
    """The inverse of `split_tokens`, on every rank. A shard's gradient is the sum of what the ranks make of it."""
    ranks = group_of(group)
    _follow(ranks, local)

    def examine() -> tuple[Batch, int, dict[str, str]]:
        batch = Batch.of("local", local, lengths, order)
        ranks.check_can_send(local.device, "`local`")
        return batch, local.shape[batch.dim], {"the shard": _outline(local, batch)}

    batch, shards = meet(ranks, examine)
    flat = local.flatten(0, batch.dim)
    if not len(flat):
        flat = torch.cat([flat, flat.new_zeros(1, *flat.shape[1:])])  # the layout's dummy row
    whole = shards.layout.gather(flat)
    return whole.unflatten(0, (batch.rows, shards.length)) if batch.dim else whole


def _first_order_inputs(*tensors: Tensor | None) -> list[Any]:
    """Views whose gradients refuse to be differentiated again."""
    trained = [tensor for tensor in tensors if tensor is not None and tensor.requires_grad]
    if not trained or not torch.is_grad_enabled():
        return list(tensors)
    sources = depending_on(trained)
    views = [tensor if tensor is None else tensor.view_as(tensor) for tensor in tensors]
    for view in views:
        if view is not None and view.requires_grad:
            view.register_hook(lambda grad: first_order(grad, sources))
    return views


def _follow(group: Group, given: Any) -> None:
    if isinstance(given, Tensor):  # anything else is refused once the ranks have met
        group.use_device(given.device)


def _engine(group: Group, strategy: str, ulysses_size: int | None, backend: str | None) -> Engine:
    plugins = tuple(plugin.name for plugin in get_registry().plugins)  # an engine remembers the kernels it chose
    return _cached_engine(group, strategy, ulysses_size, backend, plugins)


@functools.lru_cache(maxsize=16)
def _cached_engine(group: Group, strategy: str, ulysses_size: int | None, backend: str | None, _: object) -> Engine:
    return Engine(group, Backends(backend), strategy, ulysses_size)


def _outline(tensor: Tensor, batch: Batch) -> str:
    """All but a shard's tokens."""
    shape = ", ".join("tokens" if dim == batch.dim else str(size) for dim, size in enumerate(tensor.shape))
    gradient = " with gradient" if tensor.requires_grad and torch.is_grad_enabled() else ""
    return f"{tensor.dtype}[{shape}] on {tensor.device.type}{gradient}"


def _check_config(config: AttentionConfig, batch: Batch) -> None:
    if config.bias or config.top_k is not None:
        raise SpcoreError(
            "`bias` and `top_k` tell a kernel what a model does, and distributed_attention takes neither. "
            'Use masking="asymmetric", with an additive or bool mask.'
        )
    if batch.lengths is not None and len(batch.lengths) > (config.max_sequences or len(batch.lengths)):
        raise SpcoreError(
            f"The batch has {len(batch.lengths)} sequences, but config.max_sequences is {config.max_sequences}. "
            "Raise it, or leave it out."
        )


def _check_shards(q: Tensor, k: Any, v: Any, config: AttentionConfig, batch: Batch) -> None:
    form = "[batch, tokens, heads, size]" if batch.dim else "[tokens, heads, size], since `lengths` is given"
    for name, tensor, tail in (
        ("q", q, (config.heads, config.head_size)),
        ("k", k, (config.kv_heads, config.head_size)),
        ("v", v, (config.kv_heads, config.value_size)),
    ):
        expected = [*q.shape[: batch.dim + 1], *tail]
        found = list(tensor.shape) if isinstance(tensor, Tensor) else type(tensor).__name__
        if found != expected:
            raise SpcoreError(f"`{name}` is {found}, but the config implies {expected}. Pass {form}.")
        if tensor.dtype != config.dtype or tensor.device != q.device:
            raise SpcoreError(
                f"`{name}` is {tensor.dtype} on {tensor.device}. "
                f"Convert it to config.dtype ({config.dtype}) on {q.device}, or change the config."
            )


def _check_extras(extras: dict[str, Any], config: AttentionConfig, device: torch.device) -> None:
    for name, asked, setting, size in (
        ("mask", config.masking in ("symmetric", "asymmetric"), 'masking="symmetric" or "asymmetric"', None),
        ("frequencies", config.trained_frequencies, "trained_frequencies=True", config.rotary_size // 2),
        ("slopes", config.positions == "alibi", 'positions="alibi"', config.heads),
        ("sinks", config.sinks, "sinks=True", config.heads),
    ):
        value = extras[name]
        if value is None:
            if asked and name != "slopes":
                raise SpcoreError(f"A config with {setting} needs the argument `{name}`. Pass it.")
        elif not asked:
            raise SpcoreError(f"`{name}` would have no effect. Give the config {setting}, or leave it out.")
        elif not isinstance(value, Tensor) or value.device != device:
            raise SpcoreError(f"`{name}` must be a tensor on {device}, as `q` is.")
        elif size is not None and (value.shape != (size,) or not value.is_floating_point()):
            raise SpcoreError(f"`{name}` is {value.dtype}{list(value.shape)}. Pass {size} floats in one dimension.")
        elif name in ("mask", "slopes") and value.requires_grad and torch.is_grad_enabled():
            raise SpcoreError(f"spcore computes no gradient for `{name}`. Pass {name}.detach().")


@functools.lru_cache(maxsize=8)
def _sequences(lengths: tuple[int, ...], causal: bool, window: int | None) -> Mask:
    return Mask.sequences(lengths, causal=causal, window=window)


def _mask(given: Tensor | None, config: AttentionConfig, batch: Batch, shards: Shards) -> Mask:
    mask = _sequences(shards.lengths, config.masking in ("causal", "local"), config.window)
    if given is None:
        return mask
    rows, length, shape = batch.rows, shards.length, list(given.shape)
    if config.masking == "symmetric":
        if given.dtype != torch.bool or shape not in ([length], [1, length], [rows, length]):
            raise SpcoreError(
                f"The mask is {given.dtype}{shape}. Pass bool [{length}] or [{rows}, {length}], over all ranks' tokens."
            )
        real = given.expand(rows, length).flatten()
        mask = mask.with_keys(real)
        return replace(mask, hi=np.where(real.cpu().numpy(), mask.hi, mask.lo))
    dense = {2: given[None, None], 3: given[:, None]}.get(given.ndim, given) if given.ndim > 1 else given
    if list(dense.shape) not in [[r, h, length, length] for r in (1, rows) for h in (1, config.heads)]:
        raise SpcoreError(
            f"The mask is {shape}. Pass [{length}, {length}], over all ranks' tokens; "
            f"[{rows}] or [{rows}, {config.heads}] may come before that."
        )
    return mask & Mask.dense(dense, rows, length)
