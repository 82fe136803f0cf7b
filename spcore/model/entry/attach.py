"""Attaches spcore to a model, and detaches it again."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from spcore.attention.engine import Engine, SelectKernel
from spcore.compat.dynamo import CALL_WITH_HOOKS
from spcore.compat.hub_kernels import KERNELIZING_METHODS
from spcore.distributed.agreement import agree, describe
from spcore.distributed.decoding_channel import DecodingChannel
from spcore.distributed.group import Group
from spcore.errors import RankMismatchError, SpcoreError
from spcore.log import get_logger
from spcore.model.discovery.backends import Backends
from spcore.model.discovery.detect import Detection, detect, find_wrap
from spcore.model.discovery.remedies import saying_what_works
from spcore.model.discovery.towers import mixers
from spcore.model.entry.drop_path import share_sample_draws
from spcore.model.entry.entry import Entry
from spcore.model.entry.overflow import share_overflows
from spcore.model.entry.unsplit_modules import watch_unsplit_modules
from spcore.model.generation.generate import generation_overrides
from spcore.model.gradients.sync import GradientSync
from spcore.model.guard.guard import Guard
from spcore.model.hf.attention import register_implementation
from spcore.model.patching.arguments import parameter_names
from spcore.model.patching.hub_kernels import kernelize_around_overrides
from spcore.model.patching.modules import locate, modules_along, unwrapped
from spcore.model.patching.overrides import Override
from spcore.model.patching.patches import Patches
from spcore.model.prologue.pixels import DeferringCall
from spcore.model.prologue.rules import install_rules
from spcore.model.replicas.weights import WeightCheck
from spcore.model.report.whole import WholeParts
from spcore.model.split.chunked_mlp import chunk_mlps
from spcore.model.split.encoder import Encoder
from spcore.model.split.offload import HostOffload
from spcore.model.split.recompute import MixerForward
from spcore.model.split.state import Options, Parallel, find_parallel
from spcore.model.split.tokenwise import run_projector
from spcore.model.split.tower import SplitTower
from spcore.model.wrappers.model_parallel import find_peers
from spcore.model.wrappers.partial_gradients import sum_partial_gradients
from spcore.model.wrappers.placement import compute_device
from spcore.model.wrappers.survey import inner_model, take_survey

log = get_logger("spcore.model")
_FEATURE_METHODS = re.compile(r"get_\w+_features")


@dataclass(frozen=True, kw_only=True)
class Parts:
    """The parts that need real values in the tensors. `spcore plan`, whose tensors have none, passes its own.

    Attributes:
        select_kernel: By default, the backend plugins are asked.
    """

    select_kernel: SelectKernel | None = None
    guard_class: type[Guard] = Guard
    offload: HostOffload = field(default_factory=HostOffload)


def attach(model: nn.Module, group: Group, options: Options, parts: Parts) -> None:
    """Make the model parallel on all ranks; or raise on all, and leave it as it was."""
    peers = group
    if isinstance(model, nn.Module):  # anything else is refused below, with the other ranks
        peers = find_peers(model, group)
        device = compute_device(model)
        group.use_device(device)
        peers.use_device(device)
    parallel = None
    try:
        with _failing_together(peers), saying_what_works(model):
            parallel, found = _prepare(model, group, peers, options, parts)
        _check_ranks_agree(parallel, found)
        with _failing_together(peers), saying_what_works(model):
            _check_weights_agree(parallel)
            _install(parallel, found)
    except BaseException:
        if parallel is not None:
            detach(parallel)
        raise
    if group.size == 1 and peers.size > 1:
        why = "Ranks along the tensor axis need the same tokens, and the group has no others. Raise fsdp_size."
        parallel.whole.note("the sequence", why)
    for tower in parallel.towers:
        log.info(
            "parallelized",
            rank=group.rank,
            ranks=group.size,
            tower=tower.label,
            plugin=tower.spec.plugin,
            strategy=options.strategy,
            kernel=options.backend or "auto",
        )


def detach(parallel: Parallel) -> None:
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


def _prepare(
    model: nn.Module, group: Group, peers: Group, options: Options, parts: Parts
) -> tuple[Parallel, Detection]:
    """Ask the plugins, and build the model's state. Nothing is changed yet."""
    _check_options(options)
    root = inner_model(model)  # DDP and a DeepSpeed engine are found at each call
    engine = Engine(group, parts.select_kernel or Backends(options.backend), options.strategy, options.ulysses_size)
    found = detect(root)
    if find_parallel(model) is not None:
        raise SpcoreError("The model is already parallel. Call spcore.restore(model) before changing the options.")
    survey = take_survey(root, group)
    # Unless that is deferred, `_check_weights_agree` compares the weights that are there now, within the group.
    compared = None if options.check_weights == "deferred" or peers is not group else survey
    patches = Patches(found.patches)
    channel = DecodingChannel(group)
    parallel = Parallel(
        root=root,
        options=options,
        towers=[SplitTower(tower, find_wrap(tower), group.rank) for tower in found.towers if not tower.replicated],
        encoders=[Encoder(tower) for tower in found.towers if tower.by_sample],
        engine=engine,
        peers=peers,
        channel=channel,
        peers_channel=channel if peers is group else DecodingChannel(peers),
        patches=patches,
        guard=parts.guard_class(root, patches),
        gradients=GradientSync(root, group, peers, options.sync_gradients),
        weights=WeightCheck(peers, compared, enabled=bool(options.check_weights)),
        offload=parts.offload,
        whole=WholeParts(peers),
    )
    return parallel, found


