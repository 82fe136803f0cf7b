"""The two functions that transformers calls under spcore's attention implementation.

The mask function builds no mask. It returns a carrier: a bool `[1, 1, 1, 1]`, which passes for a mask in every
model's plumbing, with the description attached.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from spcore.attention.engine import Latent
from spcore.attention.mask import Mask
from spcore.compat import transformers as compat
from spcore.errors import SpcoreError, UnsupportedModelError
from spcore.model.predicates import mask_from_predicate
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


def carrier(device: torch.device | str, **attached: Any) -> Tensor:
    tensor = torch.ones(1, 1, 1, 1, dtype=torch.bool, device=device)
    tensor.__dict__.update(attached)
    return tensor


def carried_mask(value: Any) -> Mask | None:
    return getattr(value, "spcore_mask", None) if isinstance(value, Tensor) else None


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
    return carrier(device, spcore_mask=mask, spcore_implied=implied)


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
        raise SpcoreError(
            f"{name} asks for attention dropout of {dropout}, which spcore does not implement. "
            "Load the model with its attention dropout (such as `attention_dropout`) set to 0, or call model.eval()."
        )
    known = _WITHOUT_EFFECT | shard.cut.passed_down
    for argument, given in others.items():
        if given is not None and given is not False and argument not in known and not argument.startswith(_PREFIXES):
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


def _looks_like_carrier(value: Any) -> bool:
    # Re-entrant checkpointing hands a layer a detached copy, without the attributes.
    return isinstance(value, Tensor) and value.shape == (1, 1, 1, 1) and value.dtype == torch.bool
