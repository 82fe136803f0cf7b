"""The attention function that transformers calls in a split layer. It checks the call, and hands it to the shard."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from spcore.attention.engine import Latent
from spcore.attention.mask import Mask
from spcore.compat import conventions
from spcore.compat import transformers as compat
from spcore.compat.torch import tree_leaves
from spcore.errors import UnsupportedModelError
from spcore.kit.attention_inputs import Keys
from spcore.kit.shard import Shard, running_shard
from spcore.model.hf.masks import describe_mask
from spcore.model.hf.placeholder import has_placeholder_form
from spcore.thread_value import ThreadValue

# Takes attention's place while the guard probes a layer: (query, key, value) -> output.
probe_attention: ThreadValue[Callable[[Tensor, Tensor | Latent, Tensor], Tensor] | None] = ThreadValue(None)


def register_implementation() -> None:
    """Add spcore to transformers' attention implementations. A model uses it only while its configs are routed."""
    AttentionInterface.register(compat.IMPLEMENTATION, attention)
    AttentionMaskInterface.register(compat.IMPLEMENTATION, describe_mask)


@torch.compiler.disable
def attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor | Latent,
    value: Tensor,
    attention_mask: object = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    is_causal: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """`[1, heads, n, size]` in, `[1, n, heads, value size]` out, for the shard's `n` tokens.

    A patch may pass a `Latent` as `key`; `value` is then not read. It may pass a `Mask` as `attention_mask`.
    `s_aux` is transformers' name for sinks.
    """
    if probe_attention.value is not None:
        return probe_attention.value(query, key, value), None
    shard = running_shard.value
    if shard is None or not shard.in_layer:
        raise UnsupportedModelError(
            f"{type(module).__name__} was called outside its tower's layers. A plugin has to cover that use."
        )
    _check_other_arguments(module, shard, others)
    if not (dropout and module.training):  # eager attention goes by the mode, whatever it is given
        dropout = 0.0

    if not isinstance(key, Latent) and _has_keys_of_memory(shard, key, value):
        _check_shapes(module, shard, query)
        _check_cross_attention(module, shard, attention_mask, is_causal, s_aux)
        return _cross_attention(shard, query, key, value, scale=scaling, softcap=softcap, dropout=dropout), None

    keys: Keys
    if isinstance(key, Latent):
        _check_shapes(module, shard, query)
        keys = key
    else:
        _check_shapes(module, shard, query, key, value)
        keys = _tokens_first(key), _tokens_first(value)
    mask = _choose_mask(module, shard, attention_mask, is_causal)
    out = shard.attention(
        _tokens_first(query), keys, mask=mask, scale=scaling, softcap=softcap, sinks=s_aux, dropout=dropout
    )
    return out.unsqueeze(0), None


def _tokens_first(tensor: Tensor) -> Tensor:
    return tensor.squeeze(0).transpose(0, 1)


def _has_keys_of_memory(shard: Shard, key: Tensor, value: Tensor) -> bool:
    """A memory's shard is never as long as the layer's own, whatever the two sequences are: `Memories` sees to that."""
    memory = shard.memory
    if memory is None:
        return False
    rows = memory.rows + shard.layout.rows * memory.is_joint
    return all(tensor.ndim == 4 and tensor.shape[0] == 1 and tensor.shape[2] == rows for tensor in (key, value))


def _check_cross_attention(
    module: nn.Module, shard: Shard, attention_mask: object, is_causal: bool | None, sinks: Tensor | None
) -> None:
    assert shard.memory is not None
    name = type(module).__name__
    keeps_mask = not shard.memory.is_masked if attention_mask is None else has_placeholder_form(attention_mask)
    if not keeps_mask:
        raise UnsupportedModelError(f"{name} makes or changes its attention mask itself. A plugin has to patch it.")
    if sinks is not None:
        raise UnsupportedModelError(f"{name} has sinks in its cross-attention, which spcore does not implement.")
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    stock_has_mask = shard.memory.is_masked or shard.memory.is_joint or shard.tower_pass.implementation == "eager"
    if causal and not stock_has_mask and shard.tower_pass.token_shape[-1] > 1:
        raise UnsupportedModelError(
            f"{name} calls itself causal, so {shard.tower_pass.implementation} would hide a part of the memory from it "
            'unless it has a mask. Pass one for the cross-attention, or load it with attn_implementation="eager".'
        )


