"""What the Triton kernels cost at GLM-5's sizes, counted on the meta device, and that they compile for real GPUs."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from spcore_glm_dsa import layers
from spcore_glm_dsa.fetching import Fetching
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import GlmMoeDsaConfig

from spcore import Layout, Mask, Shard, Work

pytest.importorskip("triton")

from spcore_cuda.indexer import TritonIndexer
from spcore_cuda.sparse import TritonSparseKernel
from triton_doubles import compile_launch, recorded

GLM, RANKS = GlmMoeDsaConfig(), 8
LATENT = GLM.kv_lora_rank + GLM.qk_rope_head_dim
SHARED_MEMORY = {80: 163 * 1024, 90: 227 * 1024}  # for a block, by compute capability


class Ops(TorchDispatchMode):
    """Lists torch's ops that launch something, and notes the largest tensor that any op makes."""

    def __init__(self):
        self.names, self.largest = [], 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        name = function.__name__
        if not function.is_view and "empty" not in name and "_unsafe_view" not in name:
            self.names.append(name)
        self.largest = max([self.largest, *(t.nbytes for t in tree_leaves(result) if torch.is_tensor(t))])
        return result


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=dtype.is_floating_point)


class FirstRank(Shard):
    """Of a zigzag layout, so it sees every key. What it fetches arrives without a transfer."""

    def __init__(self, length):
        chunk = length // RANKS // 2
        runs = [
            ((rank * chunk, (rank + 1) * chunk), (length - (rank + 1) * chunk, length - rank * chunk))
            for rank in range(RANKS)
        ]
        layout = Layout(SimpleNamespace(rank=0, size=RANKS), runs)
        layout.fetch = lambda local, wanted: local.repeat(RANKS, 1)
        super().__init__(SimpleNamespace(layout=layout), 0, Mask.sequences([length], causal=True))

    def kernel(self, config, device):
        kernel = TritonIndexer() if config.indexer else TritonSparseKernel()
        assert kernel.fits(config)
        return kernel


def run_layer(length, capability=90):
    """The indexer, and both passes of attention with `kv_b_proj` folded in. Returns the ops and launches."""
    shard, queries, heads = FirstRank(length), length // RANKS, GLM.num_attention_heads
    module = GLM
    index_q, index_keys = meta(queries, GLM.index_n_heads, GLM.index_head_dim), meta(queries, GLM.index_head_dim)
    weights = meta(queries, GLM.index_n_heads, dtype=torch.float32)
    q, latent = meta(queries, heads, GLM.qk_nope_head_dim + GLM.qk_rope_head_dim), meta(queries, LATENT)
    matrix = meta(heads * (GLM.qk_nope_head_dim + GLM.v_head_dim), GLM.kv_lora_rank)
    fetching = Fetching(shard.layout, shard.mask, q.device)  # once for all layers
    with recorded(capability) as launches, Ops() as ops:
        with torch.no_grad():
            indices = fetching.select(shard, index_q, weights, index_keys, GLM.index_topk)
        out = fetching.attend(q, latent, indices, partial(layers._absorbed, shard, module, matrix, scale=0.1))
        torch.autograd.grad(out, (q, latent, matrix), torch.empty_like(out))
    return ops, launches


def test_a_layer_takes_at_most_60_launches_at_32k():
    ops, launches = run_layer(32768)
    assert [program.fn.__name__ for program, *_ in launches] == ["score", "collect", "forward", "backward"]
    assert len(ops.names) + len(launches) <= 60


@pytest.mark.parametrize("length", [32768, 131072, 1 << 19])
def test_no_tensor_outgrows_the_queries_or_a_strip_of_scores(length):
    """Gathered keys would be 32 times the size of the queries."""
    queries = length // RANKS * GLM.num_attention_heads * LATENT * 2
    ops, launches = run_layer(length)
    assert ops.largest <= max(queries, 512 << 20)
    assert max(args[0].nbytes for program, args, _ in launches if program.fn.__name__ == "collect") <= 512 << 20


@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_the_kernels_compile_within_shared_memory(capability):
    launches = run_layer(32768, capability)[1]
    # The trial on the device passes separate values too.
    q, k, v = meta(4, GLM.num_attention_heads, LATENT), meta(99, 1, LATENT), meta(99, 1, GLM.kv_lora_rank)
    work, kernel = Work((), 0.1, indices=meta(4, 70, dtype=torch.int32)), TritonSparseKernel()
    with recorded(capability) as separate:
        ((_, out, lse),) = kernel.forward(q, k, v, work)
        list(kernel.backward(out, q, k, v, out, lse, work))
    for launch in launches + separate:
        binary = compile_launch(launch, capability)
        assert binary.asm["cubin"] and binary.metadata.shared <= SHARED_MEMORY[capability], binary.name
