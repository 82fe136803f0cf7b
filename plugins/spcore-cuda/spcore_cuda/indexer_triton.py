"""The indexer's Triton programs. Column `j` of a query's scores belongs to the key `j` of its own range."""

# Triton reads annotations as its own types, so only the constants have any.
# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["queries", "first_key", "last_key", "width"])
def score(
    q, weights, keys, ranges, scores,
    q_stride, q_head_stride, weights_stride, keys_stride, queries, first_key, last_key, width,
    HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr, BLOCK_KEYS: tl.constexpr,
):  # fmt: skip
    """A block of queries against a block of keys, head by head. `ranges` is `[queries, 2]`, with `(0, 0)` for none."""
    query = tl.program_id(1).to(tl.int64) * BLOCK_QUERIES + tl.arange(0, BLOCK_QUERIES)
    is_query = query < queries
    lo = tl.load(ranges + 2 * query, is_query, other=0)
    hi = tl.load(ranges + 2 * query + 1, is_query, other=0)
    start = first_key + tl.program_id(0) * BLOCK_KEYS
    if tl.max(((lo < start + BLOCK_KEYS) & (start < hi)).to(tl.int32)) > 0:
        key, channel = start + tl.arange(0, BLOCK_KEYS), tl.arange(0, BLOCK_SIZE)
        is_channel = (channel < SIZE)[None, :]
        key_pointers = keys + key.to(tl.int64)[:, None] * keys_stride + channel[None, :]
        block = tl.load(key_pointers, (key < last_key)[:, None] & is_channel, other=0.0)

        q_pointers = q + query[:, None] * q_stride + channel[None, :]
        total = tl.zeros([BLOCK_QUERIES, BLOCK_KEYS], tl.float32)
        for head in range(HEADS):
            q_head = tl.load(q_pointers, is_query[:, None] & is_channel, other=0.0)
            weight = tl.load(weights + query * weights_stride + head, is_query, other=0.0)
            total += weight[:, None] * tl.maximum(tl.dot(q_head, tl.trans(block), input_precision="ieee"), 0.0)
            q_pointers += q_head_stride

        visible = (lo[:, None] <= key[None, :]) & (key[None, :] < hi[:, None])
        tl.store(scores + (query * width - lo)[:, None] + key[None, :], total, visible)


@triton.jit(do_not_specialize=["width", "top_k"])
def collect(scores, thresholds, ranges, rows, best, width, top_k, BLOCK: tl.constexpr):
    """List one query's keys that beat its threshold, and the earliest of those that equal it.

    The threshold is the `top_k`-th best score. The keys come out in rising order, before the empty slots.
    """
    query = tl.program_id(0).to(tl.int64)
    lo, hi = tl.load(ranges + 2 * query), tl.load(ranges + 2 * query + 1)
    threshold = tl.load(thresholds + query)
    scores, rows, best = scores + query * width, rows + query * top_k, best + query * top_k

    # First count the slots that the better keys leave for ties.
    ties_wanted = top_k
    for start in range(0, hi - lo, BLOCK):
        column = start + tl.arange(0, BLOCK)
        values = tl.load(scores + column, column < hi - lo, other=-float("inf"))
        ties_wanted -= tl.sum((values > threshold).to(tl.int32))

    filled = 0
    for start in range(0, hi - lo, BLOCK):
        column = start + tl.arange(0, BLOCK)
        values = tl.load(scores + column, column < hi - lo, other=-float("inf"))
        tied = (values == threshold) & (values > -float("inf"))
        taken = (values > threshold) | (tied & (tl.cumsum(tied.to(tl.int32), 0) <= ties_wanted))
        slot = filled + tl.cumsum(taken.to(tl.int32), 0) - 1
        tl.store(rows + slot, lo + column, taken)
        tl.store(best + slot, values, taken)
        ties_wanted -= tl.sum(tied.to(tl.int32))
        filled += tl.sum(taken.to(tl.int32))

    for start in range(filled, top_k, BLOCK):
        slot = start + tl.arange(0, BLOCK)
        tl.store(rows + slot, -1, slot < top_k)
        tl.store(best + slot, -float("inf"), slot < top_k)
