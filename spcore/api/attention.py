"""The engine by itself, for model code that shards its own tokens."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from spcore.api.shards import Batch, Examined, Lengths, Order, Shards, agree_on_shards, find_shards, group_of, row_runs
from spcore.attention import rotary
from spcore.attention.config import ROTARY_POSITIONS, AttentionConfig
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
    group: dist.ProcessGroup | DeviceMesh | None = None,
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
    """Exact attention of this rank's queries to all ranks' keys. A differentiable collective: every rank calls it.

    Only the tokens in `q`, `k` and `v` may differ between the ranks, and a rank may hold none. Like any weight that
    all ranks hold, `frequencies` and `sinks` get this rank's part of their gradient.

    Args:
        q: This rank's queries, not yet rotated: `[batch, tokens, heads, head_size]`, or `[tokens, heads, head_size]`
            with `lengths`.
        k: Its keys, not yet rotated, in the same form with `kv_heads`.
        v: Its values, in the same form with `kv_heads` and `value_size`.
        config: The kind of attention.
        group: A `ProcessGroup`, a 1-D `DeviceMesh`, or None for the world.
        lengths: For a ragged batch, the whole length of each sequence, over all ranks.
        order: How the tokens were sharded; see `split_tokens`. Contiguous shards may have any sizes.
        mask: Over the whole length `S`, and true for what is visible. For "symmetric" masking, bool `[S]` or
            `[batch, S]`. For "asymmetric", bool or additive `[S, S]`, `[batch, S, S]` or `[batch, heads, S, S]`.
        frequencies: The rotary ones, `[rotary_size / 2]`, with `config.trained_frequencies`.
        slopes: `[heads]`, in place of ALiBi's usual ones.
        sinks: A logit for each head, `[heads]`, with `config.sinks`.
        strategy: "auto", "ulysses", "ring" or "hybrid", as for `parallelize`.
        ulysses_size: The number of ranks in a Ulysses block, as for `parallelize`.
        backend: The name of the backend whose kernel to use, as for `parallelize`.

    Returns:
        This rank's output, shaped like `q` but with `value_size`, in `config.output_dtype`.

    Raises:
        SpcoreError: On every rank, if the arguments do not fit the config.
        RankMismatchError: On every rank, if the ranks' arguments differ in more than their tokens.
    """
    ranks = group_of(group)
    _use_device_of(q, ranks)
    extras = {"mask": mask, "frequencies": frequencies, "slopes": slopes, "sinks": sinks}

    def examine() -> Examined:
        if not isinstance(config, AttentionConfig):
            raise SpcoreError(f"`config` is a {type(config).__name__}. Pass a spcore.AttentionConfig.")
        batch = Batch.of("q", q, lengths, order)
        ranks.check_can_send(q.device, "`q`")
        _check_config(config, batch)
        _check_shards(q, k, v, config, batch)
        _check_extras(extras, config, q.device)
        ulysses_sizes(strategy, ulysses_size, ranks.size)  # raises for a bad option, before it is used as a cache's key
        _engine(ranks, strategy, ulysses_size, backend)  # raises for an unknown backend
        facts = {"q": _outline(q, batch), "k": _outline(k, batch), "v": _outline(v, batch)}
        for name, value in extras.items():
            facts[name] = describe(value, contents=ranks.size > 1)
        for name, setting in vars(config).items():
            facts[f"config.{name}"] = repr(setting)
        facts["the options"] = repr((strategy, ulysses_size, backend))
        return Examined(batch, q.shape[batch.token_dim], facts)

    batch, shards = agree_on_shards(ranks, examine)
    whole_mask = _whole_mask(mask, config, batch, shards)
    if config.positions == "alibi":
        whole_mask = whole_mask.with_bias(rotary.alibi(slopes, config, q.device))
    kernel_config = config
    if mask is not None:  # a mask that is only ranges, such as padding, needs no special kernel
        kernel_config = replace(config, bias=whole_mask.bias is not None, **whole_mask.nearest_config)

    leading_shape = q.shape[:-2]
    q, k, v, sinks = _first_order_inputs(q, k, v, sinks)
    q, k, v = (tensor.flatten(0, batch.token_dim) for tensor in (q, k, v))
    if config.positions in ROTARY_POSITIONS:
        q, k = rotary.rotate(q, k, shards.positions(q.device), frequencies, config)
    engine = _engine(ranks, strategy, ulysses_size, backend)
    out, _ = engine.attend(q, (k, v), shards.layout, whole_mask, kernel_config, sinks)
    return out.unflatten(0, leading_shape).to(config.output_dtype)


def split_tokens(
    whole: Tensor,
    group: dist.ProcessGroup | DeviceMesh | None = None,
    *,
    lengths: Lengths = None,
    order: Order = "contiguous",
) -> Tensor:
    """This rank's shard of a tensor that every rank holds whole. Differentiable, and with no communication.

    Args:
        whole: `[batch, S, ...]`, or `[S, ...]` with `lengths`.
        group: A `ProcessGroup`, a 1-D `DeviceMesh`, or None for the world.
        lengths: For a ragged batch, the length of each sequence. They add up to `S`.
        order: "contiguous" gives each rank one stretch. "zigzag" cuts each sequence into two chunks for each rank, and
            gives rank `r` the `r`-th from each end. "balanced" also evens out causal work, but keeps most sequences
            of a ragged batch whole.

    Returns:
        A copy of this rank's tokens, in ascending order: `[batch, tokens, ...]`, or `[tokens, ...]` with `lengths`.
    """
    ranks = group_of(group)
    batch = Batch.of("whole", whole, lengths, order)
    in_a_row = row_runs(batch, whole.shape[batch.token_dim], ranks.size)
    counts = tuple(runs.count(tokens) for tokens in in_a_row)
    layout = find_shards(ranks, batch, counts).layout
    tokens = layout.tokens(whole.device)[: counts[ranks.rank]]  # the first row's, without a dummy
    return whole.index_select(batch.token_dim, tokens)


@torch.compiler.disable
def gather_tokens(
    local: Tensor,
    group: dist.ProcessGroup | DeviceMesh | None = None,
    *,
    lengths: Lengths = None,
    order: Order = "contiguous",
) -> Tensor:
    """The inverse of `split_tokens`: an all-gather, which every rank calls.

    It is differentiable. A shard's gradient is the sum of those that all the ranks compute for its tokens.

    Args:
        local: This rank's shard: `[batch, tokens, ...]`, or `[tokens, ...]` with `lengths`.
        group: A `ProcessGroup`, a 1-D `DeviceMesh`, or None for the world.
        lengths: For a ragged batch, the whole length of each sequence, over all ranks.
        order: How the tokens were sharded; see `split_tokens`. Contiguous shards may have any sizes.

    Returns:
        On every rank, all the tokens in their original order: `[batch, S, ...]`, or `[S, ...]` with `lengths`.
    """
    ranks = group_of(group)
    _use_device_of(local, ranks)

    def examine() -> Examined:
        batch = Batch.of("local", local, lengths, order)
        ranks.check_can_send(local.device, "`local`")
        return Examined(batch, local.shape[batch.token_dim], {"the shard": _outline(local, batch)})

    batch, shards = agree_on_shards(ranks, examine)
    flat = local.flatten(0, batch.token_dim)
    if len(flat) == 0:  # add the layout's dummy row, keeping `local` in the graph
        flat = torch.cat([flat, flat.new_zeros(1, *flat.shape[1:])])
    whole = shards.layout.gather(flat)
    return whole.unflatten(0, (batch.batch_size, shards.row_length)) if batch.is_dense else whole


def _first_order_inputs(*tensors: Tensor | None) -> list[Any]:
    """Views whose gradients refuse to be differentiated again. None stays None."""
    trained = [tensor for tensor in tensors if tensor is not None and tensor.requires_grad]
    if not trained or not torch.is_grad_enabled():
        return list(tensors)
    sources = depending_on(trained)
    views = [None if tensor is None else tensor.view_as(tensor) for tensor in tensors]
    for view in views:
        if view is not None and view.requires_grad:
            view.register_hook(lambda grad: first_order(grad, sources))
    return views


def _use_device_of(given: object, group: Group) -> None:
    if isinstance(given, Tensor):  # anything else is refused once the ranks have compared their arguments
        group.use_device(given.device)


def _engine(group: Group, strategy: str, ulysses_size: int | None, backend: str | None) -> Engine:
    plugins = tuple(plugin.name for plugin in get_registry().plugins)
    return _cached_engine(group, strategy, ulysses_size, backend, plugins)


@functools.lru_cache(maxsize=16)
def _cached_engine(
    group: Group, strategy: str, ulysses_size: int | None, backend: str | None, plugins: tuple[str, ...]
) -> Engine:
    """`plugins` is only part of the cache's key: an engine remembers the kernels that it chose among them."""
    return Engine(group, Backends(backend), strategy, ulysses_size)


