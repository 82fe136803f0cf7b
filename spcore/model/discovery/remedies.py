"""What to tell a user whose model is refused."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from transformers import PreTrainedModel

from spcore.errors import UnsupportedModelError
from spcore.host import catalog
from spcore.host.registry import ALLOW_LIST, get_registry
from spcore.model.patching.arguments import parameter_names

_DATA_PARALLELISM = (
    "Only a tower beside a split text decoder is split by sample instead. For a whole model, that is data parallelism: "
    "use DDP or FSDP2."
)


def for_unknown_model(model_types: list[str]) -> str:
    """`model_types` has the outermost model's first, since its plugin brings the plugins of its towers."""
    plugin = _missing_plugin(model_types)
    if plugin is not None:
        return _install(plugin)
    if not model_types:
        return "Write a plugin for it (`spcore new-plugin`)."
    if not _works(catalog.FALLBACK):
        return (
            f"Install {catalog.FALLBACK}, which covers many more models, and if {ALLOW_LIST} is set, add it there. "
            "Or write a plugin (`spcore new-plugin`)."
        )
    return (
        f"{catalog.FALLBACK} splits stacks of layers that call transformers' attention interface, and finds none "
        "here. If the model attends in code of its own, write a plugin for it (`spcore new-plugin`)."
    )


@contextmanager
def saying_what_works(model: object) -> Iterator[None]:
    """Adds to a refusal what its author could not know: that a plugin exists, or that the model is a lone encoder."""
    try:
        yield
    except UnsupportedModelError as refusal:
        if not isinstance(model, PreTrainedModel):
            raise
        parts = [part for part in model.modules() if isinstance(part, PreTrainedModel)]
        plugin = _missing_plugin(part.config.model_type for part in parts)
        if plugin is not None:
            if plugin not in str(refusal):
                refusal.args = (f"{refusal} There is a plugin for this model. {_install(plugin)}",)
        elif not model.can_generate() and "input_ids" not in parameter_names(type(model)):
            refusal.args = (f"{refusal} {_DATA_PARALLELISM}",)
        raise


def _missing_plugin(model_types: Iterable[str]) -> str | None:
    plugins = (catalog.PLUGINS[model_type] for model_type in model_types if model_type in catalog.PLUGINS)
    return next((plugin for plugin in plugins if not _works(plugin)), None)


def _works(name: str) -> bool:
    return any(plugin.name == name and not plugin.error for plugin in get_registry().plugins)


def _install(plugin: str) -> str:
    return f"Install {plugin}, and if {ALLOW_LIST} is set, add it there."