def _cross_attention(shard: Shard, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    assert shard.memory is not None
    k, v = _tokens_first(key), _tokens_first(value)
    own_keys = None
    if shard.memory.is_joint:
        tokens = shard.layout.rows
        own_keys = k[:tokens], v[:tokens]
        k, v = k[tokens:], v[tokens:]
    return shard.cross_attention(_tokens_first(query), (k, v), own_keys=own_keys, **options).unsqueeze(0)


def _choose_mask(module: nn.Module, shard: Shard, attention_mask: object, is_causal: bool | None) -> Mask:
    if isinstance(attention_mask, Mask):
        stock = _choose_mask(module, shard, None, is_causal)
        if shard.given_mask is None or stock is shard.given_mask:
            return attention_mask
        # The module overrules the layer's mask, as below. What a patch has added to the scores stays.
        return replace(stock, bias=attention_mask.bias, learned_bias=attention_mask.learned_bias)
    if attention_mask is not None and (shard.given_mask is None or not has_placeholder_form(attention_mask)):
        raise UnsupportedModelError(
            f"{type(module).__name__} makes or changes its attention mask itself. A plugin has to patch it."
        )
    if shard.memory is not None and shard.implied_causal and attention_mask is not None and is_causal is False:
        is_causal = None  # a module that serves both kinds of attention says so because it has been given a mask
    causal = bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)
    if shard.has_segments and (causal or attention_mask is not None):
        raise UnsupportedModelError(
            f"{type(module).__name__} masks its attention within the segments of `cu_seqlens`. "
            "A plugin has to describe that mask."
        )
    # Where the stock model would have skipped building the mask, the module's own `is_causal` would have decided.
    module_overrules = shard.implied_causal is not None and shard.implied_causal != causal
    if shard.given_mask is None or module_overrules:
        return shard.forward.default_mask(causal=causal)
    return shard.given_mask


def _check_shapes(module: nn.Module, shard: Shard, *tensors: Tensor) -> None:
    tokens = shard.layout.rows
    for tensor in tensors:
        shape = tensor.shape
        if len(shape) != 4 or shape[0] != 1 or shape[2] != tokens:
            raise UnsupportedModelError(
                f"{type(module).__name__} attends with tensors of shapes {[list(each.shape) for each in tensors]}, "
                f"which are not the layer's {tokens} tokens. A plugin has to name its `Tower.memory`, or handle "
                "tokens that it regroups."
            )


def _check_other_arguments(module: nn.Module, shard: Shard, arguments: dict[str, Any]) -> None:
    for name, value in arguments.items():
        if value is not None and value is not False and not _is_harmless(name, value, module, shard):
            raise UnsupportedModelError(
                f"{type(module).__name__} was given the attention argument `{name}`, which spcore does not implement. "
                "If you passed it to the model, leave it out; if the model did, it needs a plugin that handles it."
            )


def _is_harmless(name: str, value: object, module: nn.Module, shard: Shard) -> bool:
    """Models hand attention all the keywords that they get. A tokenizer, say, changes nothing; a number may."""
    if conventions.leaves_attention_unchanged(name) or name in shard.tower_pass.ignored_arguments:
        return True
    is_numeric = any(isinstance(leaf, Tensor | int | float) for leaf in tree_leaves(value))
    return not is_numeric and not compat.attention_reads(name, shard.tower_pass.implementation, type(module))
