"""With `share_prefixes=True`, `generate` runs a prompt once and stores it once."""

import copy

import numpy as np
import pytest
import torch
from shared_batches import draw_texts, in_rows, prompt_with_answers, saved_tokens

import spcore
from spcore.testing import example_batch, example_model, run_ranks
from spcore.testing.comparison import relative_error


def compare(model, stock, batch, **options):
    """Returns the parallel model's cache."""
    arguments = {name: value for name, value in batch.items() if name not in ("labels", "position_ids")}
    arguments |= {"max_new_tokens": 5, "min_new_tokens": 5, "pad_token_id": 0, **options}
    outputs = []
    for each in (model, stock):
        torch.manual_seed(0)
        outputs.append(each.generate(**arguments, return_dict_in_generate=True, output_logits=True))
    actual, expected = outputs
    assert torch.equal(actual.sequences, expected.sequences)
    assert relative_error(torch.stack(actual.logits), torch.stack(expected.logits)) < 1e-4
    return actual.get("cache") or actual["past_key_values"]


def samples_and_beams(stock):
    model = spcore.parallelize(copy.deepcopy(stock), share_prefixes=True)
    prompt = in_rows(prompt_with_answers(200, [0]), "left")
    slots = []
    for options in ({"do_sample": True, "num_return_sequences": 4}, {"num_beams": 4}):
        cache = compare(model, stock, prompt, **options)
        assert saved_tokens(model) == 3 * 200
        keys = cache.layers[0].keys
        slots.append((keys.shape[0] * keys.shape[2], len(cache.layers[0].stores[0, 0].flat)))
    return slots


@pytest.mark.parametrize("ranks", [1, 2])
def test_samples_and_beams_share_their_prompt(ranks):
    by_rank = run_ranks(samples_and_beams, ranks, example_model("llama").eval(), timeout=100)
    for mode in zip(*by_rank, strict=True):
        assert sum(entries for entries, _ in mode) == 200 + 4 * 4
        assert all(slots <= 200 / ranks + 4 * 16 for _, slots in mode)  # each row has spare slots


def random_prompts(model_types, seeds):
    for model_type in model_types:
        stock = example_model(model_type).eval()
        model = spcore.parallelize(copy.deepcopy(stock), share_prefixes=True)
        for seed in seeds:
            texts = draw_texts(np.random.default_rng(seed))
            # Padding on the right leaves a gap between a prompt and what follows it.
            compare(model, stock, in_rows(texts * 2, "right" if seed % 2 else "left"))
            assert saved_tokens(model) >= sum(map(len, texts))


@pytest.mark.slow
def test_trees_of_prompts_with_windows_sinks_and_latents():
    run_ranks(random_prompts, 3, ["gpt_oss", "deepseek_v3"], range(2), timeout=200)


@torch.no_grad()
def going_on(stock):
    model = spcore.parallelize(copy.deepcopy(stock), share_prefixes=True)
    tokens = torch.tensor(prompt_with_answers(12, [60, 60, 60]))
    expected = stock(tokens).logits

    def extend(cache, rows, start, stop):
        actual = model(tokens[rows, start:stop], past_key_values=cache).logits
        assert relative_error(actual, expected[rows, start:stop]) < 1e-5

    output = model(tokens[:, :15], use_cache=True)
    cache = output.get("cache") or output["past_key_values"]
    assert saved_tokens(model) == 24
    extend(copy.deepcopy(cache), [0, 1, 2], 15, 18)
    extend(cache, [0, 1, 2], 15, 70)  # outgrows the buffer, and is split over the ranks
    cache.batch_select_indices(torch.tensor([2, 0]))
    extend(cache, [2, 0], 70, 71)
    cache.crop(7)  # into the shared prompt
    extend(cache, [2, 0], 7, 14)
    extend(cache, [2, 0], 14, 15)
    cache.crop(-15)
    extend(cache, [0, 1, 2], 0, 3)  # shared anew
    cache.crop(-3)
    extend(cache, [1], 0, 1)  # one row, in a store that was shared, with no entry on the second rank
    extend(cache, [1], 1, 2)


def test_a_shared_cache_can_be_copied_extended_reordered_and_cropped():
    run_ranks(going_on, 2, example_model("llama").eval(), timeout=100)


def with_images():
    stock = example_model("qwen2_5_vl").eval()
    model = spcore.parallelize(copy.deepcopy(stock), share_prefixes=True)
    batch = {name: torch.cat([value] * 2) for name, value in example_batch(stock).items()}
    compare(model, stock, batch, do_sample=True, num_return_sequences=2)
    assert all(tower.saved_tokens >= sum(tower.tokens) for tower in spcore.explain(model).towers)


@pytest.mark.slow
def test_repeated_prompts_share_their_images():
    run_ranks(with_images, 2, timeout=100)
