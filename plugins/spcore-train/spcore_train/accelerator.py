"""Makes an `Accelerator` deal out data and gather results by sequence group, as if each group were one process."""

from __future__ import annotations

from collections.abc import Iterator, Sized
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from accelerate.data_loader import prepare_data_loader
from accelerate.utils import find_batch_size, recursively_apply
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.data import DataLoader, IterableDataset

from spcore_train.compat import is_prepared, register_loader
from spcore_train.data import EveryNth, from_first_rank


class ByGroup:
    """The accelerator, with `num_processes` counting groups. Trainers scale their loss by that number."""

    def __init__(self, accelerator: Any, mesh: DeviceMesh) -> None:
        self._accelerator, self._mesh = accelerator, mesh
        self.num_processes, self.process_index = mesh["data"].size(), mesh["data"].get_local_rank()
        self.evaluating = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._accelerator, name)

    def install(self) -> None:
        accelerator = self._accelerator
        accelerator.gather_for_metrics = partial(self._gather_for_metrics, accelerator.gather_for_metrics)
        accelerator.gather, accelerator.prepare_data_loader = self._gather, self._prepare_data_loader

    def _gather(self, values: Any) -> Any:
        def gather(tensor: Tensor) -> Tensor:
            tensor = torch.atleast_1d(tensor.detach()).contiguous()
            if self.evaluating:  # the last batch of a stream may be short, and is the last of those that count
                tensor = self._accelerator.pad_across_processes(tensor, dim=0)
            parts = [torch.empty_like(tensor) for _ in range(self.num_processes)]
            dist.all_gather(parts, tensor, group=self._mesh["data"].get_group())
            return torch.cat(parts)

        return values if self.num_processes == 1 else recursively_apply(gather, values, error_on_other_type=True)

    def _gather_for_metrics(self, original: Any, input_data: Any, use_gather_object: bool = False) -> Any:
        try:
            recursively_apply(lambda tensor: tensor, input_data, error_on_other_type=True)
        except TypeError:
            use_gather_object = True
        repeated = use_gather_object and self._mesh["sequence"].get_local_rank() > 0
        return original([] if repeated else input_data, use_gather_object=use_gather_object)

    def _prepare_data_loader(self, loader: Any, device_placement: bool | None = None, **_: Any) -> Any:
        accelerator, settings = self._accelerator, self._accelerator.dataloader_config
        if is_prepared(loader):
            return loader
        if "rank" in getattr(loader.worker_init_fn, "keywords", {}):
            loader.worker_init_fn = partial(loader.worker_init_fn, rank=self.process_index)
        whole = self.evaluating and _is_stream(loader.dataset)  # `EvaluationBatches` deals these out
        if _is_stream(loader.dataset) and settings.dispatch_batches is not False:
            # Dispatching deals one stream out in order; accelerate would otherwise deal a `datasets` stream by file.
            names = ("batch_size", "collate_fn", "drop_last", "num_workers", "pin_memory", "worker_init_fn")
            names += ("prefetch_factor", "persistent_workers", "multiprocessing_context")  # type: ignore[assignment]
            loader = DataLoader(EveryNth(loader.dataset), **{name: getattr(loader, name) for name in names})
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


def _is_stream(dataset: Any) -> bool:
    return isinstance(dataset, IterableDataset) and not isinstance(dataset, Sized)


class EvaluationBatches:
    """A prepared loader whose batches are those of the group's first rank.

    A stream without a length is dealt out here, batch by batch, which tells how many samples of the last round count.
    """

    def __init__(self, loader: Any, mesh: DeviceMesh) -> None:
        self._loader, self._mesh = loader, mesh

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        for batch in self._dealt() if _is_stream(self._loader.dataset) else self._loader:
            yield from_first_rank(batch, self._mesh["sequence"])

    def _dealt(self) -> Iterator[Any]:
        groups, index, batches = self._mesh["data"].size(), self._mesh["data"].get_local_rank(), []
        for batch in self._loader:
            batches.append(batch)
            if self._loader.end_of_dataloader:
                self._loader.remainder = sum(map(find_batch_size, batches))
            if self._loader.end_of_dataloader or len(batches) == groups:
                yield batches[min(index, len(batches) - 1)]
                batches = []
