"""Per-token values from the logits, with no tensor of length times vocabulary."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from spcore.distributed.agreement import describe
from spcore.errors import SpcoreError
from spcore.kit.lazy import assemble
from spcore.model.loss.head import head_name, is_encoder_decoder
from spcore.model.loss.shared import ByTarget
from spcore.model.split.state import Reduce, parallel_of


@contextmanager
def reduce_logits(model: nn.Module, function: Reduce, *, targets: Tensor | None = None) -> Iterator[None]:
    """Inside, a causal LM returns `function`'s values, as `[B, S, ...]`, in the place of its logits.

    `function(logits [n, vocabulary], tokens [n])` gives `[n, ...]` for one chunk of tokens. Token `s` of
    batch row `b` has the number `b * S + s`. The function may run again in the backward pass.

    If it uses the numbers only to look up an integer for each token, pass those integers as `targets`. With
    `share_prefixes`, it then gets only one of the tokens that have the same logits and the same target.
    """
    parallel = parallel_of(model)
    if not any(head_name(module) for module in parallel.root.modules()):
        raise SpcoreError(f"{type(model).__name__} has no LM head. Use the model's causal LM class.")
    with parallel.reducing_logits(function if targets is None else ByTarget(function, targets)):
        yield


def token_logprobs(model: nn.Module, *, temperature: float = 1.0, **batch: Any) -> Tensor:
    """`[B, S - 1]`, differentiable: the log-probability of each next token of `input_ids`.

    An encoder-decoder's tokens are its `decoder_input_ids`. With `inputs_embeds`, they are taken from `labels`, and a
    negative label gives 0. Pass the outermost wrapper (DDP, a DeepSpeed engine), since it is `model` that gets called.
    """
    labels = batch.pop("labels", None)
    tokens = _tokens_to_score(parallel_of(model).root, batch, labels)
    if not isinstance(tokens, Tensor) or tokens.ndim != 2 or tokens.is_floating_point() or not tokens.numel():
        raise SpcoreError(
            f"The tokens to score are {describe(tokens, contents=False)}. Pass integers as [rows, length]."
        )
    if not temperature > 0:
        raise SpcoreError(f"temperature must be positive, not {temperature}.")
    keep = batch.get("logits_to_keep")
    if isinstance(keep, Tensor) or keep:
        raise SpcoreError("token_logprobs scores every position. Leave logits_to_keep out, and slice the result.")
    targets = F.pad(tokens[:, 1:], (0, 1)).flatten().long()
    largest = int(targets.max())

    def logprobs_of_targets(logits: Tensor, numbers: Tensor) -> Tensor:
        if largest >= logits.shape[-1]:
            raise SpcoreError(
                f"Token {largest} is outside the head's vocabulary of {logits.shape[-1]}. Check the batch."
            )
        wanted = targets.to(logits.device)[numbers % len(targets)]  # surplus positions are refused below
        scaled = logits.to(torch.promote_types(logits.dtype, torch.float32)) / temperature
        return -F.cross_entropy(scaled, wanted.clamp_min(-1), ignore_index=-1, reduction="none")

    # The caller gets none of the other outputs, such as image features.
    reducing = reduce_logits(model, logprobs_of_targets, targets=targets)
    with reducing, parallel_of(model).with_options(gather_outputs=False):
        output = model(**batch)
    # In a tuple, scalar losses may come first.
    values = output["logits"] if isinstance(output, Mapping) else next(item for item in output if item.ndim > 0)
    if values.shape != tokens.shape:
        raise SpcoreError(
            f"The model gives logits at {list(values.shape)} positions for {list(tokens.shape)} tokens, as when prompt "
            "tuning adds some. Use spcore.reduce_logits, with targets that allow for them."
        )
    return assemble(values)[:, :-1]


def _tokens_to_score(root: nn.Module, batch: Mapping[str, Any], labels: object) -> object:
    outermost = next((module for module in root.modules() if isinstance(module, PreTrainedModel)), root)
    if is_encoder_decoder(outermost):
        tokens = batch.get("decoder_input_ids")
        remedy = "Pass an encoder-decoder decoder_input_ids: the start token, and then the target."
    else:
        tokens = labels if batch.get("input_ids") is None else batch["input_ids"]
        remedy = "Pass input_ids, or labels beside inputs_embeds."
    if tokens is None:
        raise SpcoreError(f"token_logprobs needs the tokens to score. {remedy}")
    return tokens
