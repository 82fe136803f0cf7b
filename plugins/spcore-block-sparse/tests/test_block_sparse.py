import copy
from unittest import mock

import pytest
import spcore_block_sparse
import torch
import transformers
from spcore_block_sparse import blocks, holding, pools
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode
from transformers.models.minimax_m3_vl import modeling_minimax_m3_vl

import spcore
from spcore.cli.media import Media, add_media
from spcore.testing import (
    assert_same_step,
    check_family,
    check_generation,
    example_model,
    run_ranks,
    run_step,
)

MINIMAX, KOLIBRI = "minimax_m3_vl_text", "kolibri1_1"
IS_RECENT = hasattr(modeling_minimax_m3_vl, "create_compression_mask") and hasattr(transformers, "Kolibri1_1Config")
recent = pytest.mark.skipif(not IS_RECENT, reason="needs transformers 5.27")
both = pytest.mark.parametrize("model_type", [MINIMAX, KOLIBRI])


def text(rows, length, **more):
    tokens = torch.randint(3, 126, (rows, length), generator=torch.Generator().manual_seed(length))
    return {"input_ids": tokens, "labels": tokens, **more}


def mask_of(*rows):
    return torch.tensor([[int(flag) for flag in row] for row in rows])


def assert_exact(ranks, stock, batches):
    expected = {name: run_step(stock, batch) for name, batch in batches.items()}

    def on_rank():
        model = spcore.parallelize(stock)
        for name, batch in batches.items():
            try:
                assert_same_step(run_step(model, batch), expected[name])
            except AssertionError as error:
                raise AssertionError(f"{name}: {error}") from error

    run_ranks(on_rank, ranks)


@recent
@both
def test_training(model_type):
    check_family(model_type, ranks=2, strategies=["ring"], cases=["padded", "packed", "reentrant"])


@recent
@pytest.mark.slow
@both
def test_generation(model_type, monkeypatch):
    monkeypatch.setattr(holding, "_QUERIES_AT_ONCE", 32)
    check_generation(model_type, ranks=2, new_tokens=2)


@recent
@pytest.mark.slow
def test_images_and_videos():
    check_family("minimax_m3_vl", ranks=2, strategies=["ulysses"], cases=["plain"])


@recent
@pytest.mark.full
@pytest.mark.parametrize("model_type", spcore_block_sparse.examples)
def test_everywhere(model_type, check_everywhere):
    check_everywhere(model_type)
    check_generation(model_type, ranks=(3, 4))


@recent
@pytest.mark.slow
@both
def test_awkward_batches(model_type):
    """Targets are predicted from padding too, so its queries must attend as in stock."""
    masks = {
        "ranks that hold only padding": mask_of("0" * 19 + "1" * 5),
        "holes": mask_of("111000000111111111111111", "111111111110111111110000", "0" * 24),
        "padding within Kolibri's budget": mask_of("11100", "01011"),
    }
    batches = {name: text(*mask.shape, attention_mask=mask) for name, mask in masks.items()}
    assert_exact(4, example_model(model_type), {**batches, "fewer tokens than ranks": text(1, 3)})


@recent
@pytest.mark.full
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        (MINIMAX, {"index_local_blocks": 0}),
        (MINIMAX, {"index_local_blocks": 2, "index_topk_blocks": 3, "index_block_size": 1}),
        (MINIMAX, {"sparse_attention_config": {"sparse_attention_freq": [1, 1, 1]}, "index_topk_blocks": 64}),
        (KOLIBRI, {"index_num_sink_tokens": 0, "index_num_local_tokens": 0}),
        (KOLIBRI, {"index_pool_size": 2}),
        (KOLIBRI, {"index_pool_size": 64}),
        (KOLIBRI, {"index_compression": 1}),
        (KOLIBRI, {"index_compression": 3, "index_layers": [1, 3]}),
    ],
)
def test_other_settings(model_type, settings):
    model = example_model(model_type, **settings)
    check_family(model, ranks=3, strategies=["auto"], cases=["padded", "packed"])
    check_generation(model, ranks=2, new_tokens=3)


