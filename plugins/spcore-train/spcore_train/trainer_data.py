"""A Trainer's loaders, sharded over the groups, and the gathering of its evaluation's results."""

from __future__ import annotations

from collections.abc import Iterator, Sized
from functools import partial
from typing import Any

from accelerate.data_loader import prepare_data_loader
from accelerate.utils import find_batch_size
from torch.utils.data import DataLoader, IterableDataset

from spcore_train.by_group import ByGroup
from spcore_train.compat import is_prepared, register_loader
from spcore_train.data import EveryNth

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


class TrainersAccelerator(ByGroup):
    """Each group reads a stream for itself. accelerate's dispatching would need batches of one length.

    Attributes:
        evaluating: Whether the loaders that are prepared now, and the results that are gathered, are for evaluation.
        pads_streams: Whether an evaluation's stream is padded to full rounds, as accelerate does. Trainers that
            generate need batches of one size. For the others, `EvaluationBatches` counts each sample once.
    """

    evaluating = False
    pads_streams = False

    def gather(self, tensor: Any) -> Any:
        if self.evaluating:  # the last batch of a stream may be short, and is the last of those that count
            tensor = self.pad_across_processes(tensor, dim=0)
        return super().gather(tensor)

    def prepare_data_loader(
        self, data_loader: DataLoader, device_placement: bool | None = None, **_: Any
    ) -> DataLoader:
        loader = data_loader
        if is_prepared(loader):
            return loader
        settings = self.dataloader_config
        seed_worker: Any = loader.worker_init_fn
        if "rank" in getattr(seed_worker, "keywords", {}):  # Trainer's own, which seeds by rank
            loader.worker_init_fn = partial(seed_worker, rank=self._sequence_groups.index)

        is_stream = _is_stream(loader.dataset)
        if is_stream and settings.dispatch_batches is not False:
            # Dispatching shards one stream in order. accelerate would shard a `datasets` stream by file, so hide it.
            loader = DataLoader(EveryNth(loader.dataset), **{name: getattr(loader, name) for name in _LOADER_SETTINGS})
        whole = self.evaluating and is_stream and not self.pads_streams  # `EvaluationBatches` shards these
        prepared = prepare_data_loader(
            loader,
            self.device,
            num_processes=1 if whole else self._sequence_groups.count,
            process_index=0 if whole else self._sequence_groups.index,
            split_batches=settings.split_batches,
            put_on_device=self.device_placement if device_placement is None else device_placement,
            rng_types=self.rng_types.copy(),
            dispatch_batches=False,
            even_batches=settings.even_batches,
            use_seedable_sampler=settings.use_seedable_sampler,
            data_seed=settings.data_seed,
            non_blocking=settings.non_blocking,
            use_stateful_dataloader=settings.use_stateful_dataloader,
        )
        register_loader(self, prepared)
        return prepared


def _is_stream(dataset: object) -> bool:
    return isinstance(dataset, IterableDataset) and not isinstance(dataset, Sized)


class EvaluationBatches:
    """A prepared loader whose batches are those of the group's first rank.

    A stream without a length is sharded here, batch by batch, which tells how many samples of the last round count.
    """

    def __init__(self, loader: Any, accelerator: TrainersAccelerator) -> None:
        self._loader = loader
        self._groups = accelerator._sequence_groups
        self._is_whole = _is_stream(loader.dataset) and not accelerator.pads_streams

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        batches = self._share_of_stream() if self._is_whole else self._loader
        for batch in batches:
            yield self._groups.first_ranks_batch(batch)

    def _share_of_stream(self) -> Iterator[Any]:
        """This group's batch of each round. In a short last round, the groups without one repeat the last batch."""
        groups = self._groups.count
        index = self._groups.index
        this_round = []
        for batch in self._loader:
            this_round.append(batch)
            is_last = self._loader.end_of_dataloader
            if is_last:  # `gather_for_metrics` keeps so many samples, and so drops the repeats
                self._loader.remainder = sum(find_batch_size(each) for each in this_round)
            if is_last or len(this_round) == groups:
                yield this_round[min(index, len(this_round) - 1)]
                this_round = []