def _check_options(options: Options) -> None:
    if options.sync_gradients not in (True, False, "auto"):
        raise SpcoreError(f'sync_gradients must be True, False or "auto", not {options.sync_gradients!r}.')
    if options.check_weights not in (True, False, "deferred"):
        raise SpcoreError(f'check_weights must be True, False, "deferred" or None, not {options.check_weights!r}.')


def _check_ranks_agree(parallel: Parallel, found: Detection) -> None:
    _ = parallel.group.nodes  # a collective, made here so that planning needs none
    if parallel.peers.size == 1:
        return
    facts = {name: repr(value) for name, value in asdict(parallel.options).items()}
    facts["the towers"] = repr([(tower.name, tower.plugin) for tower in found.towers])
    facts["the patches"] = repr([(patch.path, patch.plugin) for patch in found.patches])
    remedy = "Use the same arguments and plugins on every rank."
    agree(parallel.peers, facts, what="options or plugins", remedy=remedy)


def _check_weights_agree(parallel: Parallel) -> None:
    if parallel.group.size == 1:
        return
    remedy = "Load one checkpoint on every rank, or set the same seed before creating weights such as a new head."
    facts = {**_describe_configs(parallel), **_describe_weights(parallel)}
    agree(parallel.group, facts, what="weights or configs", remedy=remedy)


def _describe_configs(parallel: Parallel) -> dict[str, str]:
    facts = {}
    for tower in parallel.towers:
        if isinstance(tower.spec.module, PreTrainedModel):
            for key, value in tower.spec.module.config.to_dict().items():
                if not key.startswith("_"):
                    facts[f"{tower.label}'s {key}"] = describe(value)
    return facts


def _describe_weights(parallel: Parallel) -> dict[str, str]:
    compares_values = parallel.options.check_weights not in (False, "deferred")
    facts = {}
    for name, tensor in (*parallel.root.named_parameters(), *parallel.root.named_buffers()):
        # Shards of a weight (FSDP2's, ZeRO-3's) rightly differ between ranks.
        is_whole = type(tensor) in (nn.Parameter, Tensor) and tensor.layout == torch.strided
        with torch.enable_grad():  # so that the description says whether it trains
            facts[name] = describe(tensor, contents=compares_values and is_whole)
    return facts


def _install(parallel: Parallel, found: Detection) -> None:
    register_implementation()
    install_rules()
    for override in _overrides(parallel, found):  # one by one, so that an error leaves none unlisted
        parallel.overrides.append(override)
    for module in _entry_modules(parallel):
        parallel.hooks.append(module.register_load_state_dict_post_hook(parallel.weights.note_load))
    with parallel.running_alone():
        parallel.guard.check_model([tower.spec for tower in parallel.towers], found.projectors)


def _overrides(parallel: Parallel, found: Detection) -> Iterator[Override]:
    """All that spcore changes in a model. On one method, a later override is outside an earlier one."""
    yield from parallel.patches.override_methods()
    yield from sum_partial_gradients(parallel.root)
    yield from share_sample_draws(parallel.towers)
    yield from share_overflows(parallel.towers)
    if parallel.options.tile_mlp:
        yield from chunk_mlps(parallel)
    for projector in found.projectors:
        if projector.tokenwise:
            parent, name = locate(projector.module, projector.path)
            yield Override(unwrapped(getattr(parent, name)), "forward", run_projector)
    yield from watch_unsplit_modules(parallel.root, found)
    for tower in parallel.towers:
        for layer, state in zip(tower.layers, tower.layer_states, strict=True):
            for mixer in mixers(tower.spec, layer):
                yield Override(mixer, "forward", MixerForward(state))
    for module in _entry_modules(parallel):
        for method in _entry_methods(module):
            yield Override(module, method, Entry(parallel, method))
        yield from generation_overrides(parallel, module)
        for method in KERNELIZING_METHODS:
            if hasattr(type(module), method):
                yield Override(module, method, kernelize_around_overrides)
        if isinstance(module, PreTrainedModel) and "pixel_values" in parameter_names(type(module)):
            yield Override(module, CALL_WITH_HOOKS, DeferringCall(parallel))


def _entry_modules(parallel: Parallel) -> list[nn.Module]:
    """The modules by which a call may enter: the root, the towers, and the transformers models between."""
    modules = [unwrapped(parallel.root)]
    for tower in parallel.tower_specs:
        around = modules_along(parallel.root, tower.name)[:-1]
        modules += [module for module in around if isinstance(module, PreTrainedModel)]
        modules.append(tower.module)
    return list(dict.fromkeys(modules))


def _entry_methods(module: nn.Module) -> list[str]:
    if not isinstance(module, PreTrainedModel):
        return ["forward"]
    return ["forward", *(name for name in dir(type(module)) if _FEATURE_METHODS.fullmatch(name))]
