"""Writes the supported-models page from the bundled plugins' examples and the sweep's results."""

import re
from collections import Counter
from importlib.metadata import entry_points

import torch
import transformers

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

The sweep builds a tiny twin of each type's default config, with one layer of each kind, short windows and large random
weights. It runs the twin on 2 CPU ranks, in float32, with torch {torch} and all the bundled plugins. A checkpoint whose
config turns on other features may still be refused. Composite types run on text alone.

### Exact

The loss, the logits and every gradient are within 1e-4 of the stock model's on a plain batch, a padded batch and under
checkpointing, and no rank runs more than 65% of a tower's tokens.

| Column | Meaning |
|---|---|
| Loss: tiled loss | No rank builds the logits. |
| Loss: whole logits | The loss is inline, or the head is several modules. Each rank builds all the logits. |
| Packing | Packed documents, compared with a separate run of each. |
| Generation | Greedy decoding from left-padded prompts, compared logit by logit. |

"refused" means that this one use raises a `SpcoreError`. A dash means that the stock twin cannot do it either.

{exact}

### Refused

{refused}

### Not checked

The stock twin of these types does not build or run, so the sweep says nothing about them.

{unchecked}
"""


def write(path, results):
    def having(*outcomes):
        return [(f"`{name}`", result) for name, result in sorted(results.items()) if result.outcome in outcomes]

    counts = Counter(result.outcome for result in results.values())
    exact = [(name, r.plugin, _use(r.loss), _use(r.packing), _use(r.generation)) for name, r in having("exact")]
    page = _PAGE.format(
        plugins=_table(("Plugin", "Model types"), _bundled(path.parents[2] / "plugins")),
        total=len(results),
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
            yield f"`{entry.dist.name}`", ", ".join(f"`{name}`" for name in examples)


def _use(verdict):
    return verdict.partition(":")[0] or "-"


def _brief(message):
    """The cause, without the explanation and the remedy."""
    return re.split(r"\. (?=[A-Z`])|: a token's result|: on a few tokens", message)[0].rstrip(".").replace("|", "/")


def _table(header, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
