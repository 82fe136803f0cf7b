"""The description of an attention layer."""

from __future__ import annotations

import math
from dataclasses import KW_ONLY, dataclass
from typing import Literal, get_args

import torch

from spcore.errors import SpcoreError

Masking = Literal["none", "causal", "local", "symmetric", "asymmetric"]
Positions = Literal["none", "rotate_half", "rotate_every_other", "alibi"]
_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@dataclass(frozen=True)
class AttentionConfig:
    """What `distributed_attention` computes, and what `spcore_kernel` is asked about.

    kv_heads, value_size, scale, output_dtype, rotary_size: 0 or None stands for the default, which is filled in:
        `heads`, `head_size`, `head_size ** -0.5`, `dtype` and `head_size`.
    max_sequences: a bound on the number of sequences in a ragged batch.
    masking: "local" is causal with a `window` of that many keys, the query's own included. "symmetric" takes a mask
        over tokens, which hides them as queries and as keys, and "asymmetric" any mask over (query, key).
    positions: rotary kinds turn the first `rotary_size` channels, at frequencies that come from `rotary_theta` or,
        with `trained_frequencies`, from the caller. "alibi" adds `-slope * distance` to the scores.
    softcap: scaled scores become `softcap * tanh(score / softcap)`, before any bias.
    sinks: each head has a logit that joins the softmax's denominator.
    bias: a model adds a term of its own to the scores.
    top_k: each query attends to at most this many keys, given by index.
    indexer: not attention, but the step that picks each query's `top_k` keys. All `heads` score one set of keys.
    implementation: the `attn_implementation` that the model was loaded with. A backend may prefer that kernel.
    """

    heads: int
    head_size: int
    _: KW_ONLY
    kv_heads: int = 0
    value_size: int = 0
    scale: float | None = None
    dtype: torch.dtype = torch.float32
    output_dtype: torch.dtype | None = None
    max_sequences: int | None = None
    masking: Masking = "causal"
    window: int | None = None
    positions: Positions = "none"
    rotary_theta: float = 10000.0
    rotary_size: int = 0
    trained_frequencies: bool = False
    softcap: float | None = None
    sinks: bool = False
    bias: bool = False
    top_k: int | None = None
    indexer: bool = False
    implementation: str = ""

    def __post_init__(self) -> None:
        defaults = {"kv_heads": self.heads, "value_size": self.head_size, "rotary_size": self.head_size}
        for name, default in {**defaults, "output_dtype": self.dtype}.items():
            object.__setattr__(self, name, getattr(self, name) or default)
        for name in ("heads", "head_size", *defaults, "max_sequences", "window", "top_k"):
            value = getattr(self, name)
            optional = value is None and name in ("max_sequences", "window", "top_k")
            _require(
                optional or (type(value) is int and value > 0), f"{name} must be a positive integer, not {value!r}"
            )
        if self.scale is None:
            object.__setattr__(self, "scale", self.head_size**-0.5)
        for name in ("scale", "rotary_theta", "softcap"):
            value = getattr(self, name)
            valid = isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < math.inf
            optional = value is None and name == "softcap"
            _require(optional or valid, f"{name} must be a positive, finite number, not {value!r}")
        for name in ("trained_frequencies", "sinks", "bias", "indexer"):
            kind = type(getattr(self, name))
            _require(kind is bool, f"{name} must be True or False, not a {kind.__name__}")
        for name, choices in (
            ("masking", get_args(Masking)),
            ("positions", get_args(Positions)),
            ("dtype", _DTYPES),
            ("output_dtype", _DTYPES),
        ):
            _require(getattr(self, name) in choices, f"{name} must be one of {choices}, not {getattr(self, name)!r}")
        _require(
            self.heads % self.kv_heads == 0, f"heads ({self.heads}) must be a multiple of kv_heads ({self.kv_heads})"
        )
        _require(
            (self.masking == "local") == (self.window is not None), 'give a window if and only if masking is "local"'
        )
        _require(
            not self.indexer or (self.top_k is not None and self.kv_heads == 1), "an indexer needs top_k and kv_heads=1"
        )
        if self.positions in ("rotate_half", "rotate_every_other"):
            fits = self.rotary_size % 2 == 0 and self.rotary_size <= self.head_size
            _require(fits, f"rotary_size ({self.rotary_size}) must be even and at most head_size ({self.head_size})")
        else:
            unused = not self.trained_frequencies and self.rotary_size == self.head_size
            _require(unused, "rotary_size and trained_frequencies need a rotary kind of positions")

    @property
    def needs(self) -> frozenset[str]:
        """What a kernel must do beyond plain tiles. A backend declines unless it knows every member.

        "softcap"; "bias": add `Work.bias`; "allow": obey `Work.allow`; "sparse": attend to `Work.indices`;
        "indexer": have a `top_keys` method in place of `forward` and `backward`.
        Rotary positions, sinks and the output dtype are the engine's business.
        """
        needs = {
            "softcap": self.softcap is not None,
            "bias": self.bias or self.positions == "alibi",
            "allow": self.masking in ("symmetric", "asymmetric"),
            "sparse": self.top_k is not None and not self.indexer,
            "indexer": self.indexer,
        }
        return frozenset(name for name, needed in needs.items() if needed)


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise SpcoreError(f"Invalid AttentionConfig: {problem}.")
