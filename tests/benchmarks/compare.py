"""Times spcore, stock transformers and the peers, interleaved, and checks each one's results against stock's.

    python tests/benchmarks/compare.py --output results.json
    python tests/benchmarks/compare.py --cases dense packed --contenders stock spcore --rounds 1
    python tests/benchmarks/compare.py --device cuda

Each trial has fresh processes of one thread, warms up on a short batch, and then measures a step. Stock runs on one
rank. Memory is the peak above what the process held before the step, gradients included.
"""

from __future__ import annotations

import argparse
import json
import os
import platform
import statistics
import sys
import time
from importlib import metadata
from pathlib import Path

import torch
from cases import CASES, CPU_CASES, GPU_CASES
from contenders import CONTENDERS, is_installed
from report import tables

from spcore.cli.measuring import measure, synchronize, worst
from spcore.testing.comparison import TOLERANCE, Step, step_errors
from spcore.testing.launch import run_ranks

SAMPLED = 1 << 16  # values of each gradient that are compared
TOLERANCES = {torch.float32: TOLERANCE, torch.bfloat16: 0.05}
PACKAGES = ("spcore", "torch", "transformers", "deepspeed", "axolotl-ringmaster")


def train(case, name, kind, steps):
    device = torch.device(kind)
    model = case.model(device)
    step = CONTENDERS[name](model, case)
    step(case.short().batch(device))
    batch, losses = case.batch(device), []
    if kind != "cpu" and case.tokens < 1 << 18:
        step(batch)  # fused kernels are chosen anew for each length
    model.zero_grad(set_to_none=True)
    measured = measure(lambda: losses.append(step(batch)), device, steps)
    gradients = {name: _sample(parameter.grad) for name, parameter in model.named_parameters()}
    return measured, Step({"loss": losses[-1].float().cpu()}, gradients), {}


