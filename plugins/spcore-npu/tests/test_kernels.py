"""The kernels against dense attention, and the choice between them."""

import subprocess
import sys
from dataclasses import replace

import pytest
import spcore_npu
import torch
from spcore_npu import fusion
from spcore_npu.rotary import vision_rotary

from spcore import AttentionConfig, Mask, SpcoreError, Tile, TileBatch, Work
from spcore.testing import check_kernel

CPU = torch.device("cpu")
TEXT = AttentionConfig(4, 16, kv_heads=2)
VISION = AttentionConfig(2, 80, dtype=torch.bfloat16, masking="none")
IMAGES = Mask.sequences([24, 8, 40], causal=False).tiles


def calls_of(double, config, work):
    kernel = spcore_npu.spcore_kernel(config, CPU)
    rows = max(max(tile.q_stop, tile.k_stop) for tile in work.tiles)
    q, k = (torch.randn(rows, heads, config.head_size, dtype=config.dtype) for heads in (config.heads, config.kv_heads))
    double.calls.clear()
    list(kernel.forward(q, k, k, work))
    return double.calls


def test_every_accepted_config_is_exact(device, caplog):
    checked = check_kernel("npu", device=device)
    assert {config.dtype for config in checked} == {torch.float16, torch.bfloat16, torch.float32}
    assert {(config.value_size > config.head_size) - (config.value_size < config.head_size) for config in checked} == {
        -1,
        0,
        1,
    }
    assert "failed its trial" not in caplog.text


@pytest.mark.slow
def test_more_sequences_than_one_call_takes(device):
    tiles = [Tile(0, 3, 0, 5), *(Tile(row, row + 1, row % 7, row % 7 + 2) for row in range(3, 1030))]
    check_kernel("npu", AttentionConfig(2, 8), device=device, tiles=tiles)


def test_more_rows_than_one_call_takes(device, monkeypatch):
    monkeypatch.setattr(fusion, "MAX_ROWS", 25)
    check_kernel("npu", TEXT, device=device, tiles=[Tile(0, 60, 0, 70, None, 0), Tile(60, 120, 50, 120, 30, 0)])


@pytest.mark.parametrize(
    ("lengths", "causal", "window", "layout"),
    [
        ([24, 8, 40], False, None, "TND"),
        ([16] * 4, False, None, "BSND"),
        ([30, 2, 9], True, 5, "TND"),
        ([50], True, None, "BSND"),
    ],
)
def test_a_whole_batch_is_one_unpadded_call(double, lengths, causal, window, layout):
    work = Work(Mask.sequences(lengths, causal=causal, window=window).tiles, 0.25)
    ((op, used, shape),) = calls_of(double, TEXT, work)
    assert (op, used, shape[:-2].numel()) == ("fusion", layout, sum(lengths))


@pytest.mark.parametrize(
    ("tiles", "value_size", "calls"),
    [
        ([Tile(2 * row, 2 * row + 2, 1000 * row, 1000 * row + 900) for row in range(4)], 16, 1),
        ([Tile(2 * row, 2 * row + 2, 1100 * row, 1000 * row + 900) for row in range(4)], 8, 1),
        ([Tile(0, 8, 100, 3900)], 16, 1),
        ([Tile(query, query + 1, 0, 3000 + query) for query in range(0, 8, 2)], 16, 4),
    ],
    ids=["equal rows", "padded rows and narrow values", "one row", "several new tokens"],
)
def test_a_decoding_step_copies_no_cache(double, largest_tensor, tiles, value_size, calls):
    config = replace(TEXT, value_size=value_size)
    check_kernel("npu", config, tiles=tiles)
    kernel = spcore_npu.spcore_kernel(config, CPU)
    q, k, v = torch.randn(8, 2, 16), torch.randn(4000, 2, 16), torch.randn(4000, 2, value_size)
    double.calls.clear()
    with largest_tensor:
        list(kernel.forward(q, k, v, Work(tuple(tiles), 0.25)))
    assert len(double.calls) == calls and largest_tensor.elements <= q.numel()


def test_many_small_tiles_that_share_keys_stay_one_call(double):
    tiles = tuple(Tile(2 * row, 2 * row + 1, 0, 5 + row) for row in range(40))
    assert len(calls_of(double, TEXT, Work(tiles, 0.25))) == 1


def test_an_op_that_takes_no_empty_sequence_still_decodes(double, monkeypatch, caplog):
    original = double.npu_fusion_attention

    def strict(*args, **options):
        ends = options.get("actual_seq_qlen", [])
        assert len(set(ends)) == len(ends), "an empty sequence"
        return original(*args, **options)

    monkeypatch.setattr(double, "npu_fusion_attention", strict)
    check_kernel("npu", TEXT, tiles=[Tile(0, 2, 0, 30), Tile(2, 4, 40, 70)])
    assert "InPlaceKernel failed its trial" in caplog.text


def test_later_layers_reuse_the_plan(double, monkeypatch):
    work = Work(IMAGES, 0.25)
    first = list(calls_of(double, TEXT, work))
    monkeypatch.setattr(TileBatch, "pack", None)
    monkeypatch.setattr(torch, "from_numpy", None)
    assert calls_of(double, TEXT, work) == first


