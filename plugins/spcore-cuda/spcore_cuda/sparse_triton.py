"""Sparse attention's Triton programs. Each takes one query, with heads that share a KV head as its rows.

A block of keys is gathered straight into the matrix products. Triton's blocks are powers of two, so a key is read in
two parts: `FRONT` channels and the rest. If `TIED`, the front part is the value too.
"""

# Triton reads annotations as its own types, so only the constants have any.
# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl


@triton.jit
def _pointers(starts, exists, FIRST: tl.constexpr, LAST: tl.constexpr, BLOCK: tl.constexpr):
    """The channels `FIRST .. LAST` of the rows at `starts`, padded to `BLOCK`, and which of them are real."""
    channels = FIRST + tl.arange(0, BLOCK)
    return starts[:, None] + channels[None, :], exists[:, None] & (channels < LAST)[None, :]


@triton.jit
def _load(starts, exists, FIRST: tl.constexpr, LAST: tl.constexpr, BLOCK: tl.constexpr):
    pointers, mask = _pointers(starts, exists, FIRST, LAST, BLOCK)
    return tl.load(pointers, mask, other=0.0)


@triton.jit
def _store(starts, exists, values, FIRST: tl.constexpr, LAST: tl.constexpr):
    pointers, mask = _pointers(starts, exists, FIRST, LAST, values.shape[1])
    tl.store(pointers, values.to(starts.dtype.element_ty), mask)


@triton.jit
def _add(starts, exists, values, FIRST: tl.constexpr, LAST: tl.constexpr):
    pointers, mask = _pointers(starts, exists, FIRST, LAST, values.shape[1])
    tl.atomic_add(pointers, values, mask, sem="relaxed")


@triton.jit
def _dot(left, right, total=None):
    return tl.dot(left, right, total, input_precision="ieee")  # float32 would otherwise be rounded to TF32