@recent
@both
def test_offsets_and_positions_mark_the_same_documents(model_type):
    """The padding that fills a packed row changes nothing."""
    model = spcore.parallelize(example_model(model_type))
    lengths = [13, 1, 10]
    tokens = text(1, 27)["input_ids"]
    with torch.no_grad(), spcore.unsplit(model):
        expected = torch.cat([model(part).logits for part in tokens[:, :24].split(lengths, dim=1)], dim=1)
    positions = torch.cat([torch.arange(length) for length in (*lengths, 3)])[None]
    offsets = torch.tensor([0, 13, 14, 24, 27], dtype=torch.int32)
    for marks in ({"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}, {"attention_mask": mask_of("1" * 24 + "000")}):
        logits = model(tokens, position_ids=positions, **marks).logits
        torch.testing.assert_close(logits[:, :24], expected, rtol=1e-4, atol=1e-4)


@recent
@pytest.mark.slow
@both
def test_a_cache_goes_on_after_a_padded_turn(model_type):
    """The prompt is within Kolibri's budget, so only later calls need a pool."""
    stock = example_model(model_type).eval()
    tokens = text(2, 22)["input_ids"]
    mask = mask_of("111" + "1" + "000111111111" + "111111", "011" + "1" + "111111111111" + "111111")

    @torch.no_grad()
    def converse(model):
        cache, logits = None, []
        for start, stop in ((0, 3), (3, 4), (4, 16), (16, 17), (17, 22)):
            output = model(tokens[:, start:stop], attention_mask=mask[:, :stop], cache=cache, use_cache=True)
            cache = output.cache
            logits.append(output.logits)
        return torch.cat(logits, dim=1)[mask.bool()]

    expected = converse(stock)
    for logits in run_ranks(lambda: converse(spcore.parallelize(stock)), 3):
        assert (logits - expected).norm() < 1e-4 * expected.norm()


@recent
@both
def test_many_strips_and_tiles(model_type, monkeypatch):
    monkeypatch.setattr(pools, "_ELEMENTS_ON_CPU", 700)
    monkeypatch.setattr(blocks, "_STRIP_QUERIES_ON_CPU", 7)
    monkeypatch.setattr(blocks, "_TILE_SCORES_ON_CPU", 100)
    monkeypatch.setattr(blocks, "_LONG_SEQUENCE", 10)
    stock, batch = example_model(model_type), text(2, 25, attention_mask=mask_of("0" * 9 + "1" * 16, "1" * 25))
    expected = run_step(stock, batch)
    assert_same_step(run_step(spcore.parallelize(stock), batch), expected)


def test_minimax_without_an_indexer_is_left_to_the_fallback():
    pytest.importorskip("spcore_generic")
    stock = example_model(MINIMAX, sparse_attention_config={"sparse_attention_freq": [0, 0, 0]})
    assert [tower.plugin for tower in spcore.detect(stock).towers] == ["spcore-generic"]
    assert_exact(2, stock, {"plain": text(1, 12)})


@pytest.mark.skipif(hasattr(modeling_minimax_m3_vl, "create_compression_mask"), reason="needs an older transformers")
def test_the_older_indexer_is_refused():
    with pytest.raises(spcore.UnsupportedModelError, match="Upgrade transformers"):
        spcore.parallelize(example_model(MINIMAX))


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        sizes = [leaf.numel() for leaf in tree_leaves(result) if torch.is_tensor(leaf)]
        self.elements = max([self.elements, *sizes])
        return result


@recent
@pytest.mark.slow
@both
def test_nothing_grows_as_the_length_squared(model_type):
    model, length = spcore.parallelize(example_model(model_type)), 1500
    model(**text(1, 8))  # the guard's probes
    with Largest() as largest:
        model(**text(1, length)).loss.backward()
    assert largest.elements < length**2 / 4


@recent
@pytest.mark.slow
@both
def test_the_work_is_split_and_shared_keys_travel_once(model_type):
    stock, batch = example_model(model_type), text(1, 256)
    attentions = [layer.self_attn for layer in stock.model.layers if layer.self_attn.indexer is not None]

    @torch.no_grad()
    def measure():
        model = spcore.parallelize(copy.deepcopy(stock))
        model(**text(1, 8))
        with (
            FlopCounterMode(display=False) as counter,
            mock.patch.object(holding.Fetched, "fetch", autospec=True, side_effect=holding.Fetched.fetch) as fetch,
        ):
            model(**batch)
        return counter.get_total_flops(), [tuple(call.args[1].shape) for call in fetch.call_args_list]

    whole, _ = measure()
    keys_and_values, summaries = (128, 2, 32), (128, 1, 16)
    for flops, fetched in run_ranks(measure, 2):
        assert flops < 0.6 * whole
        assert fetched.count(keys_and_values) == sum(hasattr(attention, "k_proj") for attention in attentions)
        assert set(fetched) == {keys_and_values, summaries}


@recent
@pytest.mark.parametrize(
    ("model_type", "needs"), [(MINIMAX, {("sparse", 6)}), (KOLIBRI, {("indexer", 3), ("indexer", 2), ("sparse", 5)})]
)
def test_a_backend_is_asked_for_its_sparse_kernels(model_type, needs):
    asked = set()

    class Backend:
        @spcore.hookimpl
        def spcore_kernel(self, config, device):
            asked.update((need, config.top_k) for need in config.needs if config.top_k)

    spcore.register_plugin(Backend(), "watcher")
    try:
        spcore.parallelize(example_model(model_type))(**text(1, 12))
    finally:
        spcore.unregister_plugin("watcher")
    assert asked == needs


@recent
@pytest.mark.full
@pytest.mark.parametrize("autocast", [False, True])
@both
def test_bfloat16_is_as_accurate_as_stock(model_type, autocast):
    every_key = {"index_topk_blocks": 64} if model_type == MINIMAX else {"index_topk": 64}  # so that no choice flips
    model, batch = example_model(model_type, **every_key), text(2, 20)
    exact = run_step(model, batch).gradients

    def error(model):
        with torch.autocast("cpu", enabled=autocast):
            found = run_step(model, batch).gradients
        return sum((found[name] - grad).square().sum() for name, grad in exact.items() if grad is not None).sqrt()

    model = model if autocast else model.bfloat16()
    assert error(spcore.parallelize(copy.deepcopy(model))) < 2 * error(model)


@recent
@both
def test_refusals_leave_the_model_usable(model_type):
    stock, batch = example_model(model_type), text(1, 12)
    expected = run_step(stock, batch)
    masks = {"zeros and ones": mask_of("111111222222"), "2-D mask": torch.ones(1, 1, 12, 12, dtype=bool).tril()}

    def on_rank():
        model = spcore.parallelize(stock)
        for message, mask in masks.items():
            with pytest.raises(spcore.SpcoreError, match=message):
                model(**batch, attention_mask=mask)
        assert_same_step(run_step(model, batch), expected)

    run_ranks(on_rank, 2)


@recent
def test_planned_images_get_plain_positions():
    """Unlike Qwen's, this model has grids, but no position for each axis."""
    model = example_model("minimax_m3_vl")
    batch = add_media(model, text(1, 24), Media(images=1, resolution=(16, 16)), torch.float32)
    assert model(**batch).loss.isfinite()


@recent
def test_eager_kolibri_takes_padding_only_on_the_left():
    stock = example_model(KOLIBRI)
    stock.set_attn_implementation("eager")
    batch = text(1, 12, attention_mask=mask_of("000111111111"))
    batch["labels"] = batch["labels"].masked_fill(torch.arange(12) < 4, -100)
    expected = run_step(stock, batch)
    model = spcore.parallelize(stock)
    with pytest.raises(spcore.SpcoreError, match="Pad on the left"):
        model(**text(1, 12, attention_mask=mask_of("111111111000")))
    assert_same_step(run_step(model, batch), expected)
