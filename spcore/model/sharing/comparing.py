"""Compares what a pass's layers are given for each token, to find its tree and then to see that it still holds."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spcore.attention.mask import Mask
from spcore.compat import conventions
from spcore.kit.family import Tower
from spcore.model.patching.arguments import hidden_states_name
from spcore.model.sharing import obstacles
from spcore.model.sharing.fingerprints import PerToken
from spcore.model.sharing.tree import Tree, combine
from spcore.model.split.call import Call
from spcore.model.split.layer_masks import mask_names
from spcore.nested import list_tensors

_LEAST_SAVING = 0.02  # of the tokens. Less, such as each row's first token, is not worth the further tiles.
_LOOKED_UP = ("input_ids", "token_type_ids", "position_ids")


class CannotShare(Exception):
    """The batch has to run unshared. The message says why, and all ranks raise it alike."""


class Comparer:
    """One pass's. Its methods are collectives, and all ranks get the same answers."""

    def __init__(self, call: Call, tower: Tower, token_shape: tuple[int, ...]) -> None:
        self._call = call
        self._tower = tower
        self._token_shape = token_shape
        self._uniform: dict[int, Tensor] = {}  # by id, the arguments that are known to be

    def per_token(self, arguments: Mapping[str, Any]) -> list[PerToken]:
        """Those of a layer's arguments that have an entry for each token, the hidden states first."""
        hidden_name = hidden_states_name(arguments)
        found = [PerToken(arguments[hidden_name])]
        skipped = (hidden_name, self._tower.memory_mask, *mask_names(self._tower, arguments))
        batch_size = self._token_shape[0] if len(self._token_shape) == 2 else 1
        for name, value in arguments.items():
            # In a dict, layers leave each other tensors that are split already.
            if name in skipped or conventions.is_about_whole_batch(name) or isinstance(value, Mapping):
                continue
            for tensor in list_tensors(value):
                per_token = PerToken.find(tensor, self._token_shape)
                is_per_row = per_token is None and tensor.ndim > 1 and len(tensor) == batch_size > 1
                if is_per_row or name == self._tower.memory:
                    raise CannotShare(f"Its layers get `{name}`, which each row has for itself.")
                if per_token is not None:
                    found.append(per_token)
        return found

    def check_gradients(self, tensors: Sequence[PerToken]) -> None:
        if torch.is_grad_enabled() and any(each.tensor.requires_grad for each in tensors):
            cause = obstacles.for_gradients(self._call)
            if cause is not None:
                raise CannotShare(cause)

    def find_tree(self, tensors: Sequence[PerToken], masks: Sequence[Mask]) -> Tree | None:
        """From the first layer's `per_token`. None if there is too little to share."""
        hidden, *others = tensors
        fingerprints = self._with_origins(hidden.fingerprints(self._token_shape))
        tree = Tree.of(self._agreed(fingerprints), masks)
        if not _saves_enough(tree):  # a batch with nothing in common pays for no more than this
            return None
        others = [each.widened() for each in others]
        fingerprints = self._agreed(combine(fingerprints, *(each.fingerprints(self._token_shape) for each in others)))
        if not tree.is_uniform(fingerprints):
            tree = Tree.of(fingerprints, masks)
        self._uniform = {id(each.tensor): each.tensor for each in (*tensors[1:], *others)}
        return tree if _saves_enough(tree) else None

    def is_uniform(self, tree: Tree, per_token: PerToken, *, remember: bool = True) -> bool:
        """Whether the tokens of each node have the same entry."""
        if id(per_token.tensor) in self._uniform:
            return True
        widened = per_token.widened()
        if id(widened.tensor) not in self._uniform:
            self.check_gradients([widened])
            if not tree.is_uniform(self._agreed(widened.fingerprints(self._token_shape))):
                return False
        if remember:
            self._uniform[id(widened.tensor)] = widened.tensor
        return True

    def _with_origins(self, fingerprints: np.ndarray) -> np.ndarray:
        """Equal values may come from different weights, as new tokens' do at first. Those need a gradient each."""
        if not torch.is_grad_enabled() or len(self._token_shape) != 2:
            return fingerprints
        given = {}
        placeholder_ids: set[int] = set()
        for module, arguments in self._call.nesting.entered:
            placeholder_ids |= conventions.placeholder_ids(getattr(module, "config", None))
            for name in _LOOKED_UP:
                if isinstance(arguments.get(name), Tensor) and arguments[name].shape == self._token_shape:
                    given[name] = arguments[name]
        ids = {name: tensor.cpu().numpy().ravel() for name, tensor in given.items()}
        origins = list(ids.values())
        if placeholder_ids and "input_ids" in ids:
            # A projector that starts at zero gives every image the same features. It shows in two equal neighbours.
            is_feature = np.isin(ids["input_ids"], list(placeholder_ids))
            if (is_feature[1:] & is_feature[:-1] & (fingerprints[1:] == fingerprints[:-1])).any():
                origins.append(np.where(is_feature, np.arange(len(is_feature)), -1))
        return combine(fingerprints, *origins)

    def _agreed(self, fingerprints: np.ndarray) -> np.ndarray:
        """The first rank's, since replicated code may round differently on each."""
        mine = torch.from_numpy(fingerprints.astype(np.int64))
        return self._call.parallel.peers.broadcast_(mine).numpy()


def _saves_enough(tree: Tree) -> bool:
    return tree.saved >= _LEAST_SAVING * len(tree.nodes)
