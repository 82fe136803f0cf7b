"""For decoders whose `forward` would not accept a split cache. Their mixers reach it through the shard."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

from torch import nn

from spcore import SplitCache

_OUTPUT_FIELDS = ("cache", "cache_params", "state")  # by model, and by transformers' version


def accept_any_cache(original: Callable[..., Any], decoder: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Around a `forward` that reads only the cache's length, but with `use_cache` insists on a class of its own."""
    return original(decoder, **{**_by_name(decoder, args, kwargs), "use_cache": False})


def hide_split_cache(original: Callable[..., Any], decoder: Any, *args: Any, **kwargs: Any) -> Any:
    """Around a `forward` that writes to its cache itself. It runs as without one, and still returns it."""
    arguments = _by_name(decoder, args, kwargs)
    split_cache = _take_split_cache(arguments)
    if split_cache is None:
        return original(decoder, *args, **kwargs)
    return_dict = arguments.get("return_dict")
    if return_dict is None:
        return_dict = decoder.config.return_dict

    output = original(decoder, **{**arguments, "use_cache": False, "return_dict": True})
    field = next(field.name for field in dataclasses.fields(output) if field.name in _OUTPUT_FIELDS)
    output = dataclasses.replace(output, **{field: split_cache})
    return output if return_dict else output.to_tuple()


def pass_as_state(original: Callable[..., Any], model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Around a `forward` that hands on only `state`. `generate` takes a cache under its usual name, and passes that."""
    arguments = _by_name(model, args, kwargs)
    split_cache = _take_split_cache(arguments)
    if split_cache is not None:
        arguments["state"] = split_cache
    return original(model, **arguments)


def _take_split_cache(arguments: dict[str, Any]) -> SplitCache | None:
    """Removes it, under all its names."""
    names = [name for name, value in arguments.items() if isinstance(value, SplitCache)]
    caches = [arguments.pop(name) for name in names]
    return caches[0] if caches else None


def _by_name(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return {**dict(zip(_parameters(type(module).forward), args, strict=False)), **kwargs}


@cache
def _parameters(forward: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(forward).parameters)[1:]
