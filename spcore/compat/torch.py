"""torch's private names: of modules, autograd, dispatch and DDP. FSDP2's are in `fsdp`."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from spcore.compat.library import Library

TORCH = Library("torch", ">=2.11,<2.17")
_ANY = "splitting a model"
_TRAINING = "training"
_DDP = "DistributedDataParallel"
_PLAN = "`spcore plan`"

# A module's own tables. The public iterators leave out None and repeats, and cannot be written to.
own_modules = TORCH.member("Module", "_modules", _ANY)
own_parameters = TORCH.member("Module", "_parameters", _ANY)
own_buffers = TORCH.member("Module", "_buffers", _ANY)
forward_hooks = TORCH.member("Module", "_forward_hooks", _ANY)
forward_pre_hooks = TORCH.member("Module", "_forward_pre_hooks", _ANY)
pre_hooks_with_kwargs = TORCH.member("Module", "_forward_pre_hooks_with_kwargs", "sharded weights")
_backward_hooks = TORCH.member("Module", "_backward_hooks", "the loss")
_backward_pre_hooks = TORCH.member("Module", "_backward_pre_hooks", "the loss")
COMPILED_CALL = "_compiled_call_impl"
_compiled_call = TORCH.member("Module", COMPILED_CALL, _ANY)
module_call = TORCH.module_name("torch.nn", "Module._call_impl", "DeepSpeed")
# The keys of some of these in a module's `__dict__`.
MODULES, PARAMETERS, BUFFERS = "_modules", "_parameters", "_buffers"
_global_hook_tables = [
    TORCH.module_name("torch.nn.modules.module", f"_global_{kind}_hooks", _ANY)
    for kind in ("forward", "forward_pre", "backward", "backward_pre")
]
FORWARD_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks")
# What the wrappers of `torch.compile` and `checkpoint_wrapper` call the module inside, and the latter's function.
_COMPILED = TORCH.key("OptimizedModule", "_orig_mod")
_CHECKPOINTED = TORCH.key("CheckpointWrapper", "_checkpoint_wrapped_module")
CHECKPOINT_FUNCTION = TORCH.key("CheckpointWrapper", "checkpoint_fn")
_checkpoint_kind = TORCH.member("CheckpointWrapper", "checkpoint_impl", "checkpoint_wrapper around a compiled layer")

VIEW_BASE = "_base"
view_base = TORCH.member("Tensor", VIEW_BASE, _TRAINING)
version_of = TORCH.member("Tensor", "_version", _TRAINING)
gradient_hooks = TORCH.member("Tensor", "_backward_hooks", _TRAINING)
accumulation_hooks = TORCH.member("Tensor", "_post_accumulate_grad_hooks", _TRAINING)
_OPTIMIZERS = TORCH.key("stepped parameter", "_in_backward_optimizers")
_graph_task = TORCH.module_name("torch", "_C._current_graph_task_id", _TRAINING)
_current_node = TORCH.module_name("torch", "_C._current_autograd_node", "gradients that are read as they arrive")
_engine = TORCH.module_name("torch.autograd", "Variable._execution_engine", _TRAINING)
leaf_node_class = TORCH.module_name("torch", "_C._functions.AccumulateGrad", _TRAINING)
function_of = TORCH.member("BackwardCFunction", "_forward_cls", _TRAINING)
RECOMPUTED_FUNCTION = TORCH.key("re-entrant checkpoint", "run_function")
_checkpoint_valid = TORCH.module_name("torch.autograd", "_is_checkpoint_valid", _TRAINING)

_active_ddp = TORCH.module_name("torch.nn.parallel", "DistributedDataParallel._active_ddp_module", _TRAINING)
_ddp_statistics = TORCH.member(_DDP, "_get_ddp_logging_data", _DDP)
ddp_parameters = TORCH.member(_DDP, "_module_parameters", _DDP)
ddp_communication_hooks = TORCH.member(_DDP, "_comm_hooks", _DDP)

_backend = TORCH.member("ProcessGroup", "_get_backend", "decoding on CPU ranks")
_schema = TORCH.member("OpOverload", "_schema", _ANY)
_mode_stack = TORCH.module_name("torch.utils._python_dispatch", "_get_current_dispatch_mode_stack", _ANY)
_SELECTIVE_MODES = [
    TORCH.module_name("torch.utils.checkpoint", name, "selective checkpointing")
    for name in ("_CachingTorchDispatchMode", "_CachedTorchDispatchMode")
]

# Classes and functions that are used as they are. Importing one from here looks it up.
_IMPORTS = {
    "TorchDispatchMode": TORCH.module_name("torch.utils._python_dispatch", "TorchDispatchMode", _ANY),
    "disable_current_modes": TORCH.module_name("torch.utils._python_dispatch", "_disable_current_modes", _ANY),
    "tree_leaves": TORCH.module_name("torch.utils._pytree", "tree_leaves", _ANY),
    "tree_map_only": TORCH.module_name("torch.utils._pytree", "tree_map_only", _ANY),
    "is_alias_of": TORCH.module_name("torch", "_C._is_alias_of", _ANY),
    "make_wrapper_subclass": TORCH.module_name("torch", "Tensor._make_wrapper_subclass", _ANY),
    "DisableTorchFunctionSubclass": TORCH.module_name("torch", "_C.DisableTorchFunctionSubclass", _ANY),
    "DisableTorchDispatch": TORCH.module_name("torch", "_C._DisableTorchDispatch", _PLAN),
    "disabled_torch_function": TORCH.module_name("torch", "_C._disabled_torch_function_impl", _PLAN),
    "grouped_mm": TORCH.module_name("torch", "ops.aten._grouped_mm.default", _PLAN),
}
if TYPE_CHECKING:
    from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode


def __getattr__(name: str) -> Any:
    if name not in _IMPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _IMPORTS[name]()


def wrapped_module(module: nn.Module) -> nn.Module | None:
    """What is inside, if this is a wrapper from `torch.compile` or `checkpoint_wrapper`."""
    children = own_modules(module)
    return children.get(_COMPILED) or children.get(_CHECKPOINTED)


def compiled_module(module: nn.Module) -> nn.Module | None:
    """What runs compiled when this module is called: itself, the module that it wraps, or None."""
    return module if _compiled_call(module) is not None else own_modules(module).get(_COMPILED)


def is_non_reentrant_wrapper(module: nn.Module) -> bool:
    return CHECKPOINT_FUNCTION in vars(module) and _checkpoint_kind(module).name == "NO_REENTRANT"


def has_hooks(module: nn.Module) -> bool:
    return bool(all_hooks(module))


def all_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """The module's own, forward and backward."""
    tables = (forward_hooks, forward_pre_hooks, _backward_hooks, _backward_pre_hooks)
    return [hook for table in tables for hook in table(module).values()]


