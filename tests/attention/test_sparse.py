import math
from unittest import mock

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from spcore import AttentionConfig, SpcoreError
from spcore.attention.kernels import shared_keys, sparse
from spcore.attention.kernels.sparse import attend_sparse, sparse_config, sparse_kernel
from spcore.model.discovery.backends import select_kernel
from spcore.testing import check_kernel


def attend(q, k, v, indices):
    return attend_sparse(sparse_kernel, sparse_config(q, k, v, indices, 0.3), q, k, v, indices)


def dense(q, k, v, indices):
    k, v = (tensor.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for tensor in (k, v))
    chosen = (indices[:, :, None] == torch.arange(len(k))).any(1)[:, None]
    scores = torch.einsum("qhd,khd->qhk", q, k) * 0.3
    weights = scores.masked_fill(~chosen, -1e30).softmax(-1) * chosen
    return torch.einsum("qhk,khd->qhd", weights, v), scores.masked_fill(~chosen, -math.inf).logsumexp(-1)


def draw_indices(queries, keys, top_k):
    return torch.rand(queries, keys + 3).argsort()[:, :top_k].sub(3).clamp_min(-1).int()


@pytest.mark.parametrize(
    "options",
    [{}, {"kv_heads": 1, "dtype": torch.bfloat16}, {"softcap": 2.0, "bias": True, "masking": "asymmetric"}],
    ids=["grouped", "bfloat16", "every need"],
)
def test_the_kernel_keeps_the_contract(options, monkeypatch):
    monkeypatch.setattr(sparse, "_CPU_ELEMENTS", 4000)
    config = AttentionConfig(4, 16, **{"kv_heads": 2, "value_size": 8, "top_k": 6, **options})
    assert select_kernel(config, torch.device("cpu"), "portable") is sparse_kernel
    assert check_kernel(sparse_kernel, config) == [config]


@pytest.mark.parametrize("values", ["separate", "front of the keys", "back of the keys"])
def test_outputs_and_gradients_are_those_of_dense_attention(values, monkeypatch):
    monkeypatch.setattr(sparse, "_CPU_ELEMENTS", 500)
    torch.manual_seed(0)
    q, k, own = (
        torch.randn(*shape, dtype=torch.float64, requires_grad=True) for shape in [(19, 6, 8)] + [(23, 2, 8)] * 2
    )
    v = {"separate": own, "front of the keys": k[..., :5], "back of the keys": k[..., 3:]}[values]
    indices = draw_indices(19, 23, 7)
    indices[4] = -1
    results = []
    for function in (attend, dense):
        out, lse = function(q, k, v, indices)
        results.append((out, lse, *torch.autograd.grad(out.sin().sum(), (q, k, own), materialize_grads=True)))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_queries_that_name_the_same_keys_gather_them_together(dtype, monkeypatch):
    monkeypatch.setattr(sparse, "BLOCK_QUERIES", 16)
    torch.manual_seed(0)
    q, k, v = (torch.randn(*shape, dtype=dtype, requires_grad=True) for shape in [(75, 4, 8)] + [(200, 2, 8)] * 2)
    indices = draw_indices(75, 20, 6) * 3
    indices[indices < 0] = indices[4] = -1
    indices[16:32] = draw_indices(16, 200, 6)  # too many keys
    indices[32:48] = -1  # none
    indices[50, :2] = 3  # a key that counts twice

    def step():
        out, lse = attend(q, k, v, indices)
        return out, lse, *torch.autograd.grad(out.sum(), (q, k, v))

    expected = step()
    monkeypatch.setattr(shared_keys, "_FEWEST_SLOTS", 1)
    shared = shared_keys.SharedKeys
    with mock.patch.object(shared, "forward", autospec=True, side_effect=shared.forward) as spy:
        torch.testing.assert_close(step(), expected)
    assert [len(call.args[1]) for call in spy.call_args_list] == [16, 11]  # the first block and the last


def test_sinks_share_the_softmax_and_take_a_gradient():
    torch.manual_seed(0)
    q, k, v, sinks = (
        torch.randn(*shape, dtype=torch.float64, requires_grad=True)
        for shape in [(9, 4, 8), (13, 2, 8), (13, 2, 5), (4,)]
    )
    indices = draw_indices(9, 13, 6)
    indices[4] = -1
    found = attend_sparse(sparse_kernel, sparse_config(q, k, v, indices, 0.3), q, k, v, indices, sinks=sinks)

    # A sink is one more key, of value zero, which a channel of its own gives its score.
    wider_q = torch.cat([q, (sinks / 0.3).expand(9, 4)[..., None]], dim=-1)
    wider_k = torch.nn.functional.pad(k, (0, 1, 0, 0, 0, 1))
    wider_k[-1, :, -1] = 1
    longer_v = torch.nn.functional.pad(v, (0, 0, 0, 0, 0, 1))
    expected = dense(wider_q, wider_k, longer_v, torch.nn.functional.pad(indices, (0, 1), value=13))
    results = [(out, lse, *torch.autograd.grad(out.sin().sum(), (q, k, v, sinks))) for out, lse in (found, expected)]
    torch.testing.assert_close(*results)


def test_without_keys_the_gradient_still_reaches_them():
    q, k = torch.randn(3, 2, 4, requires_grad=True), torch.randn(0, 1, 4, requires_grad=True)
    out, lse = attend(q, k, k, torch.full((3, 2), -1))
    out.sum().backward()
    assert not out.any() and lse.isneginf().all()
    assert not q.grad.any() and k.grad.shape == k.shape


def test_work_is_linear_in_the_length_and_no_gathered_key_is_kept():
    def run(length):
        q, k = torch.randn(length, 2, 8, requires_grad=True), torch.randn(length, 1, 8, requires_grad=True)
        kept = []
        keeping = torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.numel()) or t, lambda t: t)
        with FlopCounterMode(display=False) as counter, keeping:
            attend(q, k, k, draw_indices(length, length, 16))[0].sum().backward()
        assert max(kept) <= length * 16
        return counter.get_total_flops()

    assert run(400) == 4 * run(100) > 0


@pytest.mark.parametrize("indices", [torch.zeros(3, 2), torch.zeros(4, 2, dtype=int), torch.zeros(3, dtype=int)])
def test_bad_indices_are_refused(indices):
    with pytest.raises(SpcoreError, match=r"int32 or int64 \[n, top_k\]"):
        attend(torch.randn(3, 2, 4), torch.randn(5, 1, 4), torch.randn(5, 1, 4), indices)
