"""Overrides around stock `generate`, which give it a split cache and keep the ranks on the same tokens."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, GenerationConfig, GenerationMixin, StoppingCriteriaList

from spcore.compat import transformers as compat
from spcore.distributed.agreement import agree, describe
from spcore.distributed.decoding_channel import DecodingChannel
from spcore.errors import SpcoreError
from spcore.model.generation.split_cache import SplitCache
from spcore.model.patching.overrides import Override, by_name, by_position, parameter_names
from spcore.model.replicas.randomness import first_ranks_draws, first_ranks_host_draws, host_fingerprint
from spcore.model.split.state import Generation, Parallel
from spcore.model.wrappers.placement import compute_device

_SPLIT_MODES = ("greedy_search", "sample", "beam_search", "beam_sample")


def generation_overrides(parallel: Parallel, module: nn.Module) -> Iterator[Override]:
    if isinstance(module, GenerationMixin):
        for method, handler in (
            ("generate", _generate),
            (compat.PREPARE_CACHE, _prepare_cache),
            (compat.LOGITS_PROCESSOR, _logits_processor),
            (compat.STOPPING_CRITERIA, _stopping_criteria),
        ):
            if hasattr(type(module), method):  # otherwise `generate` says so, and training still works
                yield Override(module, method, _UnlessAlone(parallel, handler))


def new_cache(parallel: Parallel, module: nn.Module) -> SplitCache | None:
    """An empty cache for the decoder inside `module`; None unless it has exactly one."""
    decoders = [
        t for t in parallel.towers if t.spec.kind == "text" and any(m is t.spec.module for m in module.modules())
    ]
    if len(decoders) != 1:
        return None
    config = compat.real_config(decoders[0].spec.module.config)
    return SplitCache(config, len(decoders[0].layers), parallel.group.rank, parallel.group.size)


@dataclass(frozen=True)
class _UnlessAlone:
    parallel: Parallel
    handler: Callable[..., Any]

    def __call__(self, module: nn.Module, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.parallel.alone:
            return original(*args, **kwargs)
        with self.parallel.group.call_lock:
            return self.handler(self.parallel, module, original, args, kwargs)


def _generate(parallel: Parallel, module: Any, original: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    compat.check_can_generate(module)
    arguments = by_name(parameter_names(type(module), "generate"), args, kwargs)
    group, contents, streamer = parallel.group, parallel.options.check_inputs, arguments.get("streamer")
    facts = {
        name: describe(value.to_diff_dict() if isinstance(value, GenerationConfig) else value, contents=contents)
        for name, value in {**arguments, "the model's generation_config": module.generation_config}.items()
        if value is not None and name != "streamer"
    }
    device = compute_device(module, arguments.values())
    group.use_device(device)
    facts["the device"] = device.type
    remedy = (
        "Call generate alike on every rank of the group. For different prompts on each, or on one rank alone, call "
        "it inside spcore.unsplit(model)."
    )
    channel = parallel.channel
    rows = agree(
        group, facts, what="arguments to generate", remedy=remedy, numbers=[host_fingerprint()], channel=channel
    )
    if group.size > 1 and group.any_rank(streamer is not None):
        args, kwargs = by_position({**arguments, "streamer": _StreamTogether(streamer, channel)}, len(args))
    outer, parallel.generation = (
        parallel.generation,
        Generation(device, has_own_loop=arguments.get("custom_generate") is not None),
    )
    try:
        with (
            first_ranks_draws(group, device),
            first_ranks_host_draws(group, [row[0] for row in rows]),
            channel.generating(),
        ):
            output = original(*args, **kwargs)
            _check_same_tokens(channel, output)
    finally:
        parallel.generation = outer
    return output


def _check_same_tokens(channel: DecodingChannel, output: Any) -> None:
    """Once at the end: comparing the ranks' inputs in each decoding step would make the host wait for the device."""
    if channel.group.size > 1:
        remedy = "Something drew random numbers or changed tokens on some ranks only. Make it act alike on all."
        facts = {"the text": describe(getattr(output, "sequences", output))}
        agree(channel.group, facts, what="results", remedy=remedy, channel=channel)


def _prepare_cache(parallel: Parallel, module: Any, original: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    arguments = by_name(parameter_names(type(module), compat.PREPARE_CACHE), args, kwargs)
    settings, inputs = arguments["generation_config"], arguments["model_kwargs"]
    passed = any(inputs.get(name) is not None for name in compat.CACHE_ARGUMENTS)
    result = original(*args, **kwargs)
    if parallel.generation is not None and not parallel.generation.has_own_loop:
        parallel.generation.ends_together = arguments["generation_mode"] in ("greedy_search", "sample")
    if not passed and arguments["generation_mode"] in _SPLIT_MODES and not settings.is_assistant:
        for name in compat.CACHE_ARGUMENTS:
            if type(inputs.get(name)) is DynamicCache and not inputs[name].offloading:
                split = new_cache(parallel, module)
                inputs[name] = inputs[name] if split is None else split
    return result


def _logits_processor(parallel: Parallel, module: Any, original: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    group = parallel.group

    def first_ranks_scores(input_ids: Tensor, scores: Tensor) -> Tensor:
        # Replicated code may round differently on each rank, and one flipped token would part them for good.
        return parallel.channel.broadcast_(scores.contiguous())

    processors = original(*args, **kwargs)
    return type(processors)([*processors, first_ranks_scores]) if group.size > 1 else processors


def _stopping_criteria(parallel: Parallel, module: Any, original: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return _StopTogether(original(*args, **kwargs), parallel.channel)


class _StreamTogether:
    """Given to all ranks if any has a streamer, so that what transformers or that streamer rejects fails on all."""

    def __init__(self, streamer: Any, channel: DecodingChannel) -> None:
        self.streamer, self.channel = streamer, channel

    def put(self, tokens: Tensor) -> None:
        try:
            if self.streamer is not None:
                self.streamer.put(tokens)
        except Exception:
            self.channel.all_gather(torch.tensor([True]))
            raise
        if (failed := self.channel.all_gather(torch.tensor([False]))).any():
            raise SpcoreError(f"The streamer of rank {int(failed.int().argmax())} failed. See that rank's own error.")

    def end(self) -> None:
        if self.streamer is not None:
            self.streamer.end()


class _StopTogether(StoppingCriteriaList):
    """A row ends when any rank says so: a clock, or a flag set by the user's program, differs between ranks."""

    def __init__(self, criteria: Any, channel: DecodingChannel) -> None:
        super().__init__(criteria)
        self.channel = channel

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.channel.all_gather(super().__call__(*args, **kwargs)).any(0)
