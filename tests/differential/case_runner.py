"""Runs cases on local ranks, many to a launch, and gives each a verdict."""

from __future__ import annotations

import contextlib
import copy
import gc
import sys
import threading
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NoReturn

import torch.distributed as dist
from call_order import CallOrder
from drawn_batches import make_batch, make_model
from drawn_cases import Case
from injected_errors import fail_once
from stock_reference import TOLERANCE, stock_step, why_ill_conditioned
from ways_of_use import Setup

import spcore
from spcore.testing import Step, assert_same_step
from spcore.testing.launch import RankFailure, report, run_ranks

PASSING = ("exact", "ill-conditioned")
KINDS = (*PASSING, "wrong", "out of order", "hung", "refused", "crashed")
_CASES_IN_A_LAUNCH = 100  # a new rank first copies many pages of its parent
_warm: set[str] = set()  # families

Fault = Callable[[Setup], None]


@dataclass(frozen=True)
class Verdict:
    """step: what a rank computed, if that differs from stock's."""

    case: Case
    kind: str
    detail: str = ""
    step: Step | None = None

    def __str__(self) -> str:
        return f"{self.kind.upper()} {self.case}\n{self.detail}".strip()


class Prepared:
    """All that can be done once, before the fork. Each rank then changes its own copy of `setup`."""

    def __init__(self, case: Case) -> None:
        self.case, self.stock = case, make_model(case)
        self.batch = make_batch(case, self.stock)
        self.expected = stock_step(case, self.stock, self.batch)
        self.setup = Setup(case, copy.deepcopy(self.stock), self.batch)
        if not case.use.late:
            self.setup.adapt()
        if case.use.error:
            longer = replace(case, shape=replace(case.shape, length=case.shape.length + 2 * case.ranks + 1))
            self.failing_batch = make_batch(longer, self.stock)


class _LaunchEnded(Exception):
    """Carries the verdict of a case after which the ranks cannot go on together."""


def run_cases(cases: Iterable[Case], *, seconds: float = 120, plant: Fault | None = None) -> Iterator[Verdict]:
    """Yield a verdict for each case, by group size.

    seconds: a case that takes longer has hung.
    plant: called on each rank before the step, to show that a fault is found.
    """
    by_ranks = defaultdict(list)
    for case in cases:
        by_ranks[case.ranks].append(case)
    for _, same_size in sorted(by_ranks.items()):
        for start in range(0, len(same_size), _CASES_IN_A_LAUNCH):
            yield from _run_together(same_size[start : start + _CASES_IN_A_LAUNCH], seconds, plant)


def _run_together(cases: list[Case], seconds: float, plant: Fault | None) -> Iterator[Verdict]:
    pending = {}
    for case in cases:
        try:
            pending[case.seed] = Prepared(case)
        except Exception as error:
            yield Verdict(case, "crashed", f"Before `parallelize`: {_explain(error)}")
    _warm_up(pending.values())
    while pending:
        for by_rank in _launch(pending, seconds, plant):
            yield _joint_verdict(by_rank, pending.pop(by_rank[0].case.seed))


def _explain(error: Exception) -> str:
    return f"{type(error).__name__}: {error}\n{traceback.format_exc(limit=-12)}"


def _warm_up(cases: Iterable[Prepared]) -> None:
    """Run each family on one rank, so that the ranks inherit what it imports and caches."""
    for prepared in cases:
        if prepared.case.family not in _warm:
            _warm.add(prepared.case.family)
            with contextlib.suppress(Exception):  # the ranks will meet it too, and report it
                spcore.parallelize(copy.deepcopy(prepared.stock))(**prepared.batch)


def _launch(pending: dict[int, Prepared], seconds: float, plant: Fault | None) -> list[list[Verdict]]:
    """The ranks' verdicts on each case that they finished, and on the one that ended the launch."""
    cases = list(pending.values())
    ranks, verdicts = cases[0].case.ranks, defaultdict(list)

    def on_report(rank: int, verdict: Verdict) -> None:
        if verdict.kind not in ("exact", "wrong"):
            raise _LaunchEnded(verdict)
        verdicts[verdict.case.seed].append(verdict)

    try:
        run_ranks(_on_rank, ranks, cases, CallOrder(ranks), seconds, plant, timeout=None, on_report=on_report)
    except _LaunchEnded as ended:
        last = ended.args[0]
    except RankFailure as death:
        unfinished = [each.case for each in cases if len(verdicts[each.case.seed]) < ranks]
        last = Verdict(unfinished[0] if unfinished else cases[-1].case, "crashed", str(death))
    else:
        return list(verdicts.values())
    verdicts.pop(last.case.seed, None)
    finished = [by_rank for by_rank in verdicts.values() if len(by_rank) == ranks]
    return [*finished, [last]]


def _joint_verdict(verdicts: list[Verdict], prepared: Prepared) -> Verdict:
    wrong = [verdict for verdict in verdicts if verdict.kind == "wrong"]
    if not wrong:
        return verdicts[0]
    try:
        reason = why_ill_conditioned(prepared.case, prepared.stock, prepared.batch, [each.step for each in wrong])
    except RuntimeError:  # the model does not run in float64, so nothing excuses the difference
        reason = None
    if reason is not None:
        return Verdict(prepared.case, "ill-conditioned", f"{wrong[0].detail}\nBut {reason}.")
    return Verdict(prepared.case, "wrong", f"{wrong[0].detail} ({len(wrong)} of {len(verdicts)} ranks differ)")


def _on_rank(cases: list[Prepared], order: CallOrder, seconds: float, plant: Fault | None) -> None:
    gc.freeze()  # the collector would walk, and so copy, all that this process inherits
    main_thread = threading.get_ident()

    def give_up(kind: str, detail: str) -> NoReturn:
        # An exception would run spcore's clean-up, which may wait for the peers. The parent ends all ranks.
        report(Verdict(prepared.case, kind, f"On rank {dist.get_rank()}: {detail}"))
        threading.Event().wait()

    def give_up_here(kind: str, detail: str) -> NoReturn:
        stack = traceback.format_stack(sys._current_frames()[main_thread], limit=14)
        give_up(kind, f"{detail}\n{''.join(stack)}")

    order.record(lambda difference: give_up_here("out of order", difference))
    for prepared in cases:
        backstop = threading.Timer(seconds, give_up_here, ("hung", f"No result within {seconds:g} s."))
        backstop.start()
        try:
            verdict = _compare(prepared, _parallel_step(prepared, plant))
            order.finish()
        except Exception as error:
            kind = "refused" if isinstance(error, spcore.SpcoreError) else "crashed"
            give_up(kind, _explain(error))
        backstop.cancel()
        report(verdict)


def _parallel_step(prepared: Prepared, plant: Fault | None) -> Step:
    case, setup = prepared.case, prepared.setup
    spcore.parallelize(setup.model, **case.options)
    if case.use.late:
        setup.adapt()
    if case.use.recording and dist.get_rank() == case.random("recording rank").randrange(case.ranks):
        setup.add_recording_hook()
    if case.use.error:
        fail_once(setup, prepared.failing_batch)
    if plant is not None:
        plant(setup)
    return setup.step(prepared.batch)


def _compare(prepared: Prepared, step: Step) -> Verdict:
    try:
        assert_same_step(step, prepared.expected, tolerance=TOLERANCE)
    except AssertionError as error:
        return Verdict(prepared.case, "wrong", f"On rank {dist.get_rank()}: {error}", step)
    return Verdict(prepared.case, "exact")
