"""The description of an attention layer."""

from __future__ import annotations

import math
from dataclasses import KW_ONLY, dataclass
from typing import Literal, get_args

import torch

from spcore.errors import SpcoreError

Masking = Literal["none", "causal", "local", "symmetric", "asymmetric"]
Positions = Literal["none", "rotate_half", "rotate_every_other", "alibi"]
LearnedBiasKind = Literal["none", "by_distance", "by_index"]
ROTARY_POSITIONS = ("rotate_half", "rotate_every_other")
_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@dataclass(frozen=True)
class AttentionConfig:
    """A kind of attention layer: what `distributed_attention` computes, and what `spcore_kernel` is asked about.

    It is immutable and hashable. All fields after `head_size` are keyword-only, and defaults that depend on other
    fields are filled in. An invalid value or combination raises `SpcoreError`.

    Attributes:
        heads: The number of query heads.
        head_size: The number of channels in a query or key head.
        kv_heads: The number of key and value heads, which must divide `heads`. 0 stands for `heads`.
        value_size: The number of channels in a value head. 0 stands for `head_size`.
        scale: The factor on the product of a query and a key. None stands for `head_size ** -0.5`.
        dtype: That of the queries, keys and values: float16, bfloat16, float32 or float64.
        output_dtype: That of the result. None stands for `dtype`.
        max_sequences: A bound on the number of sequences in a ragged batch, or None.
        masking: Which keys of its own sequence a query sees. "none": all. "causal": those up to its own. "local": the
            last `window` of those. "symmetric": those that a mask over tokens shows, which hides a token both as a
            query and as a key. "asymmetric": those that any mask over (query, key) shows.
        window: For "local" masking only: the number of keys that a query sees, its own included.
        positions: How positions enter. "none": not at all. "rotate_half": rotary, pairing channel `i` with
            `i + rotary_size / 2`. "rotate_every_other": rotary, pairing neighbouring channels. "alibi":
            `-slope * distance` is added to the scores.
        rotary_theta: The base of the rotary frequencies.
        rotary_size: How many channels are rotated, from the first. It must be even. 0 stands for `head_size`.
        trained_frequencies: Whether the caller passes the rotary frequencies, in place of those from `rotary_theta`.
        softcap: If given, scaled scores become `softcap * tanh(score / softcap)`, before any bias.
        sinks: Whether each head has a logit that joins the softmax's denominator.
        bias: Whether the model adds a term of its own to the scores. Not for `distributed_attention`.
        top_k: If given, each query attends to at most this many keys, given by index. Not for `distributed_attention`.
        indexer: Whether this is not attention, but the step that picks each query's `top_k` keys. All `heads` score
            one set of keys, so `kv_heads` must be 1.
        implementation: The `attn_implementation` that the model was loaded with. A backend may prefer that kernel.
        dropout: The probability with which an attention weight is dropped. The draws follow torch's CPU generator.
        learned_bias: How the model looks up a term of the scores in a table that takes a gradient. "none": it has no
            such table. "by_distance" and "by_index": see `Mask.with_learned_bias`. Not for `distributed_attention`.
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
    dropout: float = 0.0
    learned_bias: LearnedBiasKind = "none"

    def __post_init__(self) -> None:
        self._fill_in("kv_heads", self.kv_heads or self.heads)
        self._fill_in("value_size", self.value_size or self.head_size)
        self._fill_in("rotary_size", self.rotary_size or self.head_size)
        self._fill_in("output_dtype", self.output_dtype or self.dtype)
        self._check_sizes()
        if self.scale is None:
            self._fill_in("scale", self.head_size**-0.5)
        self._check_other_fields()
        self._check_combinations()

    @property
    def needs(self) -> frozenset[str]:
        """What a kernel must do beyond plain tiles. A backend declines unless it knows every member.

        - "softcap": apply `Work.softcap`.
        - "bias": add `Work.bias`.
        - "learned_bias": add `Work.learned_bias`, and give its table the gradient.
        - "allow": obey `Work.allow`.
        - "dropout": apply `Work.dropout`.
        - "sparse": attend to `Work.indices`.
        - "indexer": have a `top_keys` method in place of `forward` and `backward`.

        Rotary positions, sinks and the output dtype are the engine's business.
        """
        needs = {
            "softcap": self.softcap is not None,
            "bias": self.bias or self.positions == "alibi",
            "learned_bias": self.learned_bias != "none",
            "allow": self.masking in ("symmetric", "asymmetric"),
            "dropout": self.dropout > 0,
            "sparse": self.top_k is not None and not self.indexer,
            "indexer": self.indexer,
        }
        return frozenset(name for name, needed in needs.items() if needed)

    def _fill_in(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)  # the class is frozen

    def _check_sizes(self) -> None:
        optional = ("max_sequences", "window", "top_k")
        for name in ("heads", "head_size", "kv_heads", "value_size", "rotary_size", *optional):
            value = getattr(self, name)
            if value is None and name in optional:
                continue
            if type(value) is not int or value <= 0:
                raise _invalid(f"{name} must be a positive integer, not {value!r}")

    def _check_other_fields(self) -> None:
        for name in ("scale", "rotary_theta", "softcap"):
            value = getattr(self, name)
            if value is None and name == "softcap":
                continue
            is_number = isinstance(value, int | float) and not isinstance(value, bool)
            if not is_number or not 0 < value < math.inf:
                raise _invalid(f"{name} must be a positive, finite number, not {value!r}")
        if isinstance(self.dropout, bool) or not isinstance(self.dropout, int | float) or not 0 <= self.dropout <= 1:
            raise _invalid(f"dropout must be a number from 0 to 1, not {self.dropout!r}")
        for name in ("trained_frequencies", "sinks", "bias", "indexer"):
            kind = type(getattr(self, name))
            if kind is not bool:
                raise _invalid(f"{name} must be True or False, not a {kind.__name__}")
        for name, choices in (
            ("masking", get_args(Masking)),
            ("positions", get_args(Positions)),
            ("learned_bias", get_args(LearnedBiasKind)),
            ("dtype", _DTYPES),
            ("output_dtype", _DTYPES),
        ):
            value = getattr(self, name)
            if value not in choices:
                raise _invalid(f"{name} must be one of {choices}, not {value!r}")

    def _check_combinations(self) -> None:
        if self.heads % self.kv_heads != 0:
            raise _invalid(f"heads ({self.heads}) must be a multiple of kv_heads ({self.kv_heads})")
        if (self.masking == "local") != (self.window is not None):
            raise _invalid('give a window if and only if masking is "local"')
        if self.indexer and (self.top_k is None or self.kv_heads != 1):
            raise _invalid("an indexer needs top_k and kv_heads=1")
        if self.learned_bias != "none" and self.top_k is not None:
            raise _invalid("a learned bias cannot be combined with top_k")
        if self.positions in ROTARY_POSITIONS:
            if self.rotary_size % 2 != 0 or self.rotary_size > self.head_size:
                raise _invalid(
                    f"rotary_size ({self.rotary_size}) must be even and at most head_size ({self.head_size})"
                )
        elif self.trained_frequencies or self.rotary_size != self.head_size:
            raise _invalid("rotary_size and trained_frequencies need a rotary kind of positions")


def _invalid(problem: str) -> SpcoreError:
    return SpcoreError(f"Invalid AttentionConfig: {problem}.")
