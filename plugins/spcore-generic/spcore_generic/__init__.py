"""The fallback family: any stack of layers in a transformers model that no other plugin knows.

Claiming proves nothing. The core's guard tries each kind of layer, and refuses those that mix tokens outside attention.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import spcore

if TYPE_CHECKING:
    from torch import nn

# Gemma 4 drops the tokens whose logits are not wanted before its layers that share keys. A layout lasts a whole stack.
_DROP_TOKENS = "_maybe_slice_kv_shared_inputs"


@spcore.hookimpl
def spcore_detect(model: nn.Module) -> list[spcore.Tower | spcore.Projector]:
    from spcore_generic.pixtral import PIXTRAL
    from spcore_generic.stacks import find_towers

    return [*find_towers(model), *PIXTRAL.detect(model)]


@spcore.hookimpl
def spcore_wrap(tower: spcore.Tower) -> spcore.Wrap | None:
    from spcore_generic.kosmos import KosmosDecoderWrap, is_kosmos_decoder
    from spcore_generic.pixtral import PIXTRAL, PixtralWrap
    from spcore_generic.stacks import GenericTower
    from spcore_generic.wrap import make_wrap

    if PIXTRAL.owns(tower):
        return PixtralWrap()
    if isinstance(tower, GenericTower) and is_kosmos_decoder(tower):
        return KosmosDecoderWrap()
    # Refusals wait until here, where it is known that no other plugin has taken the tower.
    return make_wrap(tower) if isinstance(tower, GenericTower) else None


@spcore.hookimpl
def spcore_patch(tower: spcore.Tower) -> list[spcore.Patch] | None:
    from spcore_generic.capacity import capacity_patches
    from spcore_generic.chunking import chunking_patches
    from spcore_generic.cross import cross_patches
    from spcore_generic.kosmos import mask_patches
    from spcore_generic.pixtral import BLOCK_MASK, PIXTRAL
    from spcore_generic.spatial_convolution import convolution_patches
    from spcore_generic.stacks import GenericTower

    if PIXTRAL.owns(tower):
        return [BLOCK_MASK]
    if not isinstance(tower, GenericTower):
        return None
    patches = [*chunking_patches(tower), *cross_patches(tower), *capacity_patches(tower)]
    patches += [*mask_patches(tower), *convolution_patches(tower)]
    if hasattr(tower.module, _DROP_TOKENS):
        patches.append(spcore.Patch((type(tower.module), _DROP_TOKENS), _keep_tokens))
    return patches


def _keep_tokens(original: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    """As the model itself does under flash attention: hand back the arguments that come before `logits_to_keep`."""
    signature = inspect.signature(getattr(type(module), _DROP_TOKENS))
    arguments = signature.bind(module, *args, **kwargs).arguments
    stop = list(arguments).index("logits_to_keep")
    return tuple(arguments.values())[1:stop]  # the first is `self`
