"""Turns the results of compare.py into Markdown tables and a plot.

python tests/benchmarks/report.py results.json --plot docs/reference/benchmarks.png
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path

LIBRARIES = {"stock": "stock", "spcore": "spcore", "deepspeed": "DeepSpeed-Ulysses", "ringmaster": "ringmaster"}
STRATEGIES = ("ring", "ulysses", "hybrid")
MIB = 2**20


def tables(results):
    cases = results["cases"].values()
    training = [case for case in cases if not _generates(case)]
    parts = [_libraries(training), _strategies(training), *(_generation(case) for case in cases if _generates(case))]
    parts += [_sharing(training), _copies(cases)]
    machine = results["machine"]
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    card = "" if machine["device"] == "cpu" else f"{machine['device']}, "
    return "\n\n".join([*filter(None, parts), f"{card}{machine['processor']}, {machine['cores']} cores; {versions}."])


def _generates(case):
    return any("first_token" in entry for entry in case["entries"].values())


def _table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) if rows else ""


def _libraries(cases):
    names = [name for name in LIBRARIES if any(name in case["entries"] for case in cases)]
    rows = [[case["title"], *(_cell(case["entries"], name) for name in names)] for case in cases]
    return _table(["Case", *(LIBRARIES[name] for name in names)], rows)


def _cell(entries, name):
    entry, stock = entries.get(name, {"verdict": "not run"}), entries.get("stock", {})
    if "seconds" not in entry:
        return entry["verdict"]
    if entry["verdict"] == "wrong":
        return f"wrong (error {entry['error']:.2g})"
    time, memory = f"{entry['seconds']:.2f} s", f"{entry['memory'] / MIB:.0f} MiB"
    if name == "stock" or "seconds" not in stock:
        return f"{time}, {memory}"
    speed, share = stock["seconds"] / entry["seconds"], entry["memory"] / max(stock["memory"], 1)
    note = f"; error {entry['error']:.2g}" if entry["verdict"] == "differs" else ""
    return f"{time} ({speed:.2f}x), {memory} ({share:.2g}){note}"


def _strategies(cases):
    names = [name for name in STRATEGIES if any(name in case["entries"] for case in cases)]
    rows = []
    for case in cases:
        times = {name: entry["seconds"] for name, entry in case["entries"].items() if "seconds" in entry}
        if "spcore" in times and (fixed := [times[name] for name in names if name in times]):
            cells = [f"{times[name]:.2f} s" if name in times else "not run" for name in ("spcore", *names)]
            rows.append([case["title"], *cells, f"{times['spcore'] / min(fixed):.2f}"])
    return _table(["Case", "auto", *names, "auto / best"], rows)


def _sharing(cases):
    rows = []
    for case in cases:
        times = [case["entries"].get(name, {}).get("seconds") for name in ("spcore", "unshared")]
        if all(times):
            cells = [_cell(case["entries"], name) for name in ("spcore", "unshared")]
            rows.append([case["title"], *cells, f"{times[0] / times[1]:.3f}"])
    return _table(["Case", "With `share_prefixes`", "Without", "With / without"], rows)


def _copies(cases):
    rows = []
    for case in cases:
        title, key = ("First token", "first_token") if _generates(case) else (case["title"], "seconds")
        stock, copies = (case["entries"].get(name, {}).get(key) for name in ("stock", "copies"))
        if stock and copies:
            rows.append([title, f"{copies:.2f} s", f"{case['ranks'] * stock / copies:.2f}x"])
    return _table(["Case", "Stock on every rank at once", "Throughput"], rows)


def _generation(case):
    entries = {name: entry for name, entry in case["entries"].items() if "first_token" in entry and name != "copies"}
    stock, rows = entries.get("stock"), []
    for name, entry in entries.items():
        first, later, cache = entry["first_token"], entry["later_token"], entry["cache"]
        cells = [f"{first:.2f} s", f"{later * 1e3:.1f} ms", f"{cache / MIB:.0f} MiB"]
        if stock and name != "stock":
            speeds = [f"{stock['first_token'] / first:.2f}x", f"{stock['later_token'] / later:.2f}x"]
            ratios = [*speeds, f"{cache / stock['cache']:.2f}"]
            cells = [f"{cell} ({ratio})" for cell, ratio in zip(cells, ratios, strict=True)]
        rows.append([name, *cells, entry["verdict"]])
    return _table([case["title"], "First token", "Each later token", "Cache a rank", "Logits"], rows)


def plot(results, path):
    """Speed and memory relative to stock. A peer that is wrong or refuses gets that word in place of a bar."""
    from spcore.cli.bench.chart import draw_bars

    cases = [c for c in results["cases"].values() if "seconds" in c["entries"].get("stock", {}) and not _generates(c)]

    def bars(relative):
        def bar(entry, stock):
            return relative(entry, stock) if entry["verdict"] in ("exact", "differs") else entry["verdict"]

        return {
            case["title"]: {
                label: bar(case["entries"][name], case["entries"]["stock"])
                for name, label in LIBRARIES.items()
                if name in case["entries"]
            }
            for case in cases
        }

    panels = {
        "Speed, relative to stock on one rank": bars(lambda entry, stock: stock["seconds"] / entry["seconds"]),
        "Memory growth a rank, relative to stock": bars(lambda entry, stock: entry["memory"] / max(stock["memory"], 1)),
    }
    draw_bars(panels, path)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("--plot", type=Path, help="a .png, .svg or .pdf file")
    options = parser.parse_args(arguments)
    results = json.loads(options.results.read_text())
    print(tables(results))
    if options.plot:
        plot(results, options.plot)


if __name__ == "__main__":
    main()
