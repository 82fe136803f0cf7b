"""Checks a kernel against dense float64 attention."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from spcore.attention.config import AttentionConfig
from spcore.attention.kernels.contract import Kernel, Work, work_for
from spcore.attention.kernels.dropout import local_dropout
from spcore.attention.kernels.indexer import Indexer, NoIndexer
from spcore.attention.kernels.merge import Softmax, Sum, wide
from spcore.attention.tiles import Tile
from spcore.compat.torch import disable_current_modes
from spcore.distributed.runs import Rows
from spcore.errors import SpcoreError
from spcore.host.registry import get_registry
from spcore.model.discovery.backends import find_backend, select_indexer, select_kernel
from spcore.testing.dense import DenseResults, check_independent, dense_attention
from spcore.testing.indexers import check_indexer
from spcore.testing.learned_bias import random_learned_bias, with_gradient

# The largest error, as a share of the largest expected value (or of 1, if that value is smaller).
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
    AttentionConfig(4, 16, kv_heads=2, learned_bias="by_distance"),
    AttentionConfig(2, 16, learned_bias="by_index"),
    AttentionConfig(4, 64, kv_heads=2, dropout=0.25),
    AttentionConfig(4, 64, kv_heads=2, dtype=torch.bfloat16, dropout=0.25),
    AttentionConfig(4, 16, kv_heads=2, value_size=8, top_k=6),
    AttentionConfig(8, 16, kv_heads=1, top_k=6, indexer=True),
)


def _documents(lengths: Iterable[int], right: int | None) -> list[Tile]:
    """One square tile for each document: causal with `right=0`, and full with None."""
    bounds = [0, *accumulate(lengths)]
    return [Tile(start, stop, start, stop, None, right) for start, stop in pairwise(bounds)]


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


class _Inputs(NamedTuple):
    """`q [Q, H, D]`, `k [K, G, D]`, `v [K, G, Dv]`, and the output's gradient `[Q, H, Dv]`."""

    q: Tensor
    k: Tensor
    v: Tensor
    grad: Tensor

    def tied(self) -> _Inputs:
        """With values that are a view of the keys' first channels, as in latent attention."""
        return self._replace(v=self.k[..., : self.v.shape[-1]])


class _Call(NamedTuple):
    """One way in which the engine calls a kernel.

    Attributes:
        seed: For the inputs, and for the bias, mask and selected keys.
        heads: The number of query heads.
        kv_heads: The number of key and value heads.
        strided: The inputs are views into wider buffers.
        tied: The values are the first channels of the keys.
    """

    seed: int
    heads: int
    kv_heads: int
    strided: bool = False
    tied: bool = False


def check_kernel(
    backend: str | Kernel,
    *configs: AttentionConfig,
    device: str | torch.device = "cpu",
    tiles: Sequence[Tile] | None = None,
) -> list[AttentionConfig]:
    """Assert that a kernel's outputs, log-sum-exps and gradients are those of dense float64 attention.

    With dropout, the kernel's draws are read from its outputs. They must look random, and be the same in both passes.
    An indexer must pick the best keys, with each query's range running from its first key in any tile to its last.
    The check needs no ranks, leaves the random state untouched, and is safe to call inside a forward pass.

    Args:
        backend: A plugin's name, whose `spcore_kernel` is asked about each config, or a kernel itself.
        *configs: Each must be accepted. The default is a spread of dtypes, head sizes and needs. Of those, a plugin
            must accept at least one, and a kernel itself is checked on all that have no needs.
        device: Where the kernel's inputs are put.
        tiles: Check these alone, in one call. By default, every shape of tile is checked.

    Returns:
        The configs that were checked.

    Raises:
        AssertionError: A result is wrong, or the backend declines too much. A note names the tiles and the config.
        SpcoreError: No tile in `tiles` has both a query and a key.

    Example:
        ```python
        def test_my_kernel():
            check_kernel("my-chip", device="cuda")
        ```
    """
    device = torch.device(device)
    shapes = _SHAPES
    if tiles is not None:
        tiles = tuple(tiles)  # an iterator would be spent on the first config
        require_tiles(tiles)
        shapes = {"the given tiles": tiles}

    checked = []
    for config in configs or _CONFIGS:
        if isinstance(backend, str):
            kernel = _ask_backend(backend, config, device)
        elif config.needs and not configs:
            kernel = None  # only a plugin's hook could say which needs the kernel meets
        else:
            kernel = backend
        if kernel is not None:
            _check_config(kernel, config, device, shapes)
            checked.append(config)
        elif configs:
            raise AssertionError(f"The backend {backend} declines {config} on {device}.")
    if not checked:
        raise AssertionError(f"The backend {backend} declines every config on {device}. Pass some that it accepts.")
    return checked


