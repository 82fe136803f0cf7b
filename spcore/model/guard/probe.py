"""Tries a layer, or a token-wise module, on a few made-up tokens, and words the refusal."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from spcore.compat import distributed_config
from spcore.compat import transformers as compat
from spcore.compat.torch import own_modules, own_parameters
from spcore.errors import UnsupportedModelError
from spcore.model.guard import sandbox
from spcore.model.guard.hooks import ON_A_SHARD
from spcore.model.guard.inputs import Inputs
from spcore.model.guard.one_rank import without_plans
from spcore.model.guard.proof import Finding, find_fault, find_fault_in_settings
from spcore.model.guard.trace import SplitAware, Trace, Tracer
from spcore.model.patching.arguments import by_position
from spcore.model.patching.hooks import user_hooks
from spcore.model.patching.modules import unwrapped
from spcore.model.patching.overrides import Changes, overrides_of, shadowed
from spcore.model.patching.patches import Patches, patch_interceptor, stand_ins_run

_PLUGIN = "or write a plugin that patches it (`spcore new-plugin`)."
_FAULTS = {
    "mixes": "mixes tokens outside transformers' attention interface: a token's result depends on other tokens or on "
    f"its place among them, which a shard would change. If you added it, or a hook on it, remove that, {_PLUGIN}",
    "counts": "numbers its tokens itself, so it would take each shard for the start of a sequence. "
    f"Make it use the `position_ids` that it is given, {_PLUGIN}",
    "draws": "makes one random draw for a whole sample, but a shard holds parts of several samples. Such a draw is "
    "split in a module of its own that only scales each sample, as DropPath does, if its rate is set before "
    "parallelize. Use one, set the rate to 0, or call model.eval().",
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
    """Tries one module.

    Attributes:
        root: The model, for the module's name in a refusal.
        patches: The model's, which act during the probe.
        module: A layer, or a token-wise module.
        mixers: Its token mixers.
        vouched: A family has declared the mixers, so one that cannot be run is trusted.
        forward: What to call in the place of the module.
        trusted: The modules that a plugin answers for, and that are therefore cut out. Each has the number of values
            that it returns after its hidden states.
        unpatched: The paths of the targets that run as stock, without their patches.
        reached: Those of them that the last run has called.
        drawing: The modules that have drawn random numbers in any run.
    """

    root: nn.Module
    patches: Patches
    module: nn.Module
    mixers: Collection[nn.Module] = ()
    vouched: bool = False
    forward: Callable[..., Any] | None = None
    trusted: dict[nn.Module, int] = field(default_factory=dict)
    unpatched: frozenset[str] = frozenset()
    reached: set[str] = field(default_factory=set)
    drawing: list[nn.Module] = field(default_factory=list)

    def prove(self, inputs: Inputs, hooks: Collection[int]) -> None:
        """Raise `UnsupportedModelError` unless the module is token-local, with the hooks that have these keys."""
        in_results = self._search(inputs, hooks)
        finding = self._search_settings() or in_results  # a setting names the cause more exactly
        if finding is not None:
            error = Inconclusive if finding.fault == "draws" else UnsupportedModelError
            raise error(f"{self._name(finding.module)} {_FAULTS[finding.fault]}{_about(hooks)}")
        for module in self.trusted:
            self._prove_projections(module, inputs, hooks)

    def may_mix(self, inputs: Inputs) -> bool:
        """False only if the experiments reach all `unpatched` targets, and no token's values affect another token."""
        try:
            finding = self._search(inputs, (), must_run=True)
        except Inconclusive:
            return True
        if self.reached != self.unpatched:  # one is inside a module that has been cut out
            return True
        return finding is not None and finding.fault in ("mixes", "draws")  # a draw ends the search before mixing shows

    def find_drawing(self, inputs: Inputs) -> nn.Module | None:
        """A module that draws random numbers, if the experiments reach one."""
        with suppress(Inconclusive):
            self._search(inputs, ())
        return self.drawing[0] if self.drawing else None

    def output(self, inputs: Inputs, hooks: Collection[int]) -> Any:
        """After `prove`: what the module returns for these very arguments, with its attention cut out."""
        with self._prepared(inputs, hooks, every_weight=False) as tracer:
            self._call(tracer, inputs, dict(inputs.arguments), inputs.length, detailed=False)
            return tracer.output

    def _search_settings(self) -> Finding | None:
        exempt = {inner for module in self.trusted for inner in module.modules()}
        for module in self.module.modules():
            if module not in exempt and (finding := find_fault_in_settings(module)):
                return finding
        return None

    def _search(self, inputs: Inputs, hooks: Collection[int], *, must_run: bool = False) -> Finding | None:
        """The verdict of the first attempt under which the module runs at all.

        If there is none, a module with a patched mixer is trusted as a whole, unless it `must_run`.
        """
        all_hooks = {key for _, key in user_hooks(self.module)}
        attempts = [
            (inputs, hooks, False),
            (replace(inputs, from_end=False), hooks, False),  # another dimension may count the tokens
            (inputs, hooks, True),  # its weights may need the cast that FSDP2's hooks would have made
            (inputs, all_hooks, False),  # it may need a hook that was left out
        ]
        errors = []
        split_aware: dict[nn.Module, int] = {}
        for given, hook_keys, every_weight in attempts:
            self.trusted.clear()
            with self._prepared(given, hook_keys, every_weight=every_weight) as tracer:
                try:
                    return self._search_cutting_out_mixers(tracer, given, split_aware)
                except Exception as error:
                    if sandbox.is_machine_failure(error):
                        raise
                    errors.append((tracer.stack[-1], error))
        if split_aware and not must_run:  # a plugin's patch returns something that cannot be imitated
            self.trusted.update(split_aware)
            return None
        module, cause = errors[0]
        raise Inconclusive(
            f"spcore cannot show that {self._name(module)} treats each token by itself: on a few tokens, with "
            f"attention cut out, it fails with {type(cause).__name__}: {str(cause).strip().rstrip('.')}. "
            "If the model runs as stock, it needs a plugin that covers this module (`spcore new-plugin`)."
            + _about(hooks)
        ) from cause

    def _search_cutting_out_mixers(
        self, tracer: Tracer, inputs: Inputs, split_aware: dict[nn.Module, int]
    ) -> Finding | None:
        """Run the experiments. If a module that a plugin answers for fails in them, cut it out and start again."""

        def run(seed: int, tokens: Sequence[int], poisoned: int | None) -> Trace:
            arguments = inputs.make(seed, tokens, poisoned)
            detailed = len(tokens) <= _MOST_DETAILED
            return self._call(tracer, inputs, arguments, len(tokens) * inputs.merge, detailed=detailed)

        quantised = _is_quantised(self.module)
        while True:
            try:
                return find_fault(run, quantised=quantised)
            except Exception as error:
                mixer = self._mixer_to_trust(tracer, error)
                if mixer is not None and isinstance(error, SplitAware):
                    split_aware[mixer] = 0
                if mixer is not None and mixer not in self.trusted:
                    self.trusted[mixer] = 0
                    if mixer is unwrapped(self.module):  # nothing is left to prove
                        return None
                elif not self._return_one_more_value():
                    raise

    def _mixer_to_trust(self, tracer: Tracer, error: Exception) -> nn.Module | None:
        """The module in which `error` was raised, if a plugin answers for it."""
        running_mixer = next((module for module in tracer.stack if module in self.mixers), None)
        if isinstance(error, SplitAware):
            return tracer.stack[-1] if running_mixer is None else running_mixer
        return running_mixer if self.vouched else None

    def _return_one_more_value(self) -> bool:
        """The layer may have failed to unpack the last cut-out mixer's result. False if that is ruled out."""
        if not self.trusted:
            return False
        last = list(self.trusted)[-1]
        if self.trusted[last] >= _MOST_EXTRAS:
            return False
        self.trusted[last] += 1
        return True

    @contextmanager
    def _prepared(self, inputs: Inputs, hooks: Collection[int], *, every_weight: bool) -> Iterator[Tracer]:
        with ExitStack() as stack:
            stack.enter_context(sandbox.quiet(inputs.hidden.device))
            stack.enter_context(sandbox.isolated(self.module, hooks))
            if hooks:
                stack.enter_context(sandbox.GradientHooksIgnored())
            stack.enter_context(without_plans(self.module))
            sandbox.replace_weights(self.module, inputs.hidden, every=every_weight)
            stack.enter_context(shadowed(compat.routed_configs(self.module.modules())))
            stack.enter_context(self.patches.applied())
            yield Tracer(self.module)

    def _call(self, tracer: Tracer, inputs: Inputs, arguments: dict[str, Any], tokens: int, *, detailed: bool) -> Trace:
        changes: Changes = {}
        for module, extras in self.trusted.items():
            changes.update(_replacing_forward(module, tracer.cut_out(extras)))
        args, kwargs = by_position(arguments, inputs.positional)
        function = self.module if self.forward is None else self.forward
        self.reached.clear()
        with shadowed(changes), patch_interceptor.set_to(self._call_target), stand_ins_run.set_to(True):
            trace = tracer.run(lambda: function(*args, **kwargs), tokens, detailed=detailed)
        self.drawing.extend(module for module, _ in trace.draws)
        return trace

    def _call_target(self, path: str, patched: Callable[[], Any], stock: Callable[[], Any]) -> Any:
        if path not in self.unpatched:
            return patched()
        self.reached.add(path)
        return stock()

    def _prove_projections(self, mixer: nn.Module, inputs: Inputs, hooks: Collection[int]) -> None:
        """A plugin vouches for transformers' mixer, not for what a user has put in the place of its linear layers."""
        if not _is_from_transformers(mixer):
            return
        for child in mixer.children():
            width = next((inner.in_features for inner in child.modules() if hasattr(inner, "in_features")), None)
            if not isinstance(width, int) or _is_from_transformers(child) or is_plain(child, hooks):
                continue
            token_shape = (1, inputs.length) if inputs.hidden.ndim > 3 else inputs.hidden.shape[:-1]
            hidden = inputs.hidden.new_empty(*token_shape, width)
            with suppress(Inconclusive):
                Probe(self.root, self.patches, child).prove(Inputs({"hidden_states": hidden}), hooks)

    def _name(self, module: nn.Module) -> str:
        name = next((name for name, inner in self.root.named_modules() if inner is module), "")
        return f"`{name}` ({type(module).__name__})" if name else type(module).__name__


