"""Checks a tiny model of every type in transformers on two ranks, and writes docs/reference/models.md.

python plugins/spcore-generic/tests/sweep                   every type; writes the page
python plugins/spcore-generic/tests/sweep --sample          a few types of each kind
python plugins/spcore-generic/tests/sweep llava seq2seq/bart  these types; without a kind, in each of theirs
python plugins/spcore-generic/tests/sweep --kind audio      every type of one kind

The exit status is 1 if a type is wrong, crashes, hangs or is refused for its dropout, or if too few are exact.
"""

import argparse
import gc
import inspect
import json
import os
import sys
import warnings
from collections import Counter
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch
import transformers

sys.path.insert(0, str(Path(__file__).parents[1]))
from sweep import any_model, causal, goals, page
from sweep.kinds import CAUSAL, KINDS, classes
from sweep.result import OUTCOMES, Result
from sweep.workers import check_all

PAGE = Path(__file__).resolve().parents[4] / "docs" / "reference" / "models.md"


def main():
    parser = _parser()
    options = parser.parse_args()
    everything = [(kind, name) for kind in KINDS for name in classes(kind)]
    known = {name for case in everything for name in (case[1], "/".join(case))}
    if unknown := set(options.types) - known:
        parser.error(f"not types of transformers {transformers.__version__}: {', '.join(sorted(unknown))}")
    results = _load(options.results)
    chosen = _choose(everything, options, results)

    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_num_threads(1)
    if len(chosen) > 1:
        causal.warm_up()
    gc.freeze()  # or each child's collector would copy the parent's memory, page by page
    for case, result in check_all(partial(_check, stock_only=options.stock), chosen, options.jobs):
        results[case] = result
        print(f"{'/'.join(case):36} {result.outcome:12} {_details(result)}", flush=True)
        if options.results and not options.stock:
            options.results.write_text(json.dumps({"/".join(case): asdict(r) for case, r in results.items()}))

    for kind in KINDS:
        if counts := Counter(result.outcome for case, result in results.items() if case[0] == kind):
            print(f"{kind}:", ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()))
    is_complete = all(case in results for case in everything) and not options.stock
    problems = goals.failures(results if is_complete else {case: results[case] for case in chosen})
    if options.sample:
        problems += goals.surprises(results)
    if is_complete:
        page.write(PAGE, results)
        problems += goals.shortfalls(results)
    return "; ".join(problems) or 0


def _parser():
    parser = argparse.ArgumentParser(
        description=inspect.cleandoc(__doc__), formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("types", nargs="*", metavar="[KIND/]TYPE")
    parser.add_argument("--kind", action="append", choices=KINDS, help="only this kind; may be repeated")
    parser.add_argument("--sample", action="store_true", help="check a few types against their known outcomes")
    parser.add_argument("--results", type=Path, help="a JSON file to update; types that it has are not run again")
    parser.add_argument(
        "--again",
        action="append",
        default=[],
        choices=(*OUTCOMES, "flawed", "all"),
        help="but those with this outcome are",
    )
    parser.add_argument(
        "--stock", action="store_true", help="only try the tiny models and their batches, without spcore"
    )
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 8), help="types to check at a time")
    return parser


def _load(path):
    kept = json.loads(path.read_text()) if path and path.exists() else {}
    return {tuple(case.split("/")): Result(**fields) for case, fields in kept.items()}


def _choose(everything, options, results):
    cases = [case for case in everything if not options.kind or case[0] in options.kind]
    if options.types:
        return [case for case in cases if case[1] in options.types or "/".join(case) in options.types]
    if options.sample:
        return [case for case in cases if case in goals.SAMPLE]

    def is_due(result):
        return {result.outcome, "all", "flawed" if goals.is_flawed(result) else ""} & set(options.again)

    return [case for case in cases if case not in results or is_due(results[case])]


def _check(kind, model_type, stock_only):
    check = causal.check if kind == CAUSAL else partial(any_model.check, kind)
    result = check(model_type, stock_only)
    result.model_class = classes(kind)[model_type]
    return result


def _details(result):
    uses = {"packing": result.packing, "generation": result.generation, "dropout": result.dropout}
    parts = [result.reason, result.loss, "+".join(result.inputs)]
    parts += [f"{name} {state}" for name, state in {**result.towers, **uses}.items() if state]
    return "; ".join(filter(None, parts))


if __name__ == "__main__":
    sys.exit(main())
