"""Where a call of a parallel model begins and ends.

`Entry` overrides `forward` on the root, on each tower, and on the transformers models between them. A call passes
through several of these. The outermost starts the `Call`; each of them then prepares its own module.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from spcore.compat import conventions, dynamo
from spcore.compat import transformers as compat
from spcore.errors import SpcoreError
from spcore.kit import documents
from spcore.kit.shard import running_shard
from spcore.model.encoders.choice import run_encoder
from spcore.model.encoders.stock import EncoderCall
from spcore.model.entry.rank_check import Agreed, compare_ranks
from spcore.model.generation.cache_choice import cache_of, choose_cache, with_cache
from spcore.model.generation.cached_pass import CachedPass
from spcore.model.generation.filling_pass import WHY_WHOLE, FillingPass
from spcore.model.generation.shared_prompts import SharedPromptPass
from spcore.model.generation.split_cache import SplitCache, refuse_unsplit_use
from spcore.model.generation.withheld import WithheldCache
from spcore.model.loss import fused, head
from spcore.model.patching.arguments import by_name, by_position, parameter_names
from spcore.model.patching.hub_kernels import put_overrides_back
from spcore.model.patching.overrides import rebound, shadowed
from spcore.model.patching.patches import active_patches
from spcore.model.prologue.hooks import has_prologue_hooks
from spcore.model.prologue.outputs import aside_from_the_loss, for_the_caller, gather_features
from spcore.model.prologue.pixels import defer_pixels
from spcore.model.prologue.tables import table_changes
from spcore.model.prologue.wrapper_hooks import wrapper_hooks_on_shards
from spcore.model.replicas.randomness import first_ranks_host_draws
from spcore.model.sharing.shared_pass import SharedPass
from spcore.model.split.call import Call, Nesting, current_call, inside_call
from spcore.model.split.state import Parallel
from spcore.model.split.tower import SplitTower
from spcore.model.split.tower_pass import TowerPass
from spcore.model.wrappers.placement import compute_device
from spcore.model.wrappers.survey import Survey, take_survey
from spcore.nested import map_tensors

_dynamo_callback = dynamo.callback_reader()


@dataclass(frozen=True)
class _MethodCall:
    """`module.method(...)`, about to be made. `arguments` are by name, and spcore may still change them.

    Attributes:
        compiler: That of the `torch.compile` through which the call has come, if any.
    """

    module: nn.Module
    method: str
    original: Callable[..., Any]
    arguments: dict[str, Any]
    positional: int
    compiler: dynamo.Compiler | None

    def run_stock(self) -> Any:
        args, kwargs = by_position(self.arguments, self.positional)
        return self.original(*args, **kwargs)


@dataclass(frozen=True)
class Entry:
    """The override of a method by which a call may enter: `forward`, or one such as `get_image_features`."""

    parallel: Parallel
    method: str = "forward"

    @dynamo.never_traced
    def __call__(self, module: nn.Module, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return self._enter(module, original, args, kwargs, is_compiled=_dynamo_callback() is not None)

    @torch.compiler.disable  # the compiler is switched on again for each layer
    def _enter(
        self,
        module: nn.Module,
        original: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        *,
        is_compiled: bool,
    ) -> Any:
        compiler = dynamo.enclosing_compiler() if is_compiled else None
        arguments = by_name(parameter_names(type(module), self.method), args, kwargs)
        entered = _MethodCall(module, self.method, rebound(original, module), arguments, len(args), compiler)
        call = current_call()
        if call is not None and call.parallel is self.parallel:
            return _enter_module(call, entered)
        with self.parallel.group.call_lock:
            return _run_call(self.parallel, entered)


# Once for each call.


def _run_call(parallel: Parallel, entered: _MethodCall) -> Any:
    call, survey, agreed = _start_call(parallel, entered)
    if call.split:
        entered = replace(entered, arguments=defer_pixels(entered.arguments, call.device))
    if call.split and call.tracks_gradients:
        entered = replace(entered, arguments=map_tensors(entered.arguments, call.graph.with_true_gradient))
    with ExitStack() as stack:
        stack.callback(call.graph.close)
        stack.enter_context(inside_call(call))
        stack.enter_context(running_shard.set_to(None))  # a hook in another model's layer may have made this call
        stack.enter_context(first_ranks_host_draws(parallel.peers, agreed.host_fingerprints))
        if call.split:
            fused.patch_fused_loss(call)
            stack.enter_context(parallel.patches.applied())
            stack.enter_context(call.randomness.shared())
            stack.enter_context(conventions.explaining_unmatched_features())
        else:
            stack.enter_context(active_patches.set_to(None))
        if survey is None:
            return _run_module(call, entered)
        output = parallel.gradients.run(
            partial(_enter_module, call, entered),
            entered.arguments,
            parallel.tower_specs,
            survey,
            call.graph,
            compares_values=parallel.weights.enabled,
        )
        parallel.weights.check_suspects(parallel.root)
        return output


def _start_call(parallel: Parallel, entered: _MethodCall) -> tuple[Call, Survey | None, Agreed]:
    """Compare the ranks, and decide whether the call is split. Inside `unsplit` there is no survey."""
    module, arguments, group = entered.module, entered.arguments, parallel.group
    cache = cache_of(parallel, arguments)
    generation = None if parallel.alone else parallel.generation
    if generation is not None and generation.survey is not None and _only_decodes(module, cache):
        # The ranks have compared this generation's arguments and first call, and they share every token since.
        return Call(parallel, generation.device, split=True), generation.survey, Agreed()

    put_overrides_back(override.module for override in parallel.overrides)  # the user may have called `kernelize`
    survey = None if parallel.alone else take_survey(parallel.root, group)
    if isinstance(cache, WithheldCache):
        cache.refuse()
    if isinstance(cache, SplitCache) and parallel.alone:
        refuse_unsplit_use()
    device = compute_device(module, arguments.values(), [] if survey is None else survey.states)
    group.use_device(device)
    parallel.peers.use_device(device)
    agreed = Agreed()
    if survey is not None and parallel.peers.size > 1:
        agreed = compare_ranks(parallel, module, entered.method, arguments, survey, device)
    elif survey is not None and parallel.options.share_prefixes:  # which needs to know this on a single rank too
        agreed = Agreed(has_prologue_hooks=has_prologue_hooks(parallel, module))
    if generation is not None and generation.ends_together:
        generation.survey = survey

    split = not parallel.alone and (agreed.can_fill or isinstance(cache, SplitCache | None))
    if not split and not parallel.alone:
        parallel.whole.note(f"a call with a {type(cache).__name__}", WHY_WHOLE)
    if not split and torch.is_grad_enabled():
        parallel.note_unsplit_graph()
    call = Call(
        parallel,
        device,
        split=split,
        seed=agreed.seed,
        filled=cache if agreed.can_fill else None,
        splits_prologue=group.size > 1,
        has_prologue_hooks=agreed.has_prologue_hooks,
    )
    return call, survey, agreed


def _only_decodes(module: nn.Module, cache: object) -> bool:
    trains = module.training or torch.is_grad_enabled()
    return isinstance(cache, SplitCache) and cache.get_seq_length() > 0 and not trains


# Once for each module that the call enters.


def _enter_module(call: Call, entered: _MethodCall) -> Any:
    """A tower with `by_sample` first chooses how to run."""
    encoder = call.parallel.encoder_of(entered.module)
    if encoder is None or entered.method != "forward" or not call.split or call.is_on_shard:
        return _run_module(call, entered)
    _refuse_attention_weights(entered.module, entered.arguments)
    tower = EncoderCall(
        call,
        entered.module,
        entered.arguments,
        stock=lambda arguments: replace(entered, arguments=arguments).run_stock(),
        by_token=lambda call, arguments: _run_module(call, replace(entered, arguments=arguments)),
    )
    return run_encoder(encoder, tower)


def _run_module(call: Call, entered: _MethodCall) -> Any:
    parallel, module, arguments = call.parallel, entered.module, entered.arguments
    is_forward = entered.method == "forward"
    tower = parallel.tower_of(module) if is_forward else None
    head_name = head.head_name(module) if is_forward else None
    if not call.split:
        output = entered.run_stock()
        return output if head_name is None else head.finish_logits(call, module, output, arguments)

    nesting = _prepare_arguments(call, entered, tower)
    changes = compat.routed_configs([module], only=parallel.tower_config_ids())
    if head_name is not None:
        changes.update(head.head_changes(call, module, head_name, arguments))
    language_model = head.inner_language_model(module) if is_forward and head_name is None else None
    scores_inner_logits = language_model is not None and head.scores_inner_logits(call, module, arguments)
    if scores_inner_logits:
        changes.update(head.loss_changes(call, module))
        nesting = replace(nesting, takes_lazy_logits=True)
    wrapper_hooks: AbstractContextManager[None] = nullcontext()
    if call.splits_prologue:
        changes.update(table_changes(call, module))
        if language_model is not None:
            changes.update(table_changes(call, language_model))
        if nesting.in_transformers and not call.has_prologue_hooks:
            wrapper_hooks = wrapper_hooks_on_shards(module)
    with call.nested(nesting), shadowed(changes), wrapper_hooks:
        if tower is None:
            output = entered.run_stock()
        else:
            with _new_pass(call, tower, dict(arguments)).running():
                output = entered.run_stock()

    if head_name is not None or scores_inner_logits:
        output = head.finish_logits(call, module, output, arguments)
    if nesting.in_transformers and not call.nesting.in_transformers:
        output = for_the_caller(parallel, output)
        if call.has_shared and call.tracks_gradients:
            output = aside_from_the_loss(output)
    elif not is_forward and conventions.returns_features(parameter_names(type(module))):
        gather_features(parallel, output)
    if nesting.default_cache is not None and nesting.default_cache.cache is not None:
        output = with_cache(parallel, output, nesting.default_cache.cache)
    return output


def _prepare_arguments(call: Call, entered: _MethodCall, tower: SplitTower | None) -> Nesting:
    """Check them, and set the cache among them. Returns what the modules inside this one need to know."""
    module, arguments, packing = entered.module, entered.arguments, call.parallel.options.packing
    parameters = parameter_names(type(module), entered.method)
    call.parameters.update(parameters)
    _refuse_attention_weights(module, arguments)

    marks = {**call.nesting.marks, **documents.find_marks(arguments, packing=packing)}
    default_cache = choose_cache(call, module, parameters, arguments, tower, marks)
    if "attention_mask" in parameters and cache_of(call.parallel, arguments) is None:
        withheld = tower is not None and default_cache is not None and default_cache.cache is not None
        documents.prevent_packing_at_jumps(arguments, packing=packing, cache_withheld=withheld)
    if tower is None and conventions.has_own_decoder_inputs(parameters):
        if head.is_encoder_decoder(module) and cache_of(call.parallel, arguments) is None:  # with one, none is packed
            documents.refuse_packed_pair(type(module).__name__, arguments, packing=packing)
        marks = {}  # they are the encoder's, and the model hands each tower its own
    in_transformers = call.nesting.in_transformers or tower is not None or isinstance(module, PreTrainedModel)
    compiler = entered.compiler or call.nesting.compiler
    modules = (*call.nesting.entered, (module, arguments))
    return Nesting(marks, default_cache, in_transformers, compiler, entered=modules)


def _refuse_attention_weights(module: nn.Module, arguments: Mapping[str, Any]) -> None:
    wanted = arguments.get("output_attentions")
    if wanted is None:
        wanted = getattr(getattr(module, "config", None), "output_attentions", False)
    if wanted:
        raise SpcoreError(
            "output_attentions asks for length x length weights, which a split model never builds. "
            "Leave it out, or make that call inside spcore.unsplit(model)."
        )


def _new_pass(call: Call, tower: SplitTower, arguments: dict[str, Any]) -> TowerPass:
    cache = cache_of(call.parallel, arguments)
    shares = call.parallel.options.share_prefixes
    if cache is None:
        return SharedPass(call, tower, arguments) if shares else TowerPass(call, tower, arguments)
    if cache is call.filled:
        return FillingPass(call, tower, arguments, cache)
    if shares and cache.get_seq_length() == 0:
        return SharedPromptPass(call, tower, arguments, cache)
    return CachedPass(call, tower, arguments, cache)
