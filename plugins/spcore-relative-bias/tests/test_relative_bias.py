import copy
import dataclasses

import pytest
import spcore_relative_bias
import torch
from torch.distributed.fsdp import fully_shard
from torch.utils._python_dispatch import TorchDispatchMode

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


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


def slow(*values):
    return pytest.param(*values, marks=[pytest.mark.slow, pytest.mark.every_version])


def other_class(model_type, model_class, **config):
    example = dataclasses.replace(spcore_relative_bias.examples[model_type], model_class=model_class)
    return example_model(model_type, example=example, **config)


@pytest.mark.parametrize(
    "model_type",
    [
        "t5",
        "mpnet",
        "beit",
        *map(slow, ["umt5", "switch_transformers", "data2vec-vision"]),
        *map(full, ["mt5", "pop2piano", "pix2struct", "longt5", "udop"]),
    ],
)
def test_family(model_type, check_on_two_ranks):
    check_on_two_ranks(model_type)


@pytest.mark.full
@pytest.mark.parametrize("model_type", ["t5", "beit"])
def test_family_everywhere(model_type, check_everywhere):
    check_everywhere(model_type)


@pytest.mark.parametrize(
    "model_type", [slow("t5"), *map(full, ["umt5", "switch_transformers", "pix2struct", "longt5", "udop"])]
)
def test_generation(model_type):
    """It goes on beyond the last bucket."""
    check_generation(model_type, ranks=2, new_tokens=15 if model_type == "t5" else 6)


@pytest.mark.slow
def test_layoutlmv3():
    model = example_model("layoutlmv3")
    if not hasattr(model.layoutlmv3.encoder, "_compute_position_bias"):
        pytest.skip("this version of transformers computes the attention inline")
    check_family(model, ranks=2, strategies=["ulysses"], cases=["plain"])


@pytest.mark.full
def test_longt5s_global_encoder_is_split_by_sample():
    model = example_model("longt5", encoder_attention_type="transient-global", global_block_size=4)
    check_family(model, ranks=2, strategies=["ring"], cases=["plain"])


def test_a_long_input_has_no_square_tensor():
    length = 1000
    stock = other_class("t5", "T5EncoderModel", num_heads=1, relative_attention_max_distance=40)
    batch = {"input_ids": torch.randint(3, 128, (1, length))}
    expected = run_step(stock, batch)

    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if type(result) is torch.Tensor:
                self.elements = max(self.elements, result.numel())
            return result

    def rank():
        model = spcore.parallelize(stock, strategy="ring")
        assert_same_step(run_step(model, batch), expected)
        with Largest() as largest:
            model(**batch).last_hidden_state.sum().backward()
        assert largest.elements <= 64 * length

    run_ranks(rank, 2, timeout=120)


@pytest.mark.parametrize(
    ("model_type", "checkpointing"),
    [slow("t5", None), full("t5", {"use_reentrant": True}), full("t5", {"use_reentrant": False}), full("beit", None)],
)
def test_fsdp2_has_freed_the_first_layers_table(model_type, checkpointing):
    stock = example_model(model_type)
    batch = example_batch(stock)
    expected = run_step(copy.deepcopy(stock), batch)

    def rank():
        model = spcore.parallelize(stock)
        if checkpointing:
            enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)
            enable(checkpointing)
        for module in list(model.modules()):
            if type(module).__name__ in ("T5Block", "BeitLayer"):
                fully_shard(module)
        step = run_step(fully_shard(model), batch)
        step.gradients = {name: grad if grad is None else grad.full_tensor() for name, grad in step.gradients.items()}
        assert_same_step(step, expected)

    run_ranks(rank, 2, timeout=120)


