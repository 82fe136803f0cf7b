"""The two entry points of DeepSpeed's AutoSP, for code that is written against them."""

from __future__ import annotations

from dataclasses import dataclass

from torch import nn
from torch.distributed import ProcessGroup

from spcore.api.parallelize import Model, parallelize
from spcore.model.discovery.detect import find_claims
from spcore.model.discovery.towers import Named


@dataclass(frozen=True)
class SPModelInfo:
    """What `detect_model_sp_info` finds, as pairs of a name from `model.named_modules()` and a module.

    Attributes:
        vit_attn_modules: The attention modules of the vision towers.
        llm_attn_modules: Those of the text towers.
        vision_projection_module: The outermost projector, if there is one.
    """

    vit_attn_modules: list[Named]
    llm_attn_modules: list[Named]
    vision_projection_module: Named | None


def detect_model_sp_info(model: nn.Module) -> SPModelInfo:
    """The attention modules of the towers that plugins would split, and the outermost projector.

    Unlike `detect`, this leaves out what no plugin knows, and does not refuse it.
    """
    found = find_claims(model)
    attention: dict[str, list[Named]] = {"vision": [], "text": []}
    for tower in found.towers:
        if not tower.replicated:
            attention["text" if tower.kind == "text" else "vision"] += found.attention_modules(tower)
    projectors = ((projector.name, model.get_submodule(projector.name)) for projector in found.projectors)
    return SPModelInfo(attention["vision"], attention["text"], next(projectors, None))


def auto_wrap_model_for_sp(model: Model, process_group: ProcessGroup | None) -> Model:
    """`parallelize` with its defaults. A model that no plugin knows raises `UnsupportedModelError`, a `ValueError`."""
    return parallelize(model, process_group)
