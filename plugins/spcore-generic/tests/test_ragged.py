"""Towers that run all images as one sequence are split by token, with their patch embeddings and their mergers."""

import copy
import random
from collections import defaultdict

import pytest
import torch
import transformers
from sweep.batches import inputs_for
from sweep.steps import generation, training_step
from sweep.tiny import tiny_model
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import spcore
from spcore.testing import Step, assert_same_step, check_family, enlarge_weights, run_ranks, run_step

slow, full = pytest.mark.slow, pytest.mark.full

SIZES = {"hidden_size": 32, "intermediate_size": 48, "patch_size": 2}
BLOCKS = {**SIZES, "depth": 2, "num_heads": 4, "out_hidden_size": 24}
LAYERS = {**SIZES, "num_hidden_layers": 2, "num_attention_heads": 4}
TOWERS = {
    "Glm4vVisionModel": {**BLOCKS, "image_size": 8},
    "Exaone4_5_VisionModel": {**BLOCKS, "num_key_value_heads": 2, "window_size": 8, "fullatt_block_indexes": [1]},
    "Lfm3VlVisionModel": {**LAYERS, "num_key_value_heads": 2, "layer_types": ["conv", "full_attention"]},
    "PixtralVisionModel": {**LAYERS, "image_size": 32, "head_dim": 8},
}


def tower(name, implementation="sdpa", **settings):
    if not hasattr(transformers, name):
        pytest.skip("needs a later transformers")
    torch.manual_seed(0)
    cls = getattr(transformers, name)
    model = cls._from_config(cls.config_class(**{**TOWERS[name], **settings}), attn_implementation=implementation)
    enlarge_weights(model)
    return model.train()


def patches(model, *grids):
    grid = torch.tensor(grids)
    values = 3 * getattr(model.config, "temporal_patch_size", 1) * SIZES["patch_size"] ** 2
    pixels = torch.randn(int(grid.prod(-1).sum()), values, generator=torch.Generator().manual_seed(0))
    name = "pixel_values" if "Lfm3" in type(model).__name__ else "hidden_states"
    return {name: pixels, "grid_thw": grid}


def multimodal(model_type):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip("needs a later transformers")
    model = tiny_model(model_type)
    return model, inputs_for(copy.deepcopy(model))


def assert_split_by_token(model):
    assert {split.by for split in spcore.explain(model).splits} == {"token"}


class Shapes(TorchDispatchMode):
    """The shapes of each operation's results."""

    def __init__(self):
        super().__init__()
        self.of = defaultdict(list)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.of[function.overloadpacket.__name__] += [t.shape for t in tree_leaves(result) if type(t) is torch.Tensor]
        return result


@pytest.mark.parametrize(
    ("name", "settings", "most_frames"),
    [
        ("Glm4vVisionModel", {}, 1),  # the model around it passes each frame as an image
        ("Exaone4_5_VisionModel", {}, 3),
        ("Lfm3VlVisionModel", {}, 3),
        pytest.param("Lfm3VlVisionModel", {"conv_kernel_size": 7}, 2, marks=slow),
    ],
)
def test_any_grids_are_exact(name, settings, most_frames):
    stock, draw = tower(name, **settings), random.Random(0)
    cases = [[(1, 2, 2)], [(1, 22, 4)]]  # fewer merged patches than ranks, and an image that is cut twice
    for _ in range(4):
        count = draw.randint(1, 4)
        cases.append(
            [(draw.randint(1, most_frames), 2 * draw.randint(1, 5), 2 * draw.randint(1, 4)) for _ in range(count)]
        )
    batches = [patches(stock, *grids) for grids in cases]
    expected = [run_step(stock, batch) for batch in batches]

    def rank():
        model = spcore.parallelize(stock)
        for batch, step in zip(batches, expected, strict=True):
            assert_same_step(run_step(model, batch), step)
            assert max(spcore.explain(model).towers[0].tokens) <= 0.45 * batch["grid_thw"].prod(-1).sum() + 4

    run_ranks(rank, 3)


def test_the_embedding_the_positions_and_the_merger_run_on_the_shard():
    stock, inputs = multimodal("glm4v")
    batch = inputs.batches[0]
    expected = training_step(stock, batch)

    def rows(model):
        with Shapes() as shapes, torch.no_grad():
            model(**batch)
        return {
            "convolutions": sum(shape[0] for shape in shapes.of["convolution"]),
            "positions": sum(shape[2] for shape in shapes.of["grid_sampler_2d"]),
            "merger": sum(shape[0] for shape in shapes.of["gelu"]),
        }

    whole = rows(stock)

    def rank():
        model = spcore.parallelize(stock, keep_logits=True)
        assert_same_step(training_step(model, batch), expected)
        assert_split_by_token(model)
        return rows(model)

    first, second = run_ranks(rank, 2)
    for part, total in whole.items():
        assert first[part] + second[part] == total > 0
        assert max(first[part], second[part]) < 0.7 * total


