"""Fake tensors, which have a shape and no values, and a count of the memory that tensors take.

Unlike meta tensors, these claim to be on the CPU, so they mix with real tokens, positions and masks. torch's own
`FakeTensorMode` would do too, but takes several times as long for each operation.

An operation on fake tensors runs once on meta tensors, to learn the shapes of its results. That answer is remembered
for inputs of the same shapes.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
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

_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_SEQUENCES = (list, tuple)
_SELECT_BY_MASK = (torch.ops.aten.index.Tensor, torch.ops.aten.masked_select.default)
_known_results: dict[tuple[Any, ...], Any] = {}  # an operation and its arguments' signatures -> its `_Result`s


class ValuesNeeded(RuntimeError):
    """Code has asked for a fake tensor's values."""


class _Metadata(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> _Metadata:
        return cls(tensor.shape, tensor.stride(), tensor.dtype)


class _Result(NamedTuple):
    """One tensor that an operation returns.

    Attributes:
        metadata: Its shape, strides and dtype.
        storage_bytes: The size of its storage.
        aliased_input: The number of the input tensor whose storage it shares, or None if its storage is new.
        in_place: It is that input itself, and not a view of it.
    """

    metadata: _Metadata
    storage_bytes: int
    aliased_input: int | None
    in_place: bool


class _FakeStorage:
    """Views share one, so it lives as long as the real storage would."""

    def __init__(self, size: int) -> None:
        self.size = size

    def nbytes(self) -> int:
        return self.size


class FakeTensor(Tensor):
    """A fake tensor on the CPU. An operation that is given one returns fake tensors of the same class."""

    fake_storage: _FakeStorage | torch.UntypedStorage  # the second, for a fake view of a real tensor
    __torch_function__ = disabled_torch_function

    @classmethod
    def of(cls, metadata: _Metadata, storage: _FakeStorage | torch.UntypedStorage) -> FakeTensor:
        tensor = make_wrapper_subclass(cls, metadata.shape, metadata.strides, dtype=metadata.dtype, device="cpu")
        tensor.fake_storage = storage
        return tensor

    @classmethod
    def like(cls, tensor: Tensor) -> FakeTensor:
        """A contiguous fake tensor with this shape and dtype."""
        contiguous = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        return cls.of(_Metadata.of(contiguous), _FakeStorage(tensor.nbytes))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}({list(self.shape)}, {self.dtype})"

    def numpy(self, *, force: bool = False) -> NoReturn:
        raise ValuesNeeded("numpy")

    def tolist(self) -> NoReturn:
        raise ValuesNeeded("tolist")

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        inputs: list[Tensor] = []
        key = (operation, _signature(args, inputs), _signature(tuple(kwargs.items()), inputs) if kwargs else ())
        result = _known_results.get(key)
        if result is None:
            if torch.Tag.inplace_view in operation.tags:  # such as `squeeze_`, which touches the shape alone
                with DisableTorchDispatch():
                    return operation(*args, **kwargs)
            if operation in _SELECT_BY_MASK and (shape := _selected_shape(operation, *args)) is not None:
                return cls.like(torch.empty(shape, dtype=args[0].dtype, device="meta"))
            result = _known_results[key] = _run_on_meta(operation, args, kwargs)
        return cls._materialize(result, inputs)

    @classmethod
    def _materialize(cls, result: Any, inputs: list[Tensor]) -> Any:
        """Put a tensor in the place of each `_Result`."""
        if isinstance(result, _Result):
            if result.aliased_input is None:
                return cls.of(result.metadata, _FakeStorage(result.storage_bytes))
            aliased = inputs[result.aliased_input]
            return aliased if result.in_place else cls.of(result.metadata, _storage_of(aliased))
        if isinstance(result, list | tuple):
            return type(result)([cls._materialize(item, inputs) for item in result])
        return result


