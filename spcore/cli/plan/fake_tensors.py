"""Tensors that have a shape and no values, and a count of the memory that tensors take.

Unlike meta tensors, these claim to be on the host, so they mix with real tokens, positions and masks. torch's fake
tensors would do too, but take several times as long for each operation.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from spcore.compat.torch import (
    DisableTorchDispatch,
    TorchDispatchMode,
    disabled_torch_function,
    grouped_mm,
    make_wrapper_subclass,
    mutates,
    own_buffers,
    own_parameters,
    tree_map_only,
)
from spcore.kit.lazy import Lazy


class ValuesNeeded(RuntimeError):
    """Code has asked for a hollow tensor's values."""


class _Form(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class _Result(NamedTuple):
    """A new tensor of `size` bytes, or else the input numbered `source`: itself if `same`, otherwise a view of it."""

    form: _Form
    size: int
    source: int | None
    same: bool


class _Block:
    """Stands for a storage, which views share."""

    def __init__(self, size: int) -> None:
        self.size = size

    def nbytes(self) -> int:
        return self.size


_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_results: dict[Any, Any] = {}  # what an operation gives for inputs of these forms


class Hollow(Tensor):
    block: _Block
    is_cpu = True  # code sizes its tiles by this, so a rehearsal for an accelerator turns it off
    __torch_function__ = disabled_torch_function

    @classmethod
    def of(cls, form: _Form, block: _Block) -> Hollow:
        tensor: Any = make_wrapper_subclass(cls, form.shape, form.strides, dtype=form.dtype, device="cpu")
        tensor.block = block
        return tensor

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Hollow({list(self.shape)}, {self.dtype})"

    def numpy(self, *, force: bool = False) -> NoReturn:
        raise ValuesNeeded("numpy")

    def tolist(self) -> NoReturn:
        raise ValuesNeeded("tolist")

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if torch.Tag.inplace_view in function.tags:  # such as `squeeze_`, which touches the shape alone
            with DisableTorchDispatch():
                return function(*args, **kwargs)
        inputs: list[Any] = []
        key = (function, _describe(args, inputs), _describe(tuple(kwargs.items()), inputs))
        if key not in _results:
            _results[key] = _on_meta(function, args, kwargs)
        return _build(_results[key], inputs)


def hollow(skeleton: nn.Module) -> nn.Module:
    """Give a model on the meta device weights and buffers that take no memory, in place. Tied ones stay tied.

    The weights are plain parameters, since fast paths decline any subclass. Run the model under `HollowWeights`.
    """
    made: dict[Tensor, Any] = {}
    for module in skeleton.modules():
        for tensors in (own_parameters(module), own_buffers(module)):
            for name, tensor in tensors.items():
                if tensor is not None and tensor not in made:
                    zeros = torch.zeros((), dtype=tensor.dtype).expand(tensor.shape)
                    is_weight = isinstance(tensor, nn.Parameter)
                    made[tensor] = nn.Parameter(zeros, tensor.requires_grad) if is_weight else _hollow_like(tensor)
                tensors[name] = None if tensor is None else made[tensor]
    return skeleton


class HollowWeights(TorchDispatchMode):
    """Inside, every operation gets hollow tensors in the place of `model`'s weights. `twins` holds them."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.twins = {id(weight): _hollow_like(weight) for weight in model.parameters()}

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*map(self._swap, args), **{name: self._swap(value) for name, value in (kwargs or {}).items()})

    def _swap(self, value: Any) -> Any:
        return list(map(self._swap, value)) if isinstance(value, list) else self.twins.get(id(value), value)


def _hollow_like(tensor: Tensor) -> Hollow:
    return Hollow.of(_form(torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")), _Block(tensor.nbytes))


def _form(tensor: Tensor) -> _Form:
    return _Form(tensor.shape, tensor.stride(), tensor.dtype)


def _describe(value: Any, inputs: list[Any]) -> Any:
    if isinstance(value, Tensor):
        inputs.append(value)
        return _form(value)
    if isinstance(value, list | tuple):
        return tuple([_describe(item, inputs) for item in value])
    return type(value), value  # 1 and 1.0 are equal, but promote differently


def _on_meta(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    inputs: list[Tensor] = []

    def to_meta(tensor: Tensor) -> Tensor:
        inputs.append(torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta"))
        return inputs[-1]

    def describe(tensor: Tensor) -> _Result:
        storage = tensor.untyped_storage()
        source = next((index for index, given in enumerate(inputs) if given.untyped_storage() is storage), None)
        same = source is not None and mutates(function)
        return _Result(_form(tensor), storage.nbytes(), source, same)

    args, kwargs = tree_map_only(
        Tensor, to_meta, (args, {**kwargs, **({"device": "meta"} if "device" in kwargs else {})})
    )
    run = _grouped_product if function is grouped_mm else function
    try:
        return tree_map_only(Tensor, describe, run(*args, **kwargs))
    except RuntimeError as error:
        if _READS_VALUES.isdisjoint(function.tags):
            raise
        raise ValuesNeeded(str(function)) from error


def _grouped_product(left: Tensor, right: Tensor, offsets: Any = None, *args: Any, **kwargs: Any) -> Tensor:
    """The experts' product. torch's own rule for its shape takes one dtype alone."""
    groups = () if left.ndim != right.ndim else (len(left if left.ndim == 3 else offsets),)
    return left.new_empty(*groups, left.shape[-2], right.shape[-1])


def _build(result: Any, inputs: list[Any]) -> Any:
    if not isinstance(result, _Result):
        return type(result)([_build(item, inputs) for item in result]) if isinstance(result, list | tuple) else result
    if result.source is None:
        return Hollow.of(result.form, _Block(result.size))
    source = inputs[result.source]
    return source if result.same else Hollow.of(result.form, _storage(source))


def _storage(tensor: Tensor) -> Any:
    return tensor.block if isinstance(tensor, Hollow) else tensor.untyped_storage()


class LiveBytes(TorchDispatchMode):
    """Counts the bytes of the tensors, hollow or real, that were made inside and are still alive, and their `peak`."""

    def __init__(self, existing: Iterable[Any] = ()) -> None:
        super().__init__()
        self.now = self.peak = 0
        self._known = weakref.WeakSet(_storage(tensor) for tensor in existing if isinstance(tensor, Tensor))

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        for tensor in result if isinstance(result, tuple | list) else (result,):
            if isinstance(tensor, Tensor) and not isinstance(tensor, Lazy):
                storage = _storage(tensor)
                if storage not in self._known:
                    self._known.add(storage)
                    self._change(storage.nbytes())
                    weakref.finalize(storage, self._change, -storage.nbytes())
        return result

    def _change(self, size: int) -> None:
        self.now += size
        self.peak = max(self.peak, self.now)
