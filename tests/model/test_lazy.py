"""Code between and after the layers sees whole tensors, and so stays exact."""

import pytest
import torch
from torch import nn

import spcore
from spcore.testing import check_family


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden):
        return hidden.flip(1)

    @staticmethod
    def backward(ctx, grad):
        return grad.flip(1)


class Identity(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden):
        return hidden

    @staticmethod
    def backward(ctx, grad):
        return grad


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(12, 36)

    def forward(self, hidden):
        q, k, v = self.qkv(hidden).unflatten(-1, (3, 3, 4)).permute(2, 0, 3, 1, 4)
        return nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.mixer = Mixer()

    def forward(self, hidden):
        return hidden + self.mixer(hidden)


class Stack(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.embed, self.layers, self.between = nn.Embedding(128, 12), nn.ModuleList([Layer(), Layer()]), between

    def forward(self, input_ids):
        hidden = self.embed(input_ids)
        for layer in self.layers:
            hidden = self.between(layer(hidden))
        return hidden


def split_mixer(original, module, hidden):
    q, k, v = module.qkv(hidden[0]).unflatten(-1, (3, 3, 4)).unbind(1)
    return spcore.current_shard().attention(q, (k, v)).flatten(1)[None]


class Plugin:
    @spcore.hookimpl
    def spcore_detect(self, model):
        return [spcore.Tower(module=model, attention=("mixer",))] if isinstance(model, Stack) else None

    @spcore.hookimpl
    def spcore_patch(self, tower):
        return [spcore.Patch((Mixer, "forward"), split_mixer)] if isinstance(tower.module, Stack) else None


def in_place(hidden):
    hidden[:, 3] += 1.0
    return hidden


def in_place_through_a_view(hidden):
    hidden.view(-1, 12)[3] += 1.0
    return hidden


def in_place_under_a_view(hidden):
    flat = hidden.view(-1, 12)
    in_place(hidden)
    return flat.view(hidden.shape)


def hooked(hidden):
    hidden.register_hook(lambda grad: grad * torch.arange(grad.shape[1])[:, None])
    return hidden


@pytest.mark.parametrize(
    "between",
    [
        lambda hidden: hidden,
        lambda hidden: hidden - hidden.mean(1, keepdim=True),
        in_place,
        in_place_through_a_view,
        in_place_under_a_view,
        lambda hidden: Reverse.apply(hidden.view(-1, 12)).view(hidden.shape),
        hooked,
        Reverse.apply,
        Identity.apply,
    ],
)
def test_any_use_of_a_layers_output_is_exact(tokens, between):
    torch.manual_seed(0)
    spcore.register_plugin(Plugin(), "stack")
    try:
        check_family(Stack(between), {"input_ids": tokens(2, 9)}, ranks=3, strategies=["ring"])
    finally:
        spcore.unregister_plugin("stack")
