"""The `kernels` library sets or removes a layer's own `forward`, and patches must outlast that."""

from types import MethodType

import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaForCausalLM, LlamaRMSNorm

import spcore
from spcore.testing import example_model

pytest.importorskip("kernels")


@pytest.fixture
def patched_calls():
    calls = []

    def counting(original, module, hidden_states):
        calls.append(module)
        return original(module, hidden_states)

    class Plugin:
        @spcore.hookimpl
        def spcore_patch(self, tower):
            return [spcore.Patch((LlamaRMSNorm, "forward"), counting)]

    spcore.register_plugin(Plugin(), "counting")
    yield calls
    spcore.unregister_plugin("counting")


def test_a_patch_outlasts_a_new_choice_of_kernels(tmp_path, tokens, patched_calls):
    example_model("llama").save_pretrained(tmp_path)
    model = spcore.parallelize(LlamaForCausalLM.from_pretrained(tmp_path))
    norm = model.model.layers[0].input_layernorm

    def is_patched():
        patched_calls.clear()
        model(tokens())
        return norm in patched_calls

    assert model.use_kernels and is_patched()
    model.train()
    assert "forward" in vars(norm) and is_patched()

    # As `kernels.kernelize` leaves a layer for which it has a kernel.
    kernel_calls = []
    kernel = MethodType(lambda self, hidden: kernel_calls.append(self) or torch.tanh(hidden), norm)
    vars(norm).update(forward=kernel, _kernel_repo="made up")
    assert is_patched() and kernel_calls

    spcore.restore(model)
    assert vars(norm)["forward"] is kernel
