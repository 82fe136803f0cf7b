"""Making a model parallel, and stock again."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from spcore.attention.engine import Engine
from spcore.distributed.agreement import agree, describe
from spcore.distributed.group import Group
from spcore.errors import PluginError, RankMismatchError, SpcoreError
from spcore.host.registry import get_registry
from spcore.kit.family import Tower
from spcore.kit.wrap import Wrap
from spcore.log import get_logger
from spcore.model.discovery.backends import Backends
from spcore.model.discovery.detect import Detection, detect, mixers
from spcore.model.entry.entry import Entry, run_projector
from spcore.model.generation.generate import generation_overrides
from spcore.model.gradients.sync import GradientSync
from spcore.model.guard import guard
from spcore.model.hf import attention as bridge
from spcore.model.patching.overrides import Override, locate, shadowed, unwrapped
from spcore.model.patching.patches import Patches
from spcore.model.replicas.weights import WeightCheck
from spcore.model.report.plans import Record
from spcore.model.report.whole import WholeParts, watch_unsplit_modules
from spcore.model.split.memory import tile_mlps
from spcore.model.split.recompute import Recover
from spcore.model.split.state import Options, Parallel, SplitTower, find_parallel, parallel_of
from spcore.model.wrappers.placement import compute_device
from spcore.model.wrappers.survey import inner_model, survey

Model = TypeVar("Model", bound=nn.Module)
log = get_logger("spcore.model")
_FEATURE_METHODS = re.compile(r"get_\w+_features")


def parallelize(
    model: Model,
    group: Any = None,
    *,
    strategy: str = "auto",
    ulysses_size: int | None = None,
    backend: str | None = None,
    keep_logits: bool = False,
    sync_gradients: bool | Literal["auto"] = "auto",
    check_inputs: bool = True,
    tile_mlp: bool = False,
    offload_activations: bool = False,
    check_weights: bool | Literal["deferred"] | None = None,
    packing: bool = True,
) -> Model:
    """Make `model` split its tokens over `group`, in place. Every rank then gives it the same, whole batch.

    group: a `ProcessGroup`, a 1-D `DeviceMesh`, or None for the world (one rank without `torch.distributed`).
    strategy: "auto", "ulysses", "ring" or "hybrid".
    ulysses_size: how many ranks trade tokens for heads; the ring runs across such blocks.
    backend: the kernel plugin to force, or "portable".
    keep_logits: return the logits also when `labels` are given.
    sync_gradients: average the gradients over the group: always, never, or unless a wrapper does it already.
    check_inputs: compare the contents of the ranks' batches. Shapes are compared in any case.
    tile_mlp: run each MLP in tiles of tokens, and compute it again in the backward pass, to save memory.
    offload_activations: keep the inputs of checkpointed layers in host memory until the backward pass.
    check_weights: compare the ranks' weights and buffers, now and while running; "deferred" starts at the first call.
        By default, as `check_inputs`.
    packing: take a reset in `position_ids` for the start of a new document.
    """
    ranks = Group.of(group)
    if isinstance(model, nn.Module):
        ranks.use_device(compute_device(model))
    options = Options(
        strategy=strategy,
        ulysses_size=ulysses_size,
        backend=backend,
        keep_logits=keep_logits,
        sync_gradients=sync_gradients,
        check_inputs=check_inputs,
        tile_mlp=tile_mlp,
        offload_activations=offload_activations,
        check_weights=check_inputs if check_weights is None else check_weights,
        packing=packing,
    )
    parallel = None
    try:
        with _failing_together(ranks):
            if sync_gradients not in (True, False, "auto"):
                raise SpcoreError(f'sync_gradients must be True, False or "auto", not {sync_gradients!r}.')
            if check_weights not in (True, False, "deferred", None):
                raise SpcoreError(f'check_weights must be True, False, "deferred" or None, not {check_weights!r}.')
            root = inner_model(model)  # DDP and a DeepSpeed engine are found at each call
            engine, found = Engine(ranks, Backends(backend), strategy, ulysses_size), detect(root)
            if find_parallel(model) is not None:
                raise SpcoreError(
                    "The model is already parallel. Call spcore.restore(model) before changing the options."
                )
            present = survey(root, ranks)
            compared = None if options.check_weights == "deferred" else present
            weights = WeightCheck(ranks, compared, enabled=bool(options.check_weights))
            gradients = GradientSync(root, ranks, sync_gradients)
            parallel = Parallel(root, engine, options, Patches(found.patches), gradients, weights, WholeParts(ranks))
            parallel.towers = [_split_tower(tower, found, ranks) for tower in found.towers if not tower.replicated]
        _check_ranks_agree(parallel, found)
        with _failing_together(ranks):
            bridge.register()
            parallel.overrides.extend(_overrides(parallel, found))
            for module in _entries(parallel):
                parallel.hooks.append(module.register_load_state_dict_post_hook(parallel.weights.note_load))
            guard.check_model(parallel, found.projectors)
    except BaseException:
        if parallel is not None:
            _undo(parallel)
        raise
    for tower in parallel.towers:
        fields = {"rank": ranks.rank, "ranks": ranks.size, "tower": tower.label, "plugin": tower.spec.plugin}
        log.info("parallelized", **fields, strategy=strategy, kernel=backend or "auto")
    return model


def restore(model: Model) -> Model:
    """Undo `parallelize`. A model that is not parallel is returned as it is."""
    while (parallel := find_parallel(model)) is not None:
        _undo(parallel)
    return model


@contextmanager
def no_sync(model: nn.Module) -> Iterator[None]:
    """Backward passes inside leave each rank's gradients unaveraged. The next one outside averages the sum."""
    with shadowed({(parallel_of(model).gradients, "postponed"): True}):
        yield


