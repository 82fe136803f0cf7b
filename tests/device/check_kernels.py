"""The backend's kernels on the device are dense attention."""

import logging
from logging.handlers import BufferingHandler

import pytest
import torch
from device_under_test import BACKENDS, DEVICE, IS_SMALL, launcher

import spcore
from spcore import AttentionConfig
from spcore.testing import check_kernel, example_batch, example_model


def check_and_give_warnings(backend, configs):
    handler = BufferingHandler(capacity=1000)
    logging.getLogger("spcore").addHandler(handler)
    check_kernel(backend, *configs, device=DEVICE)
    return [record.getMessage() for record in handler.buffer if record.levelno >= logging.WARNING]


@pytest.mark.parametrize("backend", BACKENDS)
def test_kernels_are_exact_and_none_fails_its_trial(backend):
    few = [AttentionConfig(4, 16, kv_heads=2, dtype=torch.bfloat16)]
    assert launcher(backend)(check_and_give_warnings, 1, backend, few if IS_SMALL else []) == [[]]


def check_replayed_dropout(backend, strategy):
    """The output is linear in the values, so `out . grad == v . dv` holds only if both passes drop the same weights."""
    config = AttentionConfig(4, 64, dtype=torch.bfloat16, dropout=0.5)
    torch.manual_seed(torch.distributed.get_rank())
    q, k, v = (torch.randn(1, 48, 4, 64, dtype=config.dtype).to(DEVICE).requires_grad_() for _ in range(3))
    out = spcore.distributed_attention(q, k, v, config, order="zigzag", strategy=strategy, backend=backend)
    out.backward(out.detach())
    products = torch.stack([out.detach().float().square().sum(), (v.detach().float() * v.grad).sum()])
    torch.distributed.all_reduce(products)
    torch.testing.assert_close(*products.cpu(), rtol=0.02, atol=0)


def check_recomputed_dropout(backend):
    model = spcore.parallelize(example_model("llama", attention_dropout=0.5).to(DEVICE), backend=backend)
    batch = {name: tensor.to(DEVICE) for name, tensor in example_batch(model).items()}

    def gradient():
        torch.manual_seed(0)
        model.zero_grad()
        model(**batch).loss.backward()
        return model.model.embed_tokens.weight.grad.cpu()

    expected = gradient()
    model.gradient_checkpointing_enable()
    torch.testing.assert_close(gradient(), expected, rtol=1e-3, atol=1e-5)


def check_dropout(backend):
    for strategy in ("ring", "ulysses"):
        check_replayed_dropout(backend, strategy)
    if not IS_SMALL:
        check_recomputed_dropout(backend)


@pytest.mark.parametrize("backend", BACKENDS[-1:] if IS_SMALL else BACKENDS)
def test_a_fused_ops_dropout_is_the_same_in_the_backward_pass_and_in_a_recomputation(backend):
    launcher(backend)(check_dropout, 2, backend)
