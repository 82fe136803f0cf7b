"""Finds a model's stacks of layers by their structure."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from spcore import Tower
from spcore_generic.cross import memory_fields

_SOUND_ARGUMENT = re.compile(r"input_(features|values)|audio_.*")
_SOUND_CLASS = re.compile(r"Audio|Speech|Conformer")
_NOTE = "no plugin knows these layers; they are split if they prove token-local outside attention"
_CACHES = ("use_cache", "cache", "past_key_values", "cache_params")
_FRONT_END = "These convolutions make the tokens, as an embedding does."
_SIDE_STACK = "These layers attend to the images, between the layers that are split."
_NO_STACK = "It has no stack of layers that call transformers' attention interface."


@dataclass(frozen=True, kw_only=True)
class GenericTower(Tower):
    """This plugin's claim. It has no `Family`, so its later hooks know their towers by this class.

    Attributes:
        siblings: The names of the other stacks that the same `forward` runs.
    """

    fallback: bool = True
    priority: int = -2  # other fallbacks know more
    note: str = _NOTE
    siblings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Stack:
    """The `ModuleList` at `path` from `model`, which is the nearest transformers model around it."""

    model: nn.Module
    path: tuple[str, ...]

    @property
    def owner(self) -> nn.Module:
        """The module that holds the list."""
        return self.model.get_submodule(".".join(self.path[:-1]))

    @property
    def layers(self) -> nn.Module:
        return self.owner.get_submodule(self.path[-1])


def find_towers(root: nn.Module) -> list[Tower]:
    """A claim on every stack of layers in `root`."""
    stacks = list(find_stacks(root))
    if not stacks:
        # An old model's one stack is claimed only to be refused with a reason. Of several, a plugin might claim one.
        old_stacks = list(find_stacks(root, holds=_holds_any_attention))
        if len(old_stacks) == 1:
            stacks = old_stacks
    front_ends = [stack for stack in stacks if _is_front_end(stack)]
    stacks = [stack for stack in stacks if stack not in front_ends]

    side_stacks = [stack for stack in stacks if _is_side_stack(stack, stacks)]
    stacks = [stack for stack in stacks if stack not in side_stacks]

    towers: list[Tower] = [_claim(stack, stacks) for stack in stacks]
    towers += [_whole(stack, signal_of(stack), _FRONT_END) for stack in front_ends]
    towers += [_whole(stack, "text", _SIDE_STACK) for stack in side_stacks]
    claimed = {stack.layers for stack in (*stacks, *front_ends, *side_stacks)}
    return towers + list(_other_encoders(root, claimed, around=None))


def _whole(stack: Stack, kind: Literal["text", "audio", "vision"], note: str) -> Tower:
    return Tower(module=stack.owner, layers=stack.path[-1], kind=kind, replicated=True, fallback=True, note=note)


def _other_encoders(module: nn.Module, claimed: set[nn.Module], around: nn.Module | None) -> Iterator[Tower]:
    """Convolutional nets and resamplers, which have no stack to claim. `around` is the model that holds `module`."""
    if module in claimed:
        return
    if claimed.isdisjoint(module.modules()) and around is not None:
        lists = [child for child in module.children() if isinstance(child, nn.ModuleList)]
        is_model = isinstance(module, PreTrainedModel) and not _is_codec(module)
        is_codecs_encoder = _is_codec(around) and module is around.encoder
        is_encoder = is_model or is_codecs_encoder or any(map(_holds_any_attention, lists))
        if is_encoder and type(module).forward is not nn.Module.forward and "input_ids" not in parameters(module):
            kind = signal_of(Stack(module, ("",)))
            yield Tower(
                module=module, layers="", kind=kind, replicated=True, by_sample=True, fallback=True, note=_NO_STACK
            )
            return
    for child in module.children():
        yield from _other_encoders(child, claimed, module if isinstance(module, PreTrainedModel) else around)


def _is_codec(module: nn.Module) -> bool:
    """A tokenizer of images or sound. It is entered by `encode`, so the claim goes to the encoder that this calls."""
    return hasattr(type(module), "encode") and isinstance(getattr(module, "encoder", None), nn.Module)


def find_stacks(root: nn.Module, holds: Callable[[nn.Module], bool] | None = None) -> Iterator[Stack]:
    """The outermost `ModuleList`s inside transformers models that pass `holds`, by default `holds_layers`."""
    is_stack = holds or holds_layers

    def search(module: nn.Module, model: nn.Module | None, path: tuple[str, ...]) -> Iterator[Stack]:
        if isinstance(module, PreTrainedModel):
            model, path = module, ()
        for name, child in module.named_children():
            is_list = isinstance(child, nn.ModuleList) and not _holds_models(child)
            if model is not None and is_list and is_stack(child):
                yield Stack(model, (*path, name))
            else:
                yield from search(child, model, (*path, name))

    return search(root, None, ())


def _claim(stack: Stack, stacks: list[Stack]) -> GenericTower:
    # The tower starts at the model if that runs no other stack, since its arguments say most about the batch.
    inside = set(stack.model.modules())
    stacks_inside = [other for other in stacks if other.model in inside]
    if len(stacks_inside) == 1:
        module, prefix = stack.model, stack.path[:-1]
    else:
        module, prefix = stack.owner, ()

    # A part with the model's own config runs on the model's input. An image tower has a config of its own.
    shares_config = getattr(module, "config", None) is stack.model.config
    takes_text = "input_ids" in parameters(stack.model if shares_config else module)
    norms = [name for name, child in stack.owner.named_children() if _is_norm(child)]
    takes_cache = not set(_CACHES).isdisjoint(parameters(module))
    # A decoder may read the cache of a split tower before it, which stock layers would take for the whole.
    is_decoder = takes_cache and (takes_text or "decoder_input_ids" in parameters(module))
    return GenericTower(
        module=module,
        layers=".".join([*prefix, stack.path[-1]]),
        kind="text" if takes_text else signal_of(stack),
        tokenwise=tuple(".".join([*prefix, name]) for name in norms),
        by_sample=not is_decoder,
        siblings=tuple(other.path[-1] for other in stacks if other.owner is stack.owner and other != stack),
        **memory_fields(stack.layers),
    )


def signal_of(stack: Stack) -> Literal["audio", "vision"]:
    """What a stack encodes, if not text. The innermost module around it that gives a sign decides."""
    for depth in reversed(range(len(stack.path))):
        module = stack.model.get_submodule(".".join(stack.path[:depth]))
        name, arguments = type(module).__name__, parameters(module)
        if _SOUND_CLASS.search(name):
            return "audio"
        if "Vision" in name or "pixel_values" in arguments:
            return "vision"
        if any(_SOUND_ARGUMENT.fullmatch(argument) for argument in arguments):
            return "audio"
    return "vision"


def _is_front_end(stack: Stack) -> bool:
    """Convolutions that turn a signal into the tokens of the model's real layers. Like an embedding, they run whole."""
    layers = stack.layers
    return (
        any(isinstance(inner, nn.Conv1d | nn.Conv2d) for inner in layers.modules())
        and not any(isinstance(inner, nn.Linear) for inner in layers.modules())
        and (bool(attention_modules(stack.model)) or _holds_any_attention(stack.model))
    )


