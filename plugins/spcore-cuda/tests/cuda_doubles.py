"""Strict CPU doubles of torch's CUDA attention ops, registered under the real ops' schemas.

They follow the meta registrations and the host code, traps included, and raise where the ops would misread memory.
"""

import math
from contextlib import contextmanager
from itertools import pairwise

import pytest
import spcore_cuda
import torch
from spcore_cuda import choice, cudnn, cudnn_share, efficient, flex, ragged
from torch.library import _scoped_library

from spcore.testing import trial

HALF = (torch.float16, torch.bfloat16)


def shrink_cudnn(monkeypatch):
    """Makes tiles of a few dozen tokens worth a call of cuDNN."""
    for name, grid in (("CAUSAL_SIDES", (8, 4)), ("RECTANGLE_QUERIES", (8, 2)), ("RECTANGLE_KEYS", (16, 1))):
        monkeypatch.setattr(cudnn_share, name, cudnn_share.Grid(*grid))
    monkeypatch.setattr(cudnn_share, "CALL", 100)
    monkeypatch.setattr(cudnn_share, "COPIED_ROW", 0.1)


def band(queries, keys, left, right, *, shift):
    offset = torch.arange(keys) - torch.arange(queries)[:, None] - shift
    return (offset >= (-math.inf if left is None else -left)) & (offset <= (math.inf if right is None else right))


