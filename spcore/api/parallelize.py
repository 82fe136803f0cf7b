"""Making a model parallel, and stock again: for good, or for a block."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, TypeVar

from torch import nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from spcore.distributed.group import Group
from spcore.model.entry.attach import Parts, attach, detach
from spcore.model.split.state import Options, find_parallel, parallel_of
from spcore.model.wrappers.model_parallel import default_group

Model = TypeVar("Model", bound=nn.Module)


def parallelize(
    model: Model,
    group: ProcessGroup | DeviceMesh | Group | None = None,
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
    gather_outputs: bool = True,
    share_prefixes: bool = False,
) -> Model:
    """Make `model` split its tokens over `group`, in place. Every rank then gives it the same, whole batch.

    Args:
        model: A transformers model, or a module or wrapper around one.
        group: A `ProcessGroup`, a 1-D `DeviceMesh`, or None for the world (one rank without `torch.distributed`).
            Under tensor parallelism, None means the ranks that hold the same heads as this one.
        strategy: "auto", "ulysses", "ring" or "hybrid".
        ulysses_size: How many ranks share Ulysses' all-to-all. The ring runs across such blocks of ranks.
        backend: The kernel plugin to force, or "portable".
        keep_logits: Return the logits also when `labels` are given.
        sync_gradients: Average the gradients over the group: always, never, or unless a wrapper does it already.
        check_inputs: Compare the contents of the ranks' batches. Shapes are compared in any case.
        tile_mlp: Run each MLP on chunks of tokens, and compute it again in the backward pass, to save memory.
        offload_activations: Keep the inputs of checkpointed layers in host memory until the backward pass.
        check_weights: Compare the ranks' weights and buffers, now and while running; "deferred" starts at the first
            call. By default, as `check_inputs`.
        packing: Take a reset in `position_ids` for the start of a new document.
        gather_outputs: Return whole tensors. If false, hidden states, router logits, image features and logits stay
            split until they are read, which all ranks must then do together.
        share_prefixes: Compute and cache once the tokens with which several rows or packed documents begin.

    Returns:
        The same model.

    Raises:
        UnsupportedModelError: No plugin knows the model, or part of it cannot be split exactly.
        RankMismatchError: The ranks have different options, plugins, configs or weights.
    """
    options = Options(
        strategy=strategy,
        ulysses_size=ulysses_size,
        backend=backend,
        keep_logits=keep_logits,
        sync_gradients=sync_gradients,
        check_inputs=check_inputs,
        tile_mlp=tile_mlp,
        offload_activations=offload_activations,
        check_weights=bool(check_inputs) if check_weights is None else check_weights,
        packing=packing,
        gather_outputs=gather_outputs,
        share_prefixes=share_prefixes,
    )
    attach(model, default_group(model) if group is None else Group.of(group), options, Parts())
    return model


def restore(model: Model) -> Model:
    """Undo `parallelize`. A model that is not parallel is returned as it is."""
    while (parallel := find_parallel(model)) is not None:
        detach(parallel)
    return model


@contextmanager
def no_sync(model: nn.Module) -> Iterator[None]:
    """Backward passes inside leave each rank's gradients unaveraged. The next one outside averages the sum."""
    with parallel_of(model).gradients.postponing():
        yield


@contextmanager
def keep_logits(model: nn.Module) -> Iterator[None]:
    """Inside, the model returns its logits also when it is given `labels`, as with `keep_logits=True`."""
    with parallel_of(model).with_options(keep_logits=True):
        yield


@contextmanager
def unsplit(model: nn.Module) -> Iterator[None]:
    """Inside, the model runs as stock on this rank alone, with no collective."""
    with parallel_of(model).running_alone():
        yield
