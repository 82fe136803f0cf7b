"""The layers' masks and positions, where transformers' own mask and the default split are not enough."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from spcore_falcon.alibi import positions_in_documents
from torch import Tensor

from spcore import Forward, Mask, Shard, SpcoreError, Wrap
from spcore_gpt.refusals import check_arguments, is_packed


class InlineWrap(Wrap):
    """Refuses the arguments that the replacements of attention would not read."""

    def mask(self, forward: Forward, arguments: Mapping[str, Any]) -> Mask | None:
        check_arguments(forward, arguments)
        return None


class MvpWrap(InlineWrap):
    """MVP's encoder builds no mask for a batch without padding."""

    def mask(self, forward: Forward, arguments: Mapping[str, Any]) -> Mask | None:
        check_arguments(forward, arguments)
        return forward.default_mask(causal=False) if arguments["attention_mask"] is None else None


class NeoWrap(InlineWrap):
    """Lets the layout balance GPT-Neo's window. The patch applies it: a layer's arguments do not show its type."""

    def mask(self, forward: Forward, arguments: Mapping[str, Any]) -> Mask | None:
        config = forward.tower.module.config
        if len(forward.masks) == 1 and "local" in config.attention_layers:
            forward.masks.append(neo_mask(forward, forward.masks[0], config.window_size))
        return super().mask(forward, arguments)


def neo_mask(forward: Forward, given: Mask, window: int | None) -> Mask:
    """GPT-Neo hides later keys itself, whatever a 4-D mask says. Its window counts padding."""
    key = (NeoWrap, given, window)
    if key not in forward.memo:
        batch_size, length = forward.shape
        forward.memo[key] = given & Mask.sequences([length] * batch_size, causal=True, window=window)
    return forward.memo[key]


class OpenAIWrap(Wrap):
    """The first GPT builds its mask itself. Its layers get only the padding, as an additive `[batch, 1, 1, length]`."""

    def mask(self, forward: Forward, arguments: Mapping[str, Any]) -> Mask:
        causal, padding = forward.default_mask(causal=True), arguments["attention_mask"]
        if padding is None:
            return causal
        if OpenAIWrap not in forward.memo:
            batch_size, length = forward.shape
            if padding.shape != (batch_size, 1, 1, length):
                raise SpcoreError(f"OpenAI GPT takes only a 2-D attention mask. Pass one of [{batch_size}, {length}].")
            forward.memo[OpenAIWrap] = causal.with_keys(padding.flatten() == 0)
        return forward.memo[OpenAIWrap]


class RoFormerWrap(InlineWrap):
    """RoFormer takes no `position_ids`. Each packed document gets the start of the model's rotary table instead."""

    def split(self, shard: Shard, arguments: dict[str, Any]) -> dict[str, Any]:
        split, forward = super().split(shard, arguments), shard.forward
        if not is_packed(forward):
            return split
        if RoFormerWrap not in forward.memo:
            table: Tensor = arguments["sinusoidal_pos"]  # [1, 1, length, size]
            positions = shard.split(positions_in_documents(forward, table.device).view(forward.shape))
            forward.memo[RoFormerWrap] = table.index_select(2, positions[0])
        return {**split, "sinusoidal_pos": forward.memo[RoFormerWrap]}


def git_mask(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Around `create_causal_mask`. GIT puts ones for an image before a continued mask, even if the cache holds none.

    Stock then reads the start of that mask, which is right only if it is all ones.
    """
    cache, mask = kwargs.get("cache"), kwargs.get("attention_mask")
    if cache is None or cache.get_seq_length() == 0 or mask is None or mask.ndim != 2:
        return original(*args, **kwargs)
    length = cache.get_seq_length() + kwargs["inputs_embeds"].shape[1]
    if mask.shape[1] > length and not mask.all():
        raise SpcoreError(
            "When GIT continues a cache without an image, it takes the wrong tokens for padding. "
            "Pass an image, prompts without padding, or use_cache=False."
        )
    return original(*args, **{**kwargs, "attention_mask": mask[:, :length]})


def blip_mask(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Around `create_bidirectional_mask`. BLIP builds a mask for its cross-attention, and then never applies it."""
    return None if "encoder_hidden_states" in kwargs else original(*args, **kwargs)


WRAPS: dict[str, type[Wrap]] = {"gpt_neo": NeoWrap, "mvp": MvpWrap, "openai-gpt": OpenAIWrap, "roformer": RoFormerWrap}
