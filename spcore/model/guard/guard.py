"""Proves that the code which runs on a shard is token-local outside attention, once for each kind of module.

The proof needs no collective, and uses none of the batch's values, so all ranks reach the same verdict.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from spcore.compat.torch import own_modules
from spcore.errors import UnsupportedModelError
from spcore.kit.family import Projector
from spcore.log import get_logger
from spcore.model.discovery.detect import mixers
from spcore.model.guard import hooks, sandbox
from spcore.model.guard.dry_run import guess_hidden, rehearse
from spcore.model.guard.inputs import Inputs
from spcore.model.guard.kinds import kind_of
from spcore.model.guard.probe import Inconclusive, Probe, is_plain
from spcore.model.patching.overrides import locate, unwrapped
from spcore.model.scope import scope

if TYPE_CHECKING:
    from spcore.kit.shard import Shard
    from spcore.model.split.state import Parallel, SplitTower

log = get_logger("spcore.model.guard")


def check_model(parallel: Parallel, projectors: Iterable[Projector] = ()) -> None:
    """For `parallelize`: prove what can be proved without a batch. The first call sees to the rest."""
    if any(map(sandbox.is_absent, parallel.root.parameters())):
        return
    has_text = any(tower.spec.kind == "text" for tower in parallel.towers)
    for tower in parallel.towers:
        if tower.spec.fallback and tower.spec.kind != "text" and has_text:
            continue  # a batch of text never reaches it
        with _or_later(tower.label):
            rehearse(parallel, tower, partial(_visit, parallel, tower))
        for owner, name in (locate(tower.spec.module, path) for path in tower.spec.tokenwise):
            found: Any = own_modules(owner)[name]
            for module in found if isinstance(found, nn.ModuleList) else [found]:
                with _or_later(name):
                    _rehearse_tokenwise(Probe(parallel, module), tower.spec.merge)
    for projector in (projector for projector in projectors if projector.tokenwise):
        module = unwrapped(getattr(*locate(projector.module, projector.path)))
        with _or_later(projector.name):
            _rehearse_tokenwise(Probe(parallel, module, forward=module.forward), 1)


def layer(shard: Shard, module: nn.Module, arguments: dict[str, Any], positional: int) -> AbstractContextManager[None]:
    """Around each split call of a layer, with its split arguments."""
    parallel = shard.cut.parallel
    return _guarded(
        parallel, module, Inputs(arguments, positional), partial(_layer_probe, parallel, shard.cut.tower, module)
    )


def tokenwise(
    parallel: Parallel, module: nn.Module, local: Tensor, merge: int = 1, forward: Callable[..., Any] | None = None
) -> AbstractContextManager[None]:
    """Around each call of a token-wise module, or of its `forward` alone, on the shard `local`."""
    assert scope.call is not None
    *batch, rows = local.shape[:-1]
    scope.call.graph.leading |= {local.shape[:-1], torch.Size([*batch, rows // merge])}
    return _guarded(
        parallel, module, Inputs({"input": local}, merge=merge), partial(Probe, parallel, module, forward=forward)
    )


@contextmanager
def _guarded(parallel: Parallel, module: nn.Module, inputs: Inputs, probe: Callable[[], Probe]) -> Iterator[None]:
    """`probe` is made only if there is something new to prove."""
    found = list(hooks.user_hooks(module))
    if name := hooks.row_argument(found):
        raise UnsupportedModelError(
            f"The adapters in {type(module).__name__} are given `{name}`, which refers to whole batch rows, but "
            "a shard holds parts of rows. Use one plain adapter for the batch, or make the call in spcore.unsplit."
        )
    known = hooks.hooks_to_probe(module) if found else frozenset()
    _prove_once(parallel, module, inputs, known, probe)
    if not found:
        yield
        return
    compiled = hooks.compiled_hooks(module)
    assert scope.call is not None
    with (
        scope.call.graph.watching([(table, key) for table, key in found if key not in compiled]),
        hooks.watched([(table, key) for table, key in found if key not in known]) as active,
    ):
        yield
    if active:
        _prove_once(parallel, module, inputs, known | active, probe)


@torch.compiler.disable
def _prove_once(
    parallel: Parallel, module: nn.Module, inputs: Inputs, keys: frozenset[int], probe: Callable[[], Probe]
) -> None:
    if not is_plain(module, keys):
        kind = kind_of(module), inputs.form, keys
        if kind not in parallel.proved:
            probe().prove(inputs, keys)
            parallel.proved.add(kind)


def _layer_probe(parallel: Parallel, tower: SplitTower, module: nn.Module) -> Probe:
    return Probe(parallel, module, [mixer for _, mixer in mixers(tower.spec, module)], vouched=not tower.spec.fallback)


def _visit(parallel: Parallel, tower: SplitTower, module: nn.Module, inputs: Inputs) -> Callable[[], Any]:
    probe, keys = _layer_probe(parallel, tower, module), hooks.hooks_to_probe(module)
    _prove_once(parallel, module, inputs, keys, lambda: probe)
    return partial(probe.output, inputs, keys)


def _rehearse_tokenwise(probe: Probe, merge: int) -> None:
    inputs = Inputs({"input": guess_hidden(probe.module)}, merge=merge)
    _prove_once(probe.parallel, probe.module, inputs, hooks.hooks_to_probe(probe.module), lambda: probe)


@contextmanager
def _or_later(name: str) -> Iterator[None]:
    """Made-up arguments may not suit a model. Only a fault that the probe has really seen counts here."""
    try:
        yield
    except Exception as error:
        if isinstance(error, UnsupportedModelError) and not isinstance(error, Inconclusive):
            raise
        log.debug("proof_deferred", module=name, reason=f"{type(error).__name__}: {error}")
