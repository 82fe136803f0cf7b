"""Leads one call of an attention module to a function of a plugin's, through transformers' attention interface.

The module's attributes change for that call. No other thread sees it: the calls of a split model take turns.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface

from spcore import UnsupportedModelError

_IMPLEMENTATION = "spcore_glm_dsa"


@contextmanager
def attending_with(module: Any, attend: Callable[..., Tensor], **attributes: Any) -> Iterator[None]:
    """Inside, the module must call `attend(query, key, value, attention_mask, **options)`, and has these attributes."""
    config = _Config(module.config, attend)
    with _with_attributes(module, config=config, **attributes):
        yield
    if not config.was_reached:
        raise UnsupportedModelError(
            f"{type(module).__name__} computed its attention without transformers' attention interface, so it saw one "
            "shard alone. Undo the change that replaced it."
        )


def no_dense_mask(original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    """In place of `build_attention_mask_from_topk`. The attention function is given the indices too."""


@contextmanager
def _with_attributes(module: nn.Module, **values: Any) -> Iterator[None]:
    own = vars(module)
    earlier = {name: own[name] for name in values if name in own}
    own.update(values)
    try:
        yield
    finally:
        for name in values:
            del own[name]
        own.update(earlier)


class _Config:
    """The module's config, but it names this file's attention function, and leads that to `attend`."""

    _attn_implementation = _IMPLEMENTATION

    def __init__(self, config: Any, attend: Callable[..., Tensor]) -> None:
        self._config = config
        self.attend = attend
        self.was_reached = False

    def __getattr__(self, name: str) -> Any:
        if name == "_config":  # a copy that is being made has none yet
            raise AttributeError(name)
        return getattr(self._config, name)


def _attention_function(module: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
    module.config.was_reached = True
    return module.config.attend(*args, **kwargs), None


AttentionInterface.register(_IMPLEMENTATION, _attention_function)
