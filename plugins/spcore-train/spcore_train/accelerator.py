"""Makes an `Accelerator` shard data and gather results by sequence group, as if each group were one process."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sized
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.data_loader import prepare_data_loader
from accelerate.utils import find_batch_size, recursively_apply
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.data import DataLoader, IterableDataset

from spcore_train.compat import is_prepared, register_loader
from spcore_train.data import EveryNth, from_first_rank

# What a copy of a `DataLoader` for another dataset takes over.
_LOADER_SETTINGS = (
    "batch_size",
    "collate_fn",
    "drop_last",
    "num_workers",
    "pin_memory",
    "worker_init_fn",
    "prefetch_factor",
    "persistent_workers",
    "multiprocessing_context",
)


class ByGroup:
    """The accelerator, with `num_processes` counting groups. Trainers scale their loss by that number.

    Attributes:
        evaluating: Whether the loaders that are prepared now, and the results that are gathered, are for evaluation.
    """

    def __init__(self, accelerator: Accelerator, mesh: DeviceMesh) -> None:
        self._accelerator = accelerator
        self._mesh = mesh
        self.num_processes = mesh["data"].size()
        self.process_index = mesh["data"].get_local_rank()
        self.evaluating = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._accelerator, name)

    def install(self) -> None:
        """Replace the three methods of the real accelerator that shard or gather by process."""
        accelerator = self._accelerator
        accelerator.gather = self._gather
        accelerator.gather_for_metrics = partial(self._gather_for_metrics, accelerator.gather_for_metrics)
        accelerator.prepare_data_loader = self._prepare_data_loader

    def _gather(self, values: Any) -> Any:
        """All-gather each tensor in `values` over the groups, so that each group counts once."""
        if self.num_processes == 1:
            return values
        return recursively_apply(self._gather_tensor, values, error_on_other_type=True)

    def _gather_tensor(self, tensor: Tensor) -> Tensor:
        tensor = torch.atleast_1d(tensor.detach()).contiguous()
        if self.evaluating:  # the last batch of a stream may be short, and is the last of those that count
            tensor = self._accelerator.pad_across_processes(tensor, dim=0)
        parts = [torch.empty_like(tensor) for _ in range(self.num_processes)]
        dist.all_gather(parts, tensor, group=self._mesh["data"].get_group())
        return torch.cat(parts)

    def _gather_for_metrics(
        self, original: Callable[..., Any], input_data: Any, use_gather_object: bool = False
    ) -> Any:
        # accelerate gathers tensors with `gather`. Objects come from all ranks, so only a group's first gives any.
        use_gather_object = use_gather_object or not _holds_only_tensors(input_data)
        if use_gather_object and self._mesh["sequence"].get_local_rank() > 0:
            input_data = []
        return original(input_data, use_gather_object=use_gather_object)

    def _prepare_data_loader(self, loader: DataLoader, device_placement: bool | None = None, **_: Any) -> DataLoader:
        if is_prepared(loader):
            return loader
        accelerator = self._accelerator
        settings = accelerator.dataloader_config
        seed_worker: Any = loader.worker_init_fn
        if "rank" in getattr(seed_worker, "keywords", {}):  # Trainer's own, which seeds by rank
            loader.worker_init_fn = partial(seed_worker, rank=self.process_index)

        is_stream = _is_stream(loader.dataset)
        if is_stream and settings.dispatch_batches is not False:
            # Dispatching shards one stream in order. accelerate would shard a `datasets` stream by file, so hide it.
            loader = DataLoader(EveryNth(loader.dataset), **{name: getattr(loader, name) for name in _LOADER_SETTINGS})
        whole = self.evaluating and is_stream  # `EvaluationBatches` shards these
        prepared = prepare_data_loader(
            loader,
            accelerator.device,
            num_processes=1 if whole else self.num_processes,
            process_index=0 if whole else self.process_index,
            split_batches=settings.split_batches,
            put_on_device=accelerator.device_placement if device_placement is None else device_placement,
            rng_types=accelerator.rng_types.copy(),
            dispatch_batches=False,
            even_batches=settings.even_batches,
            use_seedable_sampler=settings.use_seedable_sampler,
            data_seed=settings.data_seed,
            non_blocking=settings.non_blocking,
            use_stateful_dataloader=settings.use_stateful_dataloader,
        )
        register_loader(accelerator, prepared)
        return prepared


def _holds_only_tensors(values: Any) -> bool:
    try:
        recursively_apply(lambda tensor: tensor, values, error_on_other_type=True)
    except TypeError:
        return False
    return True


def _is_stream(dataset: object) -> bool:
    return isinstance(dataset, IterableDataset) and not isinstance(dataset, Sized)


class EvaluationBatches:
    """A prepared loader whose batches are those of the group's first rank.

    A stream without a length is sharded here, batch by batch, which tells how many samples of the last round count.
    """

    def __init__(self, loader: Any, mesh: DeviceMesh) -> None:
        self._loader = loader
        self._mesh = mesh

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        batches = self._share_of_stream() if _is_stream(self._loader.dataset) else self._loader
        for batch in batches:
            yield from_first_rank(batch, self._mesh["sequence"])

    def _share_of_stream(self) -> Iterator[Any]:
        """This group's batch of each round. In a short last round, the groups without one repeat the last batch."""
        groups = self._mesh["data"].size()
        index = self._mesh["data"].get_local_rank()
        this_round = []
        for batch in self._loader:
            this_round.append(batch)
            is_last = self._loader.end_of_dataloader
            if is_last:  # `gather_for_metrics` keeps so many samples, and so drops the repeats
                self._loader.remainder = sum(find_batch_size(each) for each in this_round)
            if is_last or len(this_round) == groups:
                yield this_round[min(index, len(this_round) - 1)]
                this_round = []
