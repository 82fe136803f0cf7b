"""What spcore-train shares within a group, on a device whose collectives take no CPU tensors."""

import simulated
import torch
import torch.distributed as dist
from simulated import DEVICE
from spcore_train.groups import Groups


def test_shared_values_are_where_the_ranks_own_were():
    def on_rank():
        groups = Groups(2)
        groups.device = torch.empty(0, device=DEVICE).device
        on_cpu = torch.full((2,), float(dist.get_rank()))
        for mine in (on_cpu, on_cpu.to(DEVICE)):
            for shared in (groups.first_ranks_batch({"ids": mine})["ids"], groups.first_ranks_tensor(mine)):
                assert shared.device == mine.device and shared.tolist() == [0, 0]

    simulated.run_ranks(on_rank, 2)
