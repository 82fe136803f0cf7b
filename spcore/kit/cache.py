"""What a token mixer with an exchange of its own keeps between the calls of a generation."""

from __future__ import annotations

from collections.abc import Callable, Hashable

import numpy as np
import torch
from torch import Tensor

from spcore.attention.cache.decoding import Turn, merge_outputs, pack_result
from spcore.attention.cache.store import Store
from spcore.attention.kernels.dropout import answering_rank
from spcore.errors import SpcoreError


class LayerCache:
    """One layer's part of a split cache, during one call: `Shard.cache`.

    It holds two kinds of things. `state` has small tensors that every rank keeps whole. `append` stores an entry for
    each token, and these are sharded over the ranks and never move: queries reach them through `visit` and `attend`.

    With tokens cached already (`Forward.past`) and only a few new ones, every rank runs all of those, and the shard's
    layout has one rank. The methods here always work over the model's whole group. They take no gradient.
    """

    def __init__(self, turn: Turn, stores: dict[Hashable, Store], state: dict[str, Tensor]) -> None:
        self._turn = turn
        self._stores = stores
        self._state = state

    @property
    def state(self) -> dict[str, Tensor]:
        """Small tensors, equal on all ranks, each `[batch, ...]` (beam search reorders that dimension).

        A mixer with fewer entries than tokens, such as pooled keys, may keep each `rank`'s own share of them here.
        """
        return self._state

    @property
    def rank(self) -> int:
        """This rank's number among those that share the cache. In a decoding step, the layout's is always 0."""
        return self._turn.group.rank

    @property
    def ranks(self) -> int:
        """How many ranks share the cache."""
        return self._turn.group.size

    def numbers(self, tokens: Tensor) -> Tensor:
        """Turn the layout's numbers, which count only new tokens, into the mask's, which count cached ones too."""
        return self._turn.numbers(tokens)

    def append(self, name: str, local: Tensor) -> tuple[Tensor, Tensor]:
        """Add the shard's `[n, heads, size]` to the store called `name`. A collective.

        Returns:
            This rank's entries `[m, heads, size]`, earlier ones included, and their token numbers `[m]`. An entry
                whose number is -1 is spare room, and holds no token. Layers share the numbers: do not change them.
        """
        store, finish = self._turn.append(self._stores, name, local)
        finish()
        return store.flat, self._turn.slot_numbers(store)

    def ranges(self, name: str, lo: np.ndarray, hi: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Turn ranges of tokens into ranges of this rank's entries in the store `name`, without the device.

        Each range `lo[i]:hi[i]` lies within one batch row, as those of a `Mask` do.
        """
        store = self._stores[name]
        length = self._turn.length
        row = lo // length
        return store.slot(row, lo - row * length), store.slot(row, hi - row * length)

    def stack(self, tensor: Tensor) -> Tensor:
        """All-gather a tensor that has one shape on all ranks, as `[ranks, ...]`."""
        return self._turn.channel.all_gather(tensor.detach())

    def visit(
        self, answer: Callable[..., Tensor], combine: Callable[[Tensor], Tensor], *inputs: Tensor, chunk: int = 1024
    ) -> Tensor:
        """Let every rank answer every query from its own entries, and combine the answers. A collective.

        A decoding step takes one all-gather. Longer calls go in chunks, each an all-gather of every input and an
        all-to-all of the answers.

        Args:
            answer: `answer(tokens, *inputs) -> [m, ...]`, for `m` queries from all ranks. `tokens` is a numpy array
                of their numbers in the mask, and the inputs are their rows, `[m, ...]`. A query may be repeated.
                The result must have the same shape and dtype on all ranks.
            combine: Turns all ranks' answers to some of this rank's queries, `[ranks, k, ...]`, into `[k, ...]`.
            *inputs: What a query carries: one or more of the shard's tensors, each `[n, ...]`.
            chunk: How many queries, from all ranks together, a call of `answer` gets. It bounds the memory. A
                decoding step is one call in any case.

        Returns:
            `[n, ...]`, for this rank's queries.

        Raises:
            SpcoreError: Nothing is cached yet, and gradients are on. Such a call may be trained on.
        """
        if self._turn.past == 0 and torch.is_grad_enabled():  # with cached tokens, the backward pass is refused
            raise SpcoreError(
                "A token mixer reads the split cache for a prompt while gradients are on, and would drop them. Call "
                "the model under torch.no_grad(), or with use_cache=False. Its plugin should use `visit` and `attend` "
                "only when `shard.forward.past` is not 0."
            )
        with torch.no_grad(), answering_rank.set_to(self._turn.group.rank):
            return self._turn.visit(answer, combine, inputs, chunk)

    def attend(self, attend: Callable[..., tuple[Tensor, Tensor]], *inputs: Tensor, chunk: int = 1024) -> Tensor:
        """Attention to all ranks' entries: a `visit` whose answers are merged by their log-sum-exp.

        Args:
            attend: `attend(tokens, *inputs) -> (out [m, H, Dv], lse [m, H])`, over this rank's entries alone. Its
                arguments are those of `answer` in `visit`. A query that sees none of them has a finite `out`, and an
                `lse` of minus infinity, as from `Shard.sparse_attention`.
            *inputs: The queries `[n, H, D]`, and whatever else they carry, each `[n, ...]`.
            chunk: As for `visit`.

        Returns:
            `[n, H, Dv]`, in the dtype of the first input. It is zero for a query that sees no entry on any rank.
        """

        def answer(tokens: np.ndarray, *rows: Tensor) -> Tensor:
            return pack_result(*attend(tokens, *rows))

        return self.visit(answer, merge_outputs, *inputs, chunk=chunk).to(inputs[0].dtype)
