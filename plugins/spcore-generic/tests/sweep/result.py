"""What the sweep finds out about one type."""

import traceback
from dataclasses import dataclass, field

import spcore
from spcore.testing import assert_same_step, run_ranks

RANKS, SECONDS = 2, 120
# The ranks have the same model and batch, and only bundled plugins, so these errors are no refusals.
FAULTS = (spcore.RankMismatchError, spcore.PluginError)
FAILURES = ("wrong", "crashed", "hung")
# "whole" is exact, but with the decoder unsplit, or with nothing split where there is no decoder.
OUTCOMES = ("exact", "whole", "refused", "not checked", *FAILURES)


@dataclass
class Result:
    """One type's outcome, and what was checked.

    Attributes:
        outcome: One of `OUTCOMES`.
        reason: The error, unless the outcome is "exact" or "whole".
        model_class: The class that was checked.
        plugin: The plugins that claim its towers.
        inputs: The modalities in its batch. Each changes the stock model's output.
        towers: How each stack of layers has run: "by token", "by sample" or "whole". The decoder is the last.
        loss: Whether a causal LM's loss is chunked.
        packing: "exact", "refused: ...", or empty where the stock model cannot do it.
        generation: Likewise, or "whole" if it is exact and not split.
        dropout: "trains", "refused: ...", or empty where the default config has no dropout.
        seconds: The processor time that the check has taken.
    """

    outcome: str
    reason: str = ""
    model_class: str = ""
    plugin: str = ""
    inputs: list[str] = field(default_factory=list)
    towers: dict[str, str] = field(default_factory=dict)
    loss: str = ""
    packing: str = ""
    generation: str = ""
    dropout: str = ""
    seconds: float = 0.0


def result_of_ranks(check_on_rank, *args):
    """The `Result` on which all ranks agree. Whatever they raise becomes an outcome."""
    try:
        first, *others = run_ranks(_result_on_rank, RANKS, check_on_rank, *args, timeout=SECONDS)
    except AssertionError as error:
        return Result("wrong", describe(error))
    except Exception as error:
        return Result("hung" if "did not finish" in str(error) else "crashed", describe(error, where=True))
    # A message may give the size of the rank's own shard.
    verdicts = {(r.outcome, *map(verdict, (r.packing, r.generation, r.dropout))) for r in (first, *others)}
    return first if len(verdicts) == 1 else Result("wrong", f"the ranks disagree: {verdicts}")


def _result_on_rank(check_on_rank, *args):
    try:
        return check_on_rank(*args)
    except FAULTS:
        raise
    except spcore.SpcoreError as error:
        return Result("refused", str(error))


def exact_or_refused(case, run, expected):
    try:
        assert_same_step(run(), expected)
    except FAULTS:
        raise
    except spcore.SpcoreError as error:
        return f"refused: {error}"
    except AssertionError as error:
        raise AssertionError(f"{case}: {error}") from error
    return "exact"


def verdict(use):
    """One of the uses in a `Result`, without its reason."""
    return use.partition(":")[0]


def plugins_of(model):
    return ", ".join(dict.fromkeys(tower.plugin for tower in spcore.detect(model).towers))


def describe(error, where=False):
    lines = "".join(traceback.format_exception(error)).splitlines()
    places = [line.strip() for line in lines if line.startswith("  File ")][-2:] if where else []
    return " ".join([f"{type(error).__name__}:", *str(error).split(), *places])
