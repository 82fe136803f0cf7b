"""The kernels against dense attention, and the choice between them."""

import logging
import subprocess
import sys
from dataclasses import replace

import pytest
import spcore_cuda
import torch
from spcore_cuda import calls, choice, cudnn, cudnn_share, efficient, flex, ragged
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import spcore
from spcore import AttentionConfig, Mask, Tile, Work
from spcore.testing import check_kernel

CPU = torch.device("cpu")
HALF = AttentionConfig(4, 16, kv_heads=2, dtype=torch.bfloat16)
SINGLE = replace(HALF, dtype=torch.float32, output_dtype=None)
CAPPED = replace(SINGLE, softcap=2.0, bias=True, masking="asymmetric")
DOCUMENTS = Mask.sequences([70, 3, 41, 9], causal=True).tiles


def run(kernel, config, work, queries, keys=None):
    q, grad = torch.randn(2, queries, config.heads, config.head_size, dtype=config.dtype)
    k, v = torch.randn(2, keys or queries, config.kv_heads, config.head_size, dtype=config.dtype)
    list(kernel.forward(q, k, v, work))
    list(kernel.backward(grad, q, k, v, q, torch.zeros(q.shape[:2]), work))


@pytest.mark.slow
def test_every_accepted_config_is_exact(device, caplog):
    checked = check_kernel("cuda", device=device)
    assert {config.dtype for config in checked} == {torch.float16, torch.bfloat16, torch.float32}
    assert {need for config in checked for need in config.needs} == {"softcap", "bias", "allow", "dropout"}
    assert not [record for record in caplog.records if record.name in ("spcore.cuda", "spcore.trial")], (
        "an op was replaced"
    )


def test_long_caches_and_large_heads(device):
    rows = [Tile(0, 1, 0, 2100), Tile(1, 5, 150, 2300), Tile(5, 6, 2300, 2310), Tile(6, 7, 2310, 2330)]
    check_kernel("cuda", HALF, SINGLE, device=device, tiles=rows)
    latent = AttentionConfig(2, 192, value_size=128, dtype=torch.bfloat16)
    check_kernel("cuda", latent, AttentionConfig(1, 320, dtype=torch.float16), device=device, tiles=DOCUMENTS)


@pytest.mark.skipif(spcore_cuda.probe() is not None, reason="needs a GPU")
def test_a_tile_large_enough_for_cudnn(monkeypatch):
    monkeypatch.setattr(cudnn_share, "CALL", 0)  # the oracle could not hold enough heads to pay for one
    config = AttentionConfig(2, 128, kv_heads=1, dtype=torch.bfloat16)
    check_kernel("cuda", config, device="cuda", tiles=[Tile(0, 4200, 0, 8400, None, 0)])


@pytest.mark.parametrize(
    ("config", "name"),
    [
        (HALF, "cudnn+flash"),
        (SINGLE, "efficient"),
        (AttentionConfig(2, 512, dtype=torch.bfloat16), "efficient"),
        (replace(HALF, positions="alibi"), "flex"),
        (AttentionConfig(2, 16, dtype=torch.float64), None),
        (replace(HALF, top_k=4), None),
    ],
)
def test_choice(doubles, config, name):
    assert getattr(spcore_cuda.spcore_kernel(config, CPU), "name", None) == name


@pytest.mark.parametrize(
    ("broken", "name"),
    [("_scaled_dot_product_cudnn_attention", "flash"), ("_flash_attention_forward", "cudnn+efficient")],
)
@pytest.mark.parametrize("fault", ["wrong", "raises"])
def test_an_op_that_fails_its_trial_is_replaced(doubles, monkeypatch, caplog, broken, name, fault):
    original = getattr(doubles, broken)

    def faulty(*args, **kwargs):
        if fault == "raises":
            raise RuntimeError("no execution plan")
        out, lse, *rest = original(*args, **kwargs)
        return out, lse * 1.44, *rest

    monkeypatch.setattr(doubles, broken, faulty)
    assert spcore_cuda.spcore_kernel(HALF, CPU).name == name
    assert "failed its trial" in caplog.text
    check_kernel("cuda", HALF, tiles=DOCUMENTS)


def test_layers_share_one_trial(doubles):
    spcore_cuda.spcore_kernel(HALF, CPU)
    doubles.calls.clear()
    spcore_cuda.spcore_kernel(replace(HALF, heads=32, masking="local", window=5, scale=0.1), CPU)
    assert not doubles.calls


def test_a_selective_checkpoint_does_not_replay_the_trial(doubles):
    def attend(*inputs):
        return spcore.distributed_attention(*inputs, HALF, backend="cuda")

    def saving_attention():
        return create_selective_checkpoint_contexts([torch.ops.aten._flash_attention_forward.default])

    inputs = [torch.randn(1, 12, heads, 16, dtype=HALF.dtype, requires_grad=True) for heads in (4, 2, 2)]
    first = checkpoint(attend, *inputs, use_reentrant=False, context_fn=saving_attention)
    actual, expected = (torch.autograd.grad(out.sum(), inputs) for out in (first, attend(*inputs)))
    assert all(map(torch.equal, actual, expected))


def test_cudnn_sees_the_same_few_layouts_at_any_length(doubles):
    kernel = spcore_cuda.spcore_kernel(HALF, CPU)
    doubles.calls.clear()
    for length in range(65, 129, 4):
        run(kernel, HALF, Work(Mask.sequences([5, length], causal=True).tiles, 0.25), length + 5)
    assert len({call for call in doubles.calls if call[0] == "cudnn"}) == 4
    assert sum(call[0] == "flash" for call in doubles.calls) == 16


