"""One pass through a tower: the stock prologue runs whole, the layers run on the shard."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from spcore.attention.config import AttentionConfig
from spcore.attention.mask import Mask
from spcore.compat import transformers as compat
from spcore.compat.torch import own_modules
from spcore.distributed.layout import Layout
from spcore.errors import SpcoreError, UnsupportedModelError
from spcore.kit.lazy import Sharded, enter_shard, is_shard, map_tensors
from spcore.kit.shard import Shard
from spcore.kit.wrap import Forward
from spcore.model.gradients.origins import own_leaf
from spcore.model.guard import custom_attention, guard
from spcore.model.hf.placeholder import carried_mask, carrier
from spcore.model.patching.overrides import StandIn, by_name, by_position, locate, parameter_names, shadowed, unwrapped
from spcore.model.scope import scope
from spcore.model.split import recompute
from spcore.model.split.memory import offloading

if TYPE_CHECKING:
    from spcore.kit.cache import LayerCache
    from spcore.model.entry.entry import Call
    from spcore.model.split.state import SplitTower

# How much dearer than the mean a rank may get, so that whole images stay on one rank.
_SLACK = {"text": 0.0, "vision": 0.1}
_TOKEN_COST = 5  # a token's projections and MLP cost about as much as attending to this many keys per hidden unit
_WHOLE_BATCH_ARGUMENTS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


class Cut:
    """Checkpoints keep this alive until the backward pass, so it lets go of all whole tensors when the pass ends."""

    forward: Forward
    layout: Layout
    leading: tuple[int, ...]  # the dimensions of the hidden states that count tokens
    past = 0
    builds_cache = False

    def __init__(self, call: Call, tower: SplitTower, arguments: dict[str, Any]) -> None:
        if len(tower.layers) > len(tower.recovers):
            raise SpcoreError(f"{tower.label} has gained layers. Call spcore.restore, then parallelize it again.")
        self.parallel, self.tower = call.parallel, tower
        self.passed_down = frozenset(call.parameters | tower.wrap.ignored)
        self.implementation = compat.implementation_of(getattr(tower.spec.module, "config", None))
        self.splits: dict[int, tuple[Tensor, Tensor]] = {}
        self.started = False
        self._call, self._arguments = call, arguments
        self._masks: dict[int, tuple[object, Mask]] = {}

    @contextmanager
    def running(self) -> Iterator[None]:
        spec = self.tower.spec
        layers = [StandIn(layer, partial(self._run_layer, index)) for index, layer in enumerate(self.tower.layers)]
        changes = {**compat.routed_configs(self.tower.routed), locate(spec.module, spec.layers): layers}
        for owner, name in (locate(spec.module, path) for path in spec.tokenwise):
            module = own_modules(owner)[name]
            if isinstance(module, nn.ModuleList):
                changes[owner, name] = [StandIn(item, self._run_tokenwise) for item in module]
            elif module is not None:
                changes[owner, name] = StandIn(module, self._run_tokenwise)
        # What transformers' own prologue makes of a mask is a plugin's to describe, or is refused.
        is_stock = compat.is_own_function(type(spec.module).forward)
        try:
            with shadowed(changes), scope.bound(shard=None, keeps_placeholders=is_stock):
                yield
        finally:
            self._arguments.clear()
            self.splits.clear()
            self._masks.clear()
            del self._call

    def layer_cache(self, index: int) -> LayerCache | None:
        return None

    def note_uncached(self, mixer: nn.Module) -> None:
        """In a pass that builds a cache: this token mixer has stored nothing."""

    def attend(
        self, shard: Shard, q: Tensor, keys: Any, mask: Mask, config: AttentionConfig, sinks: Tensor | None
    ) -> Tensor:
        engine = self.parallel.engine
        out, plan = engine.attend(q, keys, self.layout, mask, config, sinks)
        self.tower.record.note(shard.index, plan, engine.kernel(config, q.device).name)
        return out

    def _run_layer(self, index: int, layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        scope.keeps_placeholders = True
        arguments = by_name(parameter_names(type(unwrapped(layer))), args, kwargs)
        first = "hidden_states" if "hidden_states" in arguments else next(iter(arguments))
        hidden = arguments[first]
        if not self.started:
            self._describe(hidden)
        if tuple(hidden.shape[:-1]) != self.leading:
            raise UnsupportedModelError(
                f"Layer {index} of {self.tower.label} gets tokens of shape {list(hidden.shape[:-1])}, but the first "
                f"got {list(self.leading)}. A stack that adds or drops tokens needs a plugin that splits each stage."
            )
        holders = [name for name, value in arguments.items() if _is_mask(name, value)]
        mask = self._mask(arguments, holders)
        if not self.started:
            self._lay_out(mask, hidden.shape[-1])
        shard = Shard(self, index, mask)
        shard.implied_causal = getattr(arguments[holders[0]], "implied_causal", None) if holders else None
        arguments = self._split(shard, arguments, first, holders)
        arguments[first] = self.parallel.gradients.layer_input(layer, arguments[first])
        self._call.graph.note_argument(arguments[first])
        for recover in self.tower.recovers[index]:
            recover.last_graph_is_split |= self._call.tracks_gradients
        guarded = nullcontext() if self.past else guard.layer(shard, layer, arguments, len(args))

        captured = [(values, len(values)) for values in compat.captured_outputs(layer)]
        args, kwargs = by_position(arguments, len(args))
        offloaded = offloading(shard, layer, arguments[first])
        scope.shard = shard
        with guarded, offloaded, self._draws(self.layout):
            output = recompute.call_layer(layer, shard, args, kwargs)
        scope.shard = between = Shard(self, index, mask)
        between.in_layer = False
        self._check_mixed(shard)
        if shard.records_graph and self.layout.size > 1 and not arguments[first].requires_grad:
            output = _trained_on_all_ranks(layer, output)

        joined: dict[int, Tensor] = {}

        def join(tensor: Tensor) -> Tensor:
            self._call.graph.note(tensor)
            return joined.setdefault(id(tensor), self._join(between, tensor))

        for values, known in captured:
            values[known:] = map_tensors(values[known:], join)
        output = map_tensors(output, join)
        scope.keeps_placeholders = False
        return output

    def _check_mixed(self, shard: Shard) -> None:
        index = shard.index
        if self.tower.recovers[index] and not shard.mixed:
            raise UnsupportedModelError(
                f"Layer {index} of {self.tower.label} computed its attention without transformers' attention "
                "interface, so it saw one shard alone. Undo the patch that replaced it, or use a plugin for it. "
                "If you replaced the layer after parallelize, call spcore.restore and parallelize again."
            )

    def _draws(self, layout: Layout) -> AbstractContextManager[None]:
        """Where every rank runs the same tokens, as in a decoding step, they must draw alike."""
        return self._call.randomness.own() if layout.size > 1 else nullcontext()

    def _describe(self, hidden: Tensor) -> None:
        call, spec, past = self._call, self.tower.spec, self.past
        self.parallel.group.check_can_send(hidden.device, self.tower.label)
        if not past:
            custom_attention.check(self.tower, hidden.device)
        self.leading = tuple(hidden.shape[:-1])
        if len(self.leading) not in (1, 2):
            raise UnsupportedModelError(
                f"The layers of {self.tower.label} take hidden states of shape {list(hidden.shape)}. spcore splits "
                "[batch, length, features] and [length, features]; any other form needs a plugin."
            )
        if 0 in self.leading:
            raise SpcoreError(f"{self.tower.label} was given no tokens. Pass at least one, or leave that input out.")
        rows, length = (1, *self.leading)[-2:]
        masks = [mask for mask in call.masks if len(mask) == rows * (past + length)]
        call.masks.clear()
        self.forward = Forward(spec, self._arguments, (rows, past + length), past, masks, self._given())

    def _given(self) -> dict[str, Any]:
        return dict(self._call.given) if self.tower.spec.kind == "text" else {}

    def _lay_out(self, first: Mask | None, width: int) -> None:
        forward, spec = self.forward, self.tower.spec
        masks = [*map(self._within_documents, forward.masks), *([first] if first else [])]
        masks = list({mask.key: mask for mask in masks}.values()) or [forward.default_mask(causal=spec.kind == "text")]
        merge = spec.merge if len(masks[0]) % spec.merge == 0 else 1
        planner = self.parallel.engine.planner
        self.layout = planner.layout(masks, merge=merge, slack=_SLACK[spec.kind], token_cost=_TOKEN_COST * width)
        self.tower.record.start(self.layout)
        self.started = True

    def _mask(self, arguments: dict[str, Any], holders: list[str]) -> Mask | None:
        mask = self.tower.wrap.mask(self.forward, arguments)
        if mask is not None or not holders:
            return mask and self._within_documents(mask)
        if arguments.get("encoder_hidden_states") is None:  # a decoder builds that mask even when it runs alone
            holders = [name for name in holders if name != "encoder_attention_mask"] or holders
        value = arguments[holders[0]]
        if any(arguments[name] is not value for name in holders):
            raise UnsupportedModelError(
                f"The layers of {self.tower.label} take several masks. A plugin has to join them."
            )
        mask = carried_mask(value)
        if mask is not None:
            return self._within_documents(mask)
        if self.forward.masks:
            raise UnsupportedModelError(
                f"{self.tower.label} changes its attention mask after transformers has built it. "
                "A plugin has to describe that change."
            )
        return self._memo(value, lambda: self._dense(value))

    def _dense(self, value: Any) -> Mask:
        if not isinstance(value, Tensor):
            raise SpcoreError(f"A {type(value).__name__} cannot be split. Pass a 2-D or 4-D tensor as the mask.")
        return Mask.dense(value, *self.forward.shape)  # the caller's own mask says all there is to say about packing

    def _within_documents(self, mask: Mask) -> Mask:
        if len(self.forward.documents) == self.forward.shape[0]:
            return mask
        return self._memo(mask, lambda: mask & self.forward.default_mask(causal=False))

    def _memo(self, source: object, make: Callable[[], Mask]) -> Mask:
        if id(source) not in self._masks:
            self._masks[id(source)] = source, make()
        return self._masks[id(source)][1]

    def _split(self, shard: Shard, arguments: dict[str, Any], first: str, holders: list[str]) -> dict[str, Any]:
        hidden = self._split_hidden(shard, arguments[first])
        self.splits[id(arguments[first])] = arguments[first], hidden
        settled = {first: hidden, **{name: None for name in _WHOLE_BATCH_ARGUMENTS if name in arguments}}
        settled.update(dict.fromkeys(holders, carrier(hidden.device, spcore_shard=shard)))
        rest = self.tower.wrap.split(shard, {name: value for name, value in arguments.items() if name not in settled})
        del self.splits[id(arguments[first])]
        return {**arguments, **rest, **settled}

    def _split_hidden(self, shard: Shard, hidden: Tensor) -> Tensor:
        stays_split = is_shard(hidden) and hidden.tokens is self.layout  # type: ignore[attr-defined]
        if stays_split or not hidden.requires_grad or (self.layout.size == 1 and shard.index):
            return shard.split(hidden)
        if self._call.graph.is_averaged(hidden):
            return shard.split(hidden)
        local = enter_shard(hidden.flatten(0, -2), self.layout)
        return local if len(self.leading) == 1 else local[None]

    def _join(self, shard: Shard, tensor: Tensor) -> Tensor:
        """A layer's output or capture, with the shape that it would have unsplit."""
        for whole, local in self.splits.values():
            if tensor is local:
                return whole
        if tensor.shape[: len(self.leading)] == (1, self.layout.rows)[-len(self.leading) :] and (
            tensor.ndim > 2 or self.layout.rows > 1 or len(self.leading) == 1
        ):
            return shard.gather(tensor)
        if tensor.shape[:1] == (self.layout.rows,):
            return Sharded.of(tensor, self.layout, (self.layout.total,))
        raise UnsupportedModelError(
            f"Layer {shard.index} of {self.tower.label} returns a tensor of shape {list(tensor.shape)}, which has no "
            "entry for each token, and so would describe one shard alone. A plugin has to combine it."
        )

    def _run_tokenwise(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        hidden: Any = args[0] if len(args) == 1 and not kwargs else None
        if not self.started and isinstance(hidden, Tensor) and hidden.numel():  # there is no layout yet
            hidden = Sharded.evenly(hidden, self.parallel.group)
        if not is_shard(hidden):
            return module(*map_tensors(args, self._call.assemble), **kwargs)
        layout, leading, merge = hidden.tokens, hidden.leading, self.tower.spec.merge
        local = hidden.local if layout.counts[layout.rank] else hidden.local.repeat_interleave(merge, 0)
        given = local if len(leading) == 1 else local[None]
        with guard.tokenwise(self.parallel, module, given, merge), self._draws(layout):
            result = module(given) if len(leading) == 1 else module(given).squeeze(0)
        if len(result) == len(local):
            return Sharded.of(result[: layout.rows], layout, leading)
        return Sharded.of(result, layout.merged(merge), (*leading[:-1], leading[-1] // merge))


def _trained_on_all_ranks(layer: nn.Module, output: Any) -> Any:
    """The first trained layer's result takes a gradient even on a rank whose tokens have used none of its weights.

    Otherwise that rank would skip the backward pass of the next attention, in which the others wait for it.
    """
    hidden = output[0] if isinstance(output, tuple) else output
    if not isinstance(hidden, Tensor) or hidden.requires_grad or not any(p.requires_grad for p in layer.parameters()):
        return output
    trained = own_leaf(hidden).clone()  # the model may change it in place
    return map_tensors(output, lambda tensor: trained if tensor is hidden else tensor)


def _is_mask(name: str, value: Any) -> bool:
    return carried_mask(value) is not None or ("mask" in name and len(getattr(value, "shape", ())) == 4)
