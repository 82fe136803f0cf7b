"""Finds a model's stacks of layers by their structure."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from spcore import Tower

NOTE = "no plugin knows these layers; they are split if they prove token-local outside attention"
# A decoder's image or audio tower must not keep it from running on text.
NOTE_ON_USE = f"{NOTE}, when a batch first reaches them"


@dataclass(frozen=True)
class Stack:
    """The `ModuleList` at `path` from `model`, which is the nearest transformers model around it."""

    model: nn.Module
    path: tuple[str, ...]

    @property
    def owner(self) -> nn.Module:
        return self.model.get_submodule(".".join(self.path[:-1]))


def find_towers(root: nn.Module) -> list[Tower]:
    stacks = list(find_stacks(root))
    # An old model's one stack is claimed only to be refused with a reason. Of several, a plugin might claim just one.
    if not stacks and len(old := list(find_stacks(root, holds=_holds_any_attention))) == 1:
        stacks = old
    front_ends = [stack for stack in stacks if _is_front_end(stack)]
    stacks = [stack for stack in stacks if stack not in front_ends]
    towers = [_tower(stack, stacks) for stack in stacks]
    if any(tower.kind == "text" for tower in towers):
        towers = [tower if tower.kind == "text" else replace(tower, note=NOTE_ON_USE) for tower in towers]
    return towers + [
        Tower(module=stack.owner, layers=stack.path[-1], kind="vision", replicated=True, fallback=True)
        for stack in front_ends
    ]


def find_stacks(root: nn.Module, holds: Callable[[nn.Module], bool] | None = None) -> Iterator[Stack]:
    def search(module: nn.Module, model: nn.Module | None, path: tuple[str, ...]) -> Iterator[Stack]:
        if isinstance(module, PreTrainedModel):
            model, path = module, ()
        for name, child in module.named_children():
            if model is not None and isinstance(child, nn.ModuleList) and (holds or holds_layers)(child):
                yield Stack(model, (*path, name))
            else:
                yield from search(child, model, (*path, name))

    return search(root, None, ())


def _tower(stack: Stack, stacks: list[Stack]) -> Tower:
    """The tower starts at the model if that runs nothing else, since its arguments say most about the batch."""
    inside = set(stack.model.modules())
    alone = sum(other.model in inside for other in stacks) == 1
    owner = stack.owner
    module, prefix = (stack.model, stack.path[:-1]) if alone else (owner, ())
    shares_config = getattr(module, "config", None) is stack.model.config  # an image tower has one of its own
    return Tower(
        module=module,
        layers=".".join([*prefix, stack.path[-1]]),
        kind="text" if "input_ids" in parameters(stack.model if shares_config else module) else "vision",
        tokenwise=tuple(".".join([*prefix, name]) for name, child in owner.named_children() if _is_norm(child)),
        fallback=True,
        note=NOTE,
    )


def _is_front_end(stack: Stack) -> bool:
    """Convolutions that turn a signal into the tokens of the model's real layers. Like an embedding, they run whole."""
    layers = stack.owner.get_submodule(stack.path[-1])
    return (
        any(isinstance(inner, nn.Conv1d | nn.Conv2d) for inner in layers.modules())
        and not any(isinstance(inner, nn.Linear) for inner in layers.modules())
        and bool(attention_modules(stack.model))
    )


def attention_modules(module: nn.Module) -> list[nn.Module]:
    """Those that call transformers' attention interface."""
    return [inner for inner in module.modules() if _calls_interface(inner)]


def parameters(module: nn.Module) -> tuple[str, ...]:
    return tuple(inspect.signature(type(module).forward).parameters)[1:]


def holds_layers(module: nn.Module) -> bool:
    """The core wants a claim on every `ModuleList` of this sort."""
    return any(isinstance(inner, GradientCheckpointingLayer) or _calls_interface(inner) for inner in module.modules())


def _holds_any_attention(module: nn.Module) -> bool:
    return any(type(inner).__name__.endswith("Attention") for inner in module.modules())


def _calls_interface(module: nn.Module) -> bool:
    forwards = (inspect.unwrap(vars(base)["forward"]) for base in type(module).__mro__ if "forward" in vars(base))
    return any("ALL_ATTENTION_FUNCTIONS" in getattr(getattr(f, "__code__", None), "co_names", ()) for f in forwards)


def _is_norm(module: nn.Module) -> bool:
    return type(module).__name__.endswith(("LayerNorm", "RMSNorm"))
