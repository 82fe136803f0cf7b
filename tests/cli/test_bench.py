import json
import subprocess
import sys

import pytest
import torch

from spcore.cli.bench import timing


@pytest.mark.slow
def test_each_strategy_is_timed_and_drawn(report, tmp_path):
    result = report(f"bench llama --device cpu --length 128 --steps 2 --plot {tmp_path / 'plot.svg'}")
    runs = {run["strategy"]: run for run in result["runs"]}
    assert {name: run["ranks"] for name, run in runs.items()} == {"stock": 1, "auto": 2, "ulysses": 2, "ring": 2}
    assert runs["ring"]["chosen"] == ["ring"] and runs["ring"]["sent_bytes"] > runs["stock"]["sent_bytes"] == 0
    for run in runs.values():
        assert len(run["step_seconds"]) == 2 and run["tokens_per_second"] == pytest.approx(128 / run["seconds"])
    assert "Tokens a second" in (tmp_path / "plot.svg").read_text()


@pytest.mark.parametrize("allocator", ["device", "host"])
def test_a_strategy_that_runs_out_of_memory_spoils_no_other(cli, monkeypatch, allocator):
    measure = timing._measure

    def stock_fails(job, strategy, show):
        if strategy == "stock":
            if allocator == "device":
                raise torch.OutOfMemoryError
            torch.empty(1 << 60, dtype=torch.uint8)  # beyond the address space, so it takes no memory
        return measure(job, strategy, show)

    monkeypatch.setattr(timing, "_measure", stock_fails)
    result = cli("bench llama --device cpu --ranks 1 --length 64 --steps 1")
    assert result.exit_code == 0 and "auto: step 1 of 1" in result.stderr
    assert "stock did not finish: Out of memory" in result.stdout and "Tokens/s" in result.stdout
    assert cli("bench llama --device cpu --length 64 --strategy stock").exit_code == 1


@pytest.mark.slow
@pytest.mark.parametrize("model", [pytest.param("vit", marks=pytest.mark.full), "clip", "qwen2_5_vl"])
def test_models_with_pictures(report, model):
    stock, split = report(f"bench {model} --device cpu --length 32 --steps 1 --strategy stock --strategy auto")["runs"]
    assert round(stock["tokens_per_second"] * stock["seconds"]) == round(split["tokens_per_second"] * split["seconds"])


@pytest.mark.slow
def test_under_torchrun_only_the_first_rank_reports():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [
        *torchrun,
        "--nproc-per-node=2",
        "-m",
        "spcore",
        "bench",
        "llama",
        "--device=cpu",
        "--length=64",
        "--json",
    ]
    result = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert [(run["strategy"], run["ranks"]) for run in result["runs"]][:2] == [("stock", 1), ("auto", 2)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--strategy fast", "ulysses"),
        ("--device quantum", "--device cpu"),
        ("--plot results.txt", ".png"),
        ("--plot no/such/folder.png", "folder that exists"),
        ("--backend nothing", "nothing"),
    ],
)
def test_bad_input(refusal, options, message):
    assert message in refusal(f"bench llama {options}")


def test_ranks_must_be_those_that_torchrun_started(refusal, monkeypatch):
    for name, value in {"TORCHELASTIC_RUN_ID": "a", "WORLD_SIZE": "4", "RANK": "0"}.items():
        monkeypatch.setenv(name, value)
    assert "torchrun started 4 ranks" in refusal("bench llama --ranks 2")
