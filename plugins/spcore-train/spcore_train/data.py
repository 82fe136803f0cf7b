"""A data x sequence mesh, and batches that are the same within each sequence group."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from accelerate.utils import send_to_device
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from spcore import SpcoreError

# What became of an attempt to read a batch. Any other status describes a failure.
_BATCH, _END = "batch", "end"


def make_mesh(sequence_parallel_size: int, device_type: str | None = None) -> DeviceMesh:
    """The world as a ("data", "sequence") mesh. Neighbouring ranks, which usually share a node, share a sequence.

    Args:
        sequence_parallel_size: How many ranks share each batch. It must divide the world's size.
        device_type: By default the accelerator's, or "cpu" without one or under gloo.
    """
    if not dist.is_initialized():
        raise SpcoreError("torch.distributed is not initialised. Launch with torchrun, and call init_process_group.")
    world = dist.get_world_size()
    if type(sequence_parallel_size) is not int or sequence_parallel_size < 1 or world % sequence_parallel_size:
        raise SpcoreError(
            f"sequence_parallel_size={sequence_parallel_size!r} does not divide the {world} ranks. "
            f"Choose from {[size for size in range(1, world + 1) if world % size == 0]}."
        )
    if device_type is None:
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        device_type = "cpu" if accelerator is None or dist.get_backend() == "gloo" else accelerator.type
    shape = (world // sequence_parallel_size, sequence_parallel_size)
    return init_device_mesh(device_type, shape, mesh_dim_names=("data", "sequence"))


def make_loader(
    dataset: Any, mesh: DeviceMesh, *, shuffle: bool = False, seed: int = 0, **options: Any
) -> SharedBatches:
    """A loader that shards `dataset` over the mesh's data dimension, and gives a group's ranks the same batches.

    Args:
        dataset: A map dataset is padded to equal shares, as by `DistributedSampler`. An iterable one is sharded
            sample by sample.
        mesh: From `make_mesh`.
        shuffle: Whether to shuffle a map dataset. Call the loader's `set_epoch` before each epoch, for a new order.
        seed: For the shuffle. It must be the same on all ranks.
        **options: For `DataLoader`.
    """
    groups = mesh["data"].size()
    index = mesh["data"].get_local_rank()
    if not isinstance(dataset, IterableDataset):
        sampler: DistributedSampler = DistributedSampler(
            dataset,
            num_replicas=groups,
            rank=index,
            shuffle=shuffle,
            seed=seed,
            drop_last=options.get("drop_last", False),
        )
        return share_batches(DataLoader(dataset, sampler=sampler, **options), mesh)
    if shuffle:
        raise SpcoreError("An iterable dataset cannot be shuffled by its loader. Shuffle the dataset itself.")
    return share_batches(DataLoader(EveryNth(dataset, index, groups), **options), mesh)


def share_batches(loader: Iterable[Any], mesh: DeviceMesh) -> SharedBatches:
    """Give every rank of a sequence group the batches of the group's first rank, which alone reads `loader`.

    All groups stop when the first of them runs out, so that none is left waiting in a gradient reduction.
    """
    return SharedBatches(loader, mesh)


class SharedBatches:
    """An iterable of batches that are the same within each sequence group. See `share_batches`."""

    def __init__(self, loader: Any, mesh: DeviceMesh) -> None:
        self.loader = loader
        self._mesh = mesh

    def __len__(self) -> int:
        return len(self.loader)

    def set_epoch(self, epoch: int) -> None:
        """Call it before each epoch, for a new order."""
        sampler = getattr(self.loader, "sampler", None)
        dataset = getattr(self.loader, "dataset", self.loader)
        for source in (sampler, dataset):
            if source is not None and hasattr(source, "set_epoch"):
                source.set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:
        sequence = self._mesh["sequence"]
        batches = self._read()
        while True:
            batch, status, failure = None, _BATCH, None
            if sequence.get_local_rank() == 0:
                try:
                    batch = next(batches)
                except StopIteration:
                    status = _END
                except Exception as error:  # the other ranks are waiting, and must hear of it
                    status = f"rank {dist.get_rank()}: {type(error).__name__}: {error}"
                    failure = error
                status = self._worst_status(status)
            batch, status = from_first_rank((batch, status), sequence)
            if status == _END:
                return
            if status != _BATCH:
                raise SpcoreError(f"Loading a batch failed on {status}") from failure
            yield batch

    def _read(self) -> Iterator[Any]:
        """A generator, so that only a rank that asks for a batch starts the loader, and does so inside its `try`."""
        yield from self.loader

    def _worst_status(self, status: str) -> str:
        """Over the first ranks of all groups: a failure comes before the end, and that before a batch."""
        data = self._mesh["data"]
        statuses = [status] * data.size()
        if data.size() > 1:
            dist.all_gather_object(statuses, status, group=data.get_group())
        failures = [each for each in statuses if each not in (_BATCH, _END)]
        if failures:
            return max(failures)
        return _END if _END in statuses else _BATCH


def from_first_rank(value: Any, sequence: DeviceMesh) -> Any:
    """The first rank's value. Its tensors arrive on the CPU, since a pickled one would keep the sender's device."""
    if sequence.size() == 1:
        return value
    is_first = sequence.get_local_rank() == 0
    box = [send_to_device(value, "cpu") if is_first else None]
    dist.broadcast_object_list(box, group=sequence.get_group(), group_src=0)
    return box[0]


class EveryNth(IterableDataset):
    """The samples `start`, `start + step`, ... of an iterable dataset."""

    def __init__(self, dataset: Any, start: int = 0, step: int = 1) -> None:
        self.dataset = dataset
        self.start = start
        self.step = step

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self.dataset, self.start, None, self.step)

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)
