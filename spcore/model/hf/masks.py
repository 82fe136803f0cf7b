"""The mask function that transformers calls. It builds no mask: it describes one, and returns a placeholder."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import bidirectional_mask_function

from spcore.attention.mask import Mask
from spcore.compat import transformers as compat
from spcore.errors import SpcoreError, UnsupportedModelError
from spcore.model.hf.placeholder import AllKeys, Placeholder
from spcore.model.hf.predicates import Predicate, mask_from_predicate
from spcore.model.report.whole import WholeParts
from spcore.thread_value import ThreadValue


@dataclass
class MaskCollector:
    """Receives the masks of one call of a model.

    Attributes:
        whole: Is told if a mask has to be built after all.
        pending: Those that no tower has taken yet.
    """

    whole: WholeParts
    pending: list[Mask] = field(default_factory=list)

    def take(self, tokens: int) -> list[Mask]:
        """The pending masks over so many tokens. The others were for code outside the towers, and are dropped."""
        masks = [mask for mask in self.pending if len(mask) == tokens]
        self.pending.clear()
        return masks


mask_collector: ThreadValue[MaskCollector | None] = ThreadValue(None)


def describe_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    mask_function: Predicate,
    attention_mask: Tensor | None = None,
    q_offset: int = 0,
    use_vmap: bool = False,
    device: torch.device | str = "cpu",
    **hints: Any,
) -> Tensor | None:
    """The arguments are those of transformers' `AttentionMaskInterface`. `attention_mask` is the 2-D padding mask."""
    config = hints.get("config")
    if config is not None and not compat.implementation_of(config):
        return None  # no transformers model owns this config, so stock has no mask function for it and drops the mask
    collector = mask_collector.value
    if collector is None:
        raise UnsupportedModelError("A layer builds an attention mask of its own. A plugin has to patch it.")
    past = int(q_offset)
    shape = (batch_size, kv_length) if attention_mask is None else attention_mask.shape
    misfit = ""
    if kv_length != past + q_length or shape != (batch_size, kv_length):
        misfit = (
            f"The attention mask has shape {list(shape)}, but there are {batch_size} rows of {past + q_length} tokens. "
            "Pass a mask with one entry for each token."
        )
        may_be_over_memory = shape == (batch_size, kv_length) and compat.is_bidirectional(hints) and not past
        if not may_be_over_memory:
            raise SpcoreError(misfit)

    mask = implied_causal = None
    if not misfit:
        unpadded = mask_from_predicate(mask_function, batch_size, kv_length, use_vmap=use_vmap)
        mask = unpadded if attention_mask is None else unpadded.with_keys(attention_mask.bool().flatten())
        collector.pending.append(mask)
        has_padding = mask is not unpadded
        implied_causal = None if has_padding or past else compat.left_to_the_module(kv_length, hints)
    stock_arguments = dict(
        hints,
        batch_size=batch_size,
        q_length=q_length,
        kv_length=kv_length,
        q_offset=q_offset,
        mask_function=mask_function,
        attention_mask=attention_mask,
        use_vmap=use_vmap,
        device=device,
    )
    placeholder = Placeholder.of(mask, implied_causal, partial(_stock_mask, collector.whole, stock_arguments), device)
    placeholder.misfit = misfit
    if mask_function is bidirectional_mask_function:
        placeholder.all_keys = AllKeys(attention_mask)
    return placeholder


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
    _, build_mask = compat.attention_functions(implementation, None)
    arguments = dict(arguments, config=config, allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
    return build_mask(**arguments)
