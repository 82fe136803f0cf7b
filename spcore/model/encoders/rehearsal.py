"""Tries a tower by token before it runs for real, since only a batch shows all that its layers are given.

A real pass could not be abandoned: it would have changed buffers, set off hooks, and gathered sharded weights.
"""

from __future__ import annotations

import copy
from dataclasses import dataclass, replace

from torch import Tensor

from spcore.errors import PluginError, RankMismatchError, SpcoreError, UnsupportedModelError
from spcore.model.encoders.stock import EncoderCall, captures_withheld
from spcore.model.guard.sandbox import is_machine_failure
from spcore.model.hf.placeholder import Placeholder
from spcore.model.prologue.pixels import Pixels
from spcore.model.split.call import Call, inside_call
from spcore.nested import list_tensors


@dataclass(frozen=True)
class Obstacle:
    """Why a tower cannot be split by token.

    Attributes:
        why: Whole sentences.
        blames_input: It is spcore's complaint about the arguments, which is right if the stock tower fails too.
    """

    why: str
    blames_input: bool = False


def rehearse(tower: EncoderCall) -> Obstacle | None:
    """One pass by token on all ranks, in the guard's sandbox."""
    real = tower.call
    # With a seed, dropout on shards of unequal size leaves alone the draws by which all ranks skip the same layers.
    call = Call(real.parallel, real.device, split=True, splits_prologue=real.splits_prologue, seed=0)
    call.tracks_gradients = False
    call.parameters = set(real.parameters)
    call.nesting = replace(real.nesting, default_cache=None, in_transformers=True, compiler=None)
    tensor_copies = {id(tensor): _copy(tensor) for tensor in list_tensors(tower.arguments)}
    try:
        arguments = copy.deepcopy(tower.arguments, tensor_copies)  # the tower may change them, or fill a cache
        with (
            tower.in_sandbox(on_all_ranks=True),
            inside_call(call),
            call.randomness.shared(),
            captures_withheld(tower.module),
        ):
            tower.by_token(call, arguments)
    except Exception as error:
        if is_machine_failure(error) or isinstance(error, RankMismatchError | PluginError):
            raise
        if isinstance(error, SpcoreError):
            return Obstacle(str(error), blames_input=not isinstance(error, UnsupportedModelError))
        return Obstacle(f"Split by token, it fails with {type(error).__name__}: {str(error).strip().rstrip('.')}.")
    finally:
        real.parallel.group.finish_transfers()
    return None


def _copy(tensor: Tensor) -> Tensor:
    if isinstance(tensor, Pixels) and tensor.is_split:
        return Pixels.of(tensor.given, tensor.device, tensor.casts)
    return tensor if isinstance(tensor, Placeholder) else tensor.detach().clone()
