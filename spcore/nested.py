"""The tensors inside a call's arguments and results: in tuples, lists, dicts, dataclasses and model outputs."""

from __future__ import annotations

import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

from torch import Tensor

Transform = Callable[[Tensor], Any]


def map_tensors(value: Any, function: Transform) -> Any:
    """Apply `function` to the tensors in nested containers. A container in which nothing changes is kept."""
    if isinstance(value, Tensor):
        return function(value)
    if value is None or isinstance(value, int):  # most of a layer's other arguments, so they leave early
        return value
    if isinstance(value, list | tuple):
        return _map_sequence(value, function)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _map_dataclass(value, function)
    if isinstance(value, MutableMapping):
        changed = _changed_items(value, function)
        if changed:
            mapping_class: Any = type(value)
            return mapping_class({**value, **changed})
    return value


def list_tensors(value: object) -> list[Tensor]:
    """The tensors that `map_tensors` visits."""
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(value, note)
    return found


def _map_sequence(sequence: Any, function: Transform) -> Any:
    items = [map_tensors(item, function) for item in sequence]
    if all(new is old for new, old in zip(items, sequence, strict=True)):
        return sequence
    is_named_tuple = hasattr(sequence, "_fields")
    return type(sequence)(*items) if is_named_tuple else type(sequence)(items)


def _changed_items(items: Mapping[str, Any], function: Transform) -> dict[str, Any]:
    changed = {}
    for name, item in items.items():
        new = map_tensors(item, function)
        if new is not item:
            changed[name] = new
    return changed


def _map_dataclass(value: Any, function: Transform) -> Any:
    fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    extras = {}
    if isinstance(value, Mapping):  # models also hang results on an output class that has no field for them
        extras = {name: item for name, item in vars(value).items() if name not in fields}
    changed = _changed_items({**fields, **extras}, function)
    if not changed:
        return value

    mapped = dataclasses.replace(value, **{name: new for name, new in changed.items() if name in fields})
    for name, item in extras.items():
        setattr(mapped, name, changed.get(name, item))
    if isinstance(value, OrderedDict):  # `output[1]` goes by the order in which the model has set its results
        for name in mapped.keys() - value.keys() - changed.keys():  # a field that was no item, as a withheld cache is
            OrderedDict.__delitem__(mapped, name)
        for name in value:
            if name in mapped:
                mapped.move_to_end(name)
    return mapped
