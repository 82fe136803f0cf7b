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


def make_mesh(sequence_parallel_size: int, device_type: str | None = None) -> DeviceMesh:
    """The world as a ("data", "sequence") mesh. Neighbouring ranks, which usually share a host, share a sequence."""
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
    """A loader that deals `dataset` out over the mesh's data dimension. `options` go to `DataLoader`.

    A map dataset is padded to equal shares, as by `DistributedSampler`. An iterable one is dealt sample by sample.
    """
    groups, index = mesh["data"].size(), mesh["data"].get_local_rank()
    if not isinstance(dataset, IterableDataset):
        sampler: Any = DistributedSampler(dataset, groups, index, shuffle, seed, options.get("drop_last", False))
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
    def __init__(self, loader: Any, mesh: DeviceMesh) -> None:
        self.loader, self._mesh = loader, mesh

    def __len__(self) -> int:
        return len(self.loader)

    def set_epoch(self, epoch: int) -> None:
        """Call it before each epoch, for a new order."""
        for source in (getattr(self.loader, "sampler", None), getattr(self.loader, "dataset", self.loader)):
            if hasattr(source, "set_epoch"):
                source.set_epoch(epoch)  # type: ignore[union-attr]

    def __iter__(self) -> Iterator[Any]:
        sequence, data = self._mesh["sequence"], self._mesh["data"]
        batches = self._read()
        while True:
            batch, status, failure = None, "", None
            if sequence.get_local_rank() == 0:
                try:
                    batch = next(batches)
                except StopIteration:
                    status = "end"
                except Exception as error:
                    status, failure = f"rank {dist.get_rank()}: {type(error).__name__}: {error}", error
                statuses: list[Any] = [status] * data.size()
                if data.size() > 1:
                    dist.all_gather_object(statuses, status, group=data.get_group())
                status = max(statuses)  # a failure sorts after the end, and that after a batch
            batch, status = from_first_rank((batch, status), sequence)
            if status == "end":
                return
            if status:
                raise SpcoreError(f"Loading a batch failed on {status}") from failure
            yield batch

    def _read(self) -> Iterator[Any]:
        yield from self.loader


def from_first_rank(value: Any, sequence: DeviceMesh) -> Any:
    """The first rank's value. Its tensors arrive on the host, since a pickled one would keep the sender's device."""
    if sequence.size() == 1:
        return value
    first = sequence.get_local_rank() == 0
    box = [send_to_device(value, "cpu") if first else None]
    dist.broadcast_object_list(box, group=sequence.get_group(), group_src=0)
    return box[0]


class EveryNth(IterableDataset):
    def __init__(self, dataset: Any, start: int = 0, step: int = 1) -> None:
        self.dataset, self.start, self.step = dataset, start, step

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self.dataset, self.start, None, self.step)

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)
