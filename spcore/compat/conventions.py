"""Conventions that dozens of transformers' models share, and that no interface of the library states.

Plugins rely on the core to know these. What only one family does belongs in its plugin: in `Wrap.ignored`,
`Wrap.mask`, `Wrap.split` or a patch.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager

from torch import Tensor

from spcore.errors import SpcoreError

# Flash attention's description of a packed batch. It counts the whole batch's tokens, so no layer may see it.
PACKING_ARGUMENTS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")

# The norms that an attention module applies to each head, and the projections whose heads those are.
HEAD_NORMS = {"q_norm": "q_proj", "q_layernorm": "q_proj", "k_norm": "k_proj", "k_layernorm": "k_proj"}

_SAID_BY_THE_MASK = ("position_ids", "cache_position", "sliding_window", "seq_idx", *PACKING_ARGUMENTS)
_FOR_THE_LOSS = ("labels", "shift_labels", "ignore_index", "num_items_in_batch", "logits_to_keep")
_FOR_THE_MODEL = ("use_cache", "return_dict", "token_type_ids", "mm_token_type_ids", "tie_last_hidden_states")
_NOT_FOR_ATTENTION = frozenset((*_SAID_BY_THE_MASK, *_FOR_THE_LOSS, *_FOR_THE_MODEL, "deterministic"))
_NOT_FOR_ATTENTION_PREFIXES = ("output_", "image_", "video_")


def leaves_attention_unchanged(argument: str) -> bool:
    """Models hand their attention function every keyword that they get. Is this one known to change nothing there?"""
    return argument in _NOT_FOR_ATTENTION or argument.startswith(_NOT_FOR_ATTENTION_PREFIXES)


def is_about_whole_batch(argument: str) -> bool:
    """Whether a layer's keyword holds labels or marks documents. No token's result depends on its own entry."""
    return argument in _FOR_THE_LOSS or argument in (*PACKING_ARGUMENTS, "seq_idx")


def placeholder_ids(config: object) -> set[int]:
    """The tokens in whose place a multimodal model puts an encoder's features."""
    ids = (getattr(config, f"{modality}_token_id", None) for modality in ("image", "video", "audio"))
    return {token for token in ids if isinstance(token, int)}


def text_positions(position_ids: Tensor) -> Tensor:
    """`[batch, length]`, from multimodal positions `[4, batch, length]`. Any other form is returned as it is.

    The text's positions come first there. The other three are image coordinates, which jump and repeat.
    """
    is_multimodal = position_ids.ndim == 3 and len(position_ids) == 4
    return position_ids[0] if is_multimodal else position_ids


def is_patch_table(name: str, value: object) -> bool:
    """Whether a model's argument holds images or videos as `[patches, values]`."""
    return name.startswith("pixel_values") and type(value) is Tensor and value.ndim == 2 and value.is_floating_point()


def returns_features(parameters: Collection[str]) -> bool:
    """Whether a model whose `forward` has these parameters hands its encoders' outputs on to its caller."""
    return "mm_encoder_outputs" in parameters


def is_unused_mask(name: str, layer_arguments: Mapping[str, object]) -> bool:
    """A decoder that could attend to an encoder builds the mask for that even when it runs alone."""
    return name == "encoder_attention_mask" and layer_arguments.get("encoder_hidden_states") is None


def is_image_memory(name: str) -> bool:
    """Whether a memory of this name has a row for each tile of an image, and is passed only until it is cached."""
    return name == "cross_attention_states"


def is_memory_flag(name: str) -> bool:
    """Whether a layer's 4-D "mask" of this name only says, for each token, if it sees any of such a memory."""
    return name == "full_text_row_masked_out_mask"


def has_own_decoder_inputs(parameters: Collection[str]) -> bool:
    """Whether a model whose `forward` has these parameters takes two sequences, each with its own mask."""
    return "decoder_input_ids" in parameters


@contextmanager
def explaining_unmatched_features() -> Iterator[None]:
    """transformers checks that each placeholder token gets one feature, and does so on every rank alike."""
    try:
        yield
    except ValueError as error:
        if isinstance(error, SpcoreError) or not re.search(r"features and \w+ tokens do not match", str(error), re.I):
            raise
        raise _UnmatchedFeatures(
            f"{error}. Pass the text and the images from one call of the processor, and do not truncate image tokens."
        ) from error


class _UnmatchedFeatures(SpcoreError, ValueError):
    """Still the `ValueError` that code written for the stock model catches."""
