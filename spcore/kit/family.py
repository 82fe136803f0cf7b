"""What a family plugin declares: towers, projectors and examples. Nothing here imports torch."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True, kw_only=True)
class Tower:
    """A claim on one stack of layers that mix tokens only in their attention modules.

    A plugin may claim with a dataclass derived from this one. The later hooks then get that class, and its fields.

    Attributes:
        module: The module whose `forward` prepares and runs the stack. `Family` fills it in.
        layers: The dotted path from `module` to the `ModuleList` of layers.
        kind: `"text"` for a stack whose tokens are the batch's. `"audio"` for an encoder of sound, and `"vision"`
            for one of any other signal. These two are split alike: they are never packed, attend in both directions
            by default, and keep whole clips or images on one rank where they can.
        attention: The paths, from a layer, of its token mixers; each layer has at least one of them. By default, the
            modules that call transformers' attention interface. A class stands for all its instances in the layer.
        tokenwise: The paths, from `module`, of token-wise modules (or lists of them) that follow a layer and run on
            the shard, such as the final norm. One that comes before the first layer gets an even share of the tokens.
        merge: How many consecutive tokens the `tokenwise` modules may join into one. Shards end at multiples of it.
        stream_dim: For hidden states with several residual streams, the dimension that counts those: 2 for
            `[batch, length, streams, features]`, and 0 for `[streams, batch, length, features]`.
        cache_argument: The name under which the model takes and returns its cache, if it has one of its own.
        memory: For layers with cross-attention, the name of their argument `[batch, length, features]` that they attend
            to, such as an encoder's output. It is split too, and a layer gets its shard as `[1, m, features]`.
        memory_mask: The name of their argument that masks the `memory`.
        class_token: Whether each image has a class token. It is only reported, by `detect` and `spcore inspect`.
        replicated: Whether the stack's tokens are never split. Every rank runs it whole, unless it is `by_sample`.
        by_sample: Where it is `replicated`, or cannot be split by token, give each rank some of the images or clips
            if they prove independent, and otherwise run it whole, instead of refusing. It takes effect only beside
            a text tower that is split by token. With `replicated`, `layers` may be `""`, as for a convolutional net.
        fallback: Whether this claim is a guess from the model's structure. It yields to any claim that is not.
        priority: Of claims on the same layers that agree in `fallback`, the highest wins.
        note: What `spcore inspect` should tell the user, such as which layers use an exchange of their own.
        name: The name of `module` in the model. `detect` fills it in.
        plugin: The plugin that made the claim. `detect` fills it in.
        model_type: The key in a `PatchTable`. Unless it is given, `detect` takes it from the module's config.
    """

    module: Any = field(default=None, repr=False)
    layers: str = "layers"
    kind: Literal["text", "vision", "audio"] = "text"
    attention: tuple[str | type, ...] = ()
    tokenwise: tuple[str, ...] = ()
    merge: int = 1
    stream_dim: Literal[0, 2] | None = None
    cache_argument: str | None = None
    memory: str = ""
    memory_mask: str = ""
    class_token: bool = False
    replicated: bool = False
    by_sample: bool = False
    fallback: bool = False
    priority: int = 0
    note: str = ""
    name: str = ""
    plugin: str = ""
    model_type: str = ""

    @property
    def split(self) -> Literal["token", "sample", "whole"]:
        """The first way of splitting it that is tried. After a call, `Explanation.splits` has the one that was used."""
        if not self.replicated:
            return "token"
        return "sample" if self.by_sample else "whole"


@dataclass(frozen=True, kw_only=True)
class Projector:
    """A claim on the module that turns a vision tower's output into decoder tokens.

    Attributes:
        module: The module that holds the projector. `Family` fills it in.
        path: The dotted path from `module` to the projector.
        tokenwise: Whether it maps `[..., features]` to `[..., out_features]` one token at a time, so that the ranks
            can share its tokens. Otherwise every rank runs it whole, unless a tower lists it in its own `tokenwise`.
        name: The projector's name in the model. `detect` fills it in.
        plugin: The plugin that made the claim. `detect` fills it in.
    """

    module: Any = field(default=None, repr=False)
    path: str
    tokenwise: bool = False
    name: str = ""
    plugin: str = ""


@dataclass(frozen=True, kw_only=True)
class Example:
    """A tiny model of one type, for `spcore check TYPE` and `spcore.testing`.

    Attributes:
        config: Overrides of the type's default config. Sub-configs are nested dicts.
        model_class: A name exported by transformers: an auto class or a model class.
        batch: `batch(config, length)` returns the model's keyword arguments, labels included. By default, random
            tokens.
        reference: The attention implementation that gives the stock model's true results, if not its default.
    """

    config: Mapping[str, Any] = field(default_factory=dict)
    model_class: str = "AutoModelForCausalLM"
    batch: Callable[[Any, int], dict[str, Any]] | None = None
    reference: str | None = None


class Family:
    """A plugin's claims, by class name: `Family({"LlamaModel": Tower(tokenwise=("norm",))})`.

    A bare name matches a class of transformers and its subclasses, never remote code that reuses the name. Any
    other class is named in full, as in `"my_package.modeling.MyModel"`.

    Args:
        claims: For each class name, the claim on every module of that class.
    """

    def __init__(self, claims: Mapping[str, Tower | Projector]) -> None:
        self.claims = dict(claims)

    def detect(self, model: nn.Module) -> list[Tower | Projector]:
        """The answer to `spcore_detect`: the claim on each matching module of `model`, with `module` filled in."""
        found: list[Tower | Projector] = []
        for module in model.modules():
            claim = self._claim_on(module)
            if claim is not None:
                found.append(replace(claim, module=module))
        return found

    def owns(self, tower: Tower) -> bool:
        """Whether `tower` is one that this family claims.

        `spcore_wrap` and `spcore_patch` are called on every plugin for every tower, so they ask this first. A model
        type alone would not tell, since remote code reuses those.

        Returns:
            True if the family has a `Tower` for the class of `tower.module`, with the same `layers`, `fallback` and
                `priority`. `spcore_detect` may have changed the claim's other fields.
        """
        claim = self._claim_on(tower.module)
        if not isinstance(claim, Tower):
            return False
        return (claim.layers, claim.fallback, claim.priority) == (tower.layers, tower.fallback, tower.priority)

    def _claim_on(self, module: nn.Module) -> Tower | Projector | None:
        for name in _class_names(type(module)):
            if name in self.claims:
                return self.claims[name]
        return None


def _class_names(cls: type) -> Iterator[str]:
    """The names under which a class may be claimed, its own before those of its bases."""
    for base in cls.__mro__:
        yield f"{base.__module__}.{base.__name__}"
        if base.__module__.startswith("transformers."):
            yield base.__name__