def _is_side_stack(stack: Stack, stacks: list[Stack]) -> bool:
    """A decoder's layers that attend to images, in a list of their own, as Flamingo has them."""
    has_sibling = any(other.owner is stack.owner and other != stack for other in stacks)
    return (
        has_sibling and "cross_att" in stack.path[-1] and {"input_ids", "pixel_values"} <= set(parameters(stack.owner))
    )


def _holds_models(layers: nn.Module) -> bool:
    """Then it is a list of projectors, say, each with a stack of its own."""
    return any(isinstance(inner, PreTrainedModel) for inner in layers.modules())


def attention_modules(module: nn.Module) -> list[nn.Module]:
    """Those that call transformers' attention interface."""
    return [inner for inner in module.modules() if _calls_interface(inner)]


def parameters(module: nn.Module) -> tuple[str, ...]:
    """The names that the module's `forward` takes."""
    return tuple(inspect.signature(type(module).forward).parameters)[1:]


def holds_layers(module: nn.Module) -> bool:
    """Whether it holds transformer layers. The core wants a claim on every such `ModuleList`."""
    return any(isinstance(inner, GradientCheckpointingLayer) or _calls_interface(inner) for inner in module.modules())


def _holds_any_attention(module: nn.Module) -> bool:
    return any(type(inner).__name__.endswith("Attention") for inner in module.modules())


def _calls_interface(module: nn.Module) -> bool:
    """Whether the code of its `forward`, or that of a base class, names transformers' table of attention functions."""
    for base in type(module).__mro__:
        if "forward" in vars(base):
            code = getattr(inspect.unwrap(vars(base)["forward"]), "__code__", None)
            if code is not None and "ALL_ATTENTION_FUNCTIONS" in code.co_names:
                return True
    return False


def _is_norm(module: nn.Module) -> bool:
    return type(module).__name__.endswith(("LayerNorm", "RMSNorm"))
