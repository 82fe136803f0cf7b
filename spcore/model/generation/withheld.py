"""What a call returns for a cache that it has not built, and how it stays on the call's output."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any, NoReturn

from transformers import Cache
from transformers.utils import ModelOutput

from spcore.compat import transformers as compat
from spcore.errors import SpcoreError
from spcore.model.patching.arguments import cached


class WithheldCache(Cache):
    """Any use of it as a cache raises, with the `reason` why it is empty."""

    def __init__(self, reason: str) -> None:
        super().__init__(layers=[])
        self.reason = reason

    def __repr__(self) -> str:
        return f"WithheldCache({self.reason!r})"

    def __bool__(self) -> bool:
        return True

    def refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise SpcoreError(
            f"The call that returned this cache stored nothing in it, because {self.reason}. "
            "To go on from that call, give it use_cache=True."
        )

    get_seq_length = get_mask_sizes = get_query_offset = update = crop = reorder_cache = __iter__ = refuse
    __getitem__ = refuse


def withhold(output: ModelOutput, field: str, cache: WithheldCache) -> None:
    """Put `cache` in the output's `field`, but not among its items, which stay those of `use_cache=False`.

    accelerate and DDP rebuild an output from its class and its items. So the class has to remember the cache.
    """
    setattr(output, field, cache)
    OrderedDict.__delitem__(output, field)
    if not getattr(output, "withholds_cache", False):
        output.__class__ = _withholding_class(type(output), field, cache.reason)


@cached
def _withholding_class(stock: Any, field: str, reason: str) -> type[ModelOutput]:
    class Withholding(stock):
        withholds_cache = True

        def __post_init__(self) -> None:
            super().__post_init__()
            if getattr(self, field) is None:
                self.__dict__[field] = WithheldCache(reason)

        def get(self, key: str, default: Any = None) -> Any:
            return getattr(self, field) if key in (field, *compat.CACHE_ARGUMENTS) else super().get(key, default)

        def __reduce__(self) -> tuple[Any, ...]:
            """pickle cannot find this class, so a copy has the stock one, with the cache as an item."""
            _, *contents = super().__reduce__()
            return stock, *contents

    Withholding.__name__, Withholding.__qualname__ = stock.__name__, stock.__qualname__
    return Withholding