def test_pixtral_builds_no_square_mask():
    stock = tower("PixtralVisionModel")
    sizes = torch.tensor([[14, 10], [4, 6], [12, 12]])
    batch = {"pixel_values": torch.randn(3, 3, 14, 12), "image_sizes": sizes}
    expected, length = run_step(stock, batch), int((sizes // 2).prod(-1).sum())

    def squares(model):
        with Shapes() as shapes:
            model(**batch)
        return [shape for found in shapes.of.values() for shape in found if shape[-2:] == (length, length)]

    assert squares(stock)

    def rank():
        model = spcore.parallelize(stock)
        assert_same_step(run_step(model, batch), expected)
        assert not squares(model)

    run_ranks(rank, 2)


def test_what_the_segments_do_not_describe_is_refused():
    stock = tower("Exaone4_5_VisionModel")
    batch = patches(stock, (1, 4, 6), (1, 2, 2))
    model = spcore.parallelize(copy.deepcopy(stock))
    with pytest.raises(spcore.SpcoreError, match=r"number of patches \(28\)"):
        model(**batch, cu_seqlens=torch.tensor([0, 20]))
    hook = model.blocks[0].mlp.register_forward_hook(lambda module, args, output: output.cumsum(0))
    with pytest.raises(spcore.UnsupportedModelError, match="mixes tokens"):
        model(**batch)
    hook.remove()
    assert_same_step(run_step(model, batch), run_step(stock, batch))


def test_causal_attention_within_segments_is_refused():
    if not hasattr(transformers, "RadioModel") or "image_grid_hw" not in transformers.RadioModel.forward.__doc__:
        pytest.skip("needs a later transformers")
    encoder = tiny_model("radio").encoder
    for layer in encoder.layer:
        layer.attention.is_causal = True
    hidden = torch.randn(1, 9, encoder.config.hidden_size)
    with pytest.raises(spcore.UnsupportedModelError, match="within the segments"):
        spcore.parallelize(encoder)(hidden, cu_seqlens=torch.tensor([0, 4, 9]))


@slow
@pytest.mark.every_version
def test_every_implementation_of_attention():
    stock = tower("Exaone4_5_VisionModel", "eager")
    batch = patches(stock, (2, 6, 4), (1, 2, 8))
    check_family(stock, batch, ranks=2, strategies=["ulysses"], cases=["plain", "reentrant"])
    expected = run_step(stock, batch)

    def rank():
        stock.config._attn_implementation_internal = "flash_attention_2"  # a split layer never calls it
        assert_same_step(run_step(spcore.parallelize(stock), batch), expected)

    run_ranks(rank, 2)


@slow
def test_a_merger_that_is_checkpointed_adapted_hooked_or_sharded():
    peft = pytest.importorskip("peft")
    stock = tower("Glm4vVisionModel")
    batch = patches(stock, (1, 6, 6), (1, 2, 4))

    def checkpointed(model):
        model.merger = checkpoint_wrapper(model.merger)

    def adapted(model):
        lora = peft.LoraConfig(r=2, target_modules=["qkv", "up_proj", "downsample"], init_lora_weights=False)
        torch.manual_seed(0)
        peft.inject_adapter_in_model(lora, model)

    def hooked(model):
        model.merger.proj.register_forward_hook(lambda module, args, output: output - output.mean(0))

    def rank():
        for change in (checkpointed, adapted, hooked):
            changed = copy.deepcopy(stock)
            change(changed)
            expected = run_step(changed, batch)
            assert_same_step(run_step(spcore.parallelize(changed), batch), expected)

        expected, model = run_step(stock, batch), spcore.parallelize(copy.deepcopy(stock))
        mesh = init_device_mesh("cpu", (2,))
        for module in (*model.blocks, model.embeddings, model.downsample, model.merger, model):
            fully_shard(module, mesh=mesh)
        step = run_step(model, batch)
        gradients = {name: gradient.full_tensor() for name, gradient in step.gradients.items()}
        assert_same_step(Step(step.outputs, gradients), expected)

    run_ranks(rank, 2)


_MORE_TYPES = ("cosmos3_edge", "ernie4_5_vl_moe", "glm_ocr", "hunyuan_vl", "kimi_k25", "lfm3_vl", "lighton_ocr")
_MORE_TYPES += ("llava_onevision1_5", "mistral3", "ovis2_5", "paddleocr_vl", "qwen3_asr", "video_llama_3")


@pytest.mark.parametrize(
    "model_type",
    [
        pytest.param("kosmos-2", marks=slow),
        *(pytest.param(name, marks=full) for name in (*_MORE_TYPES, "qwen2_5_omni_thinker")),
    ],
)
def test_training_and_generation(model_type):
    stock, inputs = multimodal(model_type)
    expected = training_step(copy.deepcopy(stock), inputs.batches[0])
    generated = generation(copy.deepcopy(stock), inputs.prompt)

    def rank():
        model = spcore.parallelize(stock, keep_logits=True)
        assert_same_step(training_step(model, inputs.batches[0]), expected)
        assert_split_by_token(model)
        assert_same_step(generation(model, inputs.prompt), generated)

    run_ranks(rank, 3)