@pytest.mark.parametrize(
    ("model_type", "own", "shared"),
    [
        slow("beit", True, True),
        *(full(name, *flags) for name in ("beit", "data2vec-vision") for flags in [(1, 0), (0, 1), (0, 0)]),
    ],
)
def test_an_image_of_another_shape(model_type, own, shared):
    biases = {"use_relative_position_bias": bool(own), "use_shared_relative_position_bias": bool(shared)}
    batch = {"pixel_values": torch.randn(1, 3, 12, 28), "interpolate_pos_encoding": True}
    check_family(example_model(model_type, **biases), batch, ranks=2, strategies=["ring"], cases=["plain"])


@pytest.mark.parametrize(
    ("model_type", "length", "ranks"),
    # The table of this T5 has 25 columns and 4 rows, which must not be taken for tokens.
    [
        slow("t5", 25, 2),
        full("t5", 4, 2),
        full("t5", 3, 4),
        full("t5", 9, 1),
        full("mpnet", 257, 2),
        full("mpnet", 3, 4),
    ],
)
def test_awkward_lengths(model_type, length, ranks):
    tokens = torch.randint(3, 128, (1, length))
    batch = {"input_ids": tokens, "labels": tokens.clone()}
    check_family(model_type, batch, ranks=ranks, strategies=["ring"], cases=["plain"])


@pytest.mark.slow
def test_a_recomputation_drops_the_same_weights():
    stock = other_class("t5", "T5EncoderModel", dropout_rate=0.3)
    batch = {"input_ids": torch.randint(3, 128, (1, 300))}

    def rank():
        model = spcore.parallelize(stock)
        steps = []
        for checkpoints in (False, True):
            if checkpoints:
                getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
            torch.manual_seed(0)
            steps.append(run_step(model, batch))
        assert_same_step(*steps)

    run_ranks(rank, 2, timeout=120)


@pytest.mark.slow
def test_switch_drops_all_of_one_ranks_tokens():
    model = other_class("switch_transformers", "SwitchTransformersEncoderModel", expert_capacity=1)
    batch = {"input_ids": torch.randint(3, 128, (1, 40), generator=torch.Generator().manual_seed(0))}
    check_family(model, batch, ranks=2, strategies=["ulysses"], cases=["checkpointed"])


def test_other_buckets_are_refused():
    model = example_model("t5")
    model.encoder.block[0].layer[0].SelfAttention._relative_position_bucket = lambda distance, **_: distance % 8
    with pytest.raises(spcore.UnsupportedModelError, match="_relative_position_bucket is not that of transformers"):
        spcore.parallelize(model)


@pytest.mark.full
def test_a_module_that_overrules_its_mask_keeps_its_bias():
    """So does UMT5's decoder in transformers 5.17."""
    model = example_model("t5")
    model.decoder.block[1].layer[0].SelfAttention.is_causal = False
    check_family(model, ranks=2, strategies=["ring"], cases=["plain"])


def test_beit_refuses_a_mask_and_stays_usable():
    stock = example_model("beit")
    batch = example_batch(stock)
    expected = run_step(stock, batch)

    def rank():
        model = spcore.parallelize(stock)
        with pytest.raises(spcore.SpcoreError, match="adds `attention_mask` to its relative bias"):
            model(**batch, attention_mask=1 - torch.eye(3, 17, dtype=torch.long))
        assert_same_step(run_step(model, batch), expected)

    run_ranks(rank, 2, timeout=120)


def test_tile_mlp_with_padding():
    tokens = torch.randint(3, 128, (2, 40))
    mask = torch.arange(40) < torch.tensor([[40], [11]])
    batch = {"input_ids": tokens, "attention_mask": mask.long(), "labels": tokens[:, :7].clone()}
    stock = example_model("t5")
    expected = run_step(stock, batch)

    def rank():
        model = spcore.parallelize(stock, tile_mlp=True)
        chunks = []
        model.encoder.block[0].layer[-1].layer_norm.register_forward_hook(lambda *call: chunks.append(call[2].shape[1]))
        assert_same_step(run_step(model, batch), expected)
        assert chunks[-1] < 30

    run_ranks(rank, 2, timeout=120)