def require_tiles(tiles: Sequence[Tile]) -> None:
    """Refuse tiles on which a check would pass whatever the kernel does."""
    if not any(min(tile.shape) > 0 for tile in tiles):
        raise SpcoreError(
            "A kernel's check needs at least one tile with a query and a key, or nothing would be checked. "
            "Pass some, or leave the tiles out."
        )


def _ask_backend(backend: str, config: AttentionConfig, device: torch.device) -> Kernel | Indexer | None:
    """The named backend's own answer, with no fallback: None if it declines."""
    if config.indexer:
        indexer = select_indexer(config, device, backend)
        return None if isinstance(indexer, NoIndexer) else indexer
    plugin = find_backend(backend)
    if plugin is None:  # the core's portable kernel
        return select_kernel(config, device, backend)
    for _, kernel in get_registry().answers("spcore_kernel", only=plugin, config=config, device=device):
        return kernel
    return None


def _check_config(
    kernel: Any, config: AttentionConfig, device: torch.device, shapes: Mapping[str, Sequence[Tile]]
) -> None:
    """`kernel` is an `Indexer` if the config is an indexer's, and otherwise a `Kernel`."""
    indexer_answered = False
    for description, tiles in shapes.items():
        try:
            with _as_in_the_engine(device):
                if config.indexer:
                    indexer_answered |= check_indexer(kernel, config, device, tiles, _TOLERANCES[config.dtype])
                else:
                    _check_tiles(kernel, config, device, tuple(tiles))
        except Exception as error:
            error.add_note(f"Kernel {kernel.name!r} on {device}, with {description}, for {config}.")
            raise
    if config.indexer and not indexer_answered:
        raise AssertionError(f"The indexer {kernel.name!r} answered no call on {device}, for {config}.")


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
    query_count = max(tile.q_stop for tile in tiles)
    key_count = max(tile.k_stop for tile in tiles)
    cache: dict[Any, Any] = {}  # the calls share it, as layers do
    for call in _calls(config):
        generator = torch.Generator().manual_seed(call.seed)
        inputs = _random_inputs(config, call, query_count, key_count, generator)
        remote_lse = torch.randn(query_count, call.heads, generator=generator, dtype=torch.float64, device="cpu") + 2
        cpu_work = work_for(config, **_work_fields(config, tiles, call, torch.device("cpu")))
        given = _copy_to(device, inputs, call)
        work = work_for(config, **_work_fields(config, tiles, call, device), cache=cache, tied=call.tied)
        kept = _check_draws(kernel, given, work, cpu_work) if config.dropout else None
        expected = dense_attention(*inputs, remote_lse, cpu_work, kept)
        _check_call(kernel, given, work, expected)
        for after, before in zip(given, inputs, strict=True):
            if not torch.equal(after.cpu(), before):
                raise AssertionError("The kernel changed its inputs, or yielded a view of them.")


def _check_draws(kernel: Kernel, inputs: _Inputs, work: Work, cpu_work: Work) -> Tensor:
    """Find which weights the kernel keeps, as `[H, Q, K]`, and check that they look random. It may draw as it likes."""
    assert work.dropout is not None
    other_seed = local_dropout(work.dropout.probability, work.dropout.seed + 1)
    kept, kept_otherwise = (_kept_weights(kernel, inputs, each) for each in (work, replace(work, dropout=other_seed)))
    check_independent(kept, kept_otherwise, cpu_work)
    return kept


def _kept_weights(kernel: Kernel, inputs: _Inputs, work: Work) -> Tensor:
    """With each of some keys' values in a channel of its own, the output shows those keys' weights."""
    key_count, kv_heads, value_size = inputs.v.shape
    kept = []
    for channels in torch.eye(key_count, device="cpu").split(value_size, dim=1):
        v = F.pad(channels, (0, value_size - channels.shape[1]))[:, None].repeat(1, kv_heads, 1).to(inputs.v)
        out, _ = _forward(kernel, inputs._replace(q=torch.zeros_like(inputs.q), v=v), replace(work, tied=False))
        kept.append(out.cpu() != 0)
    return torch.cat(kept, dim=2)[..., :key_count].transpose(0, 1)


