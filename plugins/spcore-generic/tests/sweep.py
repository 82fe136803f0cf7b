"""Checks a tiny model of every causal LM type in transformers on two ranks, and writes docs/reference/models.md.

python plugins/spcore-generic/tests/sweep.py             every type; writes the page
python plugins/spcore-generic/tests/sweep.py --sample    a few types of each outcome; writes nothing
python plugins/spcore-generic/tests/sweep.py olmo2 bloom  these types; writes nothing

The exit status is 1 if a type is wrong, crashes or hangs, or if too few are exact.
"""

import argparse
import copy
import gc
import inspect
import json
import multiprocessing
import os
import resource
import sys
import time
import traceback
import warnings
from collections import Counter
from dataclasses import asdict, dataclass
from multiprocessing.connection import wait
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import spcore
from spcore.testing import Step, assert_same_step, enlarge_weights, run_ranks, run_step

sys.path.insert(0, str(Path(__file__).parent))
import sweep_page
import sweep_twins

RANKS, SECONDS, BYTES, MOST_PARAMETERS, GOAL = 2, 120, 2 << 30, 10**7, 180
DOCUMENTS = (5, 9, 2, 7)
FAULTY_CACHE = ("rwkv",)  # a stock decoding step mixes up the rows of a batch, so the reference has no cache
FAILURES = ("wrong", "crashed", "hung")
SAMPLE = {
    "exact": "olmo2 gpt2 opt bert granitemoe gemma4_text deepseek_v2 bart falcon_h1",
    "refused": "blt doge xlnet",
}


@dataclass
class Result:
    """`packing` and `generation` are "exact" or "refused", or empty where the stock model cannot do it."""

    outcome: str
    reason: str = ""
    plugin: str = ""
    loss: str = ""
    packing: str = ""
    generation: str = ""


def build(model_type):
    config = sweep_twins.twin_config(model_type)
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config)).num_parameters()
    if size > MOST_PARAMETERS:
        raise ValueError(f"{size:,} parameters remain")
    torch.manual_seed(0)
    # sdpa drops a soft cap on the scores.
    capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    model = transformers.AutoModelForCausalLM.from_config(
        config, **({"attn_implementation": "eager"} if capped else {})
    )
    enlarge_weights(model)
    return model.train()


def stock_cases(model):
    """Each batch with the stock model's step. Packed documents must equal separate runs."""
    tokens = torch.randint(3, 100, (3, sum(DOCUMENTS)), generator=torch.Generator().manual_seed(1))
    mask = torch.ones_like(tokens)
    mask[0, :13] = mask[2, 15:] = 0
    labels = tokens.masked_fill(~(mask.bool() & mask.roll(1, 1).bool()), -100)
    batches = {
        "plain": {"input_ids": tokens, "labels": tokens},
        "padded": {"input_ids": tokens, "attention_mask": mask, "labels": labels},
        "unlabelled": {"input_ids": tokens, "attention_mask": mask},  # so it builds a cache
    }
    if model.config.model_type in sweep_twins.NO_LOSS_ON_TEXT:
        batches = {name: {**batch, "labels": None} for name, batch in batches.items()}
    cases = {name: (batch, stock_step(model, batch)) for name, batch in batches.items()}
    positions = torch.cat([torch.arange(length) for length in DOCUMENTS])[None]
    packed = {"input_ids": tokens[:1], "position_ids": positions}
    parts = zip(*(tensor.split(DOCUMENTS, dim=1) for tensor in packed.values()), strict=True)
    try:
        logits = torch.cat([model(input_ids=i, position_ids=p, use_cache=False).logits for i, p in parts], dim=1)
    except TypeError:
        return cases
    return {**cases, "packed": (packed, logits_step(model, logits))}


def stock_step(model, batch):
    try:
        return run_step(model, batch)
    except spcore.UnsupportedModelError:  # `run_step` looks for towers; `parallelize` will refuse the model too
        return None


def logits_step(model, logits):
    (logits * torch.arange(logits.numel()).sin().view_as(logits)).sum().backward()
    step = Step({"logits": logits.detach()}, {name: weight.grad for name, weight in model.named_parameters()})
    model.zero_grad(set_to_none=True)
    return step


def conversation(model, use_cache=True):
    """The logits of greedy decoding from left-padded prompts that are longer than any window."""
    prompt = torch.randint(3, 100, (2, 17), generator=torch.Generator().manual_seed(2))
    mask = torch.ones_like(prompt)
    mask[0, :9] = 0
    settings = {"min_new_tokens": 5, "max_new_tokens": 5, "do_sample": False, "use_cache": use_cache, "pad_token_id": 0}
    output = model.eval().generate(
        prompt, attention_mask=mask, return_dict_in_generate=True, output_logits=True, **settings
    )
    return Step({"logits": torch.stack(output.logits)}, {})


def check_on_rank(stock, cases, generated):
    result = Result("exact")
    model = spcore.parallelize(copy.deepcopy(stock))
    result.plugin = ", ".join(dict.fromkeys(tower.plugin for tower in spcore.detect(model).towers))
    rows = []
    head = model.get_output_embeddings()
    handle = head.register_forward_hook(lambda module, args, output: rows.append(output.shape[:-1].numel()))
    for name in ("plain", "padded"):
        batch, expected = cases[name]
        step = run_step(model, batch)
        assert_same_step(step, expected)
        assert sum(expected.tokens.values()), "no layer ran"
        for tower, whole in expected.tokens.items():
            assert step.tokens[tower] <= 0.65 * whole, f"{tower} ran {step.tokens[tower]} of {whole} tokens on a rank"
    handle.remove()
    if batch["labels"] is not None:
        result.loss = "chunked loss" if max(rows) < batch["labels"].numel() / RANKS / 2 else "whole logits"

    assert_same_step(run_step(model, cases["unlabelled"][0]), cases["unlabelled"][1])

    model = spcore.parallelize(spcore.restore(model), keep_logits=True)
    enable_checkpointing(model)
    assert_same_step(run_step(model, cases["plain"][0]), cases["plain"][1])
    if "packed" in cases:
        batch, expected = cases["packed"]
        result.packing = exact_or_refused("packed", lambda: logits_step(model, model(**batch).logits), expected)
    if generated is not None:
        result.generation = exact_or_refused("generate", lambda: conversation(model), generated)
    return result


