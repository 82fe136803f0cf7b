import resource

import pytest
import torch

from spcore.cli import limits
from spcore.cli.check import run
from spcore.cli.check.inputs import text_length
from spcore.cli.models import find_source
from spcore.cli.plan import predict
from spcore.cli.workload import Workload

HUGE = 10**400  # beyond a float
NUMBERS = {
    "check": ("ranks", "ulysses-size", "length", "generate"),
    "plan": (
        *("ranks", "length", "memory", "ulysses-size", "ranks-per-host", "documents", "optimizer-states", "devices"),
        *("data-size", "tensor-size", "expert-size", "batch-size", "images", "video", "lora", "tflops"),
        *("memory-bandwidth", "local-bandwidth", "remote-bandwidth", "host-bandwidth"),
    ),
    "bench": ("ranks", "length", "documents", "steps"),
}


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    """4 GiB and two cores, whatever runs the tests."""
    monkeypatch.setattr(limits, "host_memory", lambda: 4 << 30)
    monkeypatch.setattr(limits, "cores", lambda: 2)


@pytest.mark.parametrize(("command", "option"), [(name, option) for name in NUMBERS for option in NUMBERS[name]])
def test_negative_zero_and_huge_numbers_are_refused(refusal, command, option):
    values = [-1]
    if option not in ("generate", "optimizer-states"):
        values.append(0)
    if option != "ranks-per-host":  # a host may have room to spare
        values.append(HUGE)
    for value in values:
        assert option.split("-")[0] in refusal(f"{command} llama --{option}={value}")


@pytest.mark.parametrize(
    ("line", "cause", "remedy"),
    [
        ("check llama --length 1000000000000", "this machine has 4.0 GiB", "shorter --length"),
        ("check qwen2_vl --length 1000000000000", "this machine has 4.0 GiB", "shorter --length"),
        ("check llama --generate 1000000000", "this machine has 4.0 GiB", "fewer tokens"),
        ("plan llama --documents 16000000", "32768 tokens", "fewer"),
        ("plan llama --length 33554432 --documents 16000000", "GiB of memory", "fewer --documents"),
        ("plan llama --length 33554432 --batch-size 1000", "GiB of memory", "smaller batch"),
        ("bench llama --device cpu --length 33554432", "this machine has 4.0 GiB", "shorter --length"),
        ("bench llama --device cpu --steps 1000000000", "days", "fewer --steps"),
        ("bench llama --device cpu --ranks 1024", "this machine has 4.0 GiB", "fewer ranks"),
    ],
)
def test_a_size_that_cannot_run_gets_its_cause_and_a_remedy(refusal, line, cause, remedy):
    message = refusal(line)
    assert cause in message and remedy in message


@pytest.mark.parametrize("option", ["length", "generate"])
def test_what_fits_but_could_never_finish_is_refused(refusal, monkeypatch, option):
    monkeypatch.setattr(limits, "host_memory", lambda: 1 << 50)
    assert "days" in refusal(f"check llama --{option} 1000000000")


def test_ranks_need_open_files(refusal, monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (100, 100))
    assert "ulimit -n" in refusal("check llama --ranks 64")


def test_sizes_past_the_positions_are_accepted():
    model = find_source("llama").skeleton()
    limits.require_check(model, 100 * model.config.max_position_embeddings, 100_000, "cpu")
    options = {"documents": 1, "steps": 100, "checkpointing": False, "ranks": 8, "nodes": 1}
    limits.require_bench(model, 1 << 25, device="cuda", **options)
    limits.require_plan(1 << 25, 1_000_000)


@pytest.mark.parametrize("name", ["vit", "clip"])
def test_a_length_that_the_model_does_not_use_is_not_counted(name):
    source = find_source(name)
    assert text_length(source, source.skeleton(), HUGE) == 0


def test_running_out_of_memory_later_is_no_traceback(refusal, monkeypatch):
    def allocate(*args, **kwargs):
        torch.empty(1 << 60, dtype=torch.uint8)  # beyond the address space, so it takes no memory

    monkeypatch.setattr(run, "run_check", allocate)
    monkeypatch.setattr(predict, "simulate", allocate)
    assert "Out of memory" in refusal("check llama")
    assert "fewer --documents" in refusal("plan llama")


def test_documents_differ_by_one_token_at_most():
    source = find_source("llama")
    batch = Workload(source, "float32", documents=3).batch(source.skeleton(), 8)
    assert batch["position_ids"].tolist() == [[0, 1, 2, 0, 1, 2, 0, 1]]
