"""One pass through a tower: the stock `forward` runs, and finds layers that work on the shard."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from spcore.attention.config import AttentionConfig
from spcore.attention.cross import Source, attend_across
from spcore.attention.kernels.contract import Kernel
from spcore.attention.kernels.dropout import derive_seed
from spcore.attention.mask import Mask
from spcore.compat import transformers as compat
from spcore.compat.conventions import PACKING_ARGUMENTS
from spcore.compat.torch import own_modules
from spcore.distributed.layout import Layout
from spcore.errors import SpcoreError, UnsupportedModelError
from spcore.kit.attention_inputs import Keys, KeysAndValues
from spcore.kit.cache import LayerCache
from spcore.kit.documents import Marks
from spcore.kit.forward import Forward
from spcore.kit.lazy import Lazy, Sharded, assemble, enter_shard, is_shard
from spcore.kit.shard import Shard, running_shard
from spcore.kit.stacked import is_stacked
from spcore.model.guard import custom_attention
from spcore.model.hf.placeholder import placeholders_expected, plain_placeholder
from spcore.model.patching.arguments import by_name, by_position, hidden_states_name, parameter_names
from spcore.model.patching.modules import locate, unwrapped
from spcore.model.patching.overrides import Changes, ModuleProxy, shadowed
from spcore.model.split import recompute, streams
from spcore.model.split.call import Call
from spcore.model.split.layer_masks import LayerMasks, mask_names
from spcore.model.split.memories import Memories
from spcore.model.split.results import trained_on_all_ranks, with_whole_shape
from spcore.model.split.tokenwise import run_on_streams, run_tokenwise, share_tokens
from spcore.model.split.tower import SplitTower
from spcore.nested import map_tensors

# How much dearer than the mean a rank may get, so that whole images stay on one rank.
_SLACK = {"text": 0.0, "vision": 0.1, "audio": 0.1}
_TOKEN_COST = 5  # a token's projections and MLP cost about as much as attending to this many keys per hidden unit


class TowerPass:
    """Checkpoints keep this alive until the backward pass, so it lets go of all whole tensors when the pass ends.

    `forward`, `layout` and `token_shape` are known from the first layer on, once the pass has `started`.

    Attributes:
        token_shape: The dimensions of the whole hidden states that count tokens: `(batch size, length)` or `(length,)`.
        past: How many tokens of each batch row are cached.
        builds_cache: Whether each token mixer has to store something.
        implementation: The `attn_implementation` that the model was loaded with.
        strategy: The one that `parallelize` was given.
        ignored_arguments: Those that attention may be handed, and that the model or the plugin accounts for.
        splits: The whole tensors that have been split so far, with their shards, by id. Layers share most arguments.
    """

    forward: Forward
    layout: Layout
    token_shape: tuple[int, ...]
    past = 0
    builds_cache = False
    _masks: LayerMasks

    def __init__(self, call: Call, tower: SplitTower, arguments: dict[str, Any]) -> None:
        if len(tower.layers) > len(tower.layer_states):
            raise SpcoreError(f"{tower.label} has gained layers. Call spcore.restore, then parallelize it again.")
        self.implementation = compat.implementation_of(getattr(tower.spec.module, "config", None))
        self.strategy = call.parallel.engine.planner.strategy
        self.ignored_arguments = frozenset(call.parameters | tower.wrap.ignored)
        self.splits: dict[int, tuple[Tensor, Tensor]] = {}
        self.started = False
        self._call = call
        self._parallel = call.parallel
        self._randomness = call.randomness
        self._tower = tower
        self._arguments = arguments
        self._memories = Memories(tower, call.parallel.group, call.graph)
        self._compiler = call.nesting.compiler

    @contextmanager
    def running(self) -> Iterator[None]:
        """Inside, the tower's own `forward` finds proxies in place of its layers and its token-wise modules.

        The layers assign `running_shard` and `placeholders_expected` as they come and go. Both are put back here.
        """
        changes = {**compat.routed_configs(self._tower.routed), **self._proxies()}
        if self._compiler is not None:
            for layer in self._tower.layers:
                changes.update(recompute.compile_changes(layer, self._compiler))
        # What transformers' own prologue makes of a mask is a plugin's to describe, or is refused.
        is_stock = compat.is_own_function(type(self._tower.spec.module).forward)
        try:
            with shadowed(changes), running_shard.set_to(None), placeholders_expected.set_to(is_stock):
                yield
        finally:
            self._arguments.clear()
            self.splits.clear()
            vars(self).pop("_masks", None)  # not there if no layer has run
            del self._call, self._memories

    def _proxies(self) -> Changes:
        spec = self._tower.spec
        layers = [ModuleProxy(layer, partial(self.run_layer, index)) for index, layer in enumerate(self._tower.layers)]
        proxies: Changes = {locate(spec.module, spec.layers): layers}
        for path in spec.tokenwise:
            parent, name = locate(spec.module, path)
            module = own_modules(parent)[name]
            if isinstance(module, nn.ModuleList):
                proxies[parent, name] = [ModuleProxy(item, self._run_tokenwise) for item in module]
            elif module is not None:
                proxies[parent, name] = ModuleProxy(module, self._run_tokenwise)
        return proxies

    # A layer's way, in order.

    def run_layer(self, index: int, layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """What the layer's proxy does: takes the whole batch's arguments, and returns what looks like whole results."""
        placeholders_expected.value = True
        layer_class = unwrapped(layer).__class__  # not `type`: in `spcore plan`, the layer is a proxy
        arguments = by_name(parameter_names(layer_class), args, kwargs)
        hidden_name = hidden_states_name(arguments)
        hidden = arguments[hidden_name]

        # 1. Find the layer's mask. The first layer also decides which rank gets which tokens.
        if not self.started:
            self._describe_batch(hidden)
        self._check_same_tokens(index, hidden)
        masks = mask_names(self._tower.spec, arguments)
        mask = self._masks.of_layer(arguments, masks)
        self._place_tokens(arguments, mask, hidden.shape[-1])
        shard = self._new_shard(index, mask)
        if masks:
            shard.implied_causal = getattr(arguments[masks[0]], "implied_causal", None)

        # 2. Split its arguments.
        arguments = self._split_arguments(shard, arguments, hidden_name, masks)
        arguments[hidden_name] = self._prepare_backward(index, layer, arguments[hidden_name])

        # 3. Call it. transformers' hooks may meanwhile add to the lists in which they capture outputs.
        captures = [(values, len(values)) for values in compat.captured_outputs(layer)]
        output = self._call_layer(shard, layer, arguments, len(args))

        # 4. Give its results their whole shapes.
        output = self._join_results(shard, output, captures)
        placeholders_expected.value = False
        return output

    def _describe_batch(self, hidden: Tensor) -> None:
        tower = self._tower
        self._parallel.group.check_can_send(hidden.device, tower.label)
        if not self.past:
            custom_attention.check(tower.spec, hidden.device, tower.plain_functions)
        self.token_shape = streams.token_shape_of(tower.spec, hidden)
        if 0 in self.token_shape:
            raise SpcoreError(f"{tower.label} was given no tokens. Pass at least one, or leave that input out.")
        length = self.past + self.token_shape[-1]
        masks = self._call.masks.take(self._batch_size * length)
        self.forward = Forward(tower.spec, self._arguments, (self._batch_size, length), self.past, masks, self._marks())
        self._masks = LayerMasks(tower, self.forward)

    @property
    def _batch_size(self) -> int:
        return self.token_shape[0] if len(self.token_shape) == 2 else 1

    def _marks(self) -> Marks:
        """The caller's packing and padding, which describe the text alone."""
        return self._call.nesting.marks if self._tower.spec.kind == "text" else {}

    def _check_same_tokens(self, index: int, hidden: Tensor) -> None:
        token_shape = streams.token_shape_of(self._tower.spec, hidden)
        if token_shape != self.token_shape:
            raise UnsupportedModelError(
                f"Layer {index} of {self._tower.label} gets tokens of shape {list(token_shape)}, but the first "
                f"got {list(self.token_shape)}. A stack that adds or drops tokens needs a plugin that splits each "
                "stage."
            )

    def _place_tokens(self, arguments: Mapping[str, Any], mask: Mask | None, width: int) -> None:
        if not self.started:
            self.layout = self._choose_layout(mask, width)
            self.started = True

    def _new_shard(self, index: int, mask: Mask | None) -> Shard:
        return Shard(self, index, mask)

    def _choose_layout(self, first_mask: Mask | None, width: int) -> Layout:
        return self._balanced(self._masks.to_balance(first_mask), width)

    def _balanced(self, masks: list[Mask], width: int) -> Layout:
        spec = self._tower.spec
        merge = spec.merge if len(masks[0]) % spec.merge == 0 else 1
        planner = self._parallel.engine.planner
        layout = planner.layout(masks, merge=merge, slack=_SLACK[spec.kind], token_cost=_TOKEN_COST * width)
        self._tower.record.start(layout)
        return layout

    def _split_arguments(
        self, shard: Shard, arguments: dict[str, Any], hidden_name: str, masks: list[str]
    ) -> dict[str, Any]:
        whole_hidden = arguments[hidden_name]
        spec = self._tower.spec
        local_hidden = self._split_hidden(shard, streams.tokens_first(spec, whole_hidden))
        local_hidden = streams.as_the_layer_takes(spec, local_hidden)
        placeholder = plain_placeholder(local_hidden.device, shard)
        by_core: dict[str, Any] = {hidden_name: local_hidden}
        by_core.update({name: None for name in PACKING_ARGUMENTS if name in arguments})
        by_core.update({name: placeholder for name in masks})
        if spec.memory:
            by_core.update(self._memories.split_arguments(shard, arguments, local_hidden.device))

        # Another argument may be the very same tensor as the hidden states.
        self.splits[id(whole_hidden)] = (whole_hidden, local_hidden)
        others = {name: value for name, value in arguments.items() if name not in by_core}
        by_plugin = self._tower.wrap.split(shard, others)
        del self.splits[id(whole_hidden)]
        return {**arguments, **by_plugin, **by_core}

    def _split_hidden(self, shard: Shard, hidden: Tensor) -> Tensor:
        """Hidden states that come from replicated code, and take a gradient, get their true one here."""
        local = hidden.on(self.layout, self.token_shape) if isinstance(hidden, Lazy) else None
        if local is None:
            hidden = assemble(hidden)
            is_from_previous_layer = self.layout.size == 1 and shard.index > 0  # those hand on ordinary tensors
            if is_from_previous_layer or not hidden.requires_grad or self._call.graph.is_averaged(hidden):
                return shard.split(hidden)
            local = enter_shard(hidden.flatten(0, len(self.token_shape) - 1), self.layout)
        return local[None] if len(self.token_shape) == 2 else local

    def _prepare_backward(self, index: int, layer: nn.Module, local_hidden: Tensor) -> Tensor:
        """Returns the hidden states to give to the layer."""
        local_hidden = self._parallel.gradients.layer_input(layer, local_hidden)
        self._call.graph.note_argument(local_hidden)
        if self._tower.spec.stream_dim is not None:  # most modules in the layer take one stream
            self._call.graph.token_shapes.add(torch.Size([1, self.layout.rows]))
        if self._call.tracks_gradients:
            self._tower.layer_states[index].last_graph_is_split = True
        return local_hidden

    def _call_layer(self, shard: Shard, layer: nn.Module, arguments: dict[str, Any], positional: int) -> Any:
        call, parallel = self._call, self._parallel
        local_hidden = arguments[hidden_states_name(arguments)]
        args, kwargs = by_position(arguments, positional)
        running_shard.value = shard
        with call.running_on_shard(), ExitStack() as stack:
            if not self.past:  # the guard has seen the layer in the prompt's pass
                stack.enter_context(
                    parallel.guard.around_layer(self._tower.spec, layer, arguments, positional, call.graph)
                )
            if parallel.options.offload_activations:
                stack.enter_context(parallel.offload.around_layer(layer, local_hidden, parallel.towers))
            stack.enter_context(call.randomness.on_shard(self.layout))
            output = recompute.call_layer(layer, shard, args, kwargs)

        # Code between the layers may still ask for the shard. It gets a copy: a checkpoint needs this one as it is.
        between_layers = self._new_shard(shard.index, shard.given_mask)
        between_layers.in_layer = False
        running_shard.value = between_layers
        self._check_mixed(shard)
        if shard.records_graph and self.layout.size > 1 and not local_hidden.requires_grad:
            output = trained_on_all_ranks(layer, output)
        return output

    def _check_mixed(self, shard: Shard) -> None:
        if self._tower.layer_states[shard.index].has_mixers and not shard.mixed:
            raise UnsupportedModelError(
                f"Layer {shard.index} of {self._tower.label} computed its attention without transformers' attention "
                "interface, so it saw one shard alone. Undo the patch that replaced it, or use a plugin for it. "
                "If you replaced the layer after parallelize, call spcore.restore and parallelize again."
            )

    def _join_results(self, shard: Shard, output: Any, captures: list[tuple[list[Any], int]]) -> Any:
        """`captures` has each of transformers' lists, and its length before the layer ran."""
        joined: dict[int, Tensor] = {}  # a tensor that is both captured and returned stays one tensor

        def join(local: Tensor) -> Tensor:
            self._call.graph.note(local)
            return joined.setdefault(id(local), self._join(shard, local))

        for values, earlier in captures:
            values[earlier:] = map_tensors(values[earlier:], join)
        whole = self._tower.wrap.whole_results
        if whole and isinstance(output, tuple):
            return tuple(item if place in whole else map_tensors(item, join) for place, item in enumerate(output))
        return map_tensors(output, join)

    def _join(self, shard: Shard, local: Tensor) -> Tensor:
        return with_whole_shape(shard, local, self._tower.label)

    def _run_tokenwise(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """What the proxy of one of `Tower.tokenwise` does."""
        if self._call.is_on_shard:  # a hook has called it
            return module(*args, **kwargs)
        hidden = args[0] if len(args) == 1 and not kwargs else None
        if is_stacked(hidden) and self._tower.spec.stream_dim == 0:
            return run_on_streams(self._call, module, hidden)
        if not self.started and isinstance(hidden, Tensor) and hidden.numel():  # there is no layout yet
            if isinstance(hidden, Lazy) or not self.past:  # a decoding step is cheaper to compute than to send
                hidden = share_tokens(self._tower.spec, hidden, self._parallel.group)
        elif isinstance(hidden, Lazy) and not is_shard(hidden) and hidden.shape[:-1] == self.token_shape:
            local = hidden.on(self.layout, self.token_shape)  # the model has rearranged it since the last layer
            hidden = hidden if local is None else Sharded.of(local, self.layout, self.token_shape)
        if is_shard(hidden):
            return run_tokenwise(self._call, module, hidden, self._tower.spec.merge)
        return module(*map_tensors(args, assemble), **kwargs)

    # What a `Shard` asks of its pass. A checkpoint's recomputation asks too, after the pass has ended.

    def kernel(self, config: AttentionConfig, device: torch.device) -> Kernel:
        return self._parallel.engine.kernel(config, device)

    def attend(
        self, shard: Shard, q: Tensor, keys: Keys, mask: Mask, config: AttentionConfig, sinks: Tensor | None
    ) -> Tensor:
        seed = self.dropout_seed(config) if config.dropout else None
        out, plan = self._parallel.engine.attend(q, keys, self._layout_of(shard), mask, config, sinks, seed=seed)
        self._tower.record.note(shard.index, plan, self.kernel(config, q.device).name)
        return out

    def _layout_of(self, shard: Shard) -> Layout:
        return self.layout

    def group_seed(self, purpose: str) -> int:
        return self._randomness.group_seed(purpose)

    def dropout_seed(self, config: AttentionConfig) -> int:
        """The ranks along a tensor axis draw alike if each has all the heads, and apart if each has its own."""
        peers = self._parallel.peers
        axis_size = peers.size // self._parallel.group.size
        all_heads = getattr(getattr(self._tower.spec.module, "config", None), "num_attention_heads", None)
        has_own_heads = config.heads * axis_size == all_heads
        return derive_seed(self.group_seed("attention"), peers.rank % axis_size if has_own_heads else 0)

    def attend_to_memory(
        self, shard: Shard, q: Tensor, keys: KeysAndValues, own: KeysAndValues | None, config: AttentionConfig
    ) -> Tensor:
        assert shard.memory is not None
        sources = [Source(*keys, shard.memory.layout, shard.memory.mask)]
        if own is not None:
            sources.append(Source(*own, self.layout, shard.mask))
        seed = self.dropout_seed(config) if config.dropout else 0
        out, sent_bytes = attend_across(self._parallel.engine, q, self.layout, sources, config, seed)
        if not self.past:  # the record stays the prompt's
            self._tower.record.cross_bytes[shard.index] = sent_bytes
        return out

    def layer_cache(self, index: int) -> LayerCache | None:
        return None

    def note_uncached(self, mixer: nn.Module) -> None:
        """In a pass that builds a cache: this token mixer has stored nothing."""

    def recomputing(self, shard: Shard) -> AbstractContextManager[None]:
        layer = self._tower.layers[shard.index]
        return recompute.layer_reentered(layer, shard, self._parallel.patches, self._compiler)