def enable_checkpointing(model):
    if model.supports_gradient_checkpointing:
        (getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable)()


def exact_or_refused(case, run, expected):
    try:
        assert_same_step(run(), expected)
    except spcore.SpcoreError as error:
        return f"refused: {error}"
    except AssertionError as error:
        raise AssertionError(f"{case}: {error}") from error
    return "exact"


def check(model_type):
    try:
        stock = build(model_type)
        cases = stock_cases(copy.deepcopy(stock))  # some models keep state from a call
    except Exception as error:
        return Result("not shrinkable", describe(error))
    try:
        generated = conversation(copy.deepcopy(stock), use_cache=model_type not in FAULTY_CACHE)
    except Exception:
        generated = None
    try:
        first, *others = run_ranks(verdict_on_rank, RANKS, stock, cases, generated, timeout=SECONDS)
    except AssertionError as error:
        return Result("wrong", describe(error))
    except Exception as error:
        return Result("hung" if "did not finish" in str(error) else "crashed", describe(error, where=True))
    # A message may give the size of the rank's own shard.
    verdicts = {(r.outcome, r.packing[:7], r.generation[:7]) for r in (first, *others)}
    return first if len(verdicts) == 1 else Result("wrong", f"the ranks disagree: {verdicts}")


def verdict_on_rank(*args):
    try:
        return check_on_rank(*args)
    except spcore.SpcoreError as error:
        return Result("refused", str(error))


def describe(error, where=False):
    lines = "".join(traceback.format_exception(error)).splitlines()
    places = [line.strip() for line in lines if line.startswith("  File ")][-2:] if where else []
    return " ".join([f"{type(error).__name__}:", *str(error).split(), *places])


def check_in_child(pipe, model_type):
    pages = int(Path("/proc/self/statm").read_text().split()[5])
    limit = pages * resource.getpagesize() + BYTES
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    pipe.send(check(model_type))


def check_all(model_types, jobs):
    """Each type gets a process of its own, forked after the imports, so that no type's fault reaches another."""
    context, waiting, running = multiprocessing.get_context("fork"), list(model_types), {}
    while waiting or running:
        while waiting and len(running) < jobs:
            receiver, sender = context.Pipe(duplex=False)
            process = context.Process(target=check_in_child, args=(sender, waiting[0]))
            process.start()
            sender.close()
            running[receiver] = waiting.pop(0), process, time.monotonic() + 2 * SECONDS
        ready = wait(list(running), 1)
        for receiver, (name, process, deadline) in list(running.items()):
            if receiver in ready or time.monotonic() > deadline:
                try:
                    yield name, receiver.recv() if receiver in ready else Result("hung", "it did not finish")
                except EOFError:
                    yield name, Result("crashed", "the process died")
                process.kill()
                process.join()
                del running[receiver]


def warm_up():
    """Do the late imports once, here, and not in every child."""
    model = spcore.parallelize(build("olmo2"))
    enable_checkpointing(model)
    run_step(model, stock_cases(build("olmo2"))["padded"][0])
    conversation(model)


def main():
    parser = argparse.ArgumentParser(
        description=inspect.cleandoc(__doc__), formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("types", nargs="*", metavar="TYPE")
    parser.add_argument("--sample", action="store_true", help="check a few types against their known outcomes")
    parser.add_argument("--results", type=Path, help="a JSON file to update; types that it has are not run again")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 8), help="types to check at a time")
    options = parser.parse_args()
    everything = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    if unknown := set(options.types) - set(everything):
        parser.error(f"not causal LM types of transformers {transformers.__version__}: {', '.join(sorted(unknown))}")
    sample = {name: outcome for outcome, names in SAMPLE.items() for name in names.split()} if options.sample else {}
    kept = json.loads(options.results.read_text()) if options.results and options.results.exists() else {}
    results = {name: Result(**fields) for name, fields in kept.items()}
    chosen = options.types or list(sample) or [name for name in everything if name not in results]

    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_num_threads(1)
    warm_up()
    gc.freeze()  # or each child's collector would copy the parent's memory, page by page
    for name, result in check_all(chosen, options.jobs):
        results[name] = result
        details = "; ".join(filter(None, [result.reason, result.loss, result.packing, result.generation]))
        print(f"{name:28} {result.outcome:14} {details}", flush=True)
        if options.results:
            options.results.write_text(json.dumps({name: asdict(result) for name, result in results.items()}))

    counts = Counter(result.outcome for result in results.values())
    print(", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()))
    problems = [f"{name} is {result.outcome}" for name, result in results.items() if result.outcome in FAILURES]
    problems += [f"{name} should be {outcome}" for name, outcome in sample.items() if results[name].outcome != outcome]
    if not options.types and not sample:
        sweep_page.write(Path(__file__).parents[3] / "docs" / "reference" / "models.md", results)
        problems += [f"fewer than {GOAL} types are exact"] * (counts["exact"] < GOAL)
    return "; ".join(problems) or 0


if __name__ == "__main__":
    sys.exit(main())
