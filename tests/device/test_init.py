"""The first minute on an accelerator: `spcore.init`, control messages, the kernel warning and offloaded weights."""

import copy
import logging
import os

import pytest
import simulated
import torch
import torch.distributed as dist
from accelerate import cpu_offload

import spcore
from spcore.host import catalog
from spcore.testing import assert_same_step, example_batch, example_model, run_ranks, run_step


@pytest.fixture
def stock():
    return example_model("llama")


def step_is_exact(stock, device):
    batch = example_batch(stock)
    expected = run_step(stock, batch)
    model = spcore.parallelize(copy.deepcopy(stock).to(device))
    assert_same_step(run_step(model, {name: tensor.to(device) for name, tensor in batch.items()}), expected)


def test_init_gives_each_rank_its_device_and_the_devices_backend(stock):
    def rank():
        device = spcore.init()
        assert device == torch.device(simulated.DEVICE, dist.get_rank()) == spcore.init()
        assert torch.accelerator.current_device_index() == device.index and dist.get_backend() == simulated.BACKEND
        step_is_exact(stock, device)

    simulated.run_ranks(rank, 3, join=False)


def test_init_alone_and_what_it_refuses():
    def rank():
        os.environ["LOCAL_WORLD_SIZE"] = "1000"
        with pytest.raises(spcore.SpcoreError, match=r"1000 ranks .* --nproc-per-node"):
            spcore.init()
        with pytest.raises(spcore.SpcoreError, match=r"cannot put ranks on 'gpu'.*Choose from"):
            spcore.init("gpu")
        del os.environ["WORLD_SIZE"]
        assert spcore.init() == torch.device(simulated.DEVICE, 0) and spcore.init("cpu") == torch.device("cpu")
        assert not dist.is_initialized()

    simulated.run_ranks(rank, 1, join=False)


def test_init_sets_the_device_of_a_group_that_is_running():
    def rank():
        dist.init_process_group(simulated.BACKEND)
        return spcore.init().index, torch.accelerator.current_device_index()

    assert simulated.run_ranks(rank, 2, join=False) == [(0, 0), (1, 1)]


def test_init_keeps_a_running_group_of_cpus():
    assert run_ranks(lambda: (spcore.init("cpu").type, dist.get_world_size()), 2) == [("cpu", 2)] * 2


def test_without_init_control_messages_follow_the_model(stock):
    def rank():
        dist.init_process_group(simulated.BACKEND)  # and device 0 stays the current one
        device = torch.device(simulated.DEVICE, dist.get_rank())
        step_is_exact(stock, device)
        shard = torch.full((1, 2), float(dist.get_rank()), device=device)
        assert spcore.gather_tokens(shard).tolist() == [[0, 0, 1, 1]]

    simulated.run_ranks(rank, 2, join=False)


def test_a_host_model_is_refused_until_it_is_moved(stock):
    def rank():
        batch, model = example_batch(stock), spcore.parallelize(copy.deepcopy(stock))
        with pytest.raises(spcore.SpcoreError, match="is on cpu, but the process group only sends"):
            model(**batch)
        with pytest.raises(spcore.SpcoreError, match="is on cpu, but the process group only sends"):
            spcore.gather_tokens(torch.ones(1, 2))
        if dist.get_rank() == 0:
            model.to(simulated.DEVICE)
        with pytest.raises(spcore.RankMismatchError, match="device=cpu"):
            model(**batch)
        moved = {name: tensor.to(simulated.DEVICE) for name, tensor in batch.items()}
        assert_same_step(run_step(model.to(simulated.DEVICE), moved), run_step(stock, batch))

    simulated.run_ranks(rank, 2)


@pytest.mark.parametrize(
    ("plugin", "backend", "remedy"),
    [
        ("spcore-simulated", None, "Install spcore-simulated"),
        ("spcore-cuda", None, "spcore-cuda declines torch.float32 heads"),
        (None, None, "Install a backend plugin"),
        ("spcore-cuda", "portable", None),
    ],
)
def test_the_portable_kernel_gets_one_warning(stock, caplog, monkeypatch, plugin, backend, remedy):
    monkeypatch.setitem(catalog.BACKENDS, simulated.DEVICE, plugin)

    def rank():
        for model in (stock, copy.deepcopy(stock).half()):
            spcore.parallelize(model.to(simulated.DEVICE), backend=backend)
            model(torch.ones(1, 9, dtype=torch.long, device=simulated.DEVICE))
        return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]

    (warnings,) = simulated.run_ranks(rank, 1)
    assert len(warnings) == (remedy is not None)
    assert all("portable" in warning and remedy in warning for warning in warnings)


def test_ranks_sample_alike_when_the_weights_are_offloaded(stock):
    def rank():
        device = spcore.init()
        prompt = example_batch(stock)["input_ids"].to(device)
        settings = {"do_sample": True, "top_k": 0, "min_new_tokens": 6, "max_new_tokens": 6}
        torch.manual_seed(0)
        expected = copy.deepcopy(stock).eval().to(device).generate(prompt, **settings)
        model = spcore.parallelize(cpu_offload(stock.eval(), execution_device=device))
        torch.manual_seed(dist.get_rank())
        assert model.device.type == "meta" and model.generate(prompt, **settings).tolist() == expected.tolist()

    simulated.run_ranks(rank, 2)
