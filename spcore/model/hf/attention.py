"""The two functions that transformers calls under spcore's attention implementation.

The mask function builds no mask: it returns a placeholder with the description attached.
"""

from __future__ import annotations

from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from spcore.attention.engine import Latent
from spcore.compat import transformers as compat
from spcore.compat.torch import tree_leaves
from spcore.errors import SpcoreError, UnsupportedModelError
from spcore.kit.shard import Shard
from spcore.model.hf.placeholder import Placeholder
from spcore.model.hf.predicates import mask_from_predicate
from spcore.model.report.whole import WholeParts
from spcore.model.scope import scope

# Arguments that models pass down to attention, and that either say what the mask already says or are not for it.
_WITHOUT_EFFECT = frozenset(
    "position_ids cache_position sliding_window cu_seq_lens_q cu_seq_lens_k max_length_q max_length_k seq_idx "  # noqa: SIM905
    "use_cache labels shift_labels ignore_index num_items_in_batch logits_to_keep return_dict deterministic "
    "token_type_ids mm_token_type_ids tie_last_hidden_states".split()
)
_PREFIXES = ("output_", "image_", "video_")


def register() -> None:
    AttentionInterface.register(compat.IMPLEMENTATION, attention)
    AttentionMaskInterface.register(compat.IMPLEMENTATION, describe_mask)


def describe_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    mask_function: Any,
    attention_mask: Tensor | None = None,
    q_offset: int = 0,
    use_vmap: bool = False,
    device: torch.device | str = "cpu",
    **hints: Any,
) -> Tensor:
    call = scope.call
    if call is None:
        raise UnsupportedModelError("A layer builds an attention mask of its own. A plugin has to patch it.")
    past = int(q_offset)
    if kv_length != past + q_length or (attention_mask is not None and attention_mask.shape != (batch_size, kv_length)):
        shape = [batch_size, kv_length] if attention_mask is None else list(attention_mask.shape)
        raise SpcoreError(
            f"The attention mask has shape {shape}, but there are {batch_size} rows of {past + q_length} tokens. "
            "Pass a mask with one entry for each token; spcore does not split cross-attention."
        )
    mask = mask_from_predicate(mask_function, batch_size, kv_length, use_vmap=use_vmap)
    unpadded = mask
    if attention_mask is not None:
        mask = mask.with_keys(attention_mask.bool().flatten())
    call.masks.append(mask)
    padded = mask is not unpadded
    implied = None if padded or past else compat.left_to_the_module(kv_length, hints)
    arguments: dict[str, Any] = {
        "batch_size": batch_size,
        "q_length": q_length,
        "kv_length": kv_length,
        "q_offset": q_offset,
    }
    arguments.update(mask_function=mask_function, attention_mask=attention_mask, use_vmap=use_vmap, device=device)
    return Placeholder.of(mask, implied, partial(_stock_mask, call.parallel.whole, {**hints, **arguments}), device)


def _stock_mask(whole: WholeParts, arguments: dict[str, Any]) -> Tensor:
    """The mask that the stock model would have built. Where that may be None, it is too late to say so."""
    config = compat.real_config(arguments.get("config"))
    implementation = compat.implementation_of(config)
    if implementation not in ("sdpa", "eager"):
        raise UnsupportedModelError(
            f"Code outside the split layers reads the model's attention mask, which {implementation} has no tensor "
            "for. Build that mask with the config of the module that uses it, not with the model's `self.config`."
        )
    whole.note("an attention mask", "Code outside the split layers reads it, so it is built as length x length.")
    never_skipped = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    return compat.attention_functions(implementation, None)[1](**{**arguments, **never_skipped, "config": config})


@torch.compiler.disable
def attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor | Latent,
    value: Tensor,
    attention_mask: Any = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    is_causal: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """`[1, heads, rows, size]` in, `[1, rows, heads, value size]` out.

    A patch may pass a `Latent` as `key`; `value` is then not read.
    """
    if scope.probe is not None:
        return scope.probe(query, key, value), None
    shard, name = scope.shard, type(module).__name__
    if shard is None or not shard.in_layer:
        raise UnsupportedModelError(f"{name} was called outside its tower's layers. A plugin has to cover that use.")
    if dropout:
        _refuse_dropout(module, shard, dropout)
    for argument, given in others.items():
        if given is not None and given is not False and not _is_harmless(argument, given, module, shard):
            raise UnsupportedModelError(
                f"{name} was given the attention argument `{argument}`, which spcore does not implement. "
                "If you passed it to the model, leave it out; if the model did, it needs a plugin that handles it."
            )
    tensors = (query,) if isinstance(key, Latent) else (query, key, value)
    rows = shard.layout.rows
    if any(len(shape := t.shape) != 4 or shape[0] != 1 or shape[2] != rows for t in tensors):
        raise UnsupportedModelError(
            f"{name} attends with tensors of shapes {[list(t.shape) for t in tensors]}, which are not the layer's "
            f"{rows} tokens. Cross-attention and regrouped tokens need a plugin that handles them."
        )
    if attention_mask is not None and (shard.given_mask is None or not _looks_like_carrier(attention_mask)):
        raise UnsupportedModelError(f"{name} makes or changes its attention mask itself. A plugin has to patch it.")
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    mask = shard.given_mask
    if mask is None or shard.implied_causal not in (None, bool(causal)):
        mask = shard.forward.default_mask(causal=bool(causal))
    q, *kv = [tensor.squeeze(0).transpose(0, 1) for tensor in tensors]
    keys = key if isinstance(key, Latent) else (kv[0], kv[1])
    return shard.attention(q, keys, mask=mask, scale=scaling, softcap=softcap, sinks=s_aux).unsqueeze(0), None


def _refuse_dropout(module: nn.Module, shard: Shard, probability: float) -> NoReturn:
    config = getattr(module, "config", None) or getattr(shard.forward.tower.module, "config", None)
    keys = [f"`{key}`" for key in compat.dropout_settings(config, probability)] if config is not None else []
    where = f" in its {type(config).__name__}" if keys else ""
    raise SpcoreError(
        f"{type(module).__name__} asks for attention dropout of {probability}, which spcore does not implement. Load "
        f"the model with {' and '.join(keys) or 'its attention dropout'} set to 0{where}, or call model.eval()."
    )


def _is_harmless(argument: str, value: Any, module: nn.Module, shard: Shard) -> bool:
    """Models hand attention all the keywords that they get. A tokenizer, say, changes nothing; a number may."""
    if argument in _WITHOUT_EFFECT or argument in shard.cut.passed_down or argument.startswith(_PREFIXES):
        return True
    is_numeric = any(isinstance(leaf, Tensor | int | float) for leaf in tree_leaves(value))
    return not is_numeric and not compat.attention_reads(argument, shard.cut.implementation, type(module))


def _looks_like_carrier(value: Any) -> bool:
    # Re-entrant checkpointing hands a layer a detached copy, without the attributes.
    return isinstance(value, Tensor) and value.shape == (1, 1, 1, 1) and value.dtype == torch.bool