def _sample(gradient):
    if gradient is None:
        return None
    return gradient.flatten()[:: gradient.numel() // SAMPLED | 1].float().cpu().clone()


def generate(case, name, kind, steps):
    device = torch.device(kind)
    model = case.model(device)
    CONTENDERS[name](model, case)
    times, outputs = [], []

    def note_time(tokens, scores):
        synchronize(device)
        times.append(time.perf_counter())
        return scores

    def run(tokens, count):
        times[:] = [time.perf_counter()]
        lengths = dict(max_new_tokens=count, min_new_tokens=count, pad_token_id=0, do_sample=False)
        results = dict(return_dict_in_generate=True, output_logits=True, logits_processor=[note_time])
        return model.generate(tokens, attention_mask=torch.ones_like(tokens), **lengths, **results)

    run(case.short().batch(device)["input_ids"], 2)
    prompt = case.batch(device)["input_ids"]
    measured = measure(lambda: outputs.append(run(prompt, case.new_tokens)), device, steps)
    cache = outputs[-1].get("cache") or outputs[-1]["past_key_values"]
    extra = {
        "first_token": times[1] - times[0],
        "later_token": (times[-1] - times[1]) / (len(times) - 2),
        "cache": sum(_storages(cache, set()).values()),
    }
    return measured, Step({"logits": torch.cat(outputs[-1].logits).cpu()}, {}), extra


def _storages(value, seen):
    """Bytes by address, of the floating-point tensors that a cache keeps alive."""
    if isinstance(value, torch.Tensor):
        storage = value.untyped_storage()
        return {storage.data_ptr(): storage.nbytes()} if value.is_floating_point() else {}
    if id(value) in seen or isinstance(value, torch.nn.Module | type):
        return {}
    seen.add(id(value))
    items = value.values() if isinstance(value, dict) else getattr(value, "__dict__", {}).values()
    children = value if isinstance(value, list | tuple) else items
    return {address: size for child in children for address, size in _storages(child, seen).items()}


def trial(case, name, device, steps):
    ranks = 1 if name == "stock" else case.ranks
    function = generate if case.new_tokens else train
    results = run_ranks(function, ranks, case, name, device, steps, device=device, timeout=3600)
    measured, results, extras = zip(*results, strict=True)
    return worst(measured), results, {key: max(extra[key] for extra in extras) for key in extras[0]}


def run_case(case, names, device, rounds, steps):
    """One entry for each contender. Its verdict is "exact", "differs", "wrong", "unchecked", "refuses" or
    "not installed".
    """
    entries = {name: {"verdict": "unchecked" if is_installed(name, device) else "not installed"} for name in names}
    trials, results = {name: [] for name in names}, {}
    _ = case.model_class  # imported before the ranks are forked
    for index in range(rounds):
        for name in names if index % 2 == 0 else reversed(names):
            enough = name == "stock" and index >= (case.stock_rounds or rounds)
            if entries[name]["verdict"] != "unchecked" or enough:
                continue
            try:
                measured, results[name], extra = trial(case, name, device, steps)
            except Exception as error:
                verdict = "out of memory" if isinstance(error, torch.OutOfMemoryError) else "refuses"
                entries[name] = {"verdict": verdict, "message": f"{type(error).__name__}: {error}"[:300]}
                print(f"{case.title}, {name}: {entries[name]['message']}", file=sys.stderr)
                continue
            trials[name].append((measured, extra))
            cost = f"{min(measured.seconds):.2f} s ({min(measured.cpu_seconds):.2f} s of CPU)"
            print(f"{case.title}, {name}: {cost}, +{measured.memory / 2**20:.0f} MiB", file=sys.stderr)
    for name, entry in entries.items():
        if entry["verdict"] == "unchecked":
            entry.update(_summary(trials[name]))
            if "stock" in results:
                error = max(max(step_errors(rank, results["stock"][0]).values()) for rank in results[name])
                otherwise = "differs" if case.ties else "wrong"
                entry.update(error=error, verdict="exact" if error < TOLERANCES[case.dtype] else otherwise)
    return entries


def _summary(trials):
    measured, extras = zip(*trials, strict=True)
    samples = [seconds for each in measured for seconds in each.seconds]
    return {
        "seconds": statistics.median(samples),
        "samples": samples,
        "cpu_seconds": statistics.median(seconds for each in measured for seconds in each.cpu_seconds),
        "memory": statistics.median(each.memory for each in measured),
        **{key: statistics.median(extra[key] for extra in extras) for key in extras[0]},
    }


def machine(device):
    info = Path("/proc/cpuinfo")
    names = [line for line in info.read_text().splitlines() if "model name" in line] if info.exists() else []
    installed = {package.name: package.version for package in metadata.distributions()}
    return {
        "processor": names[0].split(":")[1].strip() if names else platform.processor(),
        "cores": os.cpu_count(),
        "device": device if device == "cpu" else torch.get_device_module(device).get_device_name(),
        "versions": {name: installed[name] for name in PACKAGES if name in installed},
    }


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=CASES, help="default: all that are meant for the device")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, help="default: each case's own")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=3, help="trials of each contender; the median is reported")
    parser.add_argument("--steps", type=int, default=1, help="timed steps in a trial")
    parser.add_argument("--tiny", action="store_true", help="shrink the cases, to test the benchmark itself")
    parser.add_argument("--output", type=Path, help="a JSON file; cases that are not run keep their entries")
    options = parser.parse_args(arguments)
    kept = json.loads(options.output.read_text())["cases"] if options.output and options.output.exists() else {}
    results = {"machine": machine(options.device), "cases": kept}
    for name in options.cases or (CPU_CASES if options.device == "cpu" else GPU_CASES):
        case = CASES[name].tiny() if options.tiny else CASES[name]
        rounds = options.rounds if case.tokens < 1 << 16 else 1
        entries = run_case(case, options.contenders or case.contenders, options.device, rounds, options.steps)
        results["cases"][name] = {"title": case.title, "tokens": case.tokens, "ranks": case.ranks, "entries": entries}
        if options.output:
            options.output.write_text(json.dumps(results, indent=1) + "\n")
    print(tables(results))
    return results


if __name__ == "__main__":
    main()
