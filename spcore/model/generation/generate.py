"""Overrides around stock `generate`, which give it a split cache and keep the ranks on the same tokens."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import (
    DynamicCache,
    EncoderDecoderCache,
    GenerationConfig,
    GenerationMixin,
    PreTrainedModel,
    StoppingCriteriaList,
)
from transformers.generation.streamers import BaseStreamer
from transformers.utils import ModelOutput

from spcore.compat import transformers as compat
from spcore.distributed.agreement import agree, describe
from spcore.distributed.decoding_channel import DecodingChannel
from spcore.errors import SpcoreError
from spcore.model.generation.split_cache import SplitCache, new_cache
from spcore.model.patching.arguments import by_name, by_position, parameter_names
from spcore.model.patching.overrides import Override
from spcore.model.replicas.randomness import first_ranks_host_draws, first_ranks_torch_draws, host_fingerprint
from spcore.model.split.state import Generation, Parallel
from spcore.model.wrappers import fsdp
from spcore.model.wrappers.placement import compute_device
from spcore.model.wrappers.survey import take_survey

_ONE_SEQUENCE_MODES = ("greedy_search", "sample")
_SPLIT_MODES = (*_ONE_SEQUENCE_MODES, "beam_search", "beam_sample")
_Method = Callable[..., Any]


def generation_overrides(parallel: Parallel, module: nn.Module) -> Iterator[Override]:
    if not isinstance(module, GenerationMixin):
        return
    handlers = {
        "generate": _generate,
        compat.ENCODE_IMAGES: _encode_images,
        compat.ENCODE_SOURCE: _encode_source,
        compat.ENCODE_SOURCE_IN_5_17: _encode_source,
        compat.PREPARE_CACHE: _prepare_cache,
        compat.LOGITS_PROCESSOR: _logits_processor,
        compat.STOPPING_CRITERIA: _stopping_criteria,
        compat.SPLIT_SEGMENTS: _split_segments,
    }
    for method, handler in handlers.items():
        if hasattr(type(module), method):  # otherwise `generate` says so, and training still works
            yield Override(module, method, _UnlessAlone(parallel, handler))


@dataclass(frozen=True)
class _UnlessAlone:
    parallel: Parallel
    handler: Callable[..., Any]

    def __call__(self, model: PreTrainedModel, original: _Method, /, *args: Any, **kwargs: Any) -> Any:
        if self.parallel.alone:
            return original(*args, **kwargs)
        with self.parallel.group.call_lock:
            return self.handler(self.parallel, model, original, *args, **kwargs)


def _generate(parallel: Parallel, model: PreTrainedModel, original: _Method, /, *args: Any, **kwargs: Any) -> Any:
    compat.check_can_generate(model)
    if kwargs.get("return_token_timestamps"):
        raise SpcoreError(
            "return_token_timestamps needs the weights of cross-attention, which a split model never builds. "
            "return_timestamps=True works. For each token's time, generate inside spcore.unsplit(model)."
        )
    peers, channel = parallel.peers, parallel.peers_channel
    arguments = by_name(parameter_names(type(model), "generate"), args, kwargs)
    device = compute_device(model, arguments.values())
    parallel.group.use_device(device)
    peers.use_device(device)
    host_fingerprints = _compare_arguments(parallel, model, arguments, device)

    streamer = arguments.get("streamer")
    if peers.size > 1 and peers.any_rank(streamer is not None):
        args, kwargs = by_position({**arguments, "streamer": _StreamTogether(streamer, channel)}, len(args))
    generation = Generation(device, has_own_loop=arguments.get("custom_generate") is not None)
    with (
        parallel.generating(generation),
        first_ranks_torch_draws(peers, device),
        first_ranks_host_draws(peers, host_fingerprints),
        channel.generating(),
    ):
        output = original(*args, **kwargs)
        _compare_texts(channel, output)
    return output


def _compare_arguments(
    parallel: Parallel, model: PreTrainedModel, arguments: dict[str, Any], device: torch.device
) -> list[int]:
    """Raises on all ranks if theirs differ. Returns each rank's `host_fingerprint`, which travels along."""
    facts = {}
    for name, value in {**arguments, "the model's generation_config": model.generation_config}.items():
        if isinstance(value, GenerationConfig):
            value = value.to_diff_dict()
        if value is not None and name != "streamer":
            facts[name] = describe(value, contents=parallel.options.check_inputs)
    facts["the device"] = device.type
    remedy = (
        "Call generate alike on every rank of the group. For different prompts on each, or on one rank alone, call "
        "it inside spcore.unsplit(model)."
    )
    by_rank = agree(
        parallel.peers,
        facts,
        what="arguments to generate",
        remedy=remedy,
        numbers=[host_fingerprint()],
        channel=parallel.peers_channel,
    )
    return [fingerprint for (fingerprint,) in by_rank]