def scores(q, k, visible, scale):
    """`[T, H, D]` and `[S, G, D]` -> `[H, T, S]`."""
    assert visible.any(1).all(), "the ops leave a row without keys undefined"
    k = k.float().repeat_interleave(q.shape[1] // k.shape[1], 1)
    return (torch.einsum("qhd,khd->hqk", q.float(), k) * scale).masked_fill(~visible, -math.inf)


class Philox:
    """A call's dropout. The draws depend on the state and on each sequence's place and shape, as the real ones may."""

    def __init__(self, probability, seed=None, offset=None):
        self.probability = probability
        if seed is None:  # a forward pass takes the state from the generator
            seed, offset = torch.randint(1 << 40, (2,)) if probability else torch.zeros(2, dtype=torch.int64)
        self.state = seed, offset
        self.generator = torch.Generator().manual_seed(int(seed) ^ int(offset) >> 1 if probability else 0)

    def factors(self, shape):
        if not self.probability:
            return 1.0
        return (torch.rand(shape, generator=self.generator) >= self.probability) / (1 - self.probability)


def attend(q, k, v, visible, scale, draws=None):
    logits = scores(q, k, visible, scale)
    weights = logits.softmax(-1).to(q.dtype).float() * (draws.factors(logits.shape) if draws else 1.0)
    out = torch.einsum("hqk,khd->qhd", weights, v.float().repeat_interleave(q.shape[1] // k.shape[1], 1))
    return out.to(q.dtype), logits.logsumexp(-1)


def differentiate(grad, q, k, v, out, lse, visible, scale, draws=None):
    """From the given `out` and `lse [H, T]`, as the real ops do."""
    group = q.shape[1] // k.shape[1]
    weights = (scores(q, k, visible, scale) - lse[..., None]).exp()
    grad, all_k, all_v = grad.float(), *(t.float().repeat_interleave(group, 1) for t in (k, v))
    factors = draws.factors(weights.shape) if draws else 1.0
    along = torch.einsum("qhd,khd->hqk", grad, all_v) * factors - (grad * out.float()).sum(-1).T[..., None]
    d_scores = weights * along * scale
    dk, dv = torch.einsum("hqk,qhd->khd", d_scores, q.float()), torch.einsum("hqk,qhd->khd", weights * factors, grad)
    dk, dv = (t.unflatten(1, (-1, group)).sum(2) for t in (dk, dv))
    return tuple(t.to(q.dtype) for t in (torch.einsum("hqk,khd->qhd", d_scores, all_k), dk, dv))


def check_loads(*tensors):
    assert len({tensor.dtype for tensor in tensors}) == 1
    for tensor in tensors:
        assert tensor.numel() and tensor.stride(-1) == 1
        steps = (tensor.storage_offset(), tensor.shape[-1], *tensor.stride()[:-1])
        assert all(step * tensor.element_size() % 16 == 0 for step in steps), "misaligned address"


def sequences(cu_q, cu_k, max_q, max_k, queries, keys, *, backward):
    """A forward pass skips a sequence without queries."""
    spans = []
    for offsets, longest, total in ((cu_q, max_q, queries), (cu_k, max_k, keys)):
        assert offsets.dtype == torch.int32 and offsets.is_contiguous()
        assert (
            offsets[0] == 0 and offsets[-1] == total and offsets.diff().min() >= 0 and offsets.diff().max() <= longest
        )
        spans.append([slice(a, b) for a, b in pairwise(offsets.tolist())])
    assert cu_k.diff().min() > 0 and (not backward or cu_q.diff().min() > 0)
    return list(zip(*spans, strict=True))


class Ops:
    """`calls` records each forward call's op and shapes."""

    def __init__(self):
        self.calls = []

    def flash_tiles(self, q, k, v, cu_q, cu_k, max_q, max_k, causal, left, right, *, backward=False):
        assert q.dtype in HALF and q.shape[-1] == k.shape[-1] == v.shape[-1] <= 256 and q.shape[1] % k.shape[1] == 0
        left, right = (None if limit is None or not 0 <= limit < max_k else limit for limit in (left, right))
        right = 0 if causal else right
        if (left is None) != (right is None):
            left, right = (max_k if limit is None else limit for limit in (left, right))
        for rows, keys in sequences(cu_q, cu_k, max_q, max_k, len(q), len(k), backward=backward):
            n, m = len(q[rows]), len(k[keys])
            yield rows, keys, band(n, m, left, right, shift=m - n)

    def _flash_attention_forward(
        self,
        q,
        k,
        v,
        cu_q,
        cu_k,
        max_q,
        max_k,
        dropout,
        causal,
        debug,
        *,
        scale,
        window_size_left=None,
        window_size_right=None,
    ):
        check_loads(q, k, v)
        assert not debug
        draws = Philox(dropout)
        self.calls.append(("flash", q.shape, k.shape))
        is_dense = cu_q is None
        if is_dense:
            (q,), (k,), (v,) = q, k, v
            cu_q, cu_k = (torch.tensor([0, len(t)], dtype=torch.int32) for t in (q, k))
        tiles = self.flash_tiles(q, k, v, cu_q, cu_k, max_q, max_k, causal, window_size_left, window_size_right)
        outs, lses = zip(
            *(attend(q[rows], k[keys], v[keys], seen, scale, draws) for rows, keys, seen in tiles), strict=True
        )
        out, lse = torch.cat(outs), torch.cat(lses, 1)
        if not is_dense and max_q == 1 and q.shape[1] > k.shape[1]:
            lse = torch.full_like(lse, math.nan)  # the op trades queries for heads, and reorders its statistics
        others = torch.stack(draws.state).to(torch.uint64), torch.empty(0), torch.empty(0)
        return (out[None], lse[None], *others) if is_dense else (out, lse, *others)

    def _flash_attention_backward(
        self,
        grad,
        q,
        k,
        v,
        out,
        lse,
        cu_q,
        cu_k,
        max_q,
        max_k,
        dropout,
        causal,
        seed,
        _,
        *,
        scale,
        window_size_left,
        window_size_right,
    ):
        check_loads(grad, q, k, v, out)
        draws = Philox(dropout, *seed.view(torch.int64))
        assert seed.shape == (2,) and seed.dtype == torch.uint64 and grad.shape == out.shape == q.shape
        assert lse.shape == (q.shape[1], len(q)) and lse.is_contiguous() and lse.dtype == torch.float32
        tiles = self.flash_tiles(
            q, k, v, cu_q, cu_k, max_q, max_k, causal, window_size_left, window_size_right, backward=True
        )
        parts = [
            differentiate(grad[i], q[i], k[j], v[j], out[i], lse[:, i], seen, scale, draws) for i, j, seen in tiles
        ]
        return tuple(map(torch.cat, zip(*parts, strict=True)))

    def cudnn_mask(self, q, k, causal):
        assert q.dtype in HALF and q.ndim == 4 and len(q) == 1 and q.shape[2] > 1 and k.shape[2] > 1
        return band(q.shape[2], k.shape[2], None, 0 if causal else None, shift=0)  # from the top left

    def _scaled_dot_product_cudnn_attention(
        self, q, k, v, bias, with_lse, dropout=0.0, causal=False, debug=False, *, scale
    ):
        check_loads(q, k, v)
        assert bias is None and with_lse and not debug
        draws = Philox(dropout)
        self.calls.append(("cudnn", q.shape, k.shape, q.stride(), k.stride(), v.stride(), causal))
        out, lse = attend(*(t[0].transpose(0, 1) for t in (q, k, v)), self.cudnn_mask(q, k, causal), scale, draws)
        unused = torch.empty(0)
        return (
            out.transpose(0, 1)[None],
            lse[None, ..., None],
            unused,
            unused,
            q.shape[2],
            k.shape[2],
            *draws.state,
            unused,
        )

    def _scaled_dot_product_cudnn_attention_backward(
        self, grad, q, k, v, out, lse, seed, offset, bias, cu_q, cu_k, max_q, max_k, dropout, causal, *, scale
    ):
        check_loads(grad, q, k, v, out)
        assert bias is cu_q is cu_k is None and (max_q, max_k) == (q.shape[2], k.shape[2])
        assert seed.dtype == offset.dtype == torch.int64 and grad.stride() == out.stride()
        assert lse.shape == (*q.shape[:3], 1) and lse.is_contiguous() and lse.dtype == torch.float32
        tensors = (t[0].transpose(0, 1) for t in (grad, q, k, v, out))
        grads = differentiate(
            *tensors, lse[0, ..., 0], self.cudnn_mask(q, k, causal), scale, Philox(dropout, seed, offset)
        )
        return tuple(t.transpose(0, 1)[None] for t in grads)

    def efficient_offsets(self, q, k, cu_q, cu_k, dropout):
        if cu_q is None:
            return (torch.tensor([0, t.shape[1]], dtype=torch.int32) for t in (q, k))
        assert not dropout, "torch never calls it so"
        return cu_q, cu_k

    def efficient_tiles(self, q, k, v, cu_q, cu_k, max_q, max_k, mask_type, window, *, backward=False):
        assert len(q) == 1 and q.shape[2] == k.shape[2] == v.shape[2], "no grouped heads"
        assert max_q <= q.shape[1] and max_k <= k.shape[1] and (mask_type or window is None)
        for rows, keys in sequences(cu_q, cu_k, max_q, max_k, q.shape[1], k.shape[1], backward=backward):
            n, m = rows.stop - rows.start, keys.stop - keys.start
            shift = m - n if mask_type == 2 else 0
            causal = band(n, m, None, 0 if mask_type else None, shift=shift)
            # Whatever the mask type, the backward pass counts its window from the top left.
            near = band(n, m, None if window is None else window - 1, None, shift=0 if backward else shift)
            yield rows, keys, causal & near

    def _efficient_attention_forward(
        self, q, k, v, bias, cu_q, cu_k, max_q, max_k, dropout, mask_type, with_lse, *, scale, window_size=None
    ):
        check_loads(q, k, v)
        assert bias is None and with_lse
        draws = Philox(dropout)
        cu_q, cu_k = self.efficient_offsets(q, k, cu_q, cu_k, dropout)
        self.calls.append(("efficient", q.shape, k.shape, (len(cu_q) - 1) * max_q))
        out = q.new_empty(*q.shape[:3], v.shape[-1])
        lse = torch.full((len(cu_q) - 1, q.shape[2], -(-max_q // 32) * 32), math.inf)
        for n, (i, j, seen) in enumerate(
            self.efficient_tiles(q, k, v, cu_q, cu_k, max_q, max_k, mask_type, window_size)
        ):
            out[0, i], lse[n, :, : len(seen)] = attend(q[0, i], k[0, j], v[0, j], seen, scale, draws)
        return out, lse, *draws.state, max_q, max_k

    def _efficient_attention_backward(
        self,
        grad,
        q,
        k,
        v,
        bias,
        out,
        cu_q,
        cu_k,
        max_q,
        max_k,
        lse,
        dropout,
        seed,
        offset,
        mask_type,
        d_bias,
        *,
        scale,
        window_size=None,
    ):
        check_loads(grad, q, k, v, out)
        assert bias is None and not d_bias and out.is_contiguous()
        draws = Philox(dropout, seed, offset)
        cu_q, cu_k = self.efficient_offsets(q, k, cu_q, cu_k, dropout)
        assert lse.shape == (len(cu_q) - 1, q.shape[2], -(-max_q // 32) * 32) and lse.is_contiguous()
        tiles = self.efficient_tiles(q, k, v, cu_q, cu_k, max_q, max_k, mask_type, window_size, backward=True)
        parts = [
            differentiate(grad[0, i], q[0, i], k[0, j], v[0, j], out[0, i], lse[n, :, : len(seen)], seen, scale, draws)
            for n, (i, j, seen) in enumerate(tiles)
        ]
        return *(torch.cat(grads)[None] for grads in zip(*parts, strict=True)), torch.empty(0)

    def flex(self, q, k, v, score_mod, mask, scale):
        """Unlike eager FlexAttention, and like the compiled one, it visits only the blocks that the mask lists."""
        assert min(q.shape[-1], v.shape[-1]) >= 16 and mask.seq_lengths == (q.shape[2], k.shape[2])
        self.calls.append(("flex", q.shape, k.shape))
        sizes = (q.shape[1], q.shape[2], k.shape[2])
        head, query, key = torch.meshgrid(*(torch.arange(n, dtype=torch.int32) for n in sizes), indexing="ij")

        def listed(counts, columns):
            used = torch.arange(columns.shape[-1]) < counts[0, 0, :, None]
            blocks = torch.zeros_like(used).scatter(1, columns[0, 0].long(), used)
            return blocks[query // mask.BLOCK_SIZE[0], key // mask.BLOCK_SIZE[1]]

        partial, full = (
            listed(mask.kv_num_blocks, mask.kv_indices),
            listed(mask.full_kv_num_blocks, mask.full_kv_indices),
        )
        assert not (partial & full).any()
        k, v = (t.float().repeat_interleave(q.shape[1] // k.shape[1], 1) for t in (k, v))
        logits = score_mod(q.float() @ k.mT * scale, 0, head, query, key)
        hidden = logits.isneginf() | ~(full | partial & mask.mask_mod(0, head, query, key))
        empty = hidden.all(-1, keepdim=True)
        logits = logits.masked_fill(hidden, -math.inf).masked_fill(empty, 0.0)
        out = (logits.softmax(-1) @ v).masked_fill(empty, 0.0).to(q.dtype)
        return out, logits.logsumexp(-1).masked_fill(empty[..., 0], -math.inf)


@contextmanager
def installed(device_type="cpu"):
    """The plugin serves `device_type` through the doubles, which get host tensors. Gives their `Ops`."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        ops = Ops()

        def offered(config, device):
            fits = config.dtype in HALF and max(config.head_size, config.value_size) <= 256
            return {efficient.EfficientKernel, *([ragged.FlashKernel, cudnn.CudnnKernel] if fits else [])}

        monkeypatch.setattr(spcore_cuda, "_DEVICE", device_type)
        monkeypatch.setattr(spcore_cuda, "probe", lambda: None)
        monkeypatch.setattr(choice, "offered_ops", offered)
        monkeypatch.setattr(choice, "major_capability", lambda device: 9)
        shrink_cudnn(monkeypatch)
        monkeypatch.setattr(flex, "BLOCK", 16)
        monkeypatch.setattr(flex, "compiled", lambda: ops.flex)
        trial._verdict.cache_clear()
        with _scoped_library("aten", "IMPL") as library:
            for name in (name for name in vars(Ops) if "attention" in name):
                library.impl(name, lambda *args, name=name, **kwargs: getattr(ops, name)(*args, **kwargs), "CPU")
            yield ops
        trial._verdict.cache_clear()