def test_rows_that_pad_a_tile_do_not_change_its_results(doubles):
    work = Work((Tile(0, 21, 0, 21, None, 0),), 0.25)

    def results(seed):
        tensors = torch.randn(4, 40, 2, 16, generator=torch.Generator().manual_seed(0)).bfloat16()
        tensors[:, 21:] = 1e3 * torch.randn(4, 19, 2, 16, generator=torch.Generator().manual_seed(seed))
        grad, q, k, v = tensors
        ((_, out, lse),) = cudnn.CudnnKernel().forward(q, k, v, work)
        ((_, _, *grads),) = cudnn.CudnnKernel().backward(grad, q, k, v, torch.cat([out, grad[21:]]), lse, work)
        return out, lse, *grads

    assert all(map(torch.equal, results(1), results(2)))
    assert {call[1][2] for call in doubles.calls} == {24}


@pytest.mark.parametrize("config", [HALF, SINGLE, replace(SINGLE, softcap=2.0)], ids=["half", "single", "flex"])
def test_later_layers_neither_plan_nor_read_from_the_device(doubles, monkeypatch, config):
    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.add(op.overloadpacket.__name__)
            return op(*args, **(kwargs or {}))

    kernel, work, seen = spcore_cuda.spcore_kernel(config, CPU), Work(DOCUMENTS, 0.25, config.softcap), set()
    run(kernel, config, work, 123)
    for owner, name in ((spcore.TileBatch, "pack"), (calls, "upload"), (flex, "upload")):
        monkeypatch.setattr(owner, name, None)
    monkeypatch.setattr(doubles, "flex", lambda q, k, v, *_: (q + k.sum() + v.sum(), q.sum(-1)))
    with Record():
        run(kernel, config, work, 123)
    assert seen and not seen & {"_local_scalar_dense", "nonzero", "lift_fresh"}


def test_each_long_cache_gets_the_dense_call_that_splits_its_keys(doubles):
    config = AttentionConfig(2, 16, dtype=torch.bfloat16)
    folded = tuple(Tile(4 * row, 4 * row + 4, 2100 * row, 2100 * row + 2050) for row in range(3))
    run(ragged.FlashKernel(), config, Work(folded, 0.25), 12, 6300)
    assert doubles.calls == [("flash", (1, 4, 2, 16), (1, 2050, 2, 16))] * 3


def test_windows_with_more_keys_than_queries_in_float32(device):
    tiles = [Tile(0, 90, 0, 130, 40, 0), Tile(90, 100, 100, 170, 60, 0), Tile(100, 200, 70, 170, 40, 0)]
    check_kernel("cuda", SINGLE, device=device, tiles=tiles)


def test_short_documents_are_not_padded_to_a_long_one(doubles):
    lengths = [130] * 4 + [900] + [150] * 4
    run(efficient.EfficientKernel(), SINGLE, Work(Mask.sequences(lengths, causal=True).tiles, 0.25), sum(lengths))
    assert len(doubles.calls) == 2 and sum(padded for *_, padded in doubles.calls) < 2 * sum(lengths)


def test_the_trial_does_not_depend_on_the_precision_of_plain_products(doubles, monkeypatch):
    monkeypatch.setattr(spcore, "portable_kernel", None)
    assert spcore_cuda.spcore_kernel(SINGLE, CPU).name == "efficient"


def test_decoding_compiles_nothing(doubles):
    kernel = spcore_cuda.spcore_kernel(CAPPED, CPU)
    doubles.calls.clear()
    check_kernel(kernel, CAPPED, tiles=[Tile(0, 1, 0, 50), Tile(1, 2, 50, 90)])
    assert not doubles.calls


def test_a_mask_that_does_not_compile_goes_to_the_portable_kernel(doubles, monkeypatch, caplog):
    kernel = spcore_cuda.spcore_kernel(CAPPED, CPU)
    monkeypatch.setattr(doubles, "flex", None)
    with caplog.at_level(logging.WARNING):
        check_kernel(kernel, CAPPED, tiles=DOCUMENTS)
    assert caplog.text.count("FlexAttention failed") == 1


@pytest.mark.slow
def test_torchs_own_flex_traces_and_agrees_as_lengths_change(traced_flex):
    for tiles in (choice._RAGGED_TRIAL, Mask.sequences([130, 45], causal=True).tiles):
        assert check_kernel(flex.FlexKernel(), CAPPED, tiles=tiles) == [CAPPED]


def test_it_is_idle_on_the_host():
    assert spcore_cuda.spcore_kernel(HALF, CPU) is None
    assert (spcore_cuda.probe() is None) == (torch.cuda.is_available() and torch.version.hip is None)


def test_the_entry_module_imports_no_torch():
    subprocess.run([sys.executable, "-c", "import spcore_cuda, sys; assert 'torch' not in sys.modules"], check=True)


@pytest.mark.parametrize(("config", "name"), [(HALF, "cudnn+flash"), (SINGLE, "efficient")])
def test_dropout_is_drawn_inside_the_ops_and_replayed(doubles, monkeypatch, config, name):
    config = replace(config, head_size=64, value_size=64, rotary_size=64, dropout=0.25)
    monkeypatch.setattr(choice, "passes_trial", lambda *args: True)
    kernel = choice.choose_kernel(config, CPU)
    before = torch.get_rng_state()
    check_kernel(kernel, config, tiles=DOCUMENTS)
    assert kernel.name == name and {call[0] for call in doubles.calls} == set(name.split("+"))
    assert torch.equal(torch.get_rng_state(), before)
    for declined in (replace(config, dropout=1.0), replace(config, softcap=2.0)):
        assert choice.choose_kernel(declined, CPU) is None
