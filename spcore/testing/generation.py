"""Checks split generation against the stock model's, step by step."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from spcore.api.parallelize import parallelize
from spcore.compat import transformers as compat
from spcore.errors import SpcoreError
from spcore.model.generation.split_cache import SplitCache
from spcore.testing.comparison import TOLERANCE, batch_on, relative_error
from spcore.testing.examples import example_batch, example_model
from spcore.testing.families import group_sizes
from spcore.testing.launch import run_ranks

_SECOND_TURN = 19


def generate_step(model: Any, batch: Mapping[str, Any], new_tokens: int) -> tuple[Tensor, Tensor]:
    """Greedy decoding of exactly `new_tokens`: the new tokens `[B, new]`, and the logits `[B, new, vocabulary]`."""
    output = _generate(model, batch, new_tokens)
    return output.sequences[:, -new_tokens:], torch.stack(output.logits, dim=1)


def check_generation(
    model: str | nn.Module,
    batch: Mapping[str, Any] | None = None,
    *,
    ranks: int | Iterable[int] = (2, 3),
    new_tokens: int = 6,
    device: str = "cpu",
    **options: Any,
) -> None:
    """Raise `AssertionError` unless `generate` gives the stock tokens and logits from a cache that is really split.

    It tries the batch (by default the example's), left-padded text, a second turn on that text's cache, and beams.
    `device` and `options` are as for `check_family`.
    """
    sizes = group_sizes(ranks)
    stock: Any = (example_model(model) if isinstance(model, str) else copy.deepcopy(model)).eval()
    batch = example_batch(stock) if batch is None else batch
    expected = _conversations(stock, batch, new_tokens, "cpu")
    for size in sizes:
        run_ranks(_check_on_rank, size, stock, batch, new_tokens, expected, options, device, device=device)


def _generate(model: Any, batch: Mapping[str, Any], new_tokens: int, **settings: Any) -> Any:
    if new_tokens < 1:
        raise SpcoreError(f"With new_tokens={new_tokens}, nothing would be checked. Generate at least one token.")
    inputs = {name: value for name, value in batch.items() if name != "labels"}
    lengths = {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens, "use_cache": True}
    return model.generate(
        **inputs, **lengths, **settings, do_sample=False, return_dict_in_generate=True, output_logits=True
    )


def _cache(output: Any) -> tuple[str, Any]:
    return next((name, output[name]) for name in compat.CACHE_ARGUMENTS if name in output)


def _conversations(model: Any, batch: Mapping[str, Any], new_tokens: int, device: str) -> dict[str, Any]:
    high = max(model.config.get_text_config().vocab_size // 2, 4)
    tokens = torch.randint(3, high, (2, 21 + _SECOND_TURN), generator=torch.Generator().manual_seed(1))
    prompt, reply = tokens.to(device).split([21, _SECOND_TURN], dim=1)
    mask = torch.ones_like(prompt)
    mask[0, :12] = 0
    text = {"input_ids": prompt, "attention_mask": mask}
    outputs = {"plain": _generate(model, batch, new_tokens), "beams": _generate(model, text, new_tokens, num_beams=2)}
    outputs["left-padded"] = first = _generate(model, text, new_tokens)
    longer = torch.cat([first.sequences, reply], dim=1)
    mask = torch.cat([mask, torch.ones_like(longer[:, mask.shape[1] :])], dim=1)
    name, cache = _cache(first)
    outputs["second turn"] = _generate(model, {"input_ids": longer, "attention_mask": mask, name: cache}, new_tokens)
    return outputs


def _check_on_rank(
    model: nn.Module,
    batch: Mapping[str, Any],
    new_tokens: int,
    expected: Mapping[str, Any],
    options: dict[str, Any],
    device: str,
) -> None:
    ranks = dist.get_world_size()
    model = parallelize(copy.deepcopy(model).to(device), **options)
    for case, output in _conversations(model, batch_on(device, batch), new_tokens, device).items():
        for step, (actual, stock) in enumerate(zip(output.logits, expected[case].logits, strict=True)):
            error = relative_error(actual, stock)
            assert error < TOLERANCE, f"{case}, {ranks} ranks: the logits of step {step} are off by {error:.2g}"
        tokens = output.sequences.cpu()
        assert torch.equal(tokens, expected[case].sequences), f"{case}, {ranks} ranks: the tokens differ"
        _, cache = _cache(output)
        assert isinstance(cache, SplitCache), f"{case}: generate ran unsplit, with a {type(cache).__name__}"
        for layer in cache.layers:
            share = -(-min(layer.length, layer.window or layer.length) // ranks)
            assert all(store.live.shape[2] <= share for store in layer.stores.values()), (
                f"{case}: the cache is not split"
            )
