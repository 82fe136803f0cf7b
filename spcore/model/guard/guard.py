"""Proves that the code which runs on a shard is token-local outside attention, once for each kind of module.

The proof needs no collective, and uses none of the batch's values, so all ranks reach the same verdict.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from spcore.errors import UnsupportedModelError
from spcore.kit.family import Projector, Tower
from spcore.log import get_logger
from spcore.model.discovery.towers import label_of, mixers
from spcore.model.gradients.graph import CallGraph
from spcore.model.guard import hooks, sandbox
from spcore.model.guard.dry_run import dry_run, guess_hidden
from spcore.model.guard.inputs import Inputs
from spcore.model.guard.kinds import kind_of
from spcore.model.guard.probe import Inconclusive, Probe, is_plain
from spcore.model.patching.hooks import user_hooks
from spcore.model.patching.modules import locate, submodule_at, unwrapped
from spcore.model.patching.patches import Patches

log = get_logger("spcore.model.guard")


class Guard:
    """One model's guard. Its checks raise `UnsupportedModelError` for a module that mixes tokens.

    Attributes:
        has_values: Whether the model's tensors hold values, without which no experiment shows anything.
    """

    has_values = True

    def __init__(self, root: nn.Module, patches: Patches) -> None:
        self._root = root
        self._patches = patches
        self._proved: set[Hashable] = set()
        self._may_mix: dict[Hashable, bool] = {}
        self._drawing: dict[Hashable, str | None] = {}

    def check_model(self, towers: Sequence[Tower], projectors: Sequence[Projector]) -> None:
        """Prove what can be proved without a batch; the first call sees to the rest. The model must run unsplit."""
        if any(sandbox.is_absent(weight) for weight in self._root.parameters()):
            return
        has_text = any(tower.kind == "text" for tower in towers)
        for tower in towers:
            if tower.by_sample or (tower.fallback and tower.kind != "text" and has_text):
                continue  # it has another way to run, or a batch of text never reaches it
            self._check_tower(tower)
        for projector in projectors:
            if projector.tokenwise:
                parent, name = locate(projector.module, projector.path)
                module = unwrapped(getattr(parent, name))
                with _or_at_first_call(projector.name):
                    self._check_tokenwise(module, forward=module.forward)

    def around_layer(
        self, tower: Tower, layer: nn.Module, arguments: dict[str, Any], positional: int, graph: CallGraph
    ) -> AbstractContextManager[None]:
        """For each split call of a layer, with its split arguments."""
        inputs = Inputs.of_layer(tower, arguments, positional)
        return self._guarded(layer, inputs, partial(self._layer_probe, tower, layer), graph)

    def around_tokenwise(
        self, module: nn.Module, inputs: Inputs, forward: Callable[..., Any] | None, graph: CallGraph
    ) -> AbstractContextManager[None]:
        """For each call of a token-wise module, or of its `forward` alone, on the shard."""
        make_probe = partial(Probe, self._root, self._patches, module, forward=forward)
        return self._guarded(module, inputs, make_probe, graph)

    def may_mix_without(self, paths: Collection[str], tower: Tower, layer: nn.Module, inputs: Inputs) -> bool:
        """Whether the layer may mix tokens outside its listed mixers, once the patches of these targets are off."""
        question = (kind_of(layer), inputs.form, frozenset(paths))
        if question not in self._may_mix:
            probe = replace(self._layer_probe(tower, layer), unpatched=frozenset(paths))
            self._may_mix[question] = probe.may_mix(inputs)
        return self._may_mix[question]

    def find_drawing(self, tower: Tower, layer: nn.Module, inputs: Inputs) -> str | None:
        """The class of a module in the layer that draws random numbers, in its present mode, outside attention."""
        kind = kind_of(layer)
        if kind not in self._drawing:
            module = self._layer_probe(tower, layer).find_drawing(inputs)
            self._drawing[kind] = None if module is None else type(module).__name__
        return self._drawing[kind]

    @contextmanager
    def _guarded(
        self, module: nn.Module, inputs: Inputs, make_probe: Callable[[], Probe], graph: CallGraph
    ) -> Iterator[None]:
        all_hooks = list(user_hooks(module))
        if not all_hooks:
            self._prove_once(module, inputs, frozenset(), make_probe)
            yield
            return
        hooks.refuse_row_arguments(module, all_hooks)

        # Some hooks can join the proof at once. The others join it afterwards, if the call shows them changing tensors.
        probed = hooks.hooks_to_probe(module)
        self._prove_once(module, inputs, probed, make_probe)
        compiled = hooks.compiled_hooks(module)
        eager_hooks = [(table, key) for table, key in all_hooks if key not in compiled]
        unprobed_hooks = [(table, key) for table, key in all_hooks if key not in probed]
        with graph.watching(eager_hooks), hooks.watched(unprobed_hooks) as changed_tensors:
            yield
        if changed_tensors:
            self._prove_once(module, inputs, probed | changed_tensors, make_probe)

    @torch.compiler.disable
    def _prove_once(
        self, module: nn.Module, inputs: Inputs, hook_keys: frozenset[int], make_probe: Callable[[], Probe]
    ) -> None:
        """The probe is made only if there is something new to prove."""
        if is_plain(module, hook_keys):
            return
        claim = (kind_of(module), inputs.form, hook_keys)
        if claim not in self._proved:
            make_probe().prove(inputs, hook_keys)
            self._proved.add(claim)

    def _layer_probe(self, tower: Tower, layer: nn.Module) -> Probe:
        return Probe(self._root, self._patches, layer, mixers(tower, layer), vouched=not tower.fallback)

    def _check_tower(self, tower: Tower) -> None:
        with _or_at_first_call(label_of(tower)):
            dry_run(self._root, tower, partial(self._check_layer, tower))
        if tower.stream_dim is not None:  # only a call shows which of its token-wise modules take the streams
            return
        for path in tower.tokenwise:
            found: Any = submodule_at(tower.module, path)
            modules = found if isinstance(found, nn.ModuleList) else [found]
            for module in modules:
                with _or_at_first_call(path):
                    self._check_tokenwise(module, merge=tower.merge)

    def _check_layer(self, tower: Tower, layer: nn.Module, inputs: Inputs) -> Callable[[], Any]:
        """Returns a function that gives the layer's output, for a dry run that has to go on to a later layer."""
        probe = self._layer_probe(tower, layer)
        hook_keys = hooks.hooks_to_probe(layer)
        self._prove_once(layer, inputs, hook_keys, lambda: probe)
        return partial(probe.output, inputs, hook_keys)

    def _check_tokenwise(self, module: nn.Module, *, merge: int = 1, forward: Callable[..., Any] | None = None) -> None:
        inputs = Inputs({"input": guess_hidden(module)}, merge=merge)
        make_probe = partial(Probe, self._root, self._patches, module, forward=forward)
        self._prove_once(module, inputs, hooks.hooks_to_probe(module), make_probe)


@contextmanager
def _or_at_first_call(name: str) -> Iterator[None]:
    """Made-up arguments may not suit a model. Only a fault that the probe has really seen counts here."""
    try:
        yield
    except Exception as error:
        if isinstance(error, UnsupportedModelError) and not isinstance(error, Inconclusive):
            raise
        log.debug("proof_deferred", module=name, reason=f"{type(error).__name__}: {error}")
