"""Private names of Trainer, TRL and accelerate, checked where they are used. A missing one stops only what needs it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from functools import partial
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from torch import nn

from spcore import SpcoreError
from spcore_train.groups import Groups

if TYPE_CHECKING:
    from accelerate import Accelerator
    from torch.utils.data import DataLoader
    from transformers import Trainer as _Base
else:
    _Base = object

_VERSIONS = {"transformers": ">=5.17,<5.28", "trl": ">=1.20,<1.21", "accelerate": ">=1.12,<1.17"}
_HEAD_SETTINGS = ("outputs", "temperature", "cast_lm_head_to_fp32")


def moved(library: str, name: str, feature: str) -> SpcoreError:
    return SpcoreError(
        f"spcore-train needs `{name}` for {feature}, and {library} {version(library)} does not have it. "
        f"Install '{library}{_VERSIONS[library]}', or a newer spcore-train."
    )


def require(owner: object, name: str, library: str, feature: str) -> Any:
    """The attribute, which `library` does not promise to keep."""
    if not hasattr(owner, name):
        raise moved(library, name, feature)
    return getattr(owner, name)


class BeforeModelUse(_Base):
    """Calls `_parallelize` where a trainer uses a model that its constructor has not yet handed over."""

    def _parallelize(self) -> None:
        raise NotImplementedError

    def _step_of_group(self) -> AbstractContextManager[None]:
        raise NotImplementedError

    def _check_trainer(self) -> None:
        """Call once the trainer has its arguments. An override whose method has gone would never run."""
        if getattr(self, "model_init", None) is not None and not hasattr(super(), "_wrap_model"):
            raise moved("transformers", "Trainer._wrap_model", "model_init")
        if getattr(self.args, "precompute_ref_log_probs", False) and not hasattr(super(), "_precompute_ref_logps"):
            raise moved("trl", "_precompute_ref_logps", "precompute_ref_log_probs")

    def _wrap_model(self, *args: Any, **kwargs: Any) -> Any:
        self._parallelize()  # `model_init` makes a new model for each run
        return super()._wrap_model(*args, **kwargs)

    def _precompute_ref_logps(self, *args: Any, **kwargs: Any) -> Any:
        self._parallelize()  # TRL calls this from its constructor
        with self._step_of_group():
            return super()._precompute_ref_logps(*args, **kwargs)


class WithoutTensorAxis(_Base):
    """Keeps the model's tensor axis from accelerate, since the groups take it in."""

    _sequence_groups: Groups

    def _build_accelerator_args(self, **kwargs: Any) -> dict[str, Any]:
        arguments = super()._build_accelerator_args(**kwargs)
        if self._sequence_groups.tensor_size > 1:
            arguments.pop("parallelism_config", None)
        return arguments


def find_fused_head(model: nn.Module) -> tuple[nn.Module, Mapping[str, Any]] | None:
    """The module whose `forward` TRL has made to take `fused_lm_head`, and the settings in that function's closure."""
    for module in model.modules():
        function = _trls_forward(module)
        if function is None:
            continue
        settings = inspect.getclosurevars(function).nonlocals
        for name in _HEAD_SETTINGS:
            if name not in settings:
                raise moved("trl", name, "splitting TRL's fused head")
        return module, settings
    return None


def _trls_forward(module: nn.Module) -> Callable[..., Any] | None:
    """TRL's function among those that override this module's `forward`, one around the other."""
    function = getattr(vars(module).get("forward"), "__func__", None)
    while function is not None:
        defined_in = getattr(function, "__globals__", {}).get("__name__", "")
        if defined_in.startswith("trl.") and "fused_lm_head" in function.__code__.co_varnames:
            return function
        function = getattr(function, "__wrapped__", None)
    return None


def is_prepared(loader: DataLoader) -> bool:
    return getattr(loader, "_is_accelerate_prepared", False)


def register_loader(accelerator: Accelerator, loader: DataLoader) -> None:
    """Let the accelerator save and restore the loader's state, as for those that it has prepared itself."""
    require(accelerator, "_dataloaders", "accelerate", "sharding batches over sequence groups").append(loader)


def map_batches(prepared: DataLoader, function: Callable[[Any], Any]) -> None:
    """Let a loader that accelerate has prepared apply `function` to each batch that it reads."""
    base = require(prepared, "base_dataloader", "accelerate", "sharing batches within a group")
    base.__iter__ = partial(_mapped, base, function)  # accelerate calls the method by name


def _mapped(loader: DataLoader, function: Callable[[Any], Any]) -> Iterator[Any]:
    return map(function, type(loader).__iter__(loader))
