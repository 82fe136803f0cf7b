"""Runs a tower's embedding and rotary modules on an even share of the tokens, since no layout is known yet.

Their results are lazy tensors. The first layer has each token sent to the rank that its layout gives it to.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from spcore.compat import tables as compat
from spcore.compat.torch import own_modules
from spcore.distributed.layout import Layout
from spcore.kit.family import Tower
from spcore.kit.lazy import Sharded
from spcore.model.patching.arguments import by_name, by_position, parameter_names
from spcore.model.patching.modules import unwrapped
from spcore.model.patching.overrides import Changes, ModuleProxy
from spcore.model.prologue.rules import is_called_by_library
from spcore.model.prologue.sampled_positions import add_positions
from spcore.model.split.call import Call
from spcore.nested import list_tensors, map_tensors

_FEW_TOKENS = 8  # in a batch row. So few, as in a decoding step, are cheaper to compute everywhere than to send.
_WHY_WHOLE = (
    "A hook or a wrapped `forward` outside the layers may read them, as NEFTune's hook does. While there is one, more "
    "ranks do not lower this part of the memory."
)


def table_changes(call: Call, module: nn.Module) -> Changes:
    """Proxies for the tables of the module, if it is a tower, and of the towers among its children.

    A multimodal model calls its decoder's embedding before it enters the decoder.
    """
    changes: Changes = {
        (module, name): ModuleProxy(child, partial(_run_modality_embedder, call))
        for name, child in own_modules(module).items()
        if child is not None and compat.is_modality_embedder(unwrapped(child))
    }
    for owner in (module, *own_modules(module).values()):
        tower = None if owner is None else call.parallel.tower_of(unwrapped(owner))
        if tower is None or (tower.spec.by_sample and owner is not module):  # that one may yet run as stock
            continue
        spec = tower.spec
        for name, child in own_modules(spec.module).items():
            if child is None or name in spec.tokenwise:
                continue
            if compat.is_rotary(unwrapped(child)):
                changes[spec.module, name] = ModuleProxy(child, partial(_run_rotary, call, spec))
            elif compat.samples_positions(unwrapped(child)):
                changes[spec.module, name] = ModuleProxy(child, partial(add_positions, call))
            elif _is_split_embedding(spec, child):
                changes[spec.module, name] = ModuleProxy(child, partial(_run_embedding, call, spec))
    return changes


def _is_split_embedding(tower: Tower, module: nn.Module) -> bool:
    """One of a decoder's token embeddings, or an encoder's table of positions."""
    if compat.embedding_size(unwrapped(module)) is None:
        return False
    if tower.kind != "text":
        return True
    return compat.is_input_embedding(tower.module, module) or compat.is_word_embedding(unwrapped(module))


def _run_embedding(call: Call, tower: Tower, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """A decoder looks up `[batch, length]`, and an encoder `[tokens, entries to interpolate]`."""
    indices = args[0] if len(args) == 1 and not kwargs else None
    if not isinstance(indices, Tensor) or indices.ndim != 2 or indices.is_floating_point():
        return module(*args, **kwargs)
    return _look_up(call, module, indices, token_dims=2 if tower.kind == "text" else 1)


def _run_modality_embedder(call: Call, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """It also takes an encoder's features, under another name."""
    if args or set(kwargs) != {"input_ids"} or kwargs["input_ids"].ndim != 2:
        return module(*args, **kwargs)
    return _look_up(call, module, kwargs["input_ids"], token_dims=2)


def _look_up(call: Call, module: nn.Module, indices: Tensor, *, token_dims: int) -> Any:
    token_shape = tuple(indices.shape[:token_dims])
    if not _should_split(call, token_shape) or not _are_in_range(indices, module):
        return module(indices)

    tokens = indices.flatten(0, token_dims - 1)
    layout = Layout.contiguous(call.parallel.group, len(tokens))
    with call.running_on_shard(), call.randomness.own():
        embedded = module(layout.split(tokens)[None])
    call.graph.note_leaf(embedded)  # `enable_input_require_grads` makes it one
    return Sharded.of(embedded.squeeze(0), layout, token_shape)


def _are_in_range(indices: Tensor, module: nn.Module) -> bool:
    """An index that is not must fail on every rank, as it does when they all look it up."""
    lowest, highest = torch.stack(indices.aminmax()).tolist()
    valid = compat.valid_indices(unwrapped(module))
    return lowest in valid and highest in valid


def _run_rotary(call: Call, tower: Tower, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """A decoder's positions are `[..., batch or 1, length]`, and an encoder's `[tokens, coordinates]`."""
    arguments = by_name(parameter_names(type(unwrapped(module))), args, kwargs)
    hidden, positions = arguments.get("x"), arguments.get("position_ids")
    if not (isinstance(hidden, Tensor) and isinstance(positions, Tensor)) or positions.requires_grad:
        return module(*args, **kwargs)
    if tower.kind == "text" and hidden.ndim >= 3 and positions.ndim >= 2:
        token_shape = tuple(positions.shape[-2:])
        tokens, dim = positions.flatten(-2).unsqueeze(-2), -1  # as one batch row
    elif tower.kind != "text" and hidden.ndim == 2 and positions.ndim == 2:
        token_shape = tuple(positions.shape[:1])
        tokens, dim = positions, 0
    else:
        return module(*args, **kwargs)
    if not _should_split(call, token_shape):
        return module(*args, **kwargs)

    # Dynamic scaling goes by the highest position, so that one is added to every share.
    layout = Layout.contiguous(call.parallel.group, tokens.shape[dim])
    share = torch.cat([tokens.index_select(dim, layout.tokens(tokens.device)), tokens.amax(dim, keepdim=True)], dim)
    like_hidden = torch.empty(0, dtype=hidden.dtype, device=hidden.device)  # a hook or a compiler would read a lazy one
    share_args, share_kwargs = by_position({**arguments, "x": like_hidden, "position_ids": share}, len(args))
    tables = module(*share_args, **share_kwargs)

    expected = (1, layout.rows + 1)[-len(token_shape) :]
    if not all(table.shape[:-1] == expected and _has_features(table) for table in list_tensors(tables)):
        return module(*args, **kwargs)
    return map_tensors(tables, lambda table: Sharded.of(table.flatten(0, -2)[:-1], layout, token_shape))


def _has_features(table: Tensor) -> bool:
    return table.is_floating_point() or table.is_complex()


def _should_split(call: Call, token_shape: tuple[int, ...]) -> bool:
    has_tokens = token_shape[0] > 0 and token_shape[-1] > _FEW_TOKENS
    if not has_tokens or call.is_on_shard or not is_called_by_library():
        return False
    if call.has_prologue_hooks:
        call.parallel.whole.note("the embeddings and rotary tables", _WHY_WHOLE)
    return not call.has_prologue_hooks
