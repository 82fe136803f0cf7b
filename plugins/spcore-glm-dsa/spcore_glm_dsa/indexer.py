"""Runs the indexer's own `forward` on a shard, without the scores of every pair of tokens.

The stock code makes queries, keys and weights for the heads, which differ from model to model, and then scores them in
one and the same way. It hands its keys to the cache, and gets `Scores` back, which only note what is done to them. When
it asks for the best of them, they are computed in tiles, over all ranks' keys.
"""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import spcore
from spcore_glm_dsa.fetching import Fetching
from spcore_glm_dsa.stock import refuse_new_code, stock_class
from spcore_glm_dsa.visiting import Visiting


class Operands(NamedTuple):
    """Of `sum over heads of weights * relu(q . key)`: `q [n, H, D]`, `weights [n, H]` and `keys [m, D]`."""

    q: Tensor
    weights: Tensor
    keys: Tensor


class Scores:
    """Takes the place of the keys `[1, m, D]`, and of each result on the way from them to the scores.

    It follows `weights @ relu(q @ keys)`, or a plain sum over the heads, with positive factors anywhere, which
    keep the order. All else is refused.
    """

    def __init__(self, keys: Tensor) -> None:
        self._keys = keys
        self._q: Tensor | None = None
        self._is_rectified = False
        self._weights: Tensor | None = None

    def operands(self) -> Operands:
        if self._q is None or self._weights is None:
            _refuse("a score that is not a weighted sum over heads")
        # Stock has widened the queries for its product. A backend's kernel takes them as narrow as they were.
        return Operands(self._q[0].to(self._keys.dtype), self._weights[0, :, 0], self._keys[0])

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Scores:
        scores = args[-1]
        if not isinstance(scores, Scores) or scores._weights is not None:
            _refuse(function.__name__)
        if function is torch.matmul and scores._q is None:
            scores._q = args[0]  # [1, n, H, D]
        elif function is F.relu and scores._q is not None:
            scores._is_rectified = True
        elif function is torch.matmul and scores._is_rectified:
            scores._weights = args[0]  # [1, n, 1, H]
        else:
            _refuse(function.__name__)
        return scores

    def relu(self) -> Scores:
        return self.__torch_function__(F.relu, (), (self,))

    def sum(self, dim: int) -> Scores:
        if self._q is None or dim != -2:
            _refuse("a sum that is not over the heads")
        ones = self._q.new_ones(self._q.shape[:3]).unsqueeze(-2)
        return self.__torch_function__(torch.matmul, (), (ones, self))

    def __mul__(self, factor: object) -> Scores:
        if not isinstance(factor, float) or factor <= 0:
            _refuse("a factor that may change their order")
        return self

    __truediv__ = __mul__

    def _unchanged(self, *args: Any) -> Scores:
        return self

    float = transpose = unsqueeze = squeeze = _unchanged

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        _refuse(name)

    # transformers 5.17 applies the layer's mask and picks the best inline, with these three.

    masked_fill = _unchanged

    @property
    def shape(self) -> tuple[int]:
        """The last size alone: the length of a batch row."""
        return spcore.current_shard().forward.shape[1:]

    def topk(self, k: int, dim: int) -> SimpleNamespace:
        return SimpleNamespace(indices=_best_tokens(self, k))


def _refuse(what: str) -> NoReturn:
    refuse_new_code(f"The indexer computes its scores with {what}")


class _Cache:
    """What the indexer takes for its cache. It is asked for all keys so far, by one name in each version."""

    def update_compressed_states(self, keys: Tensor, *args: Any, **kwargs: Any) -> Scores:
        return Scores(keys)

    update_indexer = update_compressed_states

    def get_compression_tail(self, layer_idx: int) -> None:
        """`pooled` keeps the unfinished groups itself."""


@torch.no_grad()
def forward(original: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
    """The token numbers of each query's keys, `[1, n, top_k]`.

    It does not call `original`, so the core refuses a `forward` that is not transformers' own, and may mix tokens.
    """
    kwargs["cache" if "cache" in kwargs else "past_key_values"] = _Cache()
    # Scores are overwritten, and a recomputation finds the tables already made.
    with spcore.current_shard().hidden_from_checkpoint():
        return stock_class(module).forward(module, *args, **kwargs)


def keep_keys(original: Callable[..., Any], keys: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """In place of `prepare_indexer_keys`, which closes the gaps that padding leaves. The shard's mask skips them."""
    return keys


def select_tokens(
    original: Callable[..., Any], scores: Scores, attention_mask: object, budget: int, **kwargs: Any
) -> Tensor:
    """In place of `select_indexer_tokens`."""
    return _best_tokens(scores, budget)


def _best_tokens(scores: Scores, k: int) -> Tensor:
    q, weights, keys = scores.operands()
    shard = spcore.current_shard()
    visiting = Visiting.after_adding(shard, "indexer keys", keys)
    if visiting is not None:
        return visiting.select(q, weights, k)[None]
    return Fetching.of(shard, q.device).select(shard, q, weights, keys, k)[None]
