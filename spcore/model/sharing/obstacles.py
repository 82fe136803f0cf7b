"""What keeps equal tokens from being computed once. Each function gives the cause as a sentence, or None."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from functools import lru_cache, partial
from types import CodeType, FunctionType
from typing import Any, cast

from torch import nn
from transformers import PreTrainedModel

from spcore.compat import transformers as compat
from spcore.compat.tables import only_requires_gradient
from spcore.compat.torch import all_hooks, global_hooks
from spcore.model.guard.inputs import Inputs
from spcore.model.patching.hooks import belongs_to_a_library, wrapped_forwards
from spcore.model.patching.modules import submodule_at, submodules, unwrapped
from spcore.model.split.call import Call
from spcore.model.split.state import Parallel
from spcore.model.split.tower import SplitTower
from spcore.nested import list_tensors

_RANDOM_SETTING = re.compile(r"(?<!layer)drop|jitter|noise")
_DRAWING_CALL = re.compile(r"(rand|randn|randint)(_like)?|(normal|uniform|bernoulli|multinomial|exponential)_?")
_DRAWS = "{} draws random numbers in training, and each row has its own."
_LIBRARIES = ("torch.", "transformers.", "peft.", "spcore.")
# Their hooks prepare weights, count operations or move activations.
_BOOKKEEPERS = ("torch.nn.utils.", "torch.utils.", "trl.models.activation_offloading")
_CALL_DEPTH = 2  # of the functions that a `forward` calls, so many levels are read too


def in_tower(parallel: Parallel, tower: SplitTower) -> str | None:
    """What the model shows by itself. It is the same on all ranks."""
    if tower.spec.stream_dim is not None:
        return "Its layers have several residual streams."
    targets = [target for target in parallel.patches.targets if not (target.is_backend or target.shares_prefixes)]
    on_shard = set(_on_shard(tower)) if targets else set()
    for target in targets:
        if not target.instances or not on_shard.isdisjoint(target.instances):  # any layer may call a function
            name = ".".join(target.path.split(".")[-2:])
            return f"{target.plugin}'s patch of {name} may keep a state along the tokens, or go by their numbers."
    return random_draws(tower.spec.module)


def random_draws(root: nn.Module) -> str | None:
    """Each row has its own draws. A draw that this misses is noticed while the layers run, and is refused."""
    for module in submodules(root):
        if not module.training:
            continue
        name = type(module).__name__
        for setting, value in vars(module).items():
            is_rate = isinstance(value, float) and value > 0
            if is_rate and (_RANDOM_SETTING.search(setting) or (setting == "p" and "Drop" in name)):
                return f"{name} has {setting}={value}, so each row has its own draws. Set it to 0, or call eval()."
        if any(map(_DRAWING_CALL.fullmatch, _names_in_own_code(type(module)))):
            return _DRAWS.format(name)
    return None


def draws_in_a_probe(parallel: Parallel, tower: SplitTower, arguments: Mapping[str, Any]) -> str | None:
    """Finds the draws that no setting shows. `arguments` are the first layer's, and only their shapes are read."""
    if not parallel.guard.has_values:
        return None
    inputs = Inputs.of_layer(tower.spec, arguments, positional=1)
    for layer in tower.layers:
        name = parallel.guard.find_drawing(tower.spec, layer, inputs) if layer.training else None
        if name is not None:
            return _DRAWS.format(name)
    return None


def watches_tokens(call: Call, tower: SplitTower) -> bool:
    """Whether the user's code on the shard may count the tokens, or treat each in its own way. Ranks may differ.

    Any hook may: what it records can end in a loss or a statistic, where a shared token would count once.
    """
    heads = [
        module.get_output_embeddings() for module, _ in call.nesting.entered if isinstance(module, PreTrainedModel)
    ]
    modules = [
        *_on_shard(tower),
        *(module for head in heads if isinstance(head, nn.Module) for module in submodules(head)),
    ]
    hooks = [*global_hooks(), *(hook for module in modules for hook in all_hooks(module))]
    if not all(map(_ignores_tokens, hooks)):
        return True
    names = {name for kind in set(map(type, modules)) for name in _names_in_own_code(kind)} & {"current_shard"}
    names.update(name for module in modules for forward in wrapped_forwards(module) for name in _names_used(forward))
    return "current_shard" in names or any(map(_DRAWING_CALL.fullmatch, names))


def _ignores_tokens(hook: Callable[..., Any]) -> bool:
    return belongs_to_a_library(hook) or only_requires_gradient(hook) or compat.home_of(hook).startswith(_BOOKKEEPERS)


def for_gradients(call: Call) -> str | None:
    """Why equal values may still need a gradient each, if they take one.

    A node's gradient goes to its first token. That is right only if its other tokens are computed from the weights in
    the same way, which is known where nothing but transformers' own code has made them from the batch.
    """
    is_from_library = False
    for module, arguments in call.nesting.entered:
        for name, value in arguments.items():
            if not is_from_library and any(tensor.requires_grad for tensor in list_tensors(value)):
                return f"`{name}` takes a gradient, and each row needs its own. Pass input_ids, or detach it."
        inner = unwrapped(module)
        is_from_library = compat.is_own_function(type(inner).forward) and not wrapped_forwards(inner)
    if not is_from_library:
        return "Its `forward` is not transformers' own, and so may give each row a gradient of its own."
    if call.has_prologue_hooks:
        return "A hook or a wrapped `forward` outside the layers may change the embeddings, or read their gradient."
    return None


def _on_shard(tower: SplitTower) -> Iterator[nn.Module]:
    yield from submodules(tower.layers)
    for path in tower.spec.tokenwise:
        module = submodule_at(tower.spec.module, path)
        if module is not None:
            yield from submodules(module)


def _names_in_own_code(kind: type[nn.Module]) -> frozenset[str]:
    """Those in `forward` and in the methods that it calls. The libraries' also name what a setting turns off."""
    return _names_from(kind.forward, cast(Hashable, kind))


@lru_cache(maxsize=1024)  # by `forward` too, since a class may be given another
def _names_from(forward: Callable[..., Any], kind: Hashable) -> frozenset[str]:
    if compat.home_of(forward).startswith(_LIBRARIES):
        return frozenset()
    names = _names_used(forward)
    methods = [method for name in names if isinstance(method := getattr(kind, name, None), FunctionType)]
    return frozenset(
        names.union(*(_names_used(each) for each in methods if not compat.home_of(each).startswith(_LIBRARIES)))
    )


def _names_used(function: object, depth: int = _CALL_DEPTH) -> set[str]:
    """The global and attribute names in a function's code, and in that of the functions of its module that it calls."""
    while isinstance(function, partial):
        function = function.func
    if not inspect.isroutine(function):
        function = type(function).__call__
    function = getattr(function, "__func__", function)
    if not isinstance(function, FunctionType):
        return set()
    names = set(_names_in(function.__code__))
    if depth:
        for other in _known_to(function, names):
            if isinstance(other, FunctionType) and other.__module__ == function.__module__:
                names |= _names_used(other, depth - 1)
    return names


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _known_to(function: FunctionType, names: Iterable[str]) -> list[object]:
    """The values of these globals, and of the variables that the function closes over."""
    values = [function.__globals__.get(name) for name in names]
    for cell in function.__closure__ or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:  # the variable has no value yet
            continue
    return values