def _calls(config: AttentionConfig) -> list[_Call]:
    calls = [
        _Call(seed=0, heads=config.heads, kv_heads=config.kv_heads),
        # After Ulysses' all-to-all, a rank may hold one KV head's group, in views of the buffer that it received.
        _Call(seed=1, heads=config.heads // config.kv_heads, kv_heads=1, strided=True),
    ]
    if "sparse" in config.needs and config.value_size <= config.head_size:
        calls.append(_Call(seed=2, heads=config.heads, kv_heads=config.kv_heads, tied=True))
    return calls


def _random_inputs(
    config: AttentionConfig, call: _Call, query_count: int, key_count: int, generator: torch.Generator
) -> _Inputs:
    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(config.dtype)

    inputs = _Inputs(
        q=draw(query_count, call.heads, config.head_size),
        k=draw(key_count, call.kv_heads, config.head_size),
        v=draw(key_count, call.kv_heads, config.value_size),
        grad=draw(query_count, call.heads, config.value_size),
    )
    return inputs.tied() if call.tied else inputs


def _copy_to(device: torch.device, inputs: _Inputs, call: _Call) -> _Inputs:
    """Copies for the kernel, laid out in memory as `call` says."""
    if call.strided:
        return _Inputs(*(_strided(tensor.to(device)) for tensor in inputs))
    copies = _Inputs(*(tensor.to(device, copy=True) for tensor in inputs))
    return copies.tied() if call.tied else copies


def _strided(tensor: Tensor) -> Tensor:
    """The same values as columns of a wider buffer, at an odd offset. A kernel that reads beside them gets NaN."""
    buffer = tensor.new_full((len(tensor), tensor[0].numel() + 3), math.nan)
    return buffer[:, 1:-2].unflatten(1, tensor.shape[1:]).copy_(tensor)


def _work_fields(config: AttentionConfig, tiles: tuple[Tile, ...], call: _Call, device: torch.device) -> dict[str, Any]:
    """The fields of `Work` that the config needs. They differ with the seed, and look up tensors as real ones do."""
    query_count = max(tile.q_stop for tile in tiles)
    key_count = max(tile.k_stop for tile in tiles)
    generator = torch.Generator().manual_seed(call.seed)
    table = torch.randn(max(query_count, key_count), generator=generator, device="cpu").to(device)

    def bias(head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return table[key] * (head + 1) * 0.5 + (query - key).abs() * -0.02

    def allow(head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        """Hides a third of the pairs, and all keys from some queries."""
        return ((query + 2 * key + head) % 3 != 0) & (table[query] > -1.0)

    fields: dict[str, Any] = {"tiles": tiles}
    if "bias" in config.needs:
        fields["bias"] = bias
    if "learned_bias" in config.needs:
        shape = (call.heads, query_count, key_count)
        by_distance = config.learned_bias == "by_distance"
        fields["learned_bias"] = random_learned_bias(shape, by_distance, wide(config.dtype), device, generator)
    if "dropout" in config.needs:
        fields["dropout"] = local_dropout(config.dropout, call.seed)
    if "allow" in config.needs:
        fields["allow"] = allow
    if config.top_k is not None:
        fields["tiles"] = ()
        fields["indices"] = _random_selection(query_count, key_count, config.top_k, generator).to(device)
    return fields


def _random_selection(query_count: int, key_count: int, top_k: int, generator: torch.Generator) -> Tensor:
    """`[Q, top_k]` distinct keys for each query, with gaps of -1. Every fifth query has no key at all."""
    shuffled = torch.rand(query_count, key_count + top_k, generator=generator, device="cpu").argsort()
    selected = shuffled[:, :top_k]
    selected[1::5] = -1
    return selected.masked_fill(selected >= key_count, -1)


def _check_call(kernel: Kernel, inputs: _Inputs, work: Work, expected: DenseResults) -> None:
    out, lse = _forward(kernel, inputs, work)
    out_alone, _ = _forward(kernel, inputs, replace(work, needs_lse=False))
    dq, dk, dv = _backward(kernel, inputs, work, expected)
    if work.tied:
        _fold_into_keys(dk, dv)
        _fold_into_keys(expected.dk, expected.dv)

    tolerance = _TOLERANCES[inputs.q.dtype]
    _compare("output", out, expected.out, tolerance)
    _compare("log-sum-exp", lse, expected.lse, tolerance)
    _compare("output when no log-sum-exp is needed", out_alone, expected.out, tolerance)
    _compare("dq", dq, expected.dq, tolerance)
    _compare("dk", dk, expected.dk, tolerance)
    _compare("dv", dv, expected.dv, tolerance)
    if expected.d_table is not None:  # so far, the table was frozen
        trained, d_table = with_gradient(work)
        for name, gradient in zip(("dq", "dk", "dv"), _backward(kernel, inputs, trained, expected), strict=True):
            _compare(f"{name} when the bias is trained", gradient, getattr(expected, name), tolerance)
        _compare("gradient of the bias's table", d_table - 1, expected.d_table, tolerance)
    # The engine may overwrite what a kernel yields. If that was a view of an input, the caller now sees a change.
    for gradient in (dq, dk, dv):
        gradient.zero_()


def _forward(kernel: Kernel, inputs: _Inputs, work: Work) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp, merged from the kernel's pieces as the engine does it."""
    q, k, v, _ = inputs
    softmax = Softmax(q, v.shape[-1])
    for queries, out, lse in kernel.forward(q, k, v, work):
        _check_queries(queries)
        shape = (*q[queries].shape[:2], v.shape[-1])
        if out.shape != shape or lse.shape != shape[:2]:
            raise AssertionError(
                f"Expected out {shape} and lse {shape[:2]}, not {tuple(out.shape)} and {tuple(lse.shape)}."
            )
        if lse.dtype != wide(q.dtype):
            raise AssertionError(f"The log-sum-exp must be {wide(q.dtype)}, not {lse.dtype}.")
        softmax.add(queries, out, lse)
    return softmax.result()


def _backward(kernel: Kernel, inputs: _Inputs, work: Work, expected: DenseResults) -> tuple[Tensor, Tensor, Tensor]:
    """`dq`, `dk` and `dv`, summed from the kernel's pieces as the engine does it."""
    q, k, v, grad = inputs
    out = expected.merged_out.to(q.dtype).to(q.device).contiguous()
    lse = expected.merged_lse.to(wide(q.dtype)).to(q.device).contiguous()
    dq, dk, dv = Sum(q), Sum(k), Sum(v)
    for queries, keys, dq_piece, dk_piece, dv_piece in kernel.backward(grad, q, k, v, out, lse, work):
        _check_queries(queries)
        dq.add(queries, dq_piece)
        dk.add(keys, dk_piece)
        dv.add(keys, dv_piece)
    return dq.result(), dk.result(), dv.result()


def _fold_into_keys(dk: Tensor, dv: Tensor) -> None:
    """Tied values are part of the keys, so a kernel may yield their gradient in either. Only the sum counts."""
    dk[..., : dv.shape[-1]] += dv
    dv.zero_()


def _check_queries(queries: Rows) -> None:
    if not isinstance(queries, slice) and len(queries.cpu().unique()) != len(queries):
        raise AssertionError("A piece holds a query twice.")


def _compare(name: str, actual: Tensor, expected: Tensor, tolerance: float) -> None:
    if actual.shape != expected.shape:
        raise AssertionError(f"The {name} has shape {list(actual.shape)}, not {list(expected.shape)}.")
    actual = actual.cpu().double()
    # A query that sees no key has a log-sum-exp of minus infinity. Equal infinities are no error; any NaN is one.
    errors = (actual - expected).abs().masked_fill(actual == expected, 0.0)
    errors = errors.nan_to_num(nan=math.inf, posinf=math.inf)
    largest_value = float(expected.nan_to_num(neginf=0.0).abs().max())
    limit = tolerance * max(largest_value, 1.0)
    worst = float(errors.max())
    if not worst <= limit:
        row = int(errors.flatten(1).amax(dim=1).argmax())
        raise AssertionError(f"The {name} is off by {worst:.3g} in row {row}; {limit:.3g} is allowed.")
