import copy

import pytest
import torch

import spcore
from spcore.testing import assert_same_step, check_generation, example_batch, example_model, run_ranks, run_step

DOCUMENTS = (9, 14, 8)  # each has several chunks, and several scales


def test_generation():
    check_generation("llama4_text", ranks=2, new_tokens=3)


@pytest.mark.parametrize("setting", [{"floor_scale": 8192}, {"attention_chunk_size": 64}], ids=str)
def test_the_example_would_notice_a_dropped_feature(setting):
    model = example_model("llama4_text")
    batch = example_batch(model)
    with pytest.raises(AssertionError):
        assert_same_step(run_step(example_model("llama4_text", **setting), batch), run_step(model, batch))


@pytest.mark.parametrize("rotary", [[1, 0], pytest.param([0, 1], marks=pytest.mark.full)], ids=str)
def test_every_way_of_packing_equals_separate_runs(rotary):
    stock = example_model("llama4_text", no_rope_layers=rotary).eval()
    tokens = example_batch(stock, sum(DOCUMENTS))["input_ids"][:1]
    positions = torch.cat([torch.arange(length) for length in DOCUMENTS])[None]
    offsets = torch.tensor([0, *DOCUMENTS]).cumsum(0)
    real = torch.ones_like(tokens)
    padded = real.clone()
    padded[0, :2] = padded[0, -1:] = 0

    def separately(mask):
        parts = zip(tokens.split(DOCUMENTS, dim=1), mask.split(DOCUMENTS, dim=1), strict=True)
        return torch.cat([stock(input_ids=ids, attention_mask=part).logits for ids, part in parts], dim=1)

    def main():
        model = spcore.parallelize(copy.deepcopy(stock))
        cases = [
            {"position_ids": positions},
            {"position_ids": positions, "attention_mask": padded},
            {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets},
        ]
        for marks in cases:
            mask = marks.get("attention_mask", real)
            logits = model(input_ids=tokens, **marks).logits
            torch.testing.assert_close(logits[mask.bool()], separately(mask)[mask.bool()], atol=1e-4, rtol=1e-4)
        with pytest.raises(spcore.SpcoreError, match="do not rise by one"):
            model(input_ids=tokens, position_ids=positions * 2)

    run_ranks(main, 3)


def test_other_models_around_a_causal_lm_keep_their_logits():
    stock = example_model("llama4")
    stock.config.model_type = "another"
    tokens = example_batch(stock)["input_ids"][:1, 10:26]

    def main():
        logits = spcore.parallelize(copy.deepcopy(stock))(input_ids=tokens, labels=tokens).logits
        torch.testing.assert_close(logits, stock(input_ids=tokens).logits, atol=1e-4, rtol=1e-4)

    run_ranks(main, 2)


def test_shapes_logits_and_the_guard():
    stock = example_model("llama4")
    tokens = example_batch(stock)["input_ids"][0, 10:26]

    def main():
        model = spcore.parallelize(copy.deepcopy(stock))
        # A rank without tokens; then as many rows and tokens as the complex rotary table has columns.
        for ids in (tokens[None, :2], tokens.view(4, 4)):
            batch = {"input_ids": ids, "labels": ids, "position_ids": torch.arange(ids.numel()).view_as(ids) ** 2}
            batch["attention_mask"] = torch.ones_like(ids)
            assert_same_step(run_step(model, batch), run_step(stock, batch))

        # The head is in the inner language model, and the loss in the outer one.
        rows = []
        model.get_output_embeddings().register_forward_hook(lambda module, args, logits: rows.append(len(logits)))
        batch = example_batch(stock, 48)
        expected = stock(**batch)
        assert model(**batch).logits is None
        assert max(rows) <= 8
        assert any("patch_embedding" in part.what for part in spcore.explain(model).whole)
        with spcore.reduce_logits(model, lambda logits, tokens: logits.amax(-1)):
            output = model(**batch)
        torch.testing.assert_close((output.loss, output.logits), (expected.loss, expected.logits.amax(-1)))

        query = model.language_model.model.layers[1].self_attn.q_proj
        query.register_forward_hook(lambda module, args, output: output.cumsum(1))
        with pytest.raises(spcore.UnsupportedModelError, match="mixes tokens"):
            model(**batch)

    run_ranks(main, 3)
