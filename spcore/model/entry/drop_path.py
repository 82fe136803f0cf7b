"""DropPath, or stochastic depth: one random factor for each sample of the batch.

A shard is one row that holds tokens of several samples, and a sample spans ranks. So the module is run on a one for
each sample, under a seed that all ranks share, and each token is multiplied by its sample's result.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from spcore.compat.torch import TorchDispatchMode, disable_current_modes, in_backward, own_buffers, own_parameters
from spcore.distributed.selective import hidden_from_checkpoint
from spcore.errors import SpcoreError, UnsupportedModelError
from spcore.kit.shard import Shard, running_shard
from spcore.model.guard.trace import probed_tokens
from spcore.model.patching.overrides import Override
from spcore.model.replicas.randomness import host_draws_undone
from spcore.model.split.call import current_call
from spcore.model.split.tower import LayerState, SplitTower

_TRIAL_SHAPE = (4, 3, 5)  # samples, tokens and features


def share_sample_draws(towers: Sequence[SplitTower]) -> Iterator[Override]:
    """An override for each module of a split layer that behaves as DropPath does."""
    states: dict[nn.Module, LayerState] = {}
    for tower in towers:
        for layer, state in zip(tower.layers, tower.layer_states, strict=True):
            states.update(dict.fromkeys(filter(scales_whole_samples, layer.modules()), state))
    for number, (module, state) in enumerate(states.items()):
        yield Override(module, "forward", _SharedDraws(f"DropPath {number}", state))


def scales_whole_samples(module: nn.Module) -> bool:
    """Whether, in training, it multiplies each sample by a random number, and does nothing else."""
    has_contents = list(module.children()) or own_parameters(module) or own_buffers(module)
    if has_contents or "forward" in vars(module) or type(module).__module__.startswith("torch."):
        return False
    in_training = copy.copy(module)
    in_training.training = True
    try:
        with disable_current_modes(), torch.no_grad(), torch.random.fork_rng(devices=[]), host_draws_undone():
            return _only_scales(in_training, first_draw=0) and _only_scales(in_training, first_draw=1)
    except Exception:  # it takes other arguments
        return False


def _only_scales(module: nn.Module, first_draw: int) -> bool:
    hidden = torch.randn(_TRIAL_SHAPE, dtype=torch.float32, device="cpu")
    with _ExtremeDraws(first_draw) as on_tokens:
        result = module.forward(hidden.clone())
    if not on_tokens.shapes:
        return False
    with _ExtremeDraws(first_draw) as on_ones:
        factors = module.forward(hidden.new_ones(len(hidden), 1, 1))
    return on_ones.shapes == on_tokens.shapes and torch.allclose(result, hidden * factors)


class _ExtremeDraws(TorchDispatchMode):
    """Draws 0 and 1 in turn, so that samples are both kept and dropped at any rate. It notes the draws' shapes."""

    def __init__(self, first_draw: int) -> None:
        super().__init__()
        self.first_draw = first_draw
        self.shapes: list[torch.Size] = []

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if torch.Tag.nondeterministic_seeded in function.tags:
            self.shapes.append(result.shape)
            result.copy_((torch.arange(result.numel(), device="cpu").view(result.shape) + self.first_draw) % 2)
        return result


class _SharedDraws:
    """The override of such a module's `forward`. `name` tells its draws from those of the others."""

    def __init__(self, name: str, layer_state: LayerState) -> None:
        self.name = name
        self.layer_state = layer_state

    def __call__(self, module: nn.Module, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not module.training or len(args) + len(kwargs) != 1:
            return original(*args, **kwargs)
        (hidden,) = (*args, *kwargs.values())
        result = self._on_shard(module, hidden)
        return original(*args, **kwargs) if result is None else result

    @torch.compiler.disable
    def _on_shard(self, module: nn.Module, hidden: Tensor) -> Tensor | None:
        """None where the module's own code is right, or is the guard's to judge."""
        if hidden.ndim < 3 or len(hidden) != 1:  # its samples are tokens, or parts of them
            return None
        if probed_tokens.value is not None:
            return hidden.clone() if hidden.shape[1] == probed_tokens.value else None
        shard = running_shard.value
        if shard is None and current_call() is None and self.layer_state.last_graph_is_split and in_backward():
            raise SpcoreError(
                f"{type(module).__name__} is recomputed by a kind of checkpoint that spcore cannot follow. "
                "Use the model's own gradient checkpointing, or torch's checkpoint_wrapper."
            )
        if shard is None or not shard.in_layer:
            return None
        if hidden.shape[1] != shard.layout.rows and shard.layout.rows == 1:  # one token, without a batch dimension
            return None
        if hidden.shape[1] != shard.layout.rows:
            raise UnsupportedModelError(
                f"{type(module).__name__} draws once for each sample, but gets a tensor of shape {list(hidden.shape)}, "
                f"and not the shard's {shard.layout.rows} tokens. Leave tile_mlp out, or set the module's rate to 0."
            )
        seed = shard.tower_pass.group_seed(self.name)
        with hidden_from_checkpoint():
            factors = _factors_of_tokens(module, shard, seed, hidden.device)
        return (hidden * factors.view(1, -1, *[1] * (hidden.ndim - 2))).to(hidden.dtype)


def _factors_of_tokens(module: nn.Module, shard: Shard, seed: int, device: torch.device) -> Tensor:
    """`[n]`, in float32. They are drawn on the CPU, so every kind of device gets the same."""
    batch_size, _ = shard.forward.shape
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        by_sample = type(module).forward(module, torch.ones(batch_size, 1, 1, dtype=torch.float32, device="cpu"))
    samples = shard.layout.tokens(device) // shard.tower_pass.token_shape[-1]
    return by_sample.flatten().to(device, non_blocking=True)[samples]
