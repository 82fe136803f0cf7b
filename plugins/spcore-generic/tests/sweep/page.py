"""Writes the supported-models page from the bundled plugins' examples and the sweep's results."""

import re
from collections import Counter
from importlib.metadata import entry_points

import torch
import transformers
from transformers.models.auto import modeling_auto

_PAGE = """\
# Supported models

`make sweep` writes this page. `spcore inspect MODEL` says what the installed plugins make of any one model.

## Types with a plugin

`spcore check TYPE` compares each of these with the stock model.

{plugins}

A composite model is supported when each of its towers is. `spcore-generic` takes any tower that no other plugin
knows, if it passes the [guard](../plugins/guard.md).

## Every causal LM type

Of the {total} causal LM types in transformers {transformers}, {counts}.
{generic} of the exact ones need `spcore-generic`.

A type stands for its `AutoModelForCausalLM` class. Where the table says "decoder only", that class is the decoder of an
encoder-decoder model by itself. The whole model has cross-attention, and is refused.

The sweep builds a tiny model from each type's default config, with one layer of each kind, short windows and large
random weights. Where that config lacks a kind of layer that checkpoints have, such as MiniMax-M3's indexer, it takes the
plugin's example. It runs the model on 2 CPU ranks, in float32, with torch {torch} and all the bundled plugins. A
checkpoint whose config turns on other features may still be refused. Composite types run on text alone.

### Exact

The loss, the logits and every gradient are within 1e-4 of the stock model's on a plain batch, a padded batch and under
checkpointing, and no rank runs more than 65% of a tower's tokens.

| Column | Meaning |
|---|---|
| Loss: chunked loss | No rank builds the logits. |
| Loss: whole logits | The loss is inline, or the head is several modules. Each rank builds all the logits. |
| Packing | Packed documents, compared with a separate run of each. |
| Generation | Greedy decoding from left-padded prompts, compared logit by logit. |

"refused" means that this one use raises a `SpcoreError`. A dash means that the stock model cannot do it either.

{exact}

### Refused

{refused}

### Not checked

The tiny model of these types does not build or run without spcore, so the sweep says nothing about them.

{unchecked}
"""


def write(path, results):
    def having(*outcomes):
        return [(_label(name), result) for name, result in sorted(results.items()) if result.outcome in outcomes]

    counts = Counter(result.outcome for result in results.values())
    exact = [(name, r.plugin, _use(r.loss), _use(r.packing), _use(r.generation)) for name, r in having("exact")]
    page = _PAGE.format(
        plugins=_table(("Plugin", "Models", "Model types"), _bundled(path.parents[2] / "plugins")),
        total=len(results),
        generic=sum("spcore-generic" in result.plugin for _, result in having("exact")),
        transformers=transformers.__version__,
        torch=torch.__version__.partition("+")[0],
        counts=", ".join(f"{count} {'is' if count == 1 else 'are'} {name}" for name, count in counts.most_common()),
        exact=_table(("Type", "Plugin", "Loss", "Packing", "Generation"), exact),
        refused=_table(("Type", "Reason"), [(name, _brief(r.reason)) for name, r in having("refused")]),
        unchecked=_table(("Type", "Error"), [(name, _brief(r.reason)) for name, r in having("not shrinkable")]),
    )
    if failed := [(name, r.outcome, _brief(r.reason)) for name, r in having("wrong", "crashed", "hung")]:
        page += f"\n### Failed\n\n{_table(('Type', 'Outcome', 'Error'), failed)}\n"
    path.write_text(page)


def _bundled(folder):
    for entry in sorted(entry_points(group="spcore"), key=lambda entry: entry.name):
        if (folder / entry.dist.name).is_dir() and (examples := getattr(entry.load(), "examples", None)):
            models = entry.dist.metadata["Summary"].removesuffix(" for spcore").rstrip(",")
            yield f"`{entry.dist.name}`", models, ", ".join(f"`{name}`" for name in examples)


def _label(model_type):
    causal_class = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type]
    encoder_decoders = {
        **modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
        **modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    }
    if encoder_decoders.get(model_type, causal_class) != causal_class:
        return f"`{model_type}` (decoder only)"
    return f"`{model_type}`"


def _use(verdict):
    return verdict.partition(":")[0] or "-"


def _brief(message):
    """The cause, without the explanation and the remedy."""
    return re.split(r"\. (?=[A-Z`])|: a token's result|: on a few tokens", message)[0].rstrip(".").replace("|", "/")


def _table(header, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