def _compare_texts(channel: DecodingChannel, output: object) -> None:
    """Once at the end: comparing the ranks' inputs in each decoding step would make the host wait for the device."""
    if channel.group.size > 1:
        remedy = "Something drew random numbers or changed tokens on some ranks only. Make it act alike on all."
        facts = {"the text": describe(getattr(output, "sequences", output))}
        agree(channel.group, facts, what="results", remedy=remedy, channel=channel)


def _encode_images(
    parallel: Parallel, model: PreTrainedModel, original: _Method, /, model_kwargs: dict[str, Any]
) -> Any:
    """The stock method runs the vision tower outside the model's `forward`, and only for a batch with images.

    FSDP2 would have gathered none of the model's own weights, and groups without images would miss its collectives.
    """
    survey = take_survey(parallel.root, parallel.group)
    towers = parallel.tower_specs
    with fsdp.entered(survey.states, (model, model.base_model)):
        return parallel.gradients.skipped_towers.run(partial(original, model_kwargs), model_kwargs, towers, survey)


def _encode_source(parallel: Parallel, model: PreTrainedModel, original: _Method, /, *args: Any, **kwargs: Any) -> Any:
    """The stock method runs the encoder outside the model's `forward`, where FSDP2 has not gathered its weights."""
    with fsdp.entered(take_survey(parallel.root, parallel.group).states, (model, model.base_model)):
        return original(*args, **kwargs)


def _prepare_cache(parallel: Parallel, model: PreTrainedModel, original: _Method, /, *args: Any, **kwargs: Any) -> Any:
    """The stock method puts a cache into `model_kwargs`. Where that is the default kind, a split one replaces it."""
    arguments = by_name(parameter_names(type(model), compat.PREPARE_CACHE), args, kwargs)
    model_kwargs, mode = arguments["model_kwargs"], arguments["generation_mode"]
    caller_gave_one = any(model_kwargs.get(name) is not None for name in compat.CACHE_ARGUMENTS)
    result = original(*args, **kwargs)

    if parallel.generation is not None and not parallel.generation.has_own_loop:
        parallel.generation.ends_together = mode in _ONE_SEQUENCE_MODES
    if caller_gave_one or mode not in _SPLIT_MODES or arguments["generation_config"].is_assistant:
        return result
    for name in compat.CACHE_ARGUMENTS:
        stock_cache = model_kwargs.get(name)
        if type(stock_cache) is EncoderDecoderCache:
            stock_cache = stock_cache.self_attention_cache
        if type(stock_cache) is DynamicCache and not stock_cache.offloading:
            split_cache = new_cache(parallel, model)
            if split_cache is not None:
                model_kwargs[name] = split_cache
    return result


def _split_segments(parallel: Parallel, model: PreTrainedModel, original: _Method, /, *args: Any, **kwargs: Any) -> Any:
    """The stock method copies each row's keys into a new cache, where one rank's share would pass for them all."""
    output = by_name(parameter_names(type(model), compat.SPLIT_SEGMENTS), args, kwargs).get("seek_outputs")
    if isinstance(output, ModelOutput):
        for name in compat.CACHE_ARGUMENTS:
            if isinstance(output.get(name), SplitCache):
                OrderedDict.__delitem__(output, name)
    return original(*args, **kwargs)


def _logits_processor(
    parallel: Parallel, model: PreTrainedModel, original: _Method, /, *args: Any, **kwargs: Any
) -> Any:
    def first_ranks_scores(input_ids: Tensor, scores: Tensor) -> Tensor:
        # Replicated code may round differently on each rank, and one flipped token would part them for good.
        return parallel.peers_channel.broadcast_(scores.contiguous())

    processors = original(*args, **kwargs)
    if parallel.peers.size == 1:
        return processors
    return type(processors)([*processors, first_ranks_scores])


def _stopping_criteria(
    parallel: Parallel, model: PreTrainedModel, original: _Method, /, *args: Any, **kwargs: Any
) -> StoppingCriteriaList:
    return _StopTogether(original(*args, **kwargs), parallel.peers_channel)


class _StreamTogether:
    """Given to all ranks if any has a streamer, so that what transformers or that streamer rejects fails on all."""

    def __init__(self, streamer: BaseStreamer | None, channel: DecodingChannel) -> None:
        self.streamer = streamer
        self.channel = channel

    def put(self, tokens: Tensor) -> None:
        try:
            if self.streamer is not None:
                self.streamer.put(tokens)
        except Exception:
            self.channel.all_gather(torch.tensor([True]))
            raise
        has_failed = self.channel.all_gather(torch.tensor([False]))
        if has_failed.any():
            rank = int(has_failed.int().argmax())
            raise SpcoreError(f"The streamer of rank {rank} failed. See that rank's own error.")

    def end(self) -> None:
        if self.streamer is not None:
            self.streamer.end()


class _StopTogether(StoppingCriteriaList):
    """A row ends when any rank says so: a clock, or a flag set by the user's program, differs between ranks."""

    def __init__(self, criteria: StoppingCriteriaList, channel: DecodingChannel) -> None:
        super().__init__(criteria)
        self.channel = channel

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.channel.all_gather(super().__call__(*args, **kwargs)).any(0)
