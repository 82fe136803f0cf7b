"""Chooses, alike on all ranks, how a call of a tower with `by_sample` runs: by token, by sample, or whole."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from spcore.compat import peft
from spcore.compat import transformers as compat
from spcore.distributed.agreement import digest
from spcore.errors import SpcoreError, UnsupportedModelError
from spcore.kit import documents
from spcore.model.discovery.clamps import may_clamp
from spcore.model.encoders.by_sample import run_by_sample
from spcore.model.encoders.independence import SampleDims, prove_independence
from spcore.model.encoders.rehearsal import Obstacle, rehearse
from spcore.model.encoders.samples import Samples, find_samples
from spcore.model.encoders.stock import EncoderCall, Results, made_real
from spcore.model.guard import hooks
from spcore.model.guard.kinds import kind_of
from spcore.model.patching.hooks import user_hooks
from spcore.model.report.splits import TowerSplit
from spcore.model.split.encoder import Encoder
from spcore.model.wrappers.gathering import gathers_inside

Verdict = TypeVar("Verdict")
_UNKNOWN = 0  # in the place of a verdict's digest


def run_encoder(encoder: Encoder, tower: EncoderCall) -> Any:
    """Returns what the stock tower would."""
    try:
        form = _form(tower)
        obstacle = _obstacle(encoder, tower, form)
        if obstacle is None:
            encoder.last = TowerSplit(encoder.label, encoder.spec.plugin, "token")
            return tower.by_token(tower.call, tower.arguments)
        _refuse_packing(encoder, tower, obstacle)
        return _run_with_stock_layers(encoder, tower, form, obstacle).deliver(tower.module)
    except Exception:
        encoder.verdicts.clear()  # they may have come from a bad batch, or this one may need others
        raise


def _refuse_packing(encoder: Encoder, tower: EncoderCall, obstacle: Obstacle) -> None:
    """The split towers keep packed documents apart, and stock layers might not."""
    marks = documents.find_marks(tower.arguments, packing=tower.call.parallel.options.packing)
    if encoder.spec.kind == "text" and documents.is_packed(marks):
        raise UnsupportedModelError(
            f"{obstacle.why} So {encoder.label} cannot keep packed documents apart. Pass one document a row."
        )


def _form(tower: EncoderCall) -> Hashable:
    """All that is likely to decide which code runs."""
    arguments = tuple((name, _form_of(name, value)) for name, value in tower.arguments.items())
    captures = tuple(map(bool, compat.captured_outputs(tower.module)))
    return kind_of(tower.module), arguments, captures, torch.is_autocast_enabled(tower.call.device.type)


def _form_of(name: str, value: object) -> Hashable:
    if isinstance(value, Tensor):
        # Many models build a mask only if there is padding.
        is_unpadded = "mask" in name and type(value) is Tensor and bool(value.all())
        return value.dtype, value.ndim, value.shape[:1] == (1,), is_unpadded
    if name.startswith("output_"):
        return repr(value)
    return value if isinstance(value, bool | str) else type(value).__name__


def _obstacle(encoder: Encoder, tower: EncoderCall, form: Hashable) -> Obstacle | None:
    if encoder.spec.replicated:
        return Obstacle(encoder.spec.note or f"Its plugin, {encoder.spec.plugin}, does not split its tokens.")
    if not tower.call.parallel.guard.has_values:
        return None
    question = ("token", form)
    obstacle = _agreed(encoder, tower, question, partial(rehearse, tower), is_adverse=bool)
    if obstacle is not None and obstacle.blames_input:  # it says nothing of the next batch
        del encoder.verdicts[question]
    return obstacle


def _agreed(
    encoder: Encoder,
    tower: EncoderCall,
    question: Hashable,
    find: Callable[[], Verdict],
    *,
    is_adverse: Callable[[Verdict], bool],
) -> Verdict:
    """The verdict that all ranks remember, or else a new one. A call inside `unsplit` may have changed one's model."""
    peers, known = tower.call.parallel.peers, encoder.verdicts
    remembered = peers.all_gather_ints([digest(repr(known[question])) if question in known else _UNKNOWN])
    if any(theirs == [_UNKNOWN] or theirs != remembered[0] for theirs in remembered):
        verdicts = peers.all_gather_objects(find())
        known[question] = next(filter(is_adverse, verdicts), verdicts[0])
    return known[question]


