"""Fake tensors carry their own kind of device, and a simulation leaves its model ready for the next."""

import pytest
import torch
from torch import nn

from spcore.cli.models import find_source
from spcore.cli.plan.fake_tensors import FakeModel, FakeTensor, ValuesNeeded
from spcore.cli.plan.simulate import ImaginaryGroup, simulate
from spcore.cli.workload import Workload


def test_models_for_a_cpu_and_an_accelerator_exist_side_by_side():
    on_cpu = FakeModel(nn.Linear(4, 6, device="meta"), on_cpu=True)
    on_accelerator = FakeModel(nn.Linear(4, 6, device="meta"), on_cpu=False)
    real = torch.ones(3, 4)
    with on_cpu.fake_weights(), on_accelerator.fake_weights():
        outputs = [model.module(real).relu()[1:] for model in (on_cpu, on_accelerator)]
    assert [output.is_cpu for output in outputs] == [True, False] and real.is_cpu
    assert all(isinstance(output, FakeTensor) and output.shape == (2, 6) for output in outputs)
    with pytest.raises(ValuesNeeded):
        outputs[1].sum().item()


def test_a_simulation_can_be_repeated():
    workload = Workload(find_source("llama"), "float32", checkpointing=True)
    model = FakeModel(workload.model("meta"), on_cpu=False)
    batch = workload.batch(model.module, 256)
    options = {"strategy": "ring", "offload_activations": True}
    first, second = (simulate(model, batch, ImaginaryGroup(0, 2), options) for _ in range(2))
    assert first == second and first.memory > 0 and first.offloaded > 0
