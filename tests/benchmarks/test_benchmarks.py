"""The benchmarks run, and judge results rightly, in tiny forms. Nothing here depends on speed."""

import importlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(HERE)
    return importlib.import_module


def verdicts(results):
    cases = results["cases"].items()
    return {case: {name: entry["verdict"] for name, entry in data["entries"].items()} for case, data in cases}


@pytest.mark.slow
def test_wrong_and_refusing_contenders_are_marked_in_the_table_and_the_plot(script, monkeypatch, tmp_path, capsys):
    contenders = script("contenders")

    def leaky(model, case):
        step = contenders.with_spcore(model, case)
        return lambda batch: step({name: value for name, value in batch.items() if name != "position_ids"})

    def refusing(model, case):
        raise NotImplementedError("no packing")

    monkeypatch.setitem(contenders.CONTENDERS, "deepspeed", leaky)
    monkeypatch.setitem(contenders.CONTENDERS, "ringmaster", refusing)
    monkeypatch.setattr(contenders, "_MODULES", {})
    output, plot = tmp_path / "results.json", tmp_path / "plot.svg"
    chosen = "--cases packed --contenders stock spcore deepspeed ringmaster"
    script("compare").main([*f"--tiny --rounds 1 {chosen} --output".split(), str(output)])
    expected = {"stock": "exact", "spcore": "exact", "deepspeed": "wrong", "ringmaster": "refuses"}
    assert verdicts(json.loads(output.read_text())) == {"packed": expected}
    capsys.readouterr()
    script("report").main([str(output), "--plot", str(plot)])
    cells = capsys.readouterr().out.splitlines()[2].strip("| ").split(" | ")
    assert cells[0] == "Packed" and "x)" in cells[2] and cells[3].startswith("wrong") and cells[4] == "refuses"
    assert "wrong" in plot.read_text() and "refuses" in plot.read_text()


@pytest.mark.slow
def test_every_case_runs_and_spcore_is_exact(script, request):
    cases = list(script("cases").CASES)
    if not request.config.getoption("--full"):  # at this size, these are "glm-dsa" and "1b-dense" again
        cases = [case for case in cases if case not in ("glm-dsa-64k", "1b-64k")]
    results = script("compare").main(["--tiny", "--rounds", "1", "--contenders", "stock", "spcore", "--cases", *cases])
    assert verdicts(results) == {case: {"stock": "exact", "spcore": "exact"} for case in cases}
    generation = results["cases"]["generation"]["entries"]
    assert 0 < generation["spcore"]["cache"] < generation["stock"]["cache"]


@pytest.mark.slow
@pytest.mark.parametrize("peer", ["deepspeed", "ringmaster"])
def test_the_peers_are_driven_correctly(script, peer):
    if not script("contenders").is_installed(peer, "cpu"):
        pytest.skip(f"{peer} is not installed")
    results = script("compare").main(f"--tiny --rounds 1 --cases dense --contenders stock {peer}".split())
    assert verdicts(results)["dense"][peer] == "exact"


@pytest.mark.full
def test_the_trainers_gain_from_shared_prefixes_is_timed(script):
    errors = script("shared_trainers").main(["--prompt", "24", "--answer", "4"])
    assert max(errors.values()) < 1e-3  # of the update, which is itself a small part of the weights


def test_the_checks_are_timed(script):
    assert 0 < script("checks").main(["--tiny", "--rounds", "1", "--cases", "dense"])["dense"] < 1


def test_planning(script):
    assert 1 <= script("planning").main(["--tokens", "65536", "--ranks", "8", "--batches", "1"]) <= 1.05


@pytest.mark.slow
def test_a_ranks_share_on_the_fake_process_group(script):
    arguments = "--device cpu --length 64 --documents 3 --ranks 2 --steps 1 --strategies ring ulysses"
    efficiencies = script("attention_share").main(arguments.split())
    assert len(efficiencies) == 4 and all(value > 0 for value in efficiencies.values())


@pytest.mark.slow
def test_overlap_across_a_slow_link():
    probe = [
        "unshare",
        "--net",
        "--map-root-user",
        *["tc", "qdisc", "add", "dev", "lo", "root", "tbf", "rate", "1mbit", "burst", "9k", "limit", "9k"],
    ]
    if not shutil.which("unshare") or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("cannot make a rate-limited network namespace here")
    command = [sys.executable, HERE / "overlap.py", "--length", "512", "--steps", "1", "--mbit", "100"]
    rows = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()[2:]
    assert [row.split(" | ")[0] for row in rows] == ["| ring", "| ulysses"]


@pytest.mark.slow
def test_the_modelled_attention_times_hold(script):
    results = script("attention_model").main([])
    goals = {"32,000 tokens": (1.08, 1.18), "Packed, 32k": (1.35, 1.65), "Window of 4,096, 32k": (1.72, 1.85)}
    for name, (one_rank, eight_ranks) in {**goals, "Any length": (1.15, 1.25)}.items():
        assert results[name][0] <= one_rank and results[name][1] <= eight_ranks, name
    assert all(ratio <= 1.1 for case, ratio in results.items() if isinstance(case, tuple)), "auto against the best"


def test_cudnn_never_makes_a_layer_slower_than_flash_alone(script):
    model = script("attention_model")
    masks = [*map(model.packed, range(6)), *map(model.dense, (3000, 5000, 9001)), model.dense(32768, 8192)]
    for mask in masks:
        for ranks, strategy in ((1, "auto"), (4, "ulysses")):
            mixed, flash = (model.one_rank(mask, 0, ranks, model.LLAMA_8B, strategy, cudnn) for cudnn in (True, False))
            assert mixed.busy <= flash.busy * (1 + 1e-9)
