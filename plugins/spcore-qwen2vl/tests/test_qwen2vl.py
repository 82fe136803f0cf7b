import copy

import pytest
import spcore_qwen2vl
import torch
from transformers import vision_utils

import spcore
from spcore.testing import (
    assert_same_step,
    check_family,
    check_generation,
    example_batch,
    example_model,
    run_ranks,
    run_step,
)


@pytest.mark.parametrize("model_type", spcore_qwen2vl.examples)
def test_family(model_type, check_on_two_ranks):
    check_on_two_ranks(model_type)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", spcore_qwen2vl.examples)
def test_family_everywhere(model_type, check_everywhere):
    check_everywhere(model_type)


def test_generation():
    check_generation("qwen3_vl", ranks=2)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", spcore_qwen2vl.examples)
def test_generation_of_every_type(model_type, group_sizes):
    check_generation(model_type, ranks=group_sizes)


def tower_of(model_type, **vision):
    return example_model(model_type, vision_config=vision).model.visual


def patches(*grids):
    grid = torch.tensor(grids)
    values = torch.randn(int(grid.prod(-1).sum()), 96, generator=torch.Generator().manual_seed(0))
    return {"hidden_states": values, "grid_thw": grid}


def exact_run(stock, batch, **options):
    """On a rank: compare with stock, and say how the call was split."""
    model = spcore.parallelize(copy.deepcopy(stock), **options)
    assert_same_step(run_step(model, batch), run_step(stock, batch))
    plan = spcore.explain(model)
    return plan.towers[0], plan.sent_bytes


@pytest.mark.slow
@pytest.mark.every_version
@pytest.mark.parametrize(
    "grids", [[(6, 4, 6)], [(1, 8, 8), (1, 4, 8), (1, 4, 4), (1, 4, 4), (1, 8, 4), (1, 4, 8)]], ids=["frames", "images"]
)
def test_whole_frames_and_images_cause_no_traffic(grids):
    shallow, deep = (tower_of("qwen2_5_vl", depth=depth) for depth in (2, 4))

    def rank():
        (_, few), (plan, many) = (exact_run(tower, patches(*grids)) for tower in (shallow, deep))
        assert len(set(plan.tokens)) == 1
        assert [layer.sent_bytes for layer in plan.layers.values()] == [0] * 4
        assert few == many > 0  # the outputs are gathered, and more layers add nothing to that

    run_ranks(rank, 3)


def test_a_large_image_is_cut_between_windows():
    tower = tower_of("qwen2_5_vl")

    def rank():
        plan, _ = exact_run(tower, patches((1, 36, 36)))
        windowed, full = plan.layers.values()
        assert sorted(plan.tokens) == [640, 656]  # 40 and 41 windows
        assert windowed.sent_bytes == 0 < full.sent_bytes

    run_ranks(rank, 2)


def test_a_mix_cuts_only_the_large_image():
    tower, large, small = tower_of("qwen2_vl"), (1, 16, 16), [(1, 4, 4)] * 4

    def rank():
        alone, _ = exact_run(tower, patches(large), strategy="ring")
        mixed, _ = exact_run(tower, patches(*small[:1], large, *small[1:]), strategy="ring")
        assert mixed.tokens == (160, 160)
        assert mixed.layers[0].imbalance < 1.1
        assert 0 < mixed.layers[0].sent_bytes <= alone.layers[0].sent_bytes

    run_ranks(rank, 2)


@pytest.mark.slow
@pytest.mark.every_version
@pytest.mark.parametrize("merge", [1, 2, 3])
def test_mergers_run_on_whole_groups_of_the_shard(merge):
    stock, batch = tower_of("qwen3_vl", spatial_merge_size=merge), patches((1, 5 * merge, 2 * merge))

    def rank():
        model, rows = spcore.parallelize(copy.deepcopy(stock)), []
        for merger in (model.merger, *model.deepstack_merger_list):
            merger.register_forward_hook(lambda module, args, output: rows.append(len(output)))
        assert_same_step(run_step(model, batch), run_step(stock, batch))
        return rows

    assert sorted(run_ranks(rank, 3)) == [[3] * 3, [3] * 3, [4] * 3]


