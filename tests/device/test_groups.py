"""What spcore-train shares within a group, on a device whose collectives take no CPU tensors."""

import pytest
import simulated
import torch
import torch.distributed as dist
from simulated import DEVICE
from spcore_train.groups import Groups
from transformers import modeling_utils
from trl_runs import Run, save_models


def test_shared_values_are_where_the_ranks_own_were():
    def on_rank():
        groups = Groups(2)
        groups.device = torch.empty(0, device=DEVICE).device
        on_cpu = torch.full((2,), float(dist.get_rank()))
        for mine in (on_cpu, on_cpu.to(DEVICE)):
            for shared in (groups.first_ranks_batch({"ids": mine})["ids"], groups.first_ranks_tensor(mine)):
                assert shared.device == mine.device and shared.tolist() == [0, 0]

    simulated.run_ranks(on_rank, 2)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["GRPO", pytest.param("GKD", marks=pytest.mark.full)])
def test_a_trainer_that_generates(tmp_path, monkeypatch, name):
    monkeypatch.setattr(modeling_utils, "kernelize", lambda *args, **kwargs: None)  # it knows only real devices
    save_models(tmp_path)

    def launch(run, ranks, size, timeout):
        def on_rank():
            simulated.introduce_to_accelerate()
            result = run(size)
            return result._replace(weights=[weight.cpu() for weight in result.weights])

        return simulated.run_ranks(on_rank, ranks, timeout=timeout)

    config = {"use_cpu": False, "dataloader_pin_memory": False, "max_steps": 2, "eval_steps": 2}
    Run(tmp_path, name, config).compare(2, 2, launch)
