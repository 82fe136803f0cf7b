"""What a family plugin declares: towers, projectors and examples. Nothing here imports torch."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True, kw_only=True)
class Tower:
    """One stack of layers that mix tokens only in their attention modules.

    module: the module whose `forward` prepares and runs the stack. `Family` fills it in.
    layers: dotted path from `module` to the `ModuleList` of layers.
    attention: paths, from a layer, of its token mixers; each layer has at least one of them. By default, the
        modules that call transformers' attention interface.
    tokenwise: paths, from `module`, of token-wise modules (or lists of them) that follow a layer and run on the
        shard, such as the final norm. One that comes before the first layer gets an even share of the tokens.
    merge: how many consecutive tokens the `tokenwise` modules may join into one. Shards are cut at multiples of it.
    replicated: the stack is small, and every rank runs it whole.
    fallback: this claim yields to any other claim on the same layers.
    note: what `spcore inspect` should tell the user, such as which layers use an exchange of their own.
    name, plugin, model_type: filled in by `detect`.
    """

    module: Any = field(default=None, repr=False)
    layers: str = "layers"
    kind: Literal["text", "vision"] = "text"
    attention: tuple[str, ...] = ()
    tokenwise: tuple[str, ...] = ()
    merge: int = 1
    class_token: bool = False
    replicated: bool = False
    fallback: bool = False
    note: str = ""
    name: str = ""
    plugin: str = ""
    model_type: str = ""


@dataclass(frozen=True, kw_only=True)
class Projector:
    """The module that turns a vision tower's output into decoder tokens.

    path: dotted path from `module` to the projector.
    tokenwise: it maps `[..., features]` to `[..., features']` one token at a time, so ranks share its tokens.
        Otherwise every rank runs it whole (or the tower lists it under its own `tokenwise`).
    """

    module: Any = field(default=None, repr=False)
    path: str
    tokenwise: bool = False
    name: str = ""
    plugin: str = ""


@dataclass(frozen=True, kw_only=True)
class Example:
    """A tiny model of one type, for `spcore check TYPE` and `spcore.testing`.

    config: overrides of the type's default config. Sub-configs are nested dicts.
    model_class: a name exported by transformers: an auto class or a model class.
    batch: `batch(config, length)` returns the model's keyword arguments, labels included. By default, random tokens.
    reference: the attention implementation that gives the stock model's true results, if not its default.
    """

    config: Mapping[str, Any] = field(default_factory=dict)
    model_class: str = "AutoModelForCausalLM"
    batch: Callable[[Any, int], dict[str, Any]] | None = None
    reference: str | None = None


class Family:
    """Claims by class name: `Family({"LlamaModel": Tower(tokenwise=("norm",))}).detect(model)`.

    A bare name matches a class of transformers and its subclasses, never remote code that reuses the name. Any
    other class is named in full, as in `"my_package.modeling.MyModel"`.
    """

    def __init__(self, claims: Mapping[str, Tower | Projector]) -> None:
        self.claims = dict(claims)

    def detect(self, model: nn.Module) -> list[Tower | Projector]:
        found: list[Tower | Projector] = []
        for module in model.modules():
            name = next((name for name in _class_names(type(module)) if name in self.claims), None)
            if name is not None:
                found.append(replace(self.claims[name], module=module))
        return found


def _class_names(cls: type) -> Iterator[str]:
    for base in cls.__mro__:
        yield f"{base.__module__}.{base.__name__}"
        if base.__module__.startswith("transformers."):
            yield base.__name__
