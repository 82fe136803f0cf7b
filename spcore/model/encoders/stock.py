"""Runs a tower as stock in the middle of a split call: for real, or in a rehearsal that leaves nothing behind."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from spcore.compat import transformers as compat
from spcore.compat.torch import forward_hooks
from spcore.kit.lazy import assemble
from spcore.kit.shard import running_shard
from spcore.model.guard import sandbox
from spcore.model.guard.one_rank import without_plans
from spcore.model.hf.placeholder import Placeholder, placeholders_expected
from spcore.model.patching.patches import active_patches
from spcore.model.split.call import Call, inside_call
from spcore.nested import list_tensors, map_tensors

Arguments = dict[str, Any]
_OUTPUT_CAPTURE = "transformers.utils.output_capturing"


@dataclass(frozen=True)
class Results:
    """All that a tower hands back.

    Attributes:
        output: What its `forward` returns.
        captured: What it adds to each list in which a model around it collects hidden states and the like.
    """

    output: Any
    captured: list[list[Any]]

    def deliver(self, module: nn.Module) -> Any:
        """Put the captured values into their lists, and return the output."""
        for values, added in zip(compat.captured_outputs(module), self.captured, strict=True):
            values += added
        return self.output


@dataclass(frozen=True)
class EncoderCall:
    """A call of a tower's `forward`, about to be made.

    Attributes:
        call: The model's call, of which it is part.
        module: The tower's module.
        arguments: By name.
        stock: Calls the stock `forward` with such arguments.
        by_token: Calls it split by token, as part of the call that it is given.
    """

    call: Call
    module: nn.Module
    arguments: Arguments
    stock: Callable[[Arguments], Any]
    by_token: Callable[[Call, Arguments], Any]

    def run_stock(self, arguments: Arguments) -> Results:
        """With no patch, no routed config, and no tower inside that is split."""
        unsplit = Call(self.call.parallel, self.call.device, split=False)
        with (
            inside_call(unsplit),
            active_patches.set_to(None),
            running_shard.set_to(None),
            placeholders_expected.set_to(False),
            captures_withheld(self.module) as captured,
        ):
            output = self.stock(arguments)
        return Results(output, captured)

    @contextmanager
    def in_sandbox(self, hooks: Collection[int] = (), *, on_all_ranks: bool = False) -> Iterator[sandbox.WeightsKept]:
        """As for the guard's probes. Sharded weights are made up, since other groups would miss their gathering."""
        module, device = self.module, self.call.device
        is_sharded = any(sandbox.is_absent(weight) for weight in module.parameters())
        candidates = [*list_tensors(self.arguments), *module.parameters()]
        dtype = next((tensor.dtype for tensor in candidates if tensor.is_floating_point()), None)
        with ExitStack() as stack:
            stack.enter_context(sandbox.quiet(device))
            stack.enter_context(self.call.parallel.whole.muted())
            stack.enter_context(sandbox.isolated(module, {*hooks, *_capturing_hooks(module)}))
            if hooks:
                stack.enter_context(sandbox.GradientHooksIgnored())
            stack.enter_context(without_plans(module, on_all_ranks=on_all_ranks))
            sandbox.replace_weights(module, torch.empty(0, dtype=dtype, device=device), every=is_sharded)
            yield stack.enter_context(sandbox.WeightsKept(module))


@contextmanager
def captures_withheld(module: nn.Module) -> Iterator[list[list[Any]]]:
    """Takes out again what the block adds to transformers' lists. The list that it yields gets that afterwards."""
    lists = [(values, len(values)) for values in compat.captured_outputs(module)]
    captured: list[list[Any]] = []
    try:
        yield captured
    finally:
        for values, earlier in lists:
            captured.append(values[earlier:])
            del values[earlier:]


def made_real(arguments: Arguments) -> Arguments:
    """With ordinary tensors in the place of lazy ones, and of mask placeholders."""

    def real(tensor: Tensor) -> Tensor:
        return tensor.made_real() if isinstance(tensor, Placeholder) else assemble(tensor)

    return map_tensors(arguments, real)


def _capturing_hooks(module: nn.Module) -> Iterator[int]:
    """The keys of transformers' hooks that collect hidden states, on which a model's own code may rely."""
    for inner in module.modules():
        for key, hook in forward_hooks(inner).items():
            if getattr(hook, "__module__", None) == _OUTPUT_CAPTURE:
                yield key