def _run_with_stock_layers(encoder: Encoder, tower: EncoderCall, form: Hashable, obstacle: Obstacle) -> Results:
    parallel = tower.call.parallel
    by_token = parallel.tower_of(tower.module)
    if by_token is not None:
        by_token.note_unsplit_pass()
    tower = replace(tower, arguments=made_real(tower.arguments))
    samples = find_samples(tower.arguments)
    dims = _sample_dims(encoder, tower, form, samples)
    try:
        if samples is not None and not isinstance(dims, str):
            shares = samples.share_out(parallel.group.size)
            counts = tuple(map(len, shares))
            encoder.last = TowerSplit(encoder.label, encoder.spec.plugin, "sample", obstacle.why, counts)
            return _run_watching_hooks(encoder, tower, samples, shares, dims)
        results = tower.run_stock(tower.arguments)
    except Exception as error:
        if obstacle.blames_input:
            raise SpcoreError(obstacle.why) from error
        raise
    why = f"{obstacle.why} It is not split by sample either: {dims}."
    encoder.last = TowerSplit(encoder.label, encoder.spec.plugin, "whole", why)
    parallel.whole.note(f"`{encoder.label}` ({type(tower.module).__name__})", why)
    return results


def _sample_dims(encoder: Encoder, tower: EncoderCall, form: Hashable, samples: Samples | None) -> SampleDims | str:
    """Or else, as a clause, why the call is not split by sample."""
    parallel = tower.call.parallel
    if parallel.group.size == 1:
        return "the group has one rank"
    if samples is None or len(samples.sizes) == 1:
        return "the call has only one sample"
    if may_clamp(tower.module, tower.call.device):
        return "in float16 its layers clamp all samples if one overflows, which they do not in bfloat16"
    if not parallel.guard.has_values:
        return "only real values could show that its samples are independent"
    for name, value in tower.arguments.items():
        if not _is_plain(value):
            return f"it is given a {type(value).__name__} as `{name}`, in which it may keep something of the samples"
    uncut = samples.uncut_argument()
    if uncut is not None:
        return f"`{uncut}` may list the samples, and only a tensor with a row for each can be shared out"
    row_argument = peft.row_argument(table[key] for table, key in user_hooks(tower.module))
    if row_argument is not None:
        return f"its adapters are given `{row_argument}`, which refers to all the samples"
    probed = hooks.hooks_to_probe(tower.module)
    question = ("sample", form, samples.form(), probed, gathers_inside(tower.module))
    prove = partial(prove_independence, tower, samples, probed)
    return _agreed(encoder, tower, question, prove, is_adverse=lambda verdict: isinstance(verdict, str))


def _is_plain(value: object) -> bool:
    """An empty list is there to be filled."""
    if isinstance(value, list | tuple):
        return value != [] and all(map(_is_plain, value))
    return value is None or isinstance(value, Tensor | int | float | str | torch.dtype | torch.device)


def _run_watching_hooks(
    encoder: Encoder, tower: EncoderCall, samples: Samples, shares: list[list[int]], dims: SampleDims
) -> Results:
    """As in a layer, a hook that may keep a record joins the proof only once it is seen to change a tensor."""
    probed = hooks.hooks_to_probe(tower.module)
    with hooks.watched([(table, key) for table, key in user_hooks(tower.module) if key not in probed]) as changing:
        results = run_by_sample(tower, encoder.label, samples, shares, dims)
    question = ("hooks", probed, frozenset(changing))
    if changing and question not in encoder.verdicts:
        verdict = prove_independence(tower, samples, probed | changing)
        if isinstance(verdict, str):
            raise UnsupportedModelError(
                f"{encoder.label} is split by sample, but with the hooks in it, {verdict}. A hook there sees only "
                "this rank's samples. Put it on the tower's own module, where it sees them all."
            )
        encoder.verdicts[question] = verdict
    return results
