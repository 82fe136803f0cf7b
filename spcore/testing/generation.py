"""Checks split generation against the stock model's, step by step."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel
from transformers.utils import ModelOutput

from spcore.api.parallelize import parallelize
from spcore.compat import transformers as compat
from spcore.errors import SpcoreError
from spcore.model.generation.split_cache import SplitCache
from spcore.model.patching.arguments import parameter_names
from spcore.testing.comparison import TOLERANCE, batch_on, relative_error
from spcore.testing.examples import example_batch, random_text
from spcore.testing.families import group_sizes, stock_model
from spcore.testing.launch import run_ranks

_PROMPT_LENGTH = 21
_LEFT_PADDING = 12
_REPLY_LENGTH = 19  # what the second turn adds
_PLAIN = "plain"
_LEFT_PADDED = "left-padded"
_BEAMS = "beams"
_SECOND_TURN = "second turn"


def check_generation(
    model: str | nn.Module,
    batch: Mapping[str, Any] | None = None,
    *,
    ranks: int | Iterable[int] = (2, 3),
    new_tokens: int = 6,
    device: str = "cpu",
    **options: Any,
) -> None:
    """Assert that `generate` gives the stock tokens and logits, from a cache that is really split.

    It starts local ranks, and tries four cases: the batch, beam search, left-padded text, and a second turn on that
    text's cache. Some stock recurrent layers lose their state in a second turn, mix up that of beams or batch rows, or
    raise. So a case also passes if it equals the stock model's generation without a cache.
    An encoder-decoder's encoder gets the batch in every case, and its second turn continues the decoder's text.

    Args:
        model: A model type that has an example, or a model on the CPU. The model is not changed.
        batch: The prompt's keyword arguments, on the CPU. By default, the example's. Labels are left out.
        ranks: One group size, or several.
        new_tokens: How many tokens each case generates, without sampling.
        device: The type of device that the ranks compute on. The stock results are computed on the CPU, so the
            device's float32 must not be a reduced one, such as TF32.
        **options: Passed to `spcore.parallelize`.

    Raises:
        AssertionError: The tokens or a step's logits differ, or a rank holds more than its share of the cache.
        SpcoreError: The call would check nothing, as with `new_tokens=0`.
    """
    sizes = group_sizes(ranks)
    stock = stock_model(model).eval()
    if batch is None:
        batch = example_batch(stock)
    prompts = _first_turns(stock, batch)
    expected = {case: _generate(stock, prompts[case], new_tokens) for case in prompts if case != _BEAMS}
    # Where the stock model raises, its generation without a cache is the only reference.
    with suppress(Exception):
        expected[_BEAMS] = _generate(stock, prompts[_BEAMS], new_tokens)
    with suppress(Exception):
        expected[_SECOND_TURN] = _continue(stock, prompts, expected, new_tokens)
    for size in sizes:
        run_ranks(_check_on_rank, size, stock, prompts, new_tokens, expected, options, device, device=device)


def generate_step(model: PreTrainedModel, batch: Mapping[str, Any], new_tokens: int) -> tuple[Tensor, Tensor]:
    """Greedy decoding of exactly `new_tokens`: the new tokens `[B, new]`, and the logits `[B, new, vocabulary]`."""
    output = _generate(model, batch, new_tokens)
    return output.sequences[:, -new_tokens:], torch.stack(output.logits, dim=1)


def _generate(
    model: PreTrainedModel, batch: Mapping[str, Any], new_tokens: int, *, use_cache: bool = True
) -> ModelOutput:
    if new_tokens < 1:
        raise SpcoreError(f"With new_tokens={new_tokens}, nothing would be checked. Generate at least one token.")
    inputs = {name: value for name, value in batch.items() if name != "labels"}
    return model.generate(
        **inputs,
        min_new_tokens=new_tokens,
        max_new_tokens=new_tokens,
        use_cache=use_cache,
        do_sample=False,
        return_dict_in_generate=True,
        output_logits=True,
    )


def _cache_of(output: ModelOutput) -> Cache:
    return next(output[name] for name in compat.CACHE_ARGUMENTS if name in output)


def _cache_argument(model: PreTrainedModel, output: ModelOutput) -> str:
    """The name under which `generate` takes back the cache in its `output`. Some models have one of their own."""
    parameters = parameter_names(type(model))
    known = [name for name in compat.CACHE_ARGUMENTS if name in parameters]
    known += [name for name in compat.CACHE_ARGUMENTS if name in output]
    return known[0]


def _prompt_and_reply(model: PreTrainedModel) -> tuple[Tensor, ...]:
    tokens = random_text(model.config, 2, _PROMPT_LENGTH + _REPLY_LENGTH)
    return tokens.split([_PROMPT_LENGTH, _REPLY_LENGTH], dim=1)


def _left_padded(tokens: Tensor) -> dict[str, Any]:
    mask = torch.ones_like(tokens)
    mask[0, :_LEFT_PADDING] = 0
    return {"input_ids": tokens, "attention_mask": mask}


def _first_turns(model: PreTrainedModel, batch: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    """Each case's arguments to `generate`."""
    if model.config.is_encoder_decoder:
        return {_PLAIN: batch, _BEAMS: {**batch, "num_beams": 2}}
    prompt, _ = _prompt_and_reply(model)
    return {_PLAIN: batch, _BEAMS: {**_left_padded(prompt), "num_beams": 2}, _LEFT_PADDED: _left_padded(prompt)}


