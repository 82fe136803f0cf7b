import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import spcore
from spcore.testing import assert_same_step, example_batch, example_model, run_ranks, run_step


@pytest.mark.parametrize(
    ("model_type", "vision", "text", "projector", "class_token"),
    [
        ("llava", ["CLIPAttention"] * 3, ["LlamaAttention"] * 2, "model.multi_modal_projector", True),
        ("internvl", ["InternVLVisionAttention"] * 2, ["Qwen2Attention"] * 2, "model.multi_modal_projector", True),
        ("idefics2", ["Idefics2VisionAttention"] * 2, ["MistralAttention"] * 2, "model.connector", False),
        ("qwen2_vl", ["VisionAttention"] * 2, ["Qwen2VLAttention"] * 2, "model.visual.merger", False),
        ("clip", ["CLIPAttention"] * 2, ["CLIPAttention"] * 2, "visual_projection", True),
        ("vit", ["ViTAttention"] * 2, [], None, True),
        ("llama", [], ["LlamaAttention"] * 2, None, False),
    ],
)
def test_detect_model_sp_info(model_type, vision, text, projector, class_token):
    with torch.device("meta"):
        model = example_model(model_type)
    info, modules = spcore.detect_model_sp_info(model), dict(model.named_modules())
    assert [type(module).__name__ for _, module in info.vit_attn_modules] == vision
    assert [type(module).__name__ for _, module in info.llm_attn_modules] == text
    assert all(modules[name] is module for name, module in info.vit_attn_modules + info.llm_attn_modules)
    assert all("vis" in name or "vit" in name for name, _ in info.vit_attn_modules)
    assert info.vision_projection_module == (projector and (projector, modules[projector]))
    assert any(tower.class_token for tower in spcore.detect(model).towers) == class_token


def test_nothing_recognised():
    model = nn.Sequential(nn.Linear(4, 4))
    info = spcore.detect_model_sp_info(model)
    assert (info.vit_attn_modules, info.llm_attn_modules, info.vision_projection_module) == ([], [], None)
    with pytest.raises(ValueError, match="No plugin knows Sequential"):
        spcore.auto_wrap_model_for_sp(model, process_group=None)


def test_a_partly_known_model_is_reported_but_not_wrapped():
    known = example_model("llama")
    model = nn.ModuleDict({"known": known, "unknown": copy.deepcopy(known.model.layers)})
    names = [name for name, _ in spcore.detect_model_sp_info(model).llm_attn_modules]
    assert names == ["known.model.layers.0.self_attn", "known.model.layers.1.self_attn"]
    with pytest.raises(ValueError, match="layers at `unknown`"):
        spcore.auto_wrap_model_for_sp(model, None)


def test_auto_wrap_splits_every_tower_in_place():
    model = example_model("llava")
    batch = example_batch(model)
    expected, before = run_step(model, batch), spcore.detect_model_sp_info(model)

    def rank():
        assert spcore.auto_wrap_model_for_sp(model, process_group=dist.group.WORLD) is model
        assert spcore.detect_model_sp_info(model) == before
        step = run_step(model, batch)
        assert_same_step(step, expected)
        return step.tokens

    first, second = run_ranks(rank, 2)
    assert len(expected.tokens) == 2
    assert {tower: first[tower] + second[tower] for tower in first} == expected.tokens