@pytest.mark.parametrize(
    "fields",
    [
        {"dtype": torch.float64},
        {"softcap": 30.0},
        {"positions": "alibi"},
        {"masking": "asymmetric"},
        {"top_k": 4},
        {"heads": 258},
        {"value_size": 776},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_what_the_op_cannot_do_is_declined(double, fields):
    assert spcore_npu.spcore_kernel(replace(TEXT, **fields), CPU) is None
    assert not double.calls


def test_an_op_with_other_conventions_is_declined(double, monkeypatch, caplog):
    original = double.npu_fusion_attention

    def by_token(query, key, value, heads, layout, **options):
        out, peak, total, *rest = original(query, key, value, heads, layout, **options)
        if layout == "TND":
            peak, total = (t.view(heads, -1, 8).transpose(0, 1).contiguous() for t in (peak, total))
        return out, peak, total, *rest

    monkeypatch.setattr(double, "npu_fusion_attention", by_token)
    assert spcore_npu.spcore_kernel(TEXT, CPU) is None
    assert "FusionKernel failed its trial" in caplog.text


def test_the_trial_covers_each_layout_in_each_mode(double, monkeypatch):
    original, seen = double.npu_fusion_attention, set()

    def noting(query, key, value, heads, layout, **options):
        seen.add((layout, options.get("sparse_mode", 0)))
        return original(query, key, value, heads, layout, **options)

    monkeypatch.setattr(double, "npu_fusion_attention", noting)
    spcore_npu.spcore_kernel(TEXT, CPU)
    assert seen == {(layout, mode) for layout in ("BSND", "TND") for mode in (0, 3, 4)}


def test_unpad_is_exact(device, monkeypatch, caplog):
    monkeypatch.setenv("SPCORE_NPU_UNPAD", "1")
    check_kernel("npu", VISION, AttentionConfig(4, 64, kv_heads=2, dtype=torch.float16, masking="none"), device=device)
    assert "failed its trial" not in caplog.text


def test_unpad_is_opt_in_and_only_for_final_results(double, monkeypatch):
    def ops(config, tiles, needs_lse=False):
        return [(op, shape[-1]) for op, _, shape in calls_of(double, config, Work(tiles, 0.1, needs_lse=needs_lse))]

    monkeypatch.delenv("SPCORE_NPU_UNPAD", raising=False)
    assert ops(VISION, IMAGES) == [("fusion", 80)]
    monkeypatch.setenv("SPCORE_NPU_UNPAD", "1")
    assert ops(VISION, IMAGES) == [("unpad", 128)]
    assert ops(replace(VISION, head_size=64, value_size=0, rotary_size=0), IMAGES) == [("unpad", 64)]
    assert ops(VISION, IMAGES, needs_lse=True) == [("fusion", 80)]
    assert ops(replace(VISION, dtype=torch.float32), IMAGES) == [("fusion", 80)]
    assert ops(VISION, (Tile(0, 8, 0, 20),)) == [("fusion", 80)]
    assert ops(VISION, (Tile(0, 8, 0, 8), Tile(0, 8, 20, 28))) == [("fusion", 80)] * 2
    monkeypatch.setenv("SPCORE_NPU_UNPAD", "yes")
    with pytest.raises(SpcoreError, match="Set it to 1 or 0"):
        ops(VISION, IMAGES)


def test_unpad_without_its_library_falls_back(double, monkeypatch, caplog):
    def missing(*args):
        raise OSError("libatb.so: cannot open shared object file")

    monkeypatch.setenv("SPCORE_NPU_UNPAD", "1")
    monkeypatch.setattr(double, "_npu_flash_attention_unpad", missing)
    assert spcore_npu.spcore_kernel(VISION, CPU).name == "npu-fusion"
    assert "libatb.so" in caplog.text


@pytest.mark.parametrize(("size", "dtype"), [(80, torch.float32), (80, torch.bfloat16), (896, torch.float32)])
def test_rotary_equals_the_models_own(device, size, dtype):
    from transformers.models.qwen2_vl.modeling_qwen2_vl import apply_rotary_pos_emb_vision as original

    qkv = torch.randn(11, 3, 2, size, dtype=dtype, device=device, requires_grad=True)
    angles = torch.randn(11, size // 2, device=device).repeat(1, 2)
    arguments = (qkv[:, 0], qkv[:, 1], angles.cos(), angles.sin())
    actual, expected = vision_rotary(original, *arguments), original(*arguments)
    torch.testing.assert_close(actual, expected)
    grads = [torch.randn_like(tensor) for tensor in expected]
    torch.testing.assert_close(
        *(torch.autograd.grad(outs, qkv, grads, retain_graph=True) for outs in (actual, expected))
    )


def test_probe_says_why_it_is_idle(double, monkeypatch, tmp_path):
    assert spcore_npu.probe() is None
    monkeypatch.setattr(sys.modules["torch_npu"].npu, "is_available", lambda: False)
    assert "sees no NPU" in spcore_npu.probe()
    monkeypatch.delitem(sys.modules, "torch_npu")
    monkeypatch.setattr(sys, "path", [])
    assert "not installed" in spcore_npu.probe()
    (tmp_path / "torch_npu.py").write_text("raise ImportError('libhccl.so')")
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    assert "libhccl.so" in spcore_npu.probe()


def test_other_devices_never_import_torch_npu(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_npu", None)  # importing it now raises
    assert spcore_npu.spcore_kernel(TEXT, CPU) is None


def test_the_entry_module_imports_no_torch():
    subprocess.run([sys.executable, "-c", "import spcore_npu, sys; assert 'torch' not in sys.modules"], check=True)


def test_dropout_is_drawn_inside_the_op_and_replayed(double):
    config = AttentionConfig(2, 64, dropout=0.25)
    check_kernel("npu", config, tiles=[Tile(0, 30, 0, 30, None, 0), Tile(30, 50, 30, 70), Tile(50, 60, 10, 20)])
    assert {op for op, *_ in double.calls} == {"fusion", "fusion_grad"}