def _continued_case(model: PreTrainedModel) -> str:
    return _PLAIN if model.config.is_encoder_decoder else _LEFT_PADDED


def _second_turn(
    model: PreTrainedModel, prompts: Mapping[str, Mapping[str, Any]], outputs: Mapping[str, ModelOutput]
) -> dict[str, Any]:
    """Its arguments, on the CPU."""
    text = outputs[_continued_case(model)].sequences.cpu()
    if model.config.is_encoder_decoder:
        reply = random_text(model.config, len(text), _REPLY_LENGTH)
        return {**prompts[_PLAIN], "decoder_input_ids": torch.cat([text, reply], dim=1)}
    _, reply = _prompt_and_reply(model)
    return _left_padded(torch.cat([text, reply], dim=1))


def _continue(
    model: PreTrainedModel,
    prompts: Mapping[str, Mapping[str, Any]],
    outputs: Mapping[str, ModelOutput],
    new_tokens: int,
) -> ModelOutput:
    """The second turn, which extends the first one's cache."""
    first_turn = outputs[_continued_case(model)]
    conversation = batch_on(first_turn.sequences.device, _second_turn(model, prompts, outputs))
    name = _cache_argument(model, first_turn)
    conversation[name] = _cache_of(first_turn)
    if name not in compat.CACHES_OF_UNKNOWN_LENGTH:
        return _generate(model, conversation, new_tokens)
    cached, conversation["input_ids"] = conversation["input_ids"].tensor_split([first_turn.sequences.shape[1] - 1], 1)
    output = _generate(model, conversation, new_tokens)
    output["sequences"] = torch.cat([cached, output.sequences], dim=1)
    return output


def _check_on_rank(
    stock: nn.Module,
    prompts: Mapping[str, Mapping[str, Any]],
    new_tokens: int,
    expected: Mapping[str, ModelOutput],
    options: dict[str, Any],
    device: str,
) -> None:
    model = parallelize(copy.deepcopy(stock).to(device), **options)
    outputs = {case: _generate(model, batch_on(device, prompt), new_tokens) for case, prompt in prompts.items()}
    outputs[_SECOND_TURN] = _continue(model, prompts, outputs, new_tokens)
    prompts = {**prompts, _SECOND_TURN: _second_turn(stock, prompts, outputs)}
    for case, output in outputs.items():
        difference = _difference(output, expected[case]) if case in expected else "stock has no result"
        if difference is not None:
            difference = _difference(output, _generate(stock, prompts[case], new_tokens, use_cache=False))
        assert difference is None, f"{case}, {dist.get_world_size()} ranks: {difference}"
        _assert_cache_is_split(case, _cache_of(output))


def _difference(output: ModelOutput, expected: ModelOutput) -> str | None:
    for step, (logits, stock_logits) in enumerate(zip(output.logits, expected.logits, strict=True)):
        error = relative_error(logits, stock_logits)
        if not error < TOLERANCE:
            return f"the logits of step {step} are off by {error:.2g}"
    return None if torch.equal(output.sequences.cpu(), expected.sequences) else "the tokens differ"


def _assert_cache_is_split(case: str, cache: Cache) -> None:
    assert isinstance(cache, SplitCache), f"{case}: generate ran unsplit, with a {type(cache).__name__}"
    for layer in cache.layers:
        cached_tokens = min(layer.length, layer.window) if layer.window else layer.length
        share = math.ceil(cached_tokens / dist.get_world_size())
        for store in layer.stores.values():
            assert store.live.shape[2] <= share, f"{case}: the cache is not split"
