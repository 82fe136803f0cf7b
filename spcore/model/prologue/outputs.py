"""What becomes of the lazy tensors in a model's output when it returns to its caller."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from spcore.kit.lazy import Lazy, assemble
from spcore.kit.selected import is_split
from spcore.kit.stacked import is_stacked
from spcore.model.split.state import Parallel
from spcore.nested import list_tensors, map_tensors

_MAIN_RESULTS = ("logits", "last_hidden_state")  # a caller that gets these has a use for them
_NOTICEABLE_BYTES = 1 << 28
_WHY_WHOLE = (
    "Image features, router logits and hidden states are gathered for the caller, so more ranks do not lower this "
    "part of the memory. With gather_outputs=False they stay split until they are read."
)


def for_the_caller(parallel: Parallel, output: Any) -> Any:
    """With ordinary tensors in their place, unless the caller has chosen to get them as they are."""
    if not parallel.options.gather_outputs:
        return map_tensors(output, _assembled_unless_split)
    if isinstance(output, Mapping) and _bytes_of_side_results(output) >= _NOTICEABLE_BYTES:
        parallel.whole.note("the outputs", _WHY_WHOLE)
    return map_tensors(output, assemble)


def aside_from_the_loss(output: Any) -> Any:
    """With views in place of the side results, such as image features, so that the loss does not pass through them.

    Where rows share a prefix, the first would get the gradient of all. It is better that a saliency map gets none.
    """
    main = [output.get(name) for name in _MAIN_RESULTS] if isinstance(output, Mapping) else []

    def aside(tensor: Tensor) -> Tensor:
        is_kept = isinstance(tensor, Lazy) or tensor.ndim == 0 or any(tensor is result for result in main)
        return tensor if is_kept or not tensor.requires_grad else tensor.view_as(tensor)

    return map_tensors(output, aside)


def gather_features(parallel: Parallel, encoder_output: Any) -> None:
    """If the caller is to get these image features whole, the loss passes through them, as a saliency map needs."""
    if parallel.options.gather_outputs:
        map_tensors(getattr(encoder_output, "pooler_output", None), assemble)


def _bytes_of_side_results(output: Mapping[str, Any]) -> int:
    tensors = list_tensors([value for name, value in output.items() if name not in _MAIN_RESULTS])
    return sum(tensor.numel() * tensor.dtype.itemsize for tensor in tensors if _is_spread(tensor))


def _assembled_unless_split(tensor: Tensor) -> Tensor:
    return tensor if _is_spread(tensor) else assemble(tensor)


def _is_spread(tensor: Tensor) -> bool:
    return is_split(tensor) or is_stacked(tensor)