@triton.jit
def _place(HEADS: tl.constexpr, GROUPS: tl.constexpr, BLOCK_HEADS: tl.constexpr):
    """This program's query, KV head and heads, in 64 bits, and which of the heads are not padding."""
    SHARE: tl.constexpr = HEADS // GROUPS
    BLOCKS: tl.constexpr = (SHARE + BLOCK_HEADS - 1) // BLOCK_HEADS
    group = (tl.program_id(1) // BLOCKS).to(tl.int64)
    within = tl.program_id(1) % BLOCKS * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    return tl.program_id(0).to(tl.int64), group, group * SHARE + within, within < SHARE


@triton.jit
def _used_slots(indices, top_k):
    """How many slots there are up to the last one with a key. Early tokens of a document leave most of them empty."""
    used = 0
    for start in range(0, top_k, 1024):
        slots = start + tl.arange(0, 1024)
        rows = tl.load(indices + slots, slots < top_k, other=-1)
        used = tl.maximum(used, tl.max(tl.where(rows >= 0, slots + 1, 0)))
    return used


@triton.jit(do_not_specialize=["top_k"])
def forward(
    q, k, v, indices, out, lse,
    q_stride, q_head_stride, k_stride, k_head_stride, v_stride, v_head_stride, top_k, scale,
    HEADS: tl.constexpr, GROUPS: tl.constexpr, SIZE: tl.constexpr, FRONT: tl.constexpr, VALUE: tl.constexpr,
    TIED: tl.constexpr, BLOCK_FRONT: tl.constexpr, BLOCK_BACK: tl.constexpr, BLOCK_VALUE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, BLOCK_KEYS: tl.constexpr,
):  # fmt: skip
    """`indices`, `out` and `lse` are contiguous."""
    query, group, heads, is_head = _place(HEADS, GROUPS, BLOCK_HEADS)
    q_rows = q + query * q_stride + heads * q_head_stride
    q_front = _load(q_rows, is_head, 0, FRONT, BLOCK_FRONT)
    q_back = _load(q_rows, is_head, FRONT, SIZE, BLOCK_BACK)
    indices += query * top_k

    peak = tl.full([BLOCK_HEADS], -float("inf"), tl.float32)
    total = tl.zeros([BLOCK_HEADS], tl.float32)
    result = tl.zeros([BLOCK_HEADS, BLOCK_VALUE], tl.float32)
    for start in range(0, _used_slots(indices, top_k), BLOCK_KEYS):
        slots = start + tl.arange(0, BLOCK_KEYS)
        rows = tl.load(indices + slots, slots < top_k, other=-1).to(tl.int64)
        is_key = rows >= 0
        k_rows = k + rows * k_stride + group * k_head_stride
        k_front = _load(k_rows, is_key, 0, FRONT, BLOCK_FRONT)
        k_back = _load(k_rows, is_key, FRONT, SIZE, BLOCK_BACK)
        values = k_front if TIED else _load(v + rows * v_stride + group * v_head_stride, is_key, 0, VALUE, BLOCK_VALUE)
        scores = _dot(q_back, tl.trans(k_back), _dot(q_front, tl.trans(k_front))) * scale
        scores = tl.where(is_key[None, :], scores, -float("inf"))

        # The online softmax: rescale what has been summed so far to the new maximum.
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        shift = tl.where(new_peak == -float("inf"), 0.0, new_peak)  # until a key has been seen
        weights, decay = tl.exp(scores - shift[:, None]), tl.exp(peak - shift)
        total = total * decay + tl.sum(weights, 1)
        result = _dot(weights.to(values.dtype), values, result * decay[:, None])
        peak = new_peak

    total = tl.where(total == 0, 1.0, total)  # a query without keys gets 0, and a log-sum-exp of minus infinity
    _store(out + (query * HEADS + heads) * VALUE, is_head, result / total[:, None], 0, VALUE)
    tl.store(lse + query * HEADS + heads, peak + tl.log(total), is_head)


@triton.jit(do_not_specialize=["top_k"])
def backward(
    q, k, v, indices, out, lse, grad, dq, dk, dv,
    q_stride, q_head_stride, k_stride, k_head_stride, v_stride, v_head_stride, top_k, scale,
    HEADS: tl.constexpr, GROUPS: tl.constexpr, SIZE: tl.constexpr, FRONT: tl.constexpr, VALUE: tl.constexpr,
    TIED: tl.constexpr, BLOCK_FRONT: tl.constexpr, BLOCK_BACK: tl.constexpr, BLOCK_VALUE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, BLOCK_KEYS: tl.constexpr,
):  # fmt: skip
    """All but `q`, `k` and `v` are contiguous. It adds to the float32 `dk` and `dv`; if `TIED`, both parts to `dk`."""
    query, group, heads, is_head = _place(HEADS, GROUPS, BLOCK_HEADS)
    q_rows = q + query * q_stride + heads * q_head_stride
    own = query * HEADS + heads  # these heads' rows in the contiguous tensors
    q_front = _load(q_rows, is_head, 0, FRONT, BLOCK_FRONT)
    q_back = _load(q_rows, is_head, FRONT, SIZE, BLOCK_BACK)
    d_out = _load(grad + own * VALUE, is_head, 0, VALUE, BLOCK_VALUE)
    result = _load(out + own * VALUE, is_head, 0, VALUE, BLOCK_VALUE)
    delta = tl.sum(d_out.to(tl.float32) * result.to(tl.float32), 1)  # the softmax gradient's term for a whole row
    shift = tl.load(lse + own, is_head, other=0.0)
    indices += query * top_k

    dq_front = tl.zeros([BLOCK_HEADS, BLOCK_FRONT], tl.float32)
    dq_back = tl.zeros([BLOCK_HEADS, BLOCK_BACK], tl.float32)
    for start in range(0, _used_slots(indices, top_k), BLOCK_KEYS):
        slots = start + tl.arange(0, BLOCK_KEYS)
        rows = tl.load(indices + slots, slots < top_k, other=-1).to(tl.int64)
        is_key = rows >= 0
        k_rows = k + rows * k_stride + group * k_head_stride
        k_front = _load(k_rows, is_key, 0, FRONT, BLOCK_FRONT)
        k_back = _load(k_rows, is_key, FRONT, SIZE, BLOCK_BACK)
        values = k_front if TIED else _load(v + rows * v_stride + group * v_head_stride, is_key, 0, VALUE, BLOCK_VALUE)
        scores = _dot(q_back, tl.trans(k_back), _dot(q_front, tl.trans(k_front))) * scale
        weights = tl.exp(tl.where(is_key[None, :], scores - shift[:, None], -float("inf")))
        d_scores = (weights * (_dot(d_out, tl.trans(values)) - delta[:, None]) * scale).to(q_front.dtype)
        dq_front = _dot(d_scores, k_front, dq_front)
        dq_back = _dot(d_scores, k_back, dq_back)

        dk_rows = dk + (rows * GROUPS + group) * SIZE
        d_values = _dot(tl.trans(weights.to(d_out.dtype)), d_out)
        if TIED:
            dk_front = _dot(tl.trans(d_scores), q_front, d_values)
        else:
            _add(dv + (rows * GROUPS + group) * VALUE, is_key, d_values, 0, VALUE)
            dk_front = _dot(tl.trans(d_scores), q_front)
        _add(dk_rows, is_key, dk_front, 0, FRONT)
        _add(dk_rows, is_key, _dot(tl.trans(d_scores), q_back), FRONT, SIZE)

    _store(dq + own * SIZE, is_head, dq_front, 0, FRONT)
    _store(dq + own * SIZE, is_head, dq_back, FRONT, SIZE)
