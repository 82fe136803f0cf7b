"""An encoder-decoder's lazy logits. Such a model has no `loss_function`: it flattens them, and calls torch's loss."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from spcore.attention.kernels.contract import autocast_dtype
from spcore.kit.lazy import Lazy
from spcore.model.loss.cross_entropy import causal_lm_loss
from spcore.model.loss.logits import LazyLogits

_PLAIN_LOSS = {"weight": None, "size_average": None, "reduce": None, "reduction": "mean", "label_smoothing": 0.0}


class Seq2SeqLogits(LazyLogits):
    """They also stay lazy when a fixed bias is added to them, and when they are flattened."""

    def _shortcut(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if function in (Tensor.view, Tensor.reshape) and args == (-1, self.shape[-1]) and not kwargs:
            return _FlatLogits.of(self)
        if function in (Tensor.add, Tensor.__add__) and len(args) == 1 and not kwargs and self._is_bias(args[0]):
            return self.followed_by(function, args, kwargs)
        return super()._shortcut(function, args, kwargs)

    def _is_bias(self, value: object) -> bool:
        vocabulary = self.shape[-1]
        return type(value) is Tensor and not value.requires_grad and value.shape in ((vocabulary,), (1, vocabulary))


class _FlatLogits(Lazy):
    """`source.view(-1, vocabulary)`."""

    source: LazyLogits

    @classmethod
    def of(cls, source: LazyLogits) -> _FlatLogits:
        whole_shape = source.shape
        shape = (whole_shape[:-1].numel(), whole_shape[-1])
        flat = cls.make(shape, source.dtype, source, lambda grad: grad.reshape(whole_shape))
        flat.source = source
        source.add_view(flat)
        return flat

    def _assemble(self) -> Tensor:
        return self.source.whole().view(self.shape)

    def _shortcut(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if function is not F.cross_entropy or len(args) != 1 or not self.source.is_split:
            return NotImplemented
        (targets,) = args
        options = dict(kwargs)
        ignore_index = options.pop("ignore_index", -100)
        is_plain = options.get("weight") is None and options == _PLAIN_LOSS
        if not is_plain or targets.ndim != 1 or self.dtype == torch.float64:
            return NotImplemented
        loss = causal_lm_loss(function, self.source, targets, self.shape[-1], None, ignore_index, shift_labels=targets)
        return loss.to(self.dtype) if autocast_dtype(self.device.type) is None else loss
