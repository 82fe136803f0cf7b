"""What makes the sweep fail."""

from sweep.kinds import CAUSAL, MULTIMODAL, SEQ2SEQ
from sweep.result import FAILURES, verdict
from sweep.towers import WHOLE

_LEAST_EXACT = {CAUSAL: 180, MULTIMODAL: 100, SEQ2SEQ: 16}
_LEAST_FULLY_SPLIT = 85  # multimodal types with no whole tower
_SAMPLE = {
    "exact": "causal/olmo2 causal/gpt2 causal/bert causal/granitemoe causal/gemma4_text causal/deepseek_v2 "
    "causal/falcon_h1 multimodal/fun_asr_nano audio/speech-encoder-decoder seq2seq/bart text/distilbert vision/vit "
    "other/splinter",
    "refused": "causal/blt causal/doge causal/xlnet",
}
SAMPLE = {tuple(case.split("/")): outcome for outcome, cases in _SAMPLE.items() for case in cases.split()}


def is_fully_split(result):
    return result.outcome == "exact" and WHOLE not in result.towers.values()


def has_media(result):
    """transformers lists a few types as multimodal whose `forward` takes tokens alone. They count towards no goal."""
    return result.inputs != ["text"]


def is_flawed(result):
    """Whether a change to spcore might improve the result."""
    if result.outcome == "not checked":
        return False
    uses = {verdict(result.generation), verdict(result.dropout)}
    return not is_fully_split(result) or bool(uses & {"refused", "whole"})


def failures(results):
    problems = []
    for case, result in results.items():
        if result.outcome in FAILURES:
            problems.append(f"{'/'.join(case)} is {result.outcome}")
        elif verdict(result.dropout) == "refused":
            problems.append(f"{'/'.join(case)} is refused for its dropout")
    return problems


def surprises(results):
    """The sample's types that lack their known outcomes."""
    return [
        f"{'/'.join(case)} should be {outcome}"
        for case, outcome in SAMPLE.items()
        if case in results and results[case].outcome != outcome
    ]


def shortfalls(results):
    results = {case: result for case, result in results.items() if case[0] != MULTIMODAL or has_media(result)}
    problems = []
    for kind, least in _LEAST_EXACT.items():
        if sum(case[0] == kind and result.outcome == "exact" for case, result in results.items()) < least:
            problems.append(f"fewer than {least} {kind} types are exact")
    if sum(case[0] == MULTIMODAL and is_fully_split(result) for case, result in results.items()) < _LEAST_FULLY_SPLIT:
        problems.append(f"fewer than {_LEAST_FULLY_SPLIT} multimodal types have every tower split")
    return problems
