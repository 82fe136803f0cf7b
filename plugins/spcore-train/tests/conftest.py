import importlib.util

import pytest
import torch
import torch.distributed as dist
from accelerate import DistributedType, PartialState

from spcore.testing import example_model

pytest.register_assert_rewrite("trl_runs")


@pytest.fixture(autouse=True)
def local_ranks(monkeypatch):
    """accelerate wants a launcher's variables even when the group exists. Forked ranks also get the model's imports."""
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    example_model("llama")
    if importlib.util.find_spec("deepspeed"):  # accelerate imports it to unwrap a model, which each rank would repeat
        with monkeypatch.context() as patch:
            patch.setenv("DS_ACCELERATOR", "cpu")
            importlib.import_module("deepspeed")


@pytest.fixture
def settings(tmp_path):
    """On a rank: arguments for a global batch of 4 x 2. SGD, since Adam would hide a wrong scale of the gradient."""

    def make(size, **changes):
        groups = dist.get_world_size() // size
        return {
            "output_dir": str(tmp_path / f"run-{groups}x{size}"),
            "use_cpu": True,
            "bf16": False,
            "per_device_train_batch_size": 4 // groups,
            "per_device_eval_batch_size": 2,
            "gradient_accumulation_steps": 2,
            "optim": "sgd",
            "learning_rate": 0.05,
            "max_grad_norm": 2.0,
            "logging_steps": 1,
            "save_strategy": "no",
            "report_to": [],
            "disable_tqdm": True,
            **changes,
        }

    return make


@pytest.fixture
def assert_same_run():
    """Compare `(log history, weights)` pairs, but for timings."""

    def check(actual, expected):
        assert len(actual[0]) == len(expected[0]) > 1
        for logged, reference in zip(actual[0], expected[0], strict=True):
            reference = {
                name: value for name, value in reference.items() if "time" not in name and "second" not in name
            }
            assert {name: logged[name] for name in reference} == pytest.approx(reference, rel=1e-4, abs=1e-5)
        torch.testing.assert_close(actual[1], expected[1], rtol=1e-4, atol=1e-5)

    return check


@pytest.fixture
def sharding(monkeypatch):
    """accelerate shards only on accelerators, so it is told that the gloo ranks are such."""
    monkeypatch.setattr(PartialState, "_prepare_backend", lambda *args: ("gloo", DistributedType.MULTI_GPU))
    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", "cpu")
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