def global_hooks() -> list[Callable[..., Any]]:
    """Those that are registered for all modules."""
    return [hook for table in _global_hook_tables for hook in table().values()]


def is_read_during_backward(parameter: Tensor) -> bool:
    """Whether its gradient is: by a hook that clips it, say, or an optimiser that steps during the backward pass."""
    hooks = gradient_hooks(parameter) or accumulation_hooks(parameter)
    return bool(hooks) or hasattr(parameter, _OPTIMIZERS)


def backward_pass_id() -> int:
    """A number for the backward pass that this thread is running, or -1."""
    return _graph_task()()


def in_backward() -> bool:
    return _graph_task()() != -1


def backward_fills_all_gradients() -> bool:
    """False in `autograd.grad` and `backward(inputs=...)`."""
    return _checkpoint_valid()()


def current_node() -> Any:
    return _current_node()()


def after_backward(callback: Callable[[], None]) -> None:
    """Run `callback` at the end of this backward pass, after those queued before it. An error in the pass drops it."""
    _engine().queue_callback(callback)


def running_ddp() -> Any:
    """The DDP wrapper through which the model is being called, if any. One that is bypassed reduces nothing."""
    return _active_ddp()


def ddp_parameter_count(wrapper: Any) -> int:
    """How many parameters the wrapper reduces, or -1 if it does not say."""
    return _ddp_statistics(wrapper)().get("num_parameter_tensors", -1)


def is_composable_ddp(module: nn.Module) -> bool:
    """Whether `replicate` has put DDP into the module's hooks, where `running_ddp` does not see it."""
    return any(cls.__module__ == "torch.distributed._composable.replicate" for cls in type(module).__mro__)


def host_timeout(process_group: Any) -> float:
    """How many seconds the group's collectives on the host wait."""
    options = getattr(_backend(process_group)(torch.device("cpu")), "options", None)
    return getattr(options, "_timeout", torch.distributed.constants.default_pg_timeout).total_seconds()


def dispatch_modes() -> list[Any]:
    """This thread's, the outermost first."""
    return _mode_stack()()


def is_selective_checkpoint(mode: Any) -> bool:
    return type(mode).__module__ == "torch.utils.checkpoint" and any(type(mode) is cls() for cls in _SELECTIVE_MODES)


def tensor_leaves(value: object) -> list[Tensor]:
    """The tensors in the containers that torch's own operations and hooks are given."""
    return [leaf for leaf in _IMPORTS["tree_leaves"]()(value) if isinstance(leaf, Tensor)]


def mutates(operator: Any) -> bool:
    return _schema(operator).is_mutable


def is_dtensor(tensor: object) -> bool:
    """Without importing DTensor's package, which is slow."""
    package = sys.modules.get("torch.distributed.tensor")
    return package is not None and isinstance(tensor, package.DTensor)