def _replacing_forward(module: nn.Module, forward: Callable[..., Any]) -> Changes:
    overrides = [override for override in overrides_of(module) if override.name == "forward"]
    if not overrides:
        return {(module, "forward"): forward}

    def handler(module: nn.Module, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return forward(*args, **kwargs)

    # Going in through spcore's override keeps in the proof whatever has been wrapped around it since.
    return {(overrides[-1], "handler"): handler}


def _is_quantised(root: nn.Module) -> bool:
    weights = (weight for module in root.modules() for weight in own_parameters(module).values())
    return any(weight is not None and weight.element_size() == 1 for weight in weights)


def _is_from_transformers(module: nn.Module) -> bool:
    return type(module).__module__.startswith("transformers.")


def _about(hooks: Collection[int]) -> str:
    return f" {ON_A_SHARD}" if hooks else ""


def is_plain(module: nn.Module, hooks: Collection[int]) -> bool:
    """Whether the module is one of torch's token-wise ones, unchanged but for tensor parallelism."""
    forward: Any = vars(module).get("forward")
    if distributed_config.is_planned(forward):
        forward = distributed_config.inner_forward(forward)
    return (
        type(module).forward in _PLAIN
        and not own_modules(module)
        and (forward is None or getattr(forward, "__func__", None) is type(module).forward)
        and not any(key in hooks for _, key in user_hooks(module))
    )
