"""Tries a layer, or a token-wise module, on a few made-up tokens, and words the refusal."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from spcore.compat import transformers as compat
from spcore.compat.torch import own_modules, own_parameters
from spcore.errors import UnsupportedModelError
from spcore.model.guard import sandbox
from spcore.model.guard.hooks import ON_A_SHARD, user_hooks
from spcore.model.guard.inputs import Inputs
from spcore.model.guard.kinds import overrides_of
from spcore.model.guard.proof import Finding, find_fault, find_fault_in_settings
from spcore.model.guard.trace import SplitAware, Trace, Tracer
from spcore.model.patching.overrides import by_position, shadowed, unwrapped
from spcore.model.scope import scope

if TYPE_CHECKING:
    from spcore.model.split.state import Parallel

_PLUGIN = "or write a plugin that patches it (`spcore new-plugin`)."
_FAULTS = {
    "mixes": "mixes tokens outside transformers' attention interface: a token's result depends on other tokens or on "
    f"its place among them, which a shard would change. Take it, or the hook on it that does so, out, {_PLUGIN}",
    "counts": "numbers its tokens itself, so it would take each shard for the start of a sequence. "
    f"Make it use the `position_ids` that it is given, {_PLUGIN}",
    "draws": "makes one random draw for a whole sample, as DropPath does, but a shard holds parts of several samples. "
    "Set its rate to 0, or call model.eval().",
    "capacity": "limits how many tokens an expert takes (its capacity), so a token's route depends on the tokens of "
    f"other ranks. Turn the limit off, {_PLUGIN}",
    "longest": "chooses its rotary frequencies by the largest position that it sees, which differs between shards. "
    f"Use a fixed kind of rotary scaling, {_PLUGIN}",
}
_PLAIN = tuple(cls.forward for cls in (nn.Linear, nn.LayerNorm, nn.RMSNorm, nn.Identity))
_MOST_EXTRAS = 3  # values that a token mixer returns after its hidden states
_MOST_DETAILED = 100  # tokens, up to which the tensors between modules are kept, to say which is to blame


class Inconclusive(UnsupportedModelError):
    """The refusal may not hold for the arguments, or the mode, of a later call."""


@dataclass(frozen=True)
class Probe:
    """mixers: the module's token mixers. vouched: a family has declared them, so one that cannot be run is trusted.

    forward: what to call in the place of the module.
    """

    parallel: Parallel
    module: nn.Module
    mixers: Collection[nn.Module] = ()
    vouched: bool = False
    forward: Callable[..., Any] | None = None
    # The modules that a plugin answers for, with how many values each returns after its hidden states.
    trusted: dict[nn.Module, int] = field(default_factory=dict)

    def prove(self, inputs: Inputs, hooks: Collection[int]) -> None:
        """Raise `UnsupportedModelError` unless the module is token-local, with the hooks that have these keys."""
        finding = self._search(inputs, hooks)
        exempt = {inner for module in self.trusted for inner in module.modules()}
        others = (find_fault_in_settings(module) for module in self.module.modules() if module not in exempt)
        if finding := next(filter(None, others), finding):
            error = Inconclusive if finding.fault == "draws" else UnsupportedModelError
            raise error(f"{self._name(finding.module)} {_FAULTS[finding.fault]}{_about(hooks)}")
        for module in self.trusted:
            self._prove_projections(module, inputs, hooks)

    def output(self, inputs: Inputs, hooks: Collection[int]) -> Any:
        """After `prove`: what the module returns for these very arguments, with its attention cut out."""
        with self._prepared(inputs, hooks, every_weight=False) as tracer:
            self._call(tracer, inputs, dict(inputs.arguments), inputs.hidden.shape[-2], detailed=False)
            return tracer.output

    def _search(self, inputs: Inputs, hooks: Collection[int]) -> Finding | None:
        # The later attempts are for a module that needs a hook that was left out, such as FSDP2's casts.
        attempts = [
            (inputs, hooks, False),
            (replace(inputs, from_end=False), hooks, False),
            (inputs, hooks, True),
            (inputs, {key for _, key in user_hooks(self.module)}, False),
        ]
        errors = []
        aware: dict[nn.Module, int] = {}
        for given, keys, every_weight in attempts:
            self.trusted.clear()
            with self._prepared(given, keys, every_weight=every_weight) as tracer:
                try:
                    return self._cutting_out_mixers(tracer, given, aware)
                except (torch.OutOfMemoryError, MemoryError):
                    raise
                except Exception as error:
                    errors.append((tracer.stack[-1], error))
        if aware:  # a plugin's patch returns something that cannot be imitated
            self.trusted.update(aware)
            return None
        module, cause = errors[0]
        raise Inconclusive(
            f"spcore cannot show that {self._name(module)} treats each token by itself: on a few tokens, with "
            f"attention cut out, it fails with {type(cause).__name__}: {str(cause).strip().rstrip('.')}. "
            "If the model runs as stock, it needs a plugin that covers this module (`spcore new-plugin`)."
            + _about(hooks)
        ) from cause

    def _cutting_out_mixers(self, tracer: Tracer, inputs: Inputs, aware: dict[nn.Module, int]) -> Finding | None:
        def run(seed: int, tokens: Sequence[int], poisoned: int | None) -> Trace:
            arguments = inputs.make(seed, tokens, poisoned)
            return self._call(
                tracer, inputs, arguments, len(tokens) * inputs.merge, detailed=len(tokens) <= _MOST_DETAILED
            )

        weights = (weight for module in self.module.modules() for weight in own_parameters(module).values())
        quantised = any(weight is not None and weight.element_size() == 1 for weight in weights)
        while True:
            try:
                return find_fault(run, quantised=quantised)
            except Exception as error:
                mixer = next((module for module in tracer.stack if module in self.mixers), None)
                if isinstance(error, SplitAware):
                    mixer = tracer.stack[-1] if mixer is None else mixer
                    aware[mixer] = 0
                elif not self.vouched:
                    mixer = None
                if mixer is not None and mixer not in self.trusted:
                    self.trusted[mixer] = 0
                    if mixer is unwrapped(self.module):
                        return None
                elif self.trusted and self.trusted[last := next(reversed(self.trusted))] < _MOST_EXTRAS:
                    self.trusted[last] += 1
                else:
                    raise

    @contextmanager
    def _prepared(self, inputs: Inputs, hooks: Collection[int], *, every_weight: bool) -> Iterator[Tracer]:
        with ExitStack() as stack:
            stack.enter_context(sandbox.quiet(inputs.hidden.device))
            stack.enter_context(sandbox.isolated(self.module, hooks))
            if hooks:
                stack.enter_context(sandbox.GradientHooksIgnored())
            sandbox.replace_weights(self.module, inputs.hidden, every=every_weight)
            stack.enter_context(shadowed(compat.routed_configs(self.module.modules())))
            stack.enter_context(scope.bound(parallel=self.parallel))
            stack.enter_context(self.parallel.patches.applied())
            yield Tracer(self.module)

    def _call(self, tracer: Tracer, inputs: Inputs, arguments: dict[str, Any], rows: int, *, detailed: bool) -> Trace:
        changes: dict[tuple[object, str], Any] = {}
        for module, extras in self.trusted.items():
            forward = tracer.cut_out(extras)
            # Going in through spcore's override keeps in the proof whatever has been wrapped around it since.
            if overrides := [override for override in overrides_of(module) if override.name == "forward"]:
                changes[overrides[-1], "handler"] = lambda _, __, /, *a, forward=forward, **k: forward(*a, **k)
            else:
                changes[module, "forward"] = forward
        args, kwargs = by_position(arguments, inputs.positional)
        with shadowed(changes):
            return tracer.run(lambda: (self.forward or self.module)(*args, **kwargs), rows, detailed=detailed)

    def _prove_projections(self, mixer: nn.Module, inputs: Inputs, hooks: Collection[int]) -> None:
        """A plugin vouches for transformers' mixer, not for what a user has put in the place of its linear layers."""
        if not type(mixer).__module__.startswith("transformers."):
            return
        for child in mixer.children():
            width = next((inner.in_features for inner in child.modules() if hasattr(inner, "in_features")), None)
            if isinstance(width, int) and not type(child).__module__.startswith("transformers."):
                hidden = inputs.hidden.new_empty(*inputs.hidden.shape[:-1], width)
                if not is_plain(child, hooks):
                    try:
                        Probe(self.parallel, child).prove(Inputs({"hidden_states": hidden}), hooks)
                    except Inconclusive:
                        continue

    def _name(self, module: nn.Module) -> str:
        name = next((name for name, inner in self.parallel.root.named_modules() if inner is module), "")
        return f"`{name}` ({type(module).__name__})" if name else type(module).__name__


def _about(hooks: Collection[int]) -> str:
    return f" {ON_A_SHARD}" if hooks else ""


def is_plain(module: nn.Module, hooks: Collection[int]) -> bool:
    """Whether the module is one of torch's token-wise ones, unchanged."""
    return (
        type(module).forward in _PLAIN
        and not own_modules(module)
        and "forward" not in vars(module)
        and not any(key in hooks for _, key in user_hooks(module))
    )