def _outline(tensor: Tensor, batch: Batch) -> str:
    """A description of a shard that leaves out its tokens, and so is equal on all ranks."""
    shape = ", ".join("tokens" if dim == batch.token_dim else str(size) for dim, size in enumerate(tensor.shape))
    gradient = " with gradient" if tensor.requires_grad and torch.is_grad_enabled() else ""
    return f"{tensor.dtype}[{shape}] on {tensor.device.type}{gradient}"


def _check_config(config: AttentionConfig, batch: Batch) -> None:
    if config.learned_bias != "none":
        raise SpcoreError("distributed_attention takes no learned bias. In a model's patch, use `Shard.attention`.")
    if config.bias or config.top_k is not None:
        raise SpcoreError(
            "`bias` and `top_k` tell a kernel what a model does, and distributed_attention takes neither. "
            'Use masking="asymmetric", with an additive or bool mask.'
        )
    if batch.lengths is not None and config.max_sequences is not None and len(batch.lengths) > config.max_sequences:
        raise SpcoreError(
            f"The batch has {len(batch.lengths)} sequences, but config.max_sequences is {config.max_sequences}. "
            "Raise it, or leave it out."
        )


def _check_shards(q: Tensor, k: Tensor, v: Tensor, config: AttentionConfig, batch: Batch) -> None:
    form = "[batch, tokens, heads, size]" if batch.is_dense else "[tokens, heads, size], since `lengths` is given"
    for name, tensor, heads_and_size in (
        ("q", q, (config.heads, config.head_size)),
        ("k", k, (config.kv_heads, config.head_size)),
        ("v", v, (config.kv_heads, config.value_size)),
    ):
        expected = [*q.shape[: batch.token_dim + 1], *heads_and_size]
        found = list(tensor.shape) if isinstance(tensor, Tensor) else type(tensor).__name__
        if found != expected:
            raise SpcoreError(f"`{name}` is {found}, but the config implies {expected}. Pass {form}.")
        if tensor.dtype != config.dtype or tensor.device != q.device:
            raise SpcoreError(
                f"`{name}` is {tensor.dtype} on {tensor.device}. "
                f"Convert it to config.dtype ({config.dtype}) on {q.device}, or change the config."
            )


