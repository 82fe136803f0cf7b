"""A third party's plugin for Mamba-2, from public names alone, is exact in training and in generation."""

import pytest
import torch
import torch.nn.functional as F
from transformers.models.mamba2 import modeling_mamba2

import spcore
from spcore.testing import check_family, check_generation, example_model

FAMILY = spcore.Family({"Mamba2Model": spcore.Tower(attention=("mixer",), tokenwise=("norm_f",))})
TINY = {"vocab_size": 128, "hidden_size": 16, "num_hidden_layers": 2, "state_size": 4, "chunk_size": 8}


def mixer_forward(original, mixer, hidden_states, *args, attention_mask=None, **kwargs):
    shard = spcore.current_shard()
    is_real = 1 if attention_mask is None else attention_mask[0, :, None]
    projected = mixer.in_proj(hidden_states[0] * is_real)
    gate, mixed, dt = projected.split([mixer.intermediate_size, mixer.conv_dim, mixer.num_heads], dim=-1)

    mixed = F.silu(spcore.causal_convolution(shard, mixer.conv1d, mixed, halo=mixer.conv_kernel_size - 1)) * is_real
    group_width = mixer.n_groups * mixer.ssm_state_size
    x, b, c = mixed.split([mixer.intermediate_size, group_width, group_width], dim=-1)

    def scan(inputs, heads, state):
        x, dt, b, c = inputs
        per_head = {"A": -mixer.A_log[heads].exp(), "D": mixer.D[heads], "dt_bias": mixer.dt_bias[heads]}
        options = {"chunk_size": mixer.chunk_size, "dt_softplus": True, "dt_limit": mixer.time_step_limit}
        return modeling_mamba2.mamba2_chunk_scan(
            x, dt, B=b, C=c, initial_states=state, return_final_states=True, **per_head, **options
        )

    b, c = (tensor.unflatten(1, (mixer.n_groups, -1)) for tensor in (b, c))
    out = spcore.recurrent_scan(shard, scan, [x.unflatten(1, (mixer.num_heads, -1)), dt, b, c])
    return mixer.out_proj(mixer.norm(out.flatten(1), gate))[None]


class Mamba2Plugin:
    @spcore.hookimpl
    def spcore_detect(self, model):
        return FAMILY.detect(model)

    @spcore.hookimpl
    def spcore_patch(self, tower):
        return [spcore.Patch((modeling_mamba2.Mamba2Mixer, "forward"), mixer_forward)] if FAMILY.owns(tower) else None


@pytest.fixture(autouse=True)
def plugin():
    spcore.register_plugin(Mamba2Plugin(), "mamba2")
    yield
    spcore.unregister_plugin("mamba2")


def mamba2(heads, groups):
    config = {**TINY, "num_heads": heads, "head_dim": 32 // heads, "n_groups": groups}
    model = example_model("mamba2", example=spcore.Example(config=config))
    for layer in model.backbone.layers:  # a state that fades slowly, and counts, shows a fault at a shard's edge
        layer.mixer.A_log.data = torch.linspace(-4, -1, heads)
        layer.mixer.dt_bias.data.fill_(0.5)
    return model


def test_training_with_groups_of_heads_that_straddle_ranks():
    check_family(mamba2(heads=8, groups=2), ranks=3, strategies=["ring"])


def test_a_rank_without_heads_joins_the_backward_pass_of_a_parameter_inside_the_scan():
    model = mamba2(heads=2, groups=1).requires_grad_(False)
    model.backbone.layers[1].mixer.A_log.requires_grad_(True)
    check_family(model, ranks=3, strategies=["ulysses"], cases=["plain", "packed"])


def test_generation():
    check_generation(mamba2(heads=8, groups=2), ranks=3, new_tokens=3)
