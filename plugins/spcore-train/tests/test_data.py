import random

import pytest
import spcore_train
import torch
import torch.distributed as dist
from torch.utils.data import IterableDataset

from spcore import SpcoreError
from spcore.testing import run_ranks


class Stream(IterableDataset):
    def __init__(self, count, broken=None):
        self.count, self.broken = count, broken

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        for index in range(self.count)[slice(None) if worker is None else slice(worker.id, None, worker.num_workers)]:
            if index == self.broken:
                raise OSError("disk full")
            yield index


def noisy(samples):
    return {"samples": samples, "noise": torch.rand(random.randint(1, 9))}


def read(loader):
    return [(batch["samples"], batch["noise"].tolist()) for batch in loader]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_group_shares_its_batches_and_groups_share_out_the_data(workers):
    def main():
        torch.manual_seed(dist.get_rank())
        random.seed(dist.get_rank())
        mesh, options = spcore_train.make_mesh(2), {"batch_size": 2, "collate_fn": noisy, "num_workers": workers}
        loader = spcore_train.make_loader(range(16), mesh, shuffle=True, **options)
        first = read(loader)
        loader.set_epoch(1)
        assert len(loader) == 4
        return first, read(loader), read(spcore_train.make_loader(Stream(16), mesh, **options))

    results = run_ranks(main, 4)
    assert results[0] == results[1] and results[2] == results[3]
    orders = [[s for samples, _ in mine + theirs for s in samples] for mine, theirs in zip(*results[::2], strict=True)]
    assert all(sorted(order) == list(range(16)) for order in orders)
    assert orders[0] != orders[1]


def test_all_groups_end_or_fail_together():
    def main():
        mesh = spcore_train.make_mesh(2)
        with pytest.raises(SpcoreError, match="rank 2: OSError: disk full"):
            list(spcore_train.make_loader(Stream(9, broken=3), mesh))
        with pytest.raises(SpcoreError, match=r"Choose from \[1, 2, 4\]"):
            spcore_train.make_mesh(3)
        return [batch.item() for batch in spcore_train.make_loader(Stream(5), mesh)]

    assert run_ranks(main, 4) == [[0, 2], [0, 2], [1, 3], [1, 3]]


def test_a_mesh_needs_ranks():
    with pytest.raises(SpcoreError, match="torchrun"):
        spcore_train.make_mesh(2)