class FakeAcceleratorTensor(FakeTensor):
    """A fake tensor on an accelerator.

    Its `device` is still the CPU, since torch may have no other here. spcore and its plugins choose their cost model
    and their chunk sizes by `is_cpu`.
    """

    is_cpu = False


def _signature(value: object, inputs: list[Tensor]) -> object:
    """All of an argument that can affect the shapes of the results, in hashable form. Its tensors go into `inputs`."""
    if isinstance(value, Tensor):
        inputs.append(value)
        return value.shape, value.stride(), value.dtype
    if isinstance(value, _SEQUENCES):
        return tuple([_signature(item, inputs) for item in value])
    return type(value), value  # 1 and 1.0 are equal, but promote differently


def _selected_shape(operation: Any, source: Tensor, index: Any) -> tuple[int, ...] | None:
    """The shape of `source[mask]`, where the mask is real, as that of the image tokens is. Otherwise None."""
    masks = [index] if isinstance(index, Tensor) else index
    mask = masks[0]
    if len(masks) > 1 or mask is None or mask.dtype != torch.bool or isinstance(mask, FakeTensor):
        return None
    if operation is torch.ops.aten.masked_select.default:
        mask = mask.expand(source.shape)
    # Such a mask is often expanded over the features, and reading all its copies would take long.
    one_copy = mask[tuple(slice(None) if stride else slice(1) for stride in mask.stride())]
    selected = int(one_copy.sum()) * mask.numel() // max(one_copy.numel(), 1)
    return selected, *source.shape[mask.ndim :]


