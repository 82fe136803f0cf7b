"""Checks what a plugin's recurrence returns. In a collective, a wrong shape would abort the ranks or make them wait."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol
from weakref import WeakKeyDictionary

from torch import Tensor

from spcore.distributed.agreement import describe
from spcore.distributed.group import Group
from spcore.distributed.selective import hidden_from_checkpoint
from spcore.errors import SpcoreError
from spcore.kit.shard import Shard
from spcore.thread_value import ThreadValue

Scan = Callable[[list[Tensor], slice, Tensor | None], tuple[Tensor, Tensor]]
PackedScan = Callable[[list[Tensor], slice, Tensor, Tensor], Tensor | None]


class ScanRunner(Protocol):
    """Calls a plugin's functions. `spcore plan` sets one that shortens long inputs."""

    def scan(self, scan: Scan, inputs: list[Tensor], heads: slice, state: Tensor | None) -> Any: ...

    def summarize(self, summarize: Callable[[list[Tensor]], Tensor], inputs: list[Tensor]) -> Tensor: ...


scan_runner: ThreadValue[ScanRunner | None] = ThreadValue(None)
_compared: WeakKeyDictionary[Group, set[Hashable]] = WeakKeyDictionary()  # the scans whose shapes the ranks agree on


class CheckedScan:
    """The plugin's two functions, for one call of `recurrent_scan`. The state is None unless a cache needs it."""

    def __init__(self, scan: Scan, scan_packed: PackedScan | None, *, needs_state: bool) -> None:
        self.takes_packed = scan_packed is not None
        self._scan = scan
        self._scan_packed = scan_packed
        self._needs_state = needs_state
        self._head_shapes: dict[str, list[int]] = {}  # for each result, its dimensions after the heads

    def __call__(self, inputs: list[Tensor], heads: slice, initial: Tensor | None) -> tuple[Tensor, Tensor | None]:
        runner = scan_runner.value
        arguments = (inputs, heads, initial)
        result = self._scan(*arguments) if runner is None else runner.scan(self._scan, *arguments)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise SpcoreError(f"`scan` returned {describe(result, contents=False)}. Return a pair, (out, state).")
        out, state = result
        self._check_output("scan", out, inputs, heads)
        if not self._needs_state:
            return out, None
        if state is None:
            raise SpcoreError("`scan` returned no final state, which a cache needs. Return (out, state).")
        self._check("scan", "state", state, {"batch": len(out), "heads": heads.stop - heads.start})
        return out, state

    def packed(self, inputs: list[Tensor], heads: slice, offsets: Tensor, offsets_cpu: Tensor) -> Tensor | None:
        assert self._scan_packed is not None
        out = self._scan_packed(inputs, heads, offsets, offsets_cpu)
        if out is not None:
            self._check_output("scan_packed", out, inputs, heads)
        return out

    def _check_output(self, function: str, out: object, inputs: list[Tensor], heads: slice) -> None:
        batch_size, length = inputs[0].shape[:2]
        self._check(function, "output", out, {"batch": batch_size, "length": length, "heads": heads.stop - heads.start})

    def _check(self, function: str, name: str, result: object, leading: dict[str, int]) -> None:
        """`leading` has the names and the sizes of the result's first dimensions."""
        if not isinstance(result, Tensor) or result.shape[: len(leading)] != tuple(leading.values()):
            raise SpcoreError(
                f"`{function}` returned {describe(result, contents=False)} as its {name}. Return one tensor "
                f"[{', '.join(leading)}, ...], which here is [{', '.join(map(str, leading.values()))}, ...]."
            )
        self._head_shapes[name] = list(result.shape[len(leading) :])

    @contextmanager
    def failing_together(self, shard: Shard, inputs: Sequence[Tensor], shares: list[slice]) -> Iterator[None]:
        """Around this rank's scans: if a result is refused on one rank, all raise.

        Ranks with equally many heads see the same shapes, and so need no message. Otherwise a wrong shape can look
        right on some. They then compare, but only the first time that a model runs such a scan, since it waits for
        the device.
        """
        if len({share.stop - share.start for share in shares}) == 1:
            yield
            return
        code: Any = getattr(self._scan, "__code__", type(self._scan))  # each layer makes a closure of its own
        key: Hashable = (code, self._needs_state, *(tensor.shape[1:] for tensor in inputs))
        compared = _compared.setdefault(shard.layout.group, set())
        if key in compared:
            yield
            return

        refusal = None
        try:
            yield
        except SpcoreError as error:
            refusal = str(error)
        with hidden_from_checkpoint():
            reports = shard.layout.group.all_gather_objects((refusal, self._head_shapes))
        _, first_shapes = reports[0]
        for rank, (refusal, _) in enumerate(reports):
            if refusal is not None:
                raise SpcoreError(f"On rank {rank}: {refusal}")
        for rank, (_, shapes) in enumerate(reports):
            if shapes != first_shapes:
                raise SpcoreError(
                    f"For one head, `scan` returned the shapes {first_shapes} on rank 0, but {shapes} on rank {rank}. "
                    "Only the dimension of the heads may depend on how many it is given."
                )
        compared.add(key)
