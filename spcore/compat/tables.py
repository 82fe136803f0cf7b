"""How transformers and PEFT write the modules that compute each token's embedding and rotary table by itself."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from spcore.compat.torch import own_modules
from spcore.compat.transformers import is_own_function


def embedding_size(module: nn.Module) -> int | None:
    """The number of entries, if the module looks up each index by itself. PEFT's adapters on such a module do too."""
    forward = _forward_name(module)
    if forward.startswith("peft."):
        sizes = [embedding_size(inner) for inner in module.modules() if isinstance(inner, nn.Embedding)]
        return None if not sizes or None in sizes else sizes[0]
    if not isinstance(module, nn.Embedding) or module.max_norm is not None or module.scale_grad_by_freq:
        return None  # those two options depend on the other indices
    is_plain = forward == "torch.nn.modules.sparse.Embedding.forward"
    return module.num_embeddings if is_plain or is_word_embedding(module) else None


def valid_indices(module: Any) -> range:
    """Those that an embedding, or an embedder of a modality's tokens, can look up."""
    if is_modality_embedder(module):
        return range(module.vocab_offset, module.vocab_offset + module.vocab_size)
    return range(embedding_size(module) or 0)


def is_modality_embedder(module: nn.Module) -> bool:
    """Whether it is one of Gemma 3n's, which embed each of their `input_ids` by itself, and get the whole text's."""
    return _is_stock_class(module, "Gemma3nMultimodalEmbedder") and is_own_function(type(module).forward)


def is_whole_patch_embedding(module: nn.Module) -> bool:
    """Whether it is Llama 4's, which first copies the pixels of all tiles."""
    return _is_stock_class(module, "Llama4UnfoldConvolution")


def is_word_embedding(module: nn.Module) -> bool:
    """Whether it is one of transformers' scaled tables of tokens. A decoder may have a second, for its layers."""
    forward = _forward_name(module)
    return forward.startswith("transformers.") and forward.endswith("WordEmbedding.forward")


def is_input_embedding(model: Any, module: nn.Module) -> bool:
    """Also while a proxy stands in for the module."""
    try:
        found = model.get_input_embeddings()
    except (AttributeError, NotImplementedError):
        return False
    return isinstance(found, nn.Module) and own_modules(found) is own_modules(module)


def is_rotary(module: nn.Module) -> bool:
    """Whether its `forward(x, position_ids)` goes by each position and the highest, and by `x`'s dtype and device."""
    forward = _forward_name(module)
    is_stock = forward.startswith("transformers.") and forward.endswith("RotaryEmbedding.forward")
    return is_stock and next(module.parameters(), None) is None


def samples_positions(module: nn.Module) -> bool:
    """Whether it adds to each patch a position that depends only on its coordinates and on its image's size.

    Its `forward` takes `[patches, features]`, each image's number of patches and its grid, and the two coordinates.
    """
    forward = _forward_name(module)
    if not (forward.startswith("transformers.") and forward.endswith("VisionEmbeddings.forward")):
        return False
    names = tuple(inspect.signature(type(module).forward).parameters)
    return names == ("self", "embeddings", "lengths", "image_shapes", "h_coords", "w_coords")


def only_requires_gradient(hook: Callable[..., Any]) -> bool:
    """Whether it is the hook of `enable_input_require_grads`, or PEFT's copy of that."""
    is_library = (getattr(hook, "__module__", None) or "").startswith(("transformers.", "peft."))
    return is_library and getattr(hook, "__name__", "").startswith("make_inputs_require_grad")


def _is_stock_class(module: nn.Module, name: str) -> bool:
    bases = type(module).__mro__  # FSDP2 derives a class from the module's
    return any(base.__name__ == name and base.__module__.startswith("transformers.") for base in bases)


def _forward_name(module: nn.Module) -> str:
    """The full name of the module's `forward`. It is empty if the user has wrapped or replaced that."""
    forward = getattr(type(module), "forward", None)
    if not is_own_function(vars(module).get("forward")):
        return ""
    if hasattr(forward, "__wrapped__") and not is_own_function(forward):  # the name is copied from another function
        return ""
    return f"{getattr(forward, '__module__', '')}.{getattr(forward, '__qualname__', '')}"
