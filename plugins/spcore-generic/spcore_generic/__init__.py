"""The fallback family: any stack of layers in a transformers model that no other plugin knows.

Claiming proves nothing. The core's guard tries each kind of layer, and refuses those that mix tokens outside attention.
"""

import inspect
from typing import Any

import spcore

# Gemma 4 drops the tokens whose logits are not wanted before its layers that share keys. A layout lasts a whole stack.
_DROP_TOKENS = "_maybe_slice_kv_shared_inputs"


@spcore.hookimpl
def spcore_detect(model: Any) -> list[spcore.Tower]:
    from spcore_generic.stacks import find_towers

    return find_towers(model)


@spcore.hookimpl
def spcore_wrap(tower: spcore.Tower) -> Any:
    from spcore_generic.stacks import NOTE
    from spcore_generic.wrap import make_wrap

    # Refusals wait until here, where it is known that no other plugin has taken the tower.
    return make_wrap(tower) if tower.fallback and tower.note.startswith(NOTE) else None


@spcore.hookimpl
def spcore_patch(tower: spcore.Tower) -> list[spcore.Patch] | None:
    from spcore_generic.stacks import NOTE

    if tower.note.startswith(NOTE) and hasattr(tower.module, _DROP_TOKENS):
        return [spcore.Patch((type(tower.module), _DROP_TOKENS), _keep_tokens)]
    return None


def _keep_tokens(original: Any, module: Any, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    """As the model itself does under flash attention: hand back the arguments that come before `logits_to_keep`."""
    arguments = inspect.signature(getattr(type(module), _DROP_TOKENS)).bind(module, *args, **kwargs).arguments
    return tuple(arguments.values())[1 : list(arguments).index("logits_to_keep")]
