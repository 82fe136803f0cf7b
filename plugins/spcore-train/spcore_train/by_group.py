"""What any `Accelerator` needs in order to take each group for one process."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import accelerate
import torch
import torch.distributed as dist
from accelerate import PartialState
from accelerate.utils import gather, gather_object, recursively_apply, reduce

from spcore import SpcoreError
from spcore_train.compat import moved
from spcore_train.counting import by_group, by_rank, counted_groups, state_by_group
from spcore_train.groups import Groups


class ByGroup(accelerate.Accelerator):
    """An accelerator that gathers by group.

    Its `num_processes`, `process_index`, `reduce` and `split_between_processes` count whatever accelerate counts at the
    time, so they agree with each other; see `counting.py`. The methods that deal with weights and files count ranks.
    """

    _sequence_groups: Groups

    def _use_groups(self, groups: Groups) -> None:
        groups.connect()
        self._sequence_groups = groups
        if groups.is_checked:  # a script may make another accelerator on some ranks only
            return
        with by_group(groups):  # an accelerate that had found another way to its world would count ranks
            one = torch.ones(1, device=self.device)
            counts = {len(gather(one)), len(gather_object([1])), int(reduce(one, "sum"))}
        if counts != {groups.count}:
            raise moved("accelerate", "accelerate.utils.operations", "counting a group as one process")
        groups.is_checked = True

    @property
    def num_processes(self) -> int:
        groups = counted_groups()
        return PartialState().num_processes if groups is None else groups.count

    @property
    def process_index(self) -> int:
        groups = counted_groups()
        return PartialState().process_index if groups is None else groups.index

    @property
    def is_last_process(self) -> bool:
        return self.state.is_last_process

    def gather(self, tensor: Any) -> Any:
        if self._sequence_groups.count == 1:  # as on one process, where a scalar stays one
            return recursively_apply(self._sequence_groups.first_ranks_tensor, tensor, error_on_other_type=True)
        with by_group(self._sequence_groups):
            return super().gather(tensor)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        with by_group(self._sequence_groups):
            return super().gather_for_metrics(input_data, use_gather_object)

    @contextmanager
    def split_between_processes(self, inputs: Any, apply_padding: bool = False) -> Iterator[Any]:
        groups = counted_groups()
        state = PartialState() if groups is None else state_by_group(PartialState(), groups)
        with PartialState.split_between_processes(state, inputs, apply_padding) as share:
            yield share

    def wait_for_everyone(self) -> None:
        if self._sequence_groups.first_is_alone:
            dist.barrier(self._sequence_groups.across)
        else:
            super().wait_for_everyone()

    def check_trigger(self) -> bool:
        with by_rank():  # any rank may have set it, as from a signal handler
            return super().check_trigger()

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        with by_rank():  # DeepSpeed checks its batch size against the number of ranks
            return super().prepare(*args, **kwargs)

    @contextmanager
    def profile(self, *args: Any, **kwargs: Any) -> Iterator[Any]:
        """Each rank has a trace of its own, whose file is named on the way out."""
        groups = counted_groups()
        with by_rank(), super().profile(*args, **kwargs) as profiler, by_group(groups):
            yield profiler


def with_mixin(cls: type, mixin: type) -> type:
    """A class under the name of `cls`, in which `mixin` comes first."""
    if issubclass(cls, mixin):
        return cls
    return type(cls.__name__, (mixin, cls), {"__module__": cls.__module__, "__doc__": cls.__doc__})


def refuse_other_parallelism(config: object) -> None:
    for name in ("cp_size", "sp_size", "tp_size"):
        size = getattr(config, name, None)
        if size is not None and size > 1:
            raise SpcoreError(
                f"accelerate's {name} is {size}, and cannot be combined with spcore. "
                "Set it to 1, and use sequence_parallel_size. Tensor parallelism comes from the model, if it is loaded "
                "with transformers' DistributedConfig."
            )