def _run_on_meta(operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """What the operation returns, with a `_Result` in the place of each tensor."""
    meta_inputs: list[Tensor] = []  # in the order of `_signature`'s `inputs`

    def to_meta(tensor: Tensor) -> Tensor:
        meta = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        meta_inputs.append(meta)
        return meta

    def describe(output: Tensor) -> _Result:
        storage = output.untyped_storage()
        for index, meta in enumerate(meta_inputs):
            if meta.untyped_storage() is storage:
                return _Result(_Metadata.of(output), storage.nbytes(), index, in_place=mutates(operation))
        return _Result(_Metadata.of(output), storage.nbytes(), None, in_place=False)

    if "device" in kwargs:
        kwargs = {**kwargs, "device": "meta"}
    args, kwargs = tree_map_only(Tensor, to_meta, (args, kwargs))
    run: Callable[..., Any] = _grouped_product if operation is grouped_mm else operation
    try:
        outputs = run(*args, **kwargs)
    except RuntimeError as error:
        if _READS_VALUES.intersection(operation.tags):
            raise ValuesNeeded(str(operation)) from error
        raise
    return tree_map_only(Tensor, describe, outputs)


def _grouped_product(left: Tensor, right: Tensor, offsets: Any = None, *args: Any, **kwargs: Any) -> Tensor:
    """The shape of the experts' matrix product. torch's own rule for it accepts only one dtype."""
    rows, columns = left.shape[-2], right.shape[-1]
    if left.ndim != right.ndim:  # the groups are slices of the 2-D operand, and so of the result
        return left.new_empty(rows, columns)
    groups = len(left) if left.ndim == 3 else len(offsets)
    return left.new_empty(groups, rows, columns)


def _storage_of(tensor: Tensor) -> _FakeStorage | torch.UntypedStorage:
    return tensor.fake_storage if isinstance(tensor, FakeTensor) else tensor.untyped_storage()


class FakeModel:
    """A model whose weights and buffers take no memory. Call `module` inside `fake_weights()`.

    The buffers are fake tensors. The weights stay plain parameters, each a view of one zero, since fast paths decline
    any subclass. They are exchanged for fake tensors as they enter an operation.

    Args:
        skeleton: A model on the meta device, which is changed in place. Tied weights stay tied.
        on_cpu: Whether the fake tensors are on the CPU, or on an accelerator.
    """

    def __init__(self, skeleton: nn.Module, *, on_cpu: bool) -> None:
        self.module = skeleton
        self.on_cpu = on_cpu
        self._tensor_class = FakeTensor if on_cpu else FakeAcceleratorTensor
        replacements: dict[Tensor, Tensor] = {}
        for module in skeleton.modules():
            for table in (own_parameters(module), own_buffers(module)):
                for name, tensor in table.items():
                    if tensor is None:
                        continue
                    if tensor not in replacements:
                        replacements[tensor] = self._without_memory(tensor)
                    table[name] = replacements[tensor]
        self._fakes = {id(weight): self._tensor_class.like(weight) for weight in skeleton.parameters()}

    def fake_weights(self) -> TorchDispatchMode:
        """A context in which every operation gets fake tensors in the place of the weights."""
        return _FakeWeights(self)

    def run(self, operation: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """For a dispatch mode: one operation, with fake tensors in the place of the weights."""
        args = [self._substitute(value) for value in args]
        if kwargs:
            kwargs = {name: self._substitute(value) for name, value in kwargs.items()}
        if types == (self._tensor_class,):  # a second trip through torch's dispatcher would double the time
            return self._tensor_class.__torch_dispatch__(operation, types, args, kwargs)
        return operation(*args, **kwargs)

    def fake(self, tensor: Tensor) -> Tensor:
        """A fake tensor like this one, on the model's device."""
        return self._tensor_class.like(tensor)

    def tensors(self) -> list[Tensor]:
        """The fake weights and the buffers."""
        return [*self._fakes.values(), *self.module.buffers()]

    def _without_memory(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, nn.Parameter):
            zeros = torch.zeros((), dtype=tensor.dtype).expand(tensor.shape)
            return nn.Parameter(zeros, tensor.requires_grad)
        return self._tensor_class.like(tensor)

    def _substitute(self, value: object) -> object:
        if isinstance(value, list):
            return [self._substitute(item) for item in value]
        return self._fakes.get(id(value), value)


class _FakeWeights(TorchDispatchMode):
    def __init__(self, model: FakeModel) -> None:
        super().__init__()
        self.model = model

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.model.run(operation, types, args, kwargs or {})


class LiveBytes(TorchDispatchMode):
    """Counts the bytes of the tensors, fake or real, that were made inside and are still alive.

    Args:
        existing: Tensors from before. A view of one of these is no new memory. Other values are ignored.

    Attributes:
        now: The bytes that are alive.
        peak: The most that have been alive at once.
    """

    def __init__(self, existing: Iterable[object] = ()) -> None:
        super().__init__()
        self.now = 0
        self.peak = 0
        # By the id of each storage that is alive: the bytes that it counts for, and what reports its end.
        self._storages: dict[int, tuple[int, weakref.ref[Any]]] = {}
        for tensor in existing:
            if isinstance(tensor, Tensor):
                self._add(_storage_of(tensor), 0)

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = self.run(operation, types, args, kwargs or {})
        outputs = result if isinstance(result, tuple | list) else [result]
        for output in outputs:
            if isinstance(output, Tensor) and not isinstance(output, Lazy):  # a lazy tensor has no storage yet
                storage = _storage_of(output)
                if id(storage) not in self._storages:
                    self._add(storage, storage.nbytes())
        return result

    def run(self, operation: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return operation(*args, **kwargs)

    def forget(self, tensor: Tensor) -> None:
        """Stop counting a tensor that stays alive."""
        storage = _storage_of(tensor)
        self._remove(id(storage))
        self._add(storage, 0)

    def _add(self, storage: _FakeStorage | torch.UntypedStorage, size: int) -> None:
        key = id(storage)
        self._storages[key] = size, weakref.ref(storage, lambda _: self._remove(key))
        self.now += size
        self.peak = max(self.peak, self.now)

    def _remove(self, key: int) -> None:
        size, _ = self._storages.pop(key, (0, None))
        self.now -= size
