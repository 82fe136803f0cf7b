import pytest
import torch

import spcore
from spcore.testing import (
    assert_same_step,
    check_family,
    check_generation,
    example_batch,
    example_model,
    run_ranks,
    run_step,
)

CLASSIC = {"new_decoder_architecture": False, "num_kv_heads": 6}
VARIANTS = {
    "falcon-grouped-alibi": ("falcon", {}),
    "falcon-grouped": ("falcon", {"alibi": False}),
    "falcon-multi-query": ("falcon", {**CLASSIC, "alibi": False, "multi_query": True}),
    "falcon-rw": ("falcon", {**CLASSIC, "multi_query": False, "parallel_attn": False, "bias": True}),
    "mpt": ("mpt", {}),
    "mpt-scaled": ("mpt", {"n_heads": 4, "attn_config": {"softmax_scale": 1.0, "clip_qkv": None}}),
    "bloom": ("bloom", {}),
    "bloom-sliced": (
        "bloom",
        {"n_head": 4, "pretraining_tp": 2, "slow_but_exact": True, "apply_residual_connection_post_layernorm": True},
    ),
}


def build(variant, **changes):
    model_type, config = VARIANTS[variant]
    return example_model(model_type, **{**config, **changes})


def check(model, batch, expected=None, **options):
    expected = expected or run_step(model, batch)

    def run():
        for strategy in ("ulysses", "ring"):
            spcore.parallelize(spcore.restore(model), strategy=strategy, keep_logits=True)
            assert_same_step(run_step(model, batch), expected, **options)

    run_ranks(run, 2)


def variants(*names, full):
    return [
        *(name for name in names if name not in full),
        *(pytest.param(name, marks=pytest.mark.full) for name in full),
    ]


@pytest.mark.parametrize("variant", variants(*VARIANTS, full=["bloom-sliced"]))
def test_family(variant, check_on_two_ranks):
    check_on_two_ranks(build(variant))


@pytest.mark.slow
@pytest.mark.parametrize("variant", variants("falcon-grouped-alibi", "falcon-multi-query", "mpt", full=["bloom"]))
def test_family_everywhere(variant, check_everywhere):
    check_everywhere(build(variant))


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["falcon-grouped", "falcon-rw", "mpt-scaled", "bloom-sliced"])
def test_other_variants_under_hybrid(variant):
    check_family(build(variant), ranks=4, strategies=["hybrid"])


@pytest.mark.parametrize("variant", ("falcon-grouped-alibi", "mpt"))
def test_generation(variant):
    check_generation(build(variant), ranks=2)


@pytest.mark.slow
@pytest.mark.parametrize("variant", variants(*VARIANTS, full=["bloom-sliced"]))
def test_generation_of_every_type(variant, group_sizes):
    check_generation(build(variant), ranks=group_sizes)


@pytest.mark.slow
@pytest.mark.every_version
@pytest.mark.parametrize("variant", ["falcon-rw", "mpt", "bloom"])
@pytest.mark.parametrize("dtype", [torch.long, torch.float32])
def test_long_rows_with_a_hole(variant, dtype):
    """Falcon rounds positions past 256 unless the mask is float, and only MPT counts the hole."""
    model = build(variant)
    batch, mask = example_batch(model, 300), torch.ones(2, 300, dtype=dtype)
    mask[0, 100:130] = mask[1, 290:] = 0
    scored = mask.bool() & mask.roll(1, 1).bool()
    check(model, {**batch, "attention_mask": mask, "labels": batch["labels"].masked_fill(~scored, -100)})


@pytest.mark.parametrize("variant", ["falcon-grouped-alibi", "mpt", "bloom"])
def test_packed_and_padded_rows_equal_separate_runs(variant):
    model = build(variant, **({"max_seq_len": 32} if variant == "mpt" else {})).eval()
    tokens, lengths = example_batch(model, 40)["input_ids"], [(3, 25, 12), (0, 9, 31)]  # padding, then two documents
    mask = torch.stack([torch.arange(40) >= row[0] for row in lengths])
    positions = torch.stack([torch.cat([torch.arange(n) for n in row]) for row in lengths]) * mask
    documents = [part for row, sizes in zip(tokens, lengths, strict=True) for part in row.split(sizes)[1:]]
    expected = torch.cat([model(document[None]).logits[0] for document in documents]).detach()

    def run():
        logits = spcore.parallelize(model)(tokens, attention_mask=mask.long(), position_ids=positions).logits
        torch.testing.assert_close(logits[mask], expected, atol=1e-4, rtol=1e-4)

    run_ranks(run, 2)


def test_a_label_predicted_from_left_padding_is_refused_with_alibi_and_exact_without():
    rotary, biased = build("falcon-grouped"), [build("falcon-rw"), build("mpt"), build("bloom")]
    tokens, mask = example_batch(rotary, 12)["input_ids"], (torch.arange(12) >= torch.tensor([[0], [5]])).long()
    batch = {"input_ids": tokens, "attention_mask": mask, "labels": tokens.masked_fill(mask == 0, -100)}
    expected = run_step(rotary, batch)

    def run():
        assert_same_step(run_step(spcore.parallelize(rotary), batch), expected)
        for model in map(spcore.parallelize, biased):
            for labels in ({}, {"labels": torch.full_like(tokens, -100), "shift_labels": batch["labels"].roll(-1, 1)}):
                with pytest.raises(spcore.SpcoreError, match="predicted from left padding"):
                    model(**{**batch, **labels})

    run_ranks(run, 2)


@pytest.mark.parametrize("variant", ["falcon-multi-query", "mpt"])
def test_a_four_dimensional_mask(variant):
    model = build(variant)
    hidden = (torch.rand(2, 1, 15, 15, generator=torch.Generator().manual_seed(0)) > 0.5) & ~torch.eye(15).bool()
    check(model, {**example_batch(model, 15), "attention_mask": hidden * torch.finfo(torch.float32).min})


def test_only_the_kv_heads_travel():
    def sent(kv_heads):
        model = spcore.parallelize(build("falcon-grouped", num_kv_heads=kv_heads), strategy="ring")
        run_step(model, {name: tensor.view(1, -1) for name, tensor in example_batch(model).items()})
        return spcore.explain(model).sent_bytes

    for few, all_six in run_ranks(lambda: (sent(2), sent(6)), 2):
        assert few < all_six / 2
