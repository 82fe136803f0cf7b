"""A strict CPU double of torch_npu's ops.

The double raises on every documented limit, and imitates the traps: a mode without a mask is ignored, ragged statistics
are stored sequence by sequence, rows without keys are NaN, and the gradient op trusts the statistics that it is given.
The sparse ops stop at a row's first -1, and are causal by default. The indexer counts keys from each sequence's start,
and fills a short row with keys from the query's future.
"""

import math
import sys
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from itertools import pairwise
from types import ModuleType, SimpleNamespace

import pytest
import spcore_npu
import torch
from torch.library import _scoped_library

from spcore.testing import trial

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
COMPRESSED = torch.ones(2048, 2048, dtype=torch.bool).triu(1)
OPTIONS = (
    "float keep_prob=1.0, int pre_tockens=2147483647, int next_tockens=2147483647, int inner_precise=0, "
    "int[]? actual_seq_qlen=None, int[]? actual_seq_kvlen=None, int sparse_mode=0"
)
# The arguments that the double implements, with their real names, types and defaults; any other is an error.
SCHEMAS = {
    "npu_fusion_attention": "(Tensor query, Tensor key, Tensor value, int head_num, str input_layout, *, "
    f"Tensor? atten_mask=None, float scale=1.0, {OPTIONS}) -> (Tensor, Tensor, Tensor, Tensor, int, int, int)",
    "npu_fusion_attention_grad": "(Tensor query, Tensor key, Tensor value, Tensor dy, int head_num, str input_layout, "
    "*, Tensor softmax_max, Tensor softmax_sum, Tensor attention_in, Tensor? atten_mask=None, float scale_value=1.0, "
    f"{OPTIONS}, int seed=0, int offset=0, int numels=0) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    "_npu_flash_attention_unpad": "(Tensor query, Tensor key, Tensor value, Tensor seq_len, float scale_value, "
    "int num_heads, int num_kv_heads, Tensor(a!) out) -> ()",
    "npu_sparse_flash_attention": "(Tensor query, Tensor key, Tensor value, Tensor sparse_indices, float scale_value, "
    "*, Tensor query_rope, Tensor key_rope, int sparse_block_size=1, int sparse_mode=3, int attention_mode=0, "
    "bool return_softmax_lse=False) -> (Tensor, Tensor, Tensor)",
    "npu_sparse_flash_attention_grad": "(Tensor query, Tensor key, Tensor value, Tensor sparse_indices, Tensor d_out, "
    "Tensor out, Tensor softmax_max, Tensor softmax_sum, float scale_value, int sparse_block_size, *, "
    "Tensor query_rope, Tensor key_rope, int? sparse_mode=3, int? attention_mode=0) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    "npu_lightning_indexer": "(Tensor query, Tensor key, Tensor weights, *, Tensor actual_seq_lengths_query, "
    'Tensor actual_seq_lengths_key, str layout_query="BSND", str layout_key="BSND", int sparse_count=2048, '
    "int sparse_mode=3) -> (Tensor, Tensor)",
}


@contextmanager
def installed(device_type="cpu"):
    """`import torch_npu` gives the double, and the plugin takes this type of device for an NPU. Yields the `Ops`."""
    ops, module = Ops(), ModuleType("torch_npu")
    module.__spec__, module.__version__ = ModuleSpec("torch_npu", None), torch.__version__
    module.npu = SimpleNamespace(is_available=lambda: True)
    module.npu_rotary_mul = ops.npu_rotary_mul
    with pytest.MonkeyPatch.context() as monkeypatch, _scoped_library("npu_double", "FRAGMENT") as library:
        monkeypatch.setitem(sys.modules, "torch_npu", module)
        monkeypatch.setattr(spcore_npu, "_DEVICE", device_type)
        for name, schema in SCHEMAS.items():
            # The tag makes the simulated device lend the op its generator.
            tags = (torch.Tag.nondeterministic_seeded,) if name == "npu_fusion_attention" else ()
            library.define(name + schema, tags=tags)
            library.impl(name, lambda *args, name=name, **kwargs: getattr(ops, name)(*args, **kwargs), "CPU")
            setattr(module, name, getattr(torch.ops.npu_double, name))
        trial._verdict.cache_clear()
        try:
            yield ops
        finally:
            trial._verdict.cache_clear()


def sequences(q, k, v, heads, layout, *, actual_seq_qlen=None, actual_seq_kvlen=None, **masking):
    """Checks a call. Gives each sequence's rows in the flattened tensors, and its visible pairs."""
    assert layout in ("BSND", "TND") and q.ndim == k.ndim == v.ndim == len(layout)
    assert (
        q.dtype in FLOATS and q.dtype == k.dtype == v.dtype and all(t.is_contiguous() and t.numel() for t in (q, k, v))
    )
    assert q.shape[-2] == heads <= 256 and heads % k.shape[-2] == 0
    assert k.shape[:-1] == v.shape[:-1] and v.shape[-1] <= q.shape[-1] == k.shape[-1] <= 768
    if layout == "TND":
        ends = actual_seq_qlen, actual_seq_kvlen
        assert 0 < len(ends[0]) == len(ends[1]) <= 1024 and (ends[0][-1], ends[1][-1]) == (len(q), len(k))
        assert ends[0][0] > 0, "cumulative ends, with no leading zero"
        assert all(a <= b for a, b in pairwise(ends[0])) and all(a < b for a, b in pairwise([0, *ends[1]]))
    else:
        assert not actual_seq_qlen and not actual_seq_kvlen and len(q) == len(k)
        ends = ([t.shape[1] * (n + 1) for n in range(len(t))] for t in (q, k))
    assert max(q.shape[-3], k.shape[-3]) <= 1_000_000
    for (q0, q1), (k0, k1) in zip(*(pairwise([0, *some]) for some in ends), strict=True):
        if q0 < q1:
            yield slice(q0, q1), slice(k0, k1), visible(q1 - q0, k1 - k0, **masking)


def visible(queries, keys, atten_mask=None, sparse_mode=0, pre_tockens=2**31 - 1, next_tockens=2**31 - 1):
    offset = torch.arange(keys) - torch.arange(queries)[:, None] - (keys - queries)
    if atten_mask is None:
        return torch.ones_like(offset, dtype=torch.bool)
    assert sparse_mode in (3, 4) and pre_tockens + next_tockens >= 0
    return offset <= 0 if sparse_mode == 3 else (-pre_tockens <= offset) & (offset <= next_tockens)


def scores(q, k, seen, scale):
    return (torch.einsum("qhd,khd->hqk", q.float(), for_each_head(k, q)) * scale).masked_fill(~seen, -math.inf)


def dropout_factors(keep_prob, seed, offset):
    """A function that gives each sequence's in turn."""
    assert 0 < keep_prob <= 1
    generator = torch.Generator().manual_seed(seed ^ offset >> 1)
    return lambda like: (torch.rand(like.shape, generator=generator) < keep_prob) / keep_prob if keep_prob < 1 else 1.0


def for_each_head(tensor, q):
    return tensor.float().repeat_interleave(q.shape[1] // tensor.shape[1], 1)


def statistics_shape(q, layout):
    return (*q.shape[:2], 8) if layout == "TND" else (len(q), q.shape[2], q.shape[1], 8)


def selected(query, key, value, indices, block_size, *, query_rope, key_rope, sparse_mode=3, attention_mode=0):
    """Checks a sparse call. Gives the whole queries `[n, H, 576]` and keys `[m, 576]`, and the visible pairs."""
    tensors = (query, key, value, query_rope, key_rope)
    assert query.dtype in FLOATS[:2] and all(t.dtype == query.dtype and t.is_contiguous() for t in tensors)
    (_, queries, heads, _), keys = query.shape, key.shape[1]
    assert query.shape == (1, queries, heads, 512) and query_rope.shape == (1, queries, heads, 64)
    assert key.shape == value.shape == (1, keys, 1, 512) and key_rope.shape == (1, keys, 1, 64)
    assert queries and keys and heads in (1, 2, 4, 8, 16, 32, 64, 128) and value.data_ptr() == key.data_ptr()
    assert (block_size, attention_mode) == (1, 2) and sparse_mode in (0, 3)
    assert indices.dtype == torch.int32 and indices.is_contiguous() and indices.shape[:3] == (1, queries, 1)
    slots = indices[0, :, 0].long()
    assert slots.numel() and slots.min() >= -1 and slots.max() < keys
    slots = slots.masked_fill((slots < 0).cumsum(1) > 0, keys)
    seen = torch.zeros(queries, keys + 1, dtype=torch.bool).scatter_(1, slots, True)[:, :keys]
    assert torch.equal(seen.sum(1), (slots < keys).sum(1)), "a key is chosen twice"
    if sparse_mode == 3:
        seen = seen.tril(keys - queries)
    return torch.cat([query, query_rope], -1)[0].float(), torch.cat([key, key_rope], -1)[0, :, 0].float(), seen


class Ops:
    """`calls` records each call's op, layout and query shape."""

    def __init__(self):
        self.calls, self.masks = [], []

    def check_mask(self, atten_mask=None, **_):
        if atten_mask is not None and not any(atten_mask is mask for mask in self.masks):
            assert atten_mask.dtype in (torch.bool, torch.uint8) and torch.equal(atten_mask.bool(), COMPRESSED)
            self.masks.append(atten_mask)

    def npu_fusion_attention(self, query, key, value, heads, layout, *, scale=1.0, keep_prob=1.0, **options):
        seed, offset = torch.randint(1 << 40, (2,)).tolist() if keep_prob < 1 else (0, 0)
        factors = dropout_factors(keep_prob, seed, offset)
        self.calls.append(("fusion", layout, query.shape))
        self.check_mask(**options)
        q, k, v = (t.flatten(0, -3) for t in (query, key, value))
        outs, peaks, totals = [], [], []
        for rows, keys, seen in sequences(query, key, value, heads, layout, **options):
            logits = scores(q[rows], k[keys], seen, scale)
            outs.append(torch.einsum("hqk,khd->qhd", logits.softmax(-1) * factors(logits), for_each_head(v[keys], q)))
            peaks.append(logits.amax(-1).flatten())
            totals.append((logits - logits.amax(-1, keepdim=True)).exp().sum(-1).flatten())
        shape = statistics_shape(query, layout)
        peak, total = (torch.cat(blocks)[:, None].repeat(1, 8).view(shape) for blocks in (peaks, totals))
        out = torch.cat(outs).to(q.dtype).reshape(*query.shape[:-1], -1)
        return out, peak, total, torch.empty(0), seed, offset, query.numel()

    def npu_fusion_attention_grad(
        self,
        query,
        key,
        value,
        dy,
        heads,
        layout,
        *,
        softmax_max,
        softmax_sum,
        attention_in,
        scale_value=1.0,
        keep_prob=1.0,
        seed=0,
        offset=0,
        numels=0,
        **options,
    ):
        assert keep_prob == 1 or numels == query.numel(), "not the forward pass's count"
        factors = dropout_factors(keep_prob, seed, offset)
        self.calls.append(("fusion_grad", layout, query.shape))
        self.check_mask(**options)
        assert key.shape == value.shape
        for tensor in (dy, attention_in):
            assert tensor.shape == query.shape and tensor.dtype == query.dtype and tensor.is_contiguous()
        for lanes in (softmax_max, softmax_sum):
            assert lanes.shape == statistics_shape(query, layout) and lanes.dtype == torch.float32
            assert lanes.is_contiguous() and (lanes == lanes[..., :1]).all()
        q, k, v, grad, out = (t.flatten(0, -3).float() for t in (query, key, value, dy, attention_in))
        dq, dk, dv = (torch.full_like(t, math.nan) for t in (q, k, v))
        for rows, keys, seen in sequences(query, key, value, heads, layout, **options):
            block = slice(rows.start * heads, rows.stop * heads)
            peak, total = (t.view(-1, 8)[block, 0].view(heads, -1, 1) for t in (softmax_max, softmax_sum))
            weights = (scores(q[rows], k[keys], seen, scale_value) - peak).exp() / total
            kept = factors(weights)
            along = torch.einsum("qhd,khd->hqk", grad[rows], for_each_head(v[keys], q)) * kept
            d_scores = weights * (along - (grad[rows] * out[rows]).sum(-1).T[..., None]) * scale_value
            dq[rows] = torch.einsum("hqk,khd->qhd", d_scores, for_each_head(k[keys], q))
            for target, left, right in ((dk, d_scores, q), (dv, weights * kept, grad)):
                target[keys] = torch.einsum("hqk,qhd->khd", left, right[rows]).unflatten(1, (k.shape[1], -1)).sum(2)
        grads = (d.to(t.dtype).view(t.shape) for d, t in zip((dq, dk, dv), (query, key, value), strict=True))
        return *grads, torch.empty(0), torch.empty(0)

    def _npu_flash_attention_unpad(self, q, k, v, lengths, scale, heads, kv_heads, out):
        self.calls.append(("unpad", "TND", q.shape))
        assert q.dtype in FLOATS[:2] and all(t.dtype == q.dtype and t.is_contiguous() for t in (q, k, v, out))
        assert not (torch.is_grad_enabled() and q.requires_grad) and not 64 < q.shape[-1] < 128
        assert lengths.dtype == torch.int32 and lengths.device.type == "cpu" and lengths.sum() == len(q)
        assert out.shape == q.shape and k.shape == v.shape == (len(q), kv_heads, q.shape[-1]) and q.shape[1] == heads
        for a, b, c, target in zip(*(t.split(lengths.tolist()) for t in (q, k, v, out)), strict=True):
            weights = scores(a, b, torch.tensor(True), scale).softmax(-1)
            target.copy_(torch.einsum("hqk,khd->qhd", weights, for_each_head(c, a)))

    def npu_sparse_flash_attention(
        self, query, key, value, indices, scale, *, sparse_block_size=1, return_softmax_lse=False, **options
    ):
        self.calls.append(("sparse", "BSND", query.shape))
        q, k, seen = selected(query, key, value, indices, sparse_block_size, **options)
        used = seen.any(0)
        logits = (q @ k[used].T * scale).masked_fill(~seen[:, None, used], -math.inf)
        out, peak = (logits.softmax(-1) @ k[used, :512]).to(query.dtype)[None], logits.amax(-1)
        if not return_softmax_lse:
            return out, torch.empty(0), torch.empty(0)
        return out, peak[None, None], (logits - peak[..., None]).exp().sum(-1)[None, None]

    def npu_sparse_flash_attention_grad(
        self, query, key, value, indices, d_out, out, peak, total, scale, block_size, **options
    ):
        self.calls.append(("sparse_grad", "BSND", query.shape))
        q, k, seen = selected(query, key, value, indices, block_size, **options)
        assert all(t.shape == query.shape and t.dtype == query.dtype and t.is_contiguous() for t in (d_out, out))
        for statistic in (peak, total):
            assert statistic.shape == (1, 1, *q.shape[:2]) and statistic.dtype == torch.float32
            assert statistic.is_contiguous()
        # Not in the documentation, but reported by the op's users.
        assert indices.shape[-1] % 1024 == 0 and len(k) > indices.shape[-1] and seen.any(1).all()
        used, grad = seen.any(0), d_out[0].float()
        logits = (q @ k[used].T * scale).masked_fill(~seen[:, None, used], -math.inf)
        weights = (logits - peak[0, 0, ..., None]).exp() / total[0, 0, ..., None]
        d_scores = weights * (grad @ k[used, :512].T - (grad * out[0].float()).sum(-1, keepdim=True)) * scale
        dq, dk, dv = (d_scores @ k[used])[None], torch.zeros(1, len(k), 1, 576), torch.zeros(1, len(k), 1, 512)
        dk[0, used, 0], dv[0, used, 0] = (
            torch.einsum("qhk,qhd->kd", *pair) for pair in ((d_scores, q), (weights, grad))
        )
        return tuple(d.to(query.dtype) for d in (dq[..., :512], dk[..., :512], dv, dq[..., 512:], dk[..., 512:]))

    def npu_lightning_indexer(
        self,
        query,
        key,
        weights,
        *,
        actual_seq_lengths_query,
        actual_seq_lengths_key,
        layout_query="BSND",
        layout_key="BSND",
        sparse_count=2048,
        sparse_mode=3,
    ):
        self.calls.append(("indexer", layout_query, query.shape))
        assert layout_query == layout_key == "TND" and sparse_mode in (0, 3)
        assert 1 <= sparse_count <= 2048 or sparse_count in range(3072, 8193, 1024)
        assert query.dtype == key.dtype in FLOATS[:2] and weights.dtype in (query.dtype, torch.float32)
        assert all(t.is_contiguous() and t.numel() for t in (query, key, weights))
        assert query.shape == (*weights.shape, 128) and query.shape[1] <= 64 and key.shape[1:] == (1, 128)
        assert actual_seq_lengths_query.dtype == actual_seq_lengths_key.dtype == torch.int32
        q_ends, k_ends = actual_seq_lengths_query.tolist(), actual_seq_lengths_key.tolist()
        assert (q_ends[-1], k_ends[-1]) == (len(query), len(key))
        chosen = torch.full((len(query), 1, sparse_count), -1, dtype=torch.int32)
        for (q0, q1), (k0, k1) in zip(pairwise([0, *q_ends]), pairwise([0, *k_ends]), strict=True):
            assert q0 <= q1 and k0 <= k1
            by_head = (query[q0:q1].float() @ key[k0:k1, 0].float().T).relu()
            logits = (by_head * weights[q0:q1, :, None].float()).sum(1)
            if sparse_mode == 3:
                logits.masked_fill_(~visible(q1 - q0, k1 - k0, COMPRESSED, 3), -math.inf)
            chosen[q0:q1, 0, : k1 - k0] = logits.topk(min(sparse_count, k1 - k0)).indices
        return chosen, torch.empty(0, dtype=query.dtype)

    def npu_rotary_mul(self, x, cos, sin, /):
        self.calls.append(("rotary", "BSND", x.shape))
        batch, tokens, heads, size = x.shape
        assert x.dtype in FLOATS and x.dtype == cos.dtype == sin.dtype and x.numel()
        assert size % 2 == 0 and size < 896 and max(batch, heads) < 1000
        assert cos.shape == sin.shape in ((1, tokens, 1, size), (batch, tokens, 1, size), x.shape)
        assert max(cos.abs().max(), sin.abs().max()) <= 1
        first, second = x.chunk(2, -1)
        return x * cos + torch.cat([-second, first], -1) * sin
