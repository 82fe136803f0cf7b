"""Records what a simulated step allocates and computes, stage by stage, so that it can be replayed at full depth.

Layers of one kind do the same. So only three of each kind really run: the first and the last, which also fill the
caches of the two passes, and a *template* between them, whose record stands for all that were skipped.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from spcore.cli.plan.fake_tensors import FakeModel, LiveBytes
from spcore.compat.torch import MODULES, own_modules
from spcore.compat.transformers import captured_outputs
from spcore.kit.shard import running_shard
from spcore.model.guard.kinds import kind_of
from spcore.model.patching.arguments import by_name, by_position, hidden_states_name, parameter_names
from spcore.model.patching.overrides import ModuleProxy, shadowed
from spcore.model.split.recompute import call_layer
from spcore.model.split.tower import SplitTower

# What a stage has done: its "flops", and its bytes through "memory", "offloaded", and sent to "local" or "remote" ranks
# of the group. The bytes of tensor and expert parallelism are "blocking_local" or "blocking_remote".
Tally = Counter[str]
Count = Callable[[str, float], None]  # adds to the running stage's tally
_PRODUCTS = {"mm": 0, "bmm": 0, "grouped_mm": 0, "addmm": 1, "addmm_": 1, "baddbmm": 1}  # the left operand's place


class Span(NamedTuple):
    """The activations from one mark to the next.

    Attributes:
        rise: Their peak, in bytes above the span's start.
        change: By how many bytes they have grown at its end.
        gradient: The name of the weight whose gradient ends the span, if one does.
    """

    rise: int
    change: int
    gradient: str | None = None


@dataclass
class Stage:
    """One layer's part of a pass, or what runs before, between or after the towers' layers.

    Attributes:
        backward: Which pass it belongs to.
        layer: The layer's name in the model, or None.
        template: For a layer that was skipped, the name of the one that stands for it.
    """

    backward: bool
    layer: str | None
    template: str | None = None
    spans: list[Span] = field(default_factory=list)
    tally: Tally = field(default_factory=Counter)


class Recorder(LiveBytes):
    """Inside, the model's weights are fake, and `stages` grows. The weights' gradients count as no activation."""

    def __init__(self, model: FakeModel, existing: Sequence[object]) -> None:
        super().__init__([*model.tensors(), *existing])
        self.stages = [Stage(backward=False, layer=None)]
        self.templates: dict[str, dict[int, int]] = {}  # by tower: each skipped layer's template
        self._model = model
        self._span_start = 0

    def count(self, what: str, amount: float) -> None:
        self.stages[-1].tally[what] += amount  # type: ignore[assignment]

    def run(self, operation: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = self._model.run(operation, types, args, kwargs)
        name = _working_name(operation)
        if name is not None and isinstance(result, Tensor):
            if name in _PRODUCTS:
                self.count("flops", _product_flops(args[_PRODUCTS[name]], args[_PRODUCTS[name] + 1], result))
            else:  # it is taken to read as much as it writes
                self.count("memory", 2 * result.numel() * result.element_size())
        return result

    @contextmanager
    def watching(self, towers: Sequence[SplitTower], *, skip_layers: bool) -> Iterator[None]:
        """For one step of a model that spcore has been attached to."""
        module = self._model.module
        names = {layer: name for name, layer in module.named_modules()}
        with ExitStack() as stack:
            stack.enter_context(module.register_forward_hook(lambda *_: self.begin(True, None)))
            for name, weight in module.named_parameters():
                if weight.requires_grad:
                    stack.enter_context(weight.register_post_accumulate_grad_hook(partial(self._on_gradient, name)))
            for tower in towers:
                layer_names = [names[layer] for layer in tower.layers]
                templates = self.templates[tower.label] = _choose_templates(tower) if skip_layers else {}
                for index in templates:
                    tower.layer_states[index].has_mixers = False
                watch = _TowerWatch(self.begin, layer_names, templates)
                proxies = {
                    key: ModuleProxy(layer, partial(watch.run_layer, index))
                    for index, (key, layer) in enumerate(own_modules(tower.layers).items())
                }
                stack.enter_context(shadowed({(tower.layers, MODULES): proxies}))
            yield
        self._end_span()

    def at_full_depth(self) -> list[Stage]:
        """The stages, with each skipped layer doing what its template did."""
        # A tower may run several times, as for images and then for video.
        runs: dict[tuple[bool, str | None], list[Stage]] = defaultdict(list)
        for stage in self.stages:
            runs[stage.backward, stage.layer].append(stage)
        seen: Counter[tuple[bool, str | None]] = Counter()
        stages = []
        for stage in self.stages:
            run = seen[stage.backward, stage.layer]
            seen[stage.backward, stage.layer] += 1
            templates = runs[stage.backward, stage.template] if stage.template else []
            stages.append(_filled_in(stage, templates[run]) if run < len(templates) else stage)
        return stages

    def begin(self, backward: bool, layer: str | None, template: str | None = None) -> None:
        self._end_span()
        self.stages.append(Stage(backward, layer, template))

    def _on_gradient(self, name: str, weight: Tensor) -> None:
        assert weight.grad is not None
        self.forget(weight.grad)
        self._end_span(name)

    def _end_span(self, gradient: str | None = None) -> None:
        self.stages[-1].spans.append(Span(self.peak - self._span_start, self.now - self._span_start, gradient))
        self._span_start = self.peak = self.now


class _TowerWatch:
    """Begins a stage at each of a tower's layers, in both passes, and skips some layers."""

    def __init__(self, begin: Callable[..., None], names: list[str], templates: dict[int, int]) -> None:
        self._begin = begin
        self._names = names
        self._templates = templates
        self._other_outputs: tuple[Any, ...] | None = None  # of the last layer, if it returned a tuple

    def run_layer(self, index: int, layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        # A model that captures its layers' outputs needs all of them.
        is_skipped = index in self._templates and not captured_outputs(layer)
        name = self._names[index]
        template = self._names[self._templates[index]] if is_skipped else None
        self._begin(False, name, template)
        arguments = by_name(parameter_names(type(layer)), args, kwargs)
        hidden_name = hidden_states_name(arguments)
        # In the backward pass, what comes between the layers is no part of them.
        hidden = arguments[hidden_name] = _marked(arguments[hidden_name], partial(self._begin, True, None))
        if not is_skipped:
            assert running_shard.value is not None
            # The proxy has hidden the layer's checkpoint from spcore's own `call_layer`.
            output = call_layer(layer, running_shard.value, *by_position(arguments, len(args)))
            hidden, *others = [output] if isinstance(output, Tensor) else output
            self._other_outputs = None if isinstance(output, Tensor) else tuple(others)
        hidden = _marked(hidden, partial(self._begin, True, name, template))
        output = hidden if self._other_outputs is None else (hidden, *self._other_outputs)
        if name == self._names[-1]:
            self._other_outputs = None
            self._begin(False, None)
        return output


def _marked(hidden: Tensor, reached: Callable[[], None]) -> Tensor:
    """`hidden`, as a node of its own in the graph. `reached` is called when a backward pass comes to it."""
    if not hidden.requires_grad:
        return hidden
    hidden = hidden.view_as(hidden)
    hidden.grad_fn.register_prehook(lambda grads: reached())  # type: ignore[union-attr]
    return hidden


def _choose_templates(tower: SplitTower) -> dict[int, int]:
    """The layers to skip, each with the one that stands for it."""
    by_kind: dict[Hashable, list[int]] = defaultdict(list)
    for index, layer in enumerate(tower.layers):
        shapes = tuple((weight.shape, weight.requires_grad) for weight in layer.parameters())
        by_kind[kind_of(layer), shapes, _listed_settings(tower, index)].append(index)
    templates = {}
    for indices in by_kind.values():
        templates.update({index: indices[-2] for index in indices[1:-2]})
    return templates


def _listed_settings(tower: SplitTower, index: int) -> Hashable:
    """What the config's lists say of a layer. They have either an entry for each layer, or some layers' numbers."""
    settings: list[Hashable] = []
    for name, values in vars(getattr(tower.spec.module, "config", object)).items():
        if isinstance(values, list | tuple):
            if name.endswith(("indexes", "indices")):
                settings.append(index in values)
            elif len(values) == len(tower.layers):
                settings.append(repr(values[index]))
    return tuple(settings)


def _filled_in(skipped: Stage, template: Stage) -> Stage:
    """The skipped layer's own record has only what the model did between that layer and the next."""
    spans = []
    for span in template.spans:
        gradient = span.gradient and span.gradient.replace(f"{template.layer}.", f"{skipped.layer}.", 1)
        spans.append(span._replace(gradient=gradient))
    return replace(skipped, spans=spans + skipped.spans, tally=template.tally + skipped.tally)


@cache
def _working_name(operation: Any) -> str | None:
    """The operation's name, or None if it touches no values."""
    name = operation.overloadpacket.__name__.lstrip("_")
    return None if operation.is_view or "empty" in name or name.endswith("view") else name


def _product_flops(left: Tensor, right: Tensor, result: Tensor) -> int:
    if left.ndim == right.ndim == 2:  # also the experts' gradient, whose groups divide the inner dimension
        return 2 * left.numel() * right.shape[-1]
    return 2 * result.numel() * left.shape[-1]
