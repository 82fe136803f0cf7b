"""Writes the supported-models page from the bundled plugins' examples and the sweep's results."""

import re
from collections import Counter
from importlib.metadata import entry_points

import torch
import transformers

from sweep.goals import has_media, is_fully_split
from sweep.kinds import AUDIO, CAUSAL, MULTIMODAL, OTHER, SEQ2SEQ, TEXT, VISION
from sweep.result import FAILURES, verdict

_PAGE = """\
# Supported models

`make sweep` writes this page. `spcore inspect MODEL` says what the installed plugins make of any one model.

## Types with a plugin

`spcore check TYPE` compares each of these with the stock model.

{plugins}

A composite model is supported when each of its towers is. `spcore-generic` takes any tower that no other plugin
knows, if it passes the [guard](../plugins/guard.md).

## Every type

The sweep checks the types of transformers {transformers}, with torch {torch} and all the bundled plugins.

{summary}

It builds a tiny model from each type's default config, with one layer of each kind, short windows and large random
weights. Where that config hides what checkpoints use, such as MiniMax-M3's indexer or BEiT's relative bias, the sweep
turns it on. A checkpoint with other features may still be refused. The model runs on 2 CPU ranks, in float32.

| Word | Meaning |
|---|---|
| Exact | Some tower is split by token. With dropout off, its outputs and every gradient are within 1e-4 of stock's. |
| Whole | The results are exact, but no tower is split by token, or a multimodal model's decoder is not. |
| Refused | spcore raises a `SpcoreError`. In a column, only that use does. |
| Not checked | The tiny model does not build or run without spcore, or ignores one of its inputs. |
| Inputs | What the padded batch holds, in unequal sizes where it can. Each changes the stock model's output. |
| Towers | Each stack of layers, measured as it runs. Where it is split, no rank gets more than 75% of its input. |
| By token, by sample | The ranks share a stack's tokens, or each gets some whole images or clips. |
| Generation | Greedy decoding from padded prompts, compared logit by logit. A dash: stock gives no such logits. |
| Dropout | A step with the default dropout leaves the ranks with equal, finite gradients. A dash: there is none. |
"""
_CAUSAL = """\
A type stands for its `AutoModelForCausalLM` class, on text alone: a plain batch, a padded one, and checkpointing. No
rank runs more than 65% of the tokens. {generic} of the exact types need `spcore-generic`.

| Column | Meaning |
|---|---|
| Loss: chunked loss | No rank builds the logits. |
| Loss: whole logits | The loss is inline, or the head is several modules. Each rank builds all the logits. |
| Packing | Packed documents, compared with a separate run of each. |"""
_MULTIMODAL = """\
These are the image-text and any-to-any types. The decoder is split by token in each exact one. {with_media} of those
get images, video or sound, and {fully_split} of these have no whole tower. The others take tokens alone. Of an Omni
model, the thinker is checked, without the talker."""
_SECTIONS = {
    CAUSAL: ("Every causal LM type", _CAUSAL),
    MULTIMODAL: ("Every multimodal type", _MULTIMODAL),
    SEQ2SEQ: ("Every sequence-to-sequence type", "These are the other types of `AutoModelForSeq2SeqLM`."),
    AUDIO: ("Every audio type", "These types recognise, classify or make speech and other sound."),
    TEXT: ("Every text encoder", "These are the other types of `AutoModelForMaskedLM`."),
    VISION: ("Every vision type", "These types classify or encode images and video."),
    OTHER: ("Every other type", "These are the remaining types of `AutoModel`, but for the towers of other types."),
}
_COLUMNS = ("Exact", "Whole", "Refused", "Not checked")


def write(path, results):
    by_kind = {kind: {name: r for (of, name), r in sorted(results.items()) if of == kind} for kind in _SECTIONS}
    introduction = _PAGE.format(
        plugins=_table(("Plugin", "Models", "Model types"), _bundled(path.parents[2] / "plugins")),
        transformers=transformers.__version__,
        torch=torch.__version__.partition("+")[0],
        summary=_table(("Kind", "Types", *_COLUMNS), [_counts(kind, by_kind[kind]) for kind in _SECTIONS]),
    )
    sections = [part for kind in _SECTIONS for part in _section(kind, by_kind[kind])]
    path.write_text("\n\n".join([introduction.rstrip(), *sections]) + "\n")


def _counts(kind, results):
    title = _SECTIONS[kind][0]
    counts = Counter(result.outcome for result in results.values())
    link = f"[{title}](#{title.lower().replace(' ', '-')})"
    return link, str(len(results)), *(str(counts[column.lower()]) for column in _COLUMNS)


def _section(kind, results):
    """Yields the section's paragraphs and tables."""
    title, text = _SECTIONS[kind]
    exact = [result for result in results.values() if result.outcome == "exact"]
    yield f"## {title}"
    with_media = list(filter(has_media, exact))
    yield text.format(
        generic=sum("spcore-generic" in result.plugin for result in exact),
        with_media=len(with_media),
        fully_split=sum(map(is_fully_split, with_media)),
    )
    for heading, outcomes in {**{column: (column.lower(),) for column in _COLUMNS}, "Failed": FAILURES}.items():
        rows = [_row(kind, name, result) for name, result in results.items() if result.outcome in outcomes]
        if rows:
            yield f"### {heading}"
            yield _table(list(rows[0]), [row.values() for row in rows])


def _row(kind, name, result):
    row = {"Type": f"`{name}`", "Class": f"`{result.model_class}`"}
    if result.outcome not in ("exact", "whole"):
        return {**row, "Reason": _brief(result.reason)}
    if kind == CAUSAL:
        row |= {"Plugin": result.plugin, "Loss": _use(result.loss), "Packing": _use(result.packing)}
    else:
        row |= {"Inputs": ", ".join(result.inputs), "Towers": _towers(result.towers)}
    return {**row, "Generation": _use(result.generation), "Dropout": _use(result.dropout)}


def _towers(towers):
    """Stacks that differ only in a number, such as the stages of one tower, are named once."""
    names = [(re.sub(r"^model\.|\.\d+|\.(layers?|blocks?)$", "", stack), how) for stack, how in towers.items()]
    return ", ".join(f"`{name}` {how}" for name, how in dict.fromkeys(names))


def _bundled(folder):
    for entry in sorted(entry_points(group="spcore"), key=lambda entry: entry.name):
        if (folder / entry.dist.name).is_dir() and (examples := getattr(entry.load(), "examples", None)):
            models = entry.dist.metadata["Summary"].removesuffix(" for spcore").rstrip(",")
            yield f"`{entry.dist.name}`", models, ", ".join(f"`{name}`" for name in examples)


def _use(use):
    return verdict(use) or "-"


def _brief(message):
    """The cause, without the explanation and the remedy."""
    return re.split(r"\. (?=[A-Z`])|: a token's result|: on a few tokens", message)[0].rstrip(".").replace("|", "/")


def _table(header, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