@pytest.mark.parametrize("model_type", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl"])
def test_each_patch_is_embedded_once(model_type):
    stock, batch = tower_of(model_type), patches((1, 4, 6), (2, 2, 2))
    batch["hidden_states"].requires_grad_()
    expected = run_step(stock, batch)
    pixel_gradient, batch["hidden_states"].grad = batch["hidden_states"].grad, None

    def rank():
        model, rows = spcore.parallelize(stock), []
        model.patch_embed.register_forward_hook(lambda module, args, output: rows.append(len(output)))
        assert_same_step(run_step(model, batch), expected)
        assert (batch["hidden_states"].grad - pixel_gradient).norm() < 1e-4 * pixel_gradient.norm()
        return rows

    assert run_ranks(rank, 2) == [[16], [16]]


def test_a_deepstack_feature_travels_at_most_once_and_the_hidden_states_stay():
    stock = example_model("qwen3_vl")
    batch = example_batch(stock)

    def rank():
        model, sent = spcore.parallelize(stock), []
        first, second = model.model.language_model.layers
        first.register_forward_hook(lambda *_: sent.append(spcore.explain(model).sent_bytes))
        second.register_forward_pre_hook(lambda *_: sent.append(spcore.explain(model).sent_bytes))
        model(**batch)
        return sent[1] - sent[0]

    feature_bytes = 4 * stock.config.text_config.hidden_size
    visual_tokens = int((batch["mm_token_type_ids"] > 0).sum())
    assert 0 < sum(run_ranks(rank, 2)) < visual_tokens * feature_bytes


@pytest.mark.slow
@pytest.mark.every_version
def test_balancing_loss():
    model = example_model("qwen3_vl_moe", text_config={"output_router_logits": True, "router_aux_loss_coef": 1.0})
    batch = example_batch(model)
    mask = torch.ones_like(batch["input_ids"])
    mask[1, -5:] = 0
    batch.update(attention_mask=mask, labels=batch["labels"].masked_fill(mask == 0, -100), output_router_logits=True)
    assert "aux_loss" in run_step(model, batch, backward=False).outputs
    check_family(model, batch, ranks=2, cases=["plain"])


@pytest.mark.slow
@pytest.mark.every_version
def test_precomputed_edges_and_positions():
    model = example_model("qwen2_5_vl")
    batch, vision = example_batch(model), model.config.vision_config
    for kind in ("image", "video"):
        grid = batch[f"{kind}_grid_thw"]
        windows = vision_utils.get_vision_window_index(grid, 2, vision.window_size, vision.patch_size)
        batch[f"{kind}_window_index"], batch[f"{kind}_cu_window_seqlens"] = windows
        batch[f"{kind}_cu_seqlens"] = vision_utils.get_vision_cu_seqlens(grid)
        batch[f"{kind}_position_ids"] = vision_utils.get_vision_position_ids(grid, 2)
    check_family(model, batch, ranks=2, cases=["plain"])


def test_grids_that_do_not_fit_are_refused():
    towers, good = [tower_of(model_type) for model_type in ("qwen2_vl", "qwen2_5_vl", "qwen3_vl")], patches((1, 4, 6))
    faults = [
        ({"grid_thw": torch.tensor([[1, 4, 4]])}, "24 patches, but their grids describe 16"),
        ({"grid_thw": None}, "24 patches, but their grids describe 0"),
        ({"grid_thw": torch.tensor([[1, 3, 8]])}, "3 x 8 patches cannot be merged 2 x 2"),
        ({"cu_seqlens": torch.tensor([0, 20])}, r"number of patches \(24\)"),
    ]

    def rank():
        for stock in towers:
            model = spcore.parallelize(copy.deepcopy(stock))
            for fault, message in faults:
                with pytest.raises(spcore.SpcoreError, match=message):
                    model(**{**good, **fault})
            assert_same_step(run_step(model, good), run_step(stock, good))

    run_ranks(rank, 2)