def _check_extras(extras: dict[str, Tensor | None], config: AttentionConfig, device: torch.device) -> None:
    """Each optional tensor must be given just if the config asks for it, except that `slopes` has a default."""
    for name, is_asked_for, setting, size in (
        ("mask", config.masking in ("symmetric", "asymmetric"), 'masking="symmetric" or "asymmetric"', None),
        ("frequencies", config.trained_frequencies, "trained_frequencies=True", config.rotary_size // 2),
        ("slopes", config.positions == "alibi", 'positions="alibi"', config.heads),
        ("sinks", config.sinks, "sinks=True", config.heads),
    ):
        value = extras[name]
        if value is None:
            if is_asked_for and name != "slopes":
                raise SpcoreError(f"A config with {setting} needs the argument `{name}`. Pass it.")
            continue
        if not is_asked_for:
            raise SpcoreError(f"`{name}` would have no effect. Give the config {setting}, or leave it out.")
        if not isinstance(value, Tensor) or value.device != device:
            raise SpcoreError(f"`{name}` must be a tensor on {device}, as `q` is.")
        if size is not None and (value.shape != (size,) or not value.is_floating_point()):
            raise SpcoreError(f"`{name}` is {value.dtype}{list(value.shape)}. Pass {size} floats in one dimension.")
        if name in ("mask", "slopes") and value.requires_grad and torch.is_grad_enabled():
            raise SpcoreError(f"spcore computes no gradient for `{name}`. Pass {name}.detach().")


def _whole_mask(given: Tensor | None, config: AttentionConfig, batch: Batch, shards: Shards) -> Mask:
    """The mask over all ranks' tokens: that of the sequences, less what the caller's tensor hides."""
    sequences = _sequences(shards.lengths, config.masking in ("causal", "local"), config.window)
    if given is None:
        return sequences
    if config.masking == "symmetric":
        return _hide_tokens(sequences, given, batch.batch_size, shards.row_length)
    return sequences & _dense_mask(given, batch.batch_size, config.heads, shards.row_length)


@functools.lru_cache(maxsize=8)
def _sequences(lengths: tuple[int, ...], causal: bool, window: int | None) -> Mask:
    return Mask.sequences(lengths, causal=causal, window=window)


def _hide_tokens(mask: Mask, given: Tensor, batch_size: int, length: int) -> Mask:
    """Hide the tokens where `given` is false, both as keys and as queries."""
    shape = list(given.shape)
    if given.dtype != torch.bool or shape not in ([length], [1, length], [batch_size, length]):
        raise SpcoreError(
            f"The mask is {given.dtype}{shape}. Pass bool [{length}] or [{batch_size}, {length}], "
            "over all ranks' tokens."
        )
    is_visible = given.expand(batch_size, length).flatten()
    mask = mask.with_keys(is_visible)
    return replace(mask, hi=np.where(is_visible.cpu().numpy(), mask.hi, mask.lo))  # a hidden query's range is empty


def _dense_mask(given: Tensor, batch_size: int, heads: int, length: int) -> Mask:
    if given.ndim == 2:
        dense = given[None, None]
    elif given.ndim == 3:
        dense = given[:, None]
    else:
        dense = given
    fits = dense.shape[2:] == (length, length) and dense.shape[0] in (1, batch_size) and dense.shape[1] in (1, heads)
    if not fits:
        raise SpcoreError(
            f"The mask is {list(given.shape)}. Pass [{length}, {length}], over all ranks' tokens; "
            f"[{batch_size}] or [{batch_size}, {heads}] may come before that."
        )
    return Mask.dense(dense, batch_size, length)
