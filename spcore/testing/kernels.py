"""Checks a kernel against dense float64 attention."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from spcore.attention.config import AttentionConfig
from spcore.attention.kernels.contract import Kernel, Work, work_for
from spcore.attention.kernels.indexer import NoIndexer
from spcore.attention.kernels.merge import Softmax, Sum, wide
from spcore.attention.tiles import Tile
from spcore.compat.torch import disable_current_modes
from spcore.distributed.runs import Rows
from spcore.errors import SpcoreError
from spcore.host.registry import get_registry
from spcore.model.discovery.backends import find_backend, select_indexer, select_kernel
from spcore.testing.indexers import check_indexer

# The largest error, as a share of the largest expected value (or of 1, if that is less).
_TOLERANCES = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}

_CONFIGS = (
    AttentionConfig(4, 16, kv_heads=2, scale=0.3),
    AttentionConfig(6, 64, kv_heads=2, dtype=torch.bfloat16),
    AttentionConfig(2, 80, dtype=torch.float16, masking="none"),
    AttentionConfig(2, 8, dtype=torch.float64),
    AttentionConfig(3, 24, kv_heads=1, value_size=16, dtype=torch.bfloat16),
    AttentionConfig(2, 10, value_size=20, masking="local", window=9),
    AttentionConfig(4, 16, kv_heads=2, softcap=1.5),
    AttentionConfig(4, 16, kv_heads=2, bias=True),
    AttentionConfig(4, 16, kv_heads=2, masking="asymmetric"),
    AttentionConfig(4, 32, kv_heads=2, dtype=torch.bfloat16, softcap=1.5, bias=True, masking="asymmetric"),
    AttentionConfig(4, 16, kv_heads=2, value_size=8, top_k=6),
    AttentionConfig(8, 16, kv_heads=1, top_k=6, indexer=True),
)


def _documents(lengths: Iterable[int], right: int | None) -> list[Tile]:
    return [Tile(a, b, a, b, None, right) for a, b in pairwise([0, *accumulate(lengths)])]


_SHAPES: Mapping[str, Sequence[Tile]] = {
    "a full tile": [Tile(0, 37, 0, 53)],
    "a causal tile": [Tile(0, 150, 0, 150, None, 0)],
    "a trapezoid among unused rows": [Tile(3, 43, 5, 95, None, 0)],
    "a window": [Tile(0, 9, 0, 9, None, 0), Tile(9, 140, 1, 140, 8, 0), Tile(140, 145, 140, 145, None, 0)],
    "bands": [Tile(0, 40, 0, 40, 5, 7), Tile(40, 70, 30, 50, 4, None), Tile(70, 100, 50, 60, None, 23)],
    "a tall band": [Tile(0, 50, 0, 12, 3, None)],
    "tiles that share queries and keys": [
        Tile(0, 30, 0, 30, None, 0),
        Tile(30, 64, 0, 21),
        Tile(30, 64, 30, 64, None, 0),
        Tile(10, 50, 64, 75),
    ],
    "many causal documents": _documents([1 + 5 * n % 7 for n in range(40)], 0),
    "images of one size": _documents([12] * 5, None),
    "images of several sizes": _documents([20, 4, 33, 1, 8], None),
    "one query": [Tile(0, 1, 0, 45)],
    "one query in each row": [Tile(0, 1, 0, 19), Tile(1, 2, 25, 40), Tile(2, 3, 40, 41)],
    "one key": [Tile(0, 21, 0, 1)],
}


def check_kernel(
    backend: str | Kernel,
    *configs: AttentionConfig,
    device: str | torch.device = "cpu",
    tiles: Sequence[Tile] | None = None,
) -> list[AttentionConfig]:
    """Raise `AssertionError` unless outputs, log-sum-exps and gradients are those of dense attention.

    An indexer must pick the best keys, with each query's range running from its first key in any tile to its last.

    backend: a plugin's name, whose `spcore_kernel` is asked about each config, or a kernel itself.
    configs: each must be accepted. By default, a spread of dtypes, head sizes and needs, of which a plugin must accept
        at least one, and a bare kernel all that have no needs.
    tiles: check these alone, in place of every shape of tile.

    Returns the configs that were checked. The random state is untouched, and a call inside a forward pass is safe.
    """
    device = torch.device(device)
    if tiles is not None:
        tiles = tuple(tiles)  # an iterator would be spent on the first config
        require_tiles(tiles)
    checked = []
    kernel: Any
    for config in configs or _CONFIGS:
        if isinstance(backend, str):
            kernel = _ask(backend, config, device)
        else:
            kernel = backend if configs or not config.needs else None
        if kernel is None:
            _expect(not configs, f"The backend {backend} declines {config} on {device}.")
            continue
        answered = not config.indexer
        for shape, some in (_SHAPES if tiles is None else {"the given tiles": tiles}).items():
            try:
                with _as_in_the_engine(device):
                    if config.indexer:
                        answered |= check_indexer(kernel, config, device, some, _TOLERANCES[config.dtype])
                    else:
                        _check_tiles(kernel, config, device, tuple(some))
            except Exception as error:
                error.add_note(f"Kernel {kernel.name!r} on {device}, with {shape}, for {config}.")
                raise
        _expect(answered, f"The indexer {kernel.name!r} answered no call on {device}, for {config}.")
        checked.append(config)
    _expect(bool(checked), f"The backend {backend} declines every config on {device}. Pass some that it accepts.")
    return checked


def require_tiles(tiles: Sequence[Tile]) -> None:
    if not any(min(tile.shape) > 0 for tile in tiles):
        raise SpcoreError(
            "A kernel's check needs at least one tile with a query and a key, or nothing would be checked. "
            "Pass some, or leave the tiles out."
        )


def _ask(backend: str, config: AttentionConfig, device: torch.device) -> Any:
    if config.indexer:
        indexer = select_indexer(config, device, backend)
        return None if isinstance(indexer, NoIndexer) else indexer
    plugin = find_backend(backend)
    if plugin is None:
        return select_kernel(config, device, backend)
    answers = get_registry().answers("spcore_kernel", only=plugin, config=config, device=device)
    return next((kernel for _, kernel in answers), None)


@contextmanager
def _as_in_the_engine(device: torch.device) -> Iterator[None]:
    """No autograd and no autocast. A surrounding checkpoint, selective or not, sees nothing of what runs here."""
    with (
        disable_current_modes(),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(device.type, enabled=False),
        torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor),
    ):
        yield


def _check_tiles(kernel: Kernel, config: AttentionConfig, device: torch.device, tiles: tuple[Tile, ...]) -> None:
    """Two calls share one cache, as layers do: all heads, then one KV head's in strided views, as Ulysses has them.

    Sparse attention gets a third, whose values are the first channels of its keys, as with a latent.
    """
    queries, keys = max(tile.q_stop for tile in tiles), max(tile.k_stop for tile in tiles)
    cache: dict[Any, Any] = {}
    calls = [(config.heads, config.kv_heads), (config.heads // config.kv_heads, 1)]
    if "sparse" in config.needs and config.value_size <= config.head_size:
        calls.append(calls[0])
    for call, (heads, kv_heads) in enumerate(calls):
        random = torch.Generator().manual_seed(call)
        shapes = [(queries, heads, config.head_size), (keys, kv_heads, config.head_size)]
        shapes += [(keys, kv_heads, config.value_size), (queries, heads, config.value_size)]
        inputs = [torch.randn(shape, generator=random, device="cpu").to(config.dtype) for shape in shapes]
        if call == 2:
            inputs[2] = inputs[1][..., : config.value_size]
        elsewhere = torch.randn(queries, heads, generator=random, dtype=torch.float64, device="cpu") + 2
        fields = _variant(config, tiles, keys, call, torch.device("cpu"))
        expected = _oracle(inputs, elsewhere, work_for(config, **fields))
        work = work_for(config, **_variant(config, tiles, keys, call, device), cache=cache, tied=call == 2)
        given = [_strided(tensor.to(device)) if call == 1 else tensor.to(device, copy=True) for tensor in inputs]
        if call == 2:
            given[2] = given[1][..., : config.value_size]
        _check_call(kernel, given, work, expected)
        unchanged = all(torch.equal(after.cpu(), before) for after, before in zip(given, inputs, strict=True))
        _expect(unchanged, "The kernel changed its inputs, or yielded a view of them.")


def _check_call(kernel: Kernel, inputs: list[Tensor], work: Work, expected: dict[str, Tensor]) -> None:
    q, k, v, grad = inputs
    actual = dict(zip(("output", "log-sum-exp"), _forward(kernel, q, k, v, work), strict=True))
    actual["output when no log-sum-exp is needed"] = _forward(kernel, q, k, v, replace(work, needs_lse=False))[0]
    out = expected["merged output"].to(q.dtype).to(q.device).contiguous()
    lse = expected["merged log-sum-exp"].to(wide(q.dtype)).to(q.device).contiguous()
    sums = {"dq": Sum(q), "dk": Sum(k), "dv": Sum(v)}
    for queries, keys, *pieces in kernel.backward(grad, q, k, v, out, lse, work):
        _check_queries(queries)
        for total, rows, piece in zip(sums.values(), (queries, keys, keys), pieces, strict=True):
            total.add(rows, piece)
    actual |= {name: total.result() for name, total in sums.items()}
    if work.tied:
        for gradients in (actual, expected):
            gradients["dk"][..., : v.shape[-1]] += gradients["dv"]
            gradients["dv"].zero_()
    for name, tensor in actual.items():
        _compare(name, tensor.cpu().double(), expected[name.split()[0]], _TOLERANCES[q.dtype])
    for name in sums:
        actual[name].zero_()  # the engine may overwrite what a kernel yields


def _forward(kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, work: Work) -> tuple[Tensor, Tensor]:
    softmax = Softmax(q, v.shape[-1])
    for rows, out, lse in kernel.forward(q, k, v, work):
        _check_queries(rows)
        shape = (*q[rows].shape[:2], v.shape[-1])
        fits = out.shape == shape and lse.shape == shape[:2]
        _expect(fits, f"Expected out {shape} and lse {shape[:2]}, not {tuple(out.shape)} and {tuple(lse.shape)}.")
        _expect(lse.dtype == wide(q.dtype), f"The log-sum-exp must be {wide(q.dtype)}, not {lse.dtype}.")
        softmax.add(rows, out, lse)
    return softmax.result()


def _check_queries(rows: Rows) -> None:
    _expect(isinstance(rows, slice) or len(rows.cpu().unique()) == len(rows), "A piece holds a query twice.")


def _variant(
    config: AttentionConfig, tiles: tuple[Tile, ...], keys: int, call: int, device: torch.device
) -> dict[str, Any]:
    """The fields of `Work` that the config needs. They differ between calls, and look up tensors as real ones do."""
    fields: dict[str, Any] = {"tiles": tiles}
    queries, random = max(tile.q_stop for tile in tiles), torch.Generator().manual_seed(call)
    values = torch.randn(max(queries, keys), generator=random, device="cpu").to(device)
    if "bias" in config.needs:
        fields["bias"] = lambda head, query, key: values[key] * (head + 1) * 0.5 + (query - key).abs() * -0.02
    if "allow" in config.needs:  # some queries see nothing
        fields["allow"] = lambda head, query, key: ((query + 2 * key + head) % 3 != 0) & (values[query] > -1.0)
    if config.top_k is not None:
        order = torch.rand(queries, keys + config.top_k, generator=random, device="cpu").argsort()[:, : config.top_k]
        order[1::5] = -1
        fields |= {"tiles": (), "indices": order.masked_fill(order >= keys, -1).to(device)}
    return fields


def _strided(tensor: Tensor) -> Tensor:
    """The same values as columns of a wider buffer, at an odd offset."""
    buffer = tensor.new_full((len(tensor), tensor[0].numel() + 3), math.nan)
    return buffer[:, 1:-2].unflatten(1, tensor.shape[1:]).copy_(tensor)


def _oracle(inputs: list[Tensor], elsewhere: Tensor, work: Work) -> dict[str, Tensor]:
    """`elsewhere [queries, H]` is the log-sum-exp of keys on other ranks, which only the merged results count."""
    q, k, v, grad = (tensor.double() for tensor in inputs)
    head, query, key = torch.meshgrid(
        *(torch.arange(size, device="cpu") for size in (q.shape[1], len(q), len(k))), indexing="ij"
    )
    visible = torch.zeros_like(key, dtype=torch.bool)
    for tile in work.tiles:
        visible[:, tile.queries, tile.keys] |= tile.visible(q.device)
    if work.indices is not None:
        visible |= (work.indices[:, None] == key[0, :, :, None]).any(-1)
    if work.allow is not None:
        visible &= work.allow(head, query, key)
    with torch.enable_grad():
        leaves = [tensor.clone().requires_grad_() for tensor in (q, k, v)]
        all_k, all_v = (tensor.repeat_interleave(q.shape[1] // k.shape[1], 1) for tensor in leaves[1:])
        scores = torch.einsum("qhd,khd->hqk", leaves[0], all_k) * work.scale
        if work.softcap is not None:
            scores = work.softcap * torch.tanh(scores / work.softcap)
        if work.bias is not None:
            scores = scores + work.bias(head, query, key)
        scores = scores.masked_fill(~visible, -math.inf)
        wider = torch.cat([scores, elsewhere.T[..., None]], -1)
        weights = wider.softmax(-1)
        other_keys = weights[..., -1].T[..., None] * grad.flip(-1)  # any values will do for their output
        merged = torch.einsum("hqk,khd->qhd", weights[..., :-1], all_v) + other_keys
        dq, dk, dv = torch.autograd.grad(merged, leaves, grad)
    return {
        "output": torch.einsum("hqk,khd->qhd", scores.softmax(-1).nan_to_num(0.0), all_v),
        "log-sum-exp": scores.logsumexp(-1).T,
        "merged output": merged.detach(),
        "merged log-sum-exp": wider.logsumexp(-1).T,
        "dq": dq,
        "dk": dk,
        "dv": dv,
    }


def _compare(name: str, actual: Tensor, expected: Tensor, tolerance: float) -> None:
    _expect(actual.shape == expected.shape, f"The {name} has shape {list(actual.shape)}, not {list(expected.shape)}.")
    error = (actual - expected).abs().masked_fill(actual == expected, 0.0).nan_to_num(math.inf, math.inf)
    limit = tolerance * max(float(expected.nan_to_num(neginf=0.0).abs().max()), 1.0)
    row = int(error.flatten(1).amax(1).argmax())
    _expect(bool(error.max() <= limit), f"The {name} is off by {error.max():.3g} in row {row}; {limit:.3g} is allowed.")


def _expect(condition: bool, problem: str) -> None:
    if not condition:
        raise AssertionError(problem)