@contextmanager
def keep_logits(model: nn.Module) -> Iterator[None]:
    """Inside, the model returns its logits also when it is given `labels`, as with `keep_logits=True`."""
    parallel = parallel_of(model)
    with shadowed({(parallel, "options"): replace(parallel.options, keep_logits=True)}):
        yield


@contextmanager
def unsplit(model: nn.Module) -> Iterator[None]:
    """Inside, the model runs as stock on this rank alone, with no collective."""
    with shadowed({(parallel_of(model), "alone"): True}):
        yield


def _undo(parallel: Parallel) -> None:
    parallel.gradients.undo()
    while parallel.overrides:
        parallel.overrides.pop().undo()
    while parallel.hooks:
        parallel.hooks.pop().remove()


@contextmanager
def _failing_together(group: Group) -> Iterator[None]:
    """If the block raises on one rank (a plugin is missing there, say), it raises on all."""
    try:
        yield
    except Exception as error:
        group.all_gather_objects(f"{type(error).__name__}: {error}")
        raise
    for rank, error_text in enumerate(group.all_gather_objects(None)):
        if error_text is not None:
            raise RankMismatchError(f"parallelize failed on rank {rank}, and so on all. {error_text}")


def _check_ranks_agree(parallel: Parallel, found: Detection) -> None:
    group, options = parallel.group, parallel.options
    _ = group.nodes  # a collective, made here so that planning needs none
    if group.size == 1:
        return
    facts = {name: repr(value) for name, value in asdict(options).items()}
    facts["the towers"] = repr([(tower.name, tower.plugin) for tower in found.towers])
    facts["the patches"] = repr([(patch.path, patch.plugin) for patch in found.patches])
    agree(group, facts, what="options or plugins", remedy="Use the same arguments and plugins on every rank.")
    facts = {}
    for tower in parallel.towers:
        settings = tower.spec.module.config.to_dict() if isinstance(tower.spec.module, PreTrainedModel) else {}
        facts.update({f"{tower.label}'s {k}": describe(v) for k, v in settings.items() if not k.startswith("_")})
    for name, tensor in (*parallel.root.named_parameters(), *parallel.root.named_buffers()):
        # Shards of a weight (FSDP2's, ZeRO-3's) rightly differ between ranks.
        whole = type(tensor) in (nn.Parameter, Tensor) and tensor.layout == torch.strided
        with torch.enable_grad():
            facts[name] = describe(tensor, contents=options.check_weights not in (False, "deferred") and whole)
    remedy = "Load one checkpoint on every rank, or set the same seed before creating weights such as a new head."
    agree(group, facts, what="weights or configs", remedy=remedy)


def _split_tower(tower: Tower, found: Detection, group: Group) -> SplitTower:
    answers = list(get_registry().answers("spcore_wrap", tower=tower))
    answers = [(plugin, wrap) for plugin, wrap in answers if plugin.name == tower.plugin] or answers
    if len(answers) > 1 or not all(isinstance(wrap, Wrap) for _, wrap in answers):
        raise PluginError(
            f"{' and '.join(plugin.name for plugin, _ in answers)} answered spcore_wrap for `{tower.name}` with "
            f"{[wrap for _, wrap in answers]}. One plugin at most may answer, with a spcore.Wrap."
        )
    steps = tower.layers.split(".")
    around = [tower.module, *(locate(tower.module, ".".join(steps[: depth + 1]))[0] for depth in range(len(steps)))]
    inside = [module for _, layer in found.layers(tower) for module in layer.modules()]
    routed = [module for module in (*around, *inside) if "config" in vars(module)]
    recovers = [[Recover() for _ in mixers(tower, layer)] for _, layer in found.layers(tower)]
    record = Record(tower.name or type(tower.module).__name__, tower.plugin, group.rank)
    return SplitTower(tower, answers[0][1] if answers else Wrap(), routed, recovers, record)


def _overrides(parallel: Parallel, found: Detection) -> Iterator[Override]:
    yield from parallel.patches.override_methods()
    if parallel.options.tile_mlp:
        yield from tile_mlps(parallel)
    for projector in found.projectors:
        if projector.tokenwise:
            owner, name = locate(projector.module, projector.path)
            yield Override(unwrapped(getattr(owner, name)), "forward", run_projector)
    yield from watch_unsplit_modules(parallel.root, found)
    for tower in parallel.towers:
        for layer, recovers in zip(tower.layers, tower.recovers, strict=True):
            for (_, mixer), recover in zip(mixers(tower.spec, layer), recovers, strict=True):
                yield Override(mixer, "forward", recover)
    for module in _entries(parallel):
        methods = filter(_FEATURE_METHODS.fullmatch, dir(type(module))) if isinstance(module, PreTrainedModel) else ()
        for method in ("forward", *methods):
            yield Override(module, method, Entry(parallel, method))
        yield from generation_overrides(parallel, module)


def _entries(parallel: Parallel) -> list[nn.Module]:
    """The modules by which a call may enter: the root, the towers, and the transformers models between."""
    entries = [unwrapped(parallel.root)]
    for tower in parallel.towers:
        steps = tower.spec.name.split(".")
        around = (parallel.root.get_submodule(".".join(steps[:depth])) for depth in range(len(steps)))
        entries += [*(module for module in around if isinstance(module, PreTrainedModel)), tower.spec.module]
    return list(dict.fromkeys(entries))
