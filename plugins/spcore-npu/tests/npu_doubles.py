"""A strict CPU double of torch_npu's ops.

The double raises on every documented limit, and imitates the traps: a mode without a mask is ignored, ragged statistics
are stored sequence by sequence, rows without keys are NaN, and the gradient op trusts the statistics that it is given.
"""

import math
from itertools import pairwise

import torch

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
    f"{OPTIONS}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    "_npu_flash_attention_unpad": "(Tensor query, Tensor key, Tensor value, Tensor seq_len, float scale_value, "
    "int num_heads, int num_kv_heads, Tensor(a!) out) -> ()",
}


def sequences(q, k, v, heads, layout, *, actual_seq_qlen=None, actual_seq_kvlen=None, **masking):
    """Checks a call. Gives each sequence's rows in the flattened tensors, and its visible pairs."""
    assert layout in ("BSND", "TND") and q.ndim == k.ndim == v.ndim == len(layout)
    assert (
        q.dtype in FLOATS and q.dtype == k.dtype == v.dtype and all(t.is_contiguous() and t.numel() for t in (q, k, v))
    )
    assert q.shape[-2] == heads <= 256 and heads % k.shape[-2] == 0
    assert k.shape == v.shape and q.shape[-1] == k.shape[-1] <= 768
    if layout == "TND":
        ends = actual_seq_qlen, actual_seq_kvlen
        assert 0 < len(ends[0]) == len(ends[1]) <= 1024 and (ends[0][-1], ends[1][-1]) == (len(q), len(k))
        assert all(a < b for some in ends for a, b in pairwise([0, *some])), "cumulative ends, with no leading zero"
    else:
        assert not actual_seq_qlen and not actual_seq_kvlen and len(q) == len(k)
        ends = ([t.shape[1] * (n + 1) for n in range(len(t))] for t in (q, k))
    assert max(q.shape[-3], k.shape[-3]) <= 1_000_000
    for (q0, q1), (k0, k1) in zip(*(pairwise([0, *some]) for some in ends), strict=True):
        yield slice(q0, q1), slice(k0, k1), visible(q1 - q0, k1 - k0, **masking)


def visible(queries, keys, atten_mask=None, sparse_mode=0, pre_tockens=2**31 - 1, next_tockens=2**31 - 1):
    offset = torch.arange(keys) - torch.arange(queries)[:, None] - (keys - queries)
    if atten_mask is None:
        return torch.ones_like(offset, dtype=torch.bool)
    assert sparse_mode in (3, 4) and pre_tockens + next_tockens >= 0
    return offset <= 0 if sparse_mode == 3 else (-pre_tockens <= offset) & (offset <= next_tockens)


def scores(q, k, seen, scale):
    return (torch.einsum("qhd,khd->hqk", q.float(), for_each_head(k, q)) * scale).masked_fill(~seen, -math.inf)


def for_each_head(tensor, q):
    return tensor.float().repeat_interleave(q.shape[1] // tensor.shape[1], 1)


def statistics_shape(q, layout):
    return (*q.shape[:2], 8) if layout == "TND" else (len(q), q.shape[2], q.shape[1], 8)


class Ops:
    """`calls` records each call's op, layout and query shape."""

    def __init__(self):
        self.calls, self.masks = [], []

    def check_mask(self, atten_mask=None, **_):
        if atten_mask is not None and not any(atten_mask is mask for mask in self.masks):
            assert atten_mask.dtype in (torch.bool, torch.uint8) and torch.equal(atten_mask.bool(), COMPRESSED)
            self.masks.append(atten_mask)

    def npu_fusion_attention(self, query, key, value, heads, layout, *, scale=1.0, **options):
        self.calls.append(("fusion", layout, query.shape))
        self.check_mask(**options)
        q, k, v = (t.flatten(0, -3) for t in (query, key, value))
        outs, peaks, totals = [], [], []
        for rows, keys, seen in sequences(query, key, value, heads, layout, **options):
            logits = scores(q[rows], k[keys], seen, scale)
            outs.append(torch.einsum("hqk,khd->qhd", logits.softmax(-1), for_each_head(v[keys], q)))
            peaks.append(logits.amax(-1).flatten())
            totals.append((logits - logits.amax(-1, keepdim=True)).exp().sum(-1).flatten())
        shape = statistics_shape(query, layout)
        peak, total = (torch.cat(blocks)[:, None].repeat(1, 8).view(shape) for blocks in (peaks, totals))
        return torch.cat(outs).to(q.dtype).reshape(query.shape), peak, total, torch.empty(0), 0, 0, 0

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
        **options,
    ):
        self.calls.append(("fusion_grad", layout, query.shape))
        self.check_mask(**options)
        for tensor in (dy, attention_in):
            assert tensor.shape == query.shape and tensor.dtype == query.dtype and tensor.is_contiguous()
        for lanes in (softmax_max, softmax_sum):
            assert lanes.shape == statistics_shape(query, layout) and lanes.dtype == torch.float32
            assert lanes.is_contiguous() and (lanes == lanes[..., :1]).all()
        q, k, v, grad, out = (t.flatten(0, -3).float() for t in (query, key, value, dy, attention_in))
        dq, dk, dv = map(torch.empty_like, (q, k, v))
        for rows, keys, seen in sequences(query, key, value, heads, layout, **options):
            block = slice(rows.start * heads, rows.stop * heads)
            peak, total = (t.view(-1, 8)[block, 0].view(heads, -1, 1) for t in (softmax_max, softmax_sum))
            weights = (scores(q[rows], k[keys], seen, scale_value) - peak).exp() / total
            along = torch.einsum("qhd,khd->hqk", grad[rows], for_each_head(v[keys], q))
            d_scores = weights * (along - (grad[rows] * out[rows]).sum(-1).T[..., None]) * scale_value
            dq[rows] = torch.einsum("hqk,khd->qhd", d_scores, for_each_head(k[keys], q))
            for target, left, right in ((dk, d_scores, q), (dv, weights, grad)):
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

    def npu_rotary_mul(self, x, cos, sin, /):
        self.calls.append(("rotary", "BSND", x.shape))
        batch, tokens, heads, size = x.shape
        assert x.dtype in FLOATS and x.dtype == cos.dtype == sin.dtype and x.numel()
        assert size % 2 == 0 and size < 896 and max(batch, heads) < 1000
        assert cos.shape == sin.shape in ((1, tokens, 1, size), (batch, tokens, 1, size), x.shape)
        assert max(cos.abs().max(), sin.abs().max()) <= 1
        first, second = x.chunk(2, -1)
        return x * cos + torch.cat([-second, first], -1) * sin
