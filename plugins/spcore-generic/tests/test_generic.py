"""The fallback is exact on models that no plugin knows, yields to those that one does, and says why it refuses."""

import copy

import pytest
import torch
import transformers
from torch import nn

import spcore
from spcore.host import registry
from spcore.testing import (
    assert_same_step,
    check_family,
    check_generation,
    enlarge_weights,
    run_ranks,
    run_step,
    shrink_config,
)


def tiny(model_type, model_class="AutoModelForCausalLM", **settings):
    torch.manual_seed(0)
    config = shrink_config(transformers.AutoConfig.for_model(model_type, **settings))
    model = getattr(transformers, model_class).from_config(config)
    enlarge_weights(model)
    return model.train()


def text(rows=2, length=19):
    tokens = torch.randint(3, 100, (rows, length), generator=torch.Generator().manual_seed(0))
    mask = torch.ones_like(tokens)
    mask[0, length // 2 :] = 0
    return {"input_ids": tokens, "attention_mask": mask}


def assert_exact_and_split(cases, ranks=3):
    expected = {name: run_step(model, batch) for name, (model, batch) in cases.items()}

    def rank():
        for name, (model, batch) in cases.items():
            try:
                step = run_step(spcore.parallelize(copy.deepcopy(model)), batch)
                assert_same_step(step, expected[name])
                assert 0 < sum(step.tokens.values()) <= 1.4 * sum(expected[name].tokens.values()) / ranks
            except Exception as error:
                error.add_note(f"in {name}")
                raise

    run_ranks(rank, ranks)


def test_a_decoder_passes_the_conformance_kit():
    model = tiny("cohere2")
    assert [tower.plugin for tower in spcore.detect(model).towers] == ["spcore-generic"]
    check_family(model, ranks=3, strategies=["ring"])
    check_generation(model, ranks=2)


@pytest.mark.slow
@pytest.mark.every_version
def test_unusual_decoders_are_exact():
    batch = {**text(), "position_ids": torch.arange(19) + torch.tensor([[0], [3]])}
    types = {
        "gpt2": {},
        "gemma4_text": {"num_kv_shared_layers": 12},
        "olmoe": {"output_router_logits": True},
        "bart": {},
    }
    if "beam" in transformers.CONFIG_MAPPING:  # scales each query by its position
        types["beam"] = {}
    assert_exact_and_split({name: (tiny(name, **settings), batch) for name, settings in types.items()})


@pytest.mark.slow
@pytest.mark.every_version
def test_encoders_are_exact():
    generator = torch.Generator().manual_seed(0)
    pixels, sound = torch.randn(2, 3, 56, 56, generator=generator), torch.randn(2, 4000, generator=generator)
    labels = torch.tensor([0, 1])
    assert_exact_and_split(
        {
            "bert": (tiny("bert", "AutoModel"), text()),
            "roberta": (tiny("roberta", "AutoModelForSequenceClassification"), {**text(), "labels": labels}),
            "modernbert": (tiny("modernbert", "AutoModelForMaskedLM"), text()),
            "distilbert": (tiny("distilbert", "AutoModel"), text()),
            "dinov2": (tiny("dinov2", "AutoModelForImageClassification"), {"pixel_values": pixels, "labels": labels}),
            "wav2vec2": (tiny("wav2vec2", "AutoModel", conv_dim=[8] * 7, mask_time_prob=0.0), {"input_values": sound}),
        }
    )


def test_an_audio_tower_that_runs_whole_says_so(caplog, monkeypatch):
    monkeypatch.setenv(registry.ALLOW_LIST, "generic")  # spcore-conformer would split it
    monkeypatch.setattr(registry, "_registry", None)
    stock = tiny("gemma4", "AutoModelForImageTextToText", text_config={"num_kv_shared_layers": 12}, audio_config={})
    tokens, sound = text(1, 19)["input_ids"], torch.randn(1, 24, 128, generator=torch.Generator().manual_seed(0))
    tokens[0, 4:10] = stock.config.audio_token_id
    batch = {"input_ids": tokens, "input_features": sound, "input_features_mask": torch.ones(1, 24, dtype=torch.bool)}
    expected = run_step(stock, batch)

    def rank():
        model = spcore.parallelize(stock)
        for _ in range(2):
            assert_same_step(run_step(model, batch), expected)
        assert [part.what for part in spcore.explain(model).whole] == ["`model.audio_tower` (Gemma4AudioModel)"]
        assert sum("runs_whole" in message for message in caplog.messages) == 1

    run_ranks(rank, 2)


def test_it_yields_to_other_plugins():
    """Neither of these would pass as a fallback."""
    for model_type in ("mpt", "qwen3_next"):
        model = spcore.parallelize(tiny(model_type))
        assert [tower.fallback for tower in spcore.detect(model).towers] == [False]


def test_feed_forward_chunks_need_not_divide_a_shard():
    model = tiny("bert", "AutoModelForMaskedLM", chunk_size_feed_forward=4)
    assert_exact_and_split({"bert": (model, text(length=20))})


def test_it_claims_only_transformers_models():
    with pytest.raises(spcore.UnsupportedModelError, match="No plugin knows"):
        spcore.parallelize(nn.Sequential(tiny("olmo2").model.layers))


@pytest.mark.parametrize(
    ("model_type", "model_class", "settings", "reason"),
    [
        ("cpmant", "AutoModelForCausalLM", {}, "code of their own, such as CpmAnt"),
        ("fnet", "AutoModelForMaskedLM", {}, "code of their own"),
    ],
)
def test_parallelize_refuses_with_the_reason(model_type, model_class, settings, reason):
    model = tiny(model_type, model_class, **settings)
    with pytest.raises(spcore.UnsupportedModelError, match=reason):
        spcore.parallelize(model)
    assert model(**text()).logits.isfinite().all()


def test_an_argument_for_each_row_must_be_the_same_for_all():
    stock = tiny("xmod", "AutoModel", languages=["a", "b"])
    model, batch = spcore.parallelize(copy.deepcopy(stock)), {**text(), "lang_ids": torch.tensor([1, 1])}
    assert_same_step(run_step(model, batch), run_step(stock, batch))
    with pytest.raises(spcore.UnsupportedModelError, match="differ between rows"):
        model(**text(), lang_ids=torch.tensor([0, 1]))


def test_packing_is_refused_where_positions_would_run_on():
    model = spcore.parallelize(tiny("bart"))
    with pytest.raises(spcore.UnsupportedModelError, match="takes no `position_ids`"):
        model(input_ids=text(1)["input_ids"], position_ids=torch.arange(19)[None] % 7)


def test_a_square_mask_is_the_callers_to_pass_but_not_the_models_to_build(monkeypatch):
    stock, batch = tiny("olmo2"), {"input_ids": text()["input_ids"]}
    square = torch.ones(2, 1, 19, 19, dtype=torch.bool).tril(2)
    model = spcore.parallelize(copy.deepcopy(stock))
    assert_same_step(*(run_step(each, {**batch, "attention_mask": square}) for each in (model, stock)))
    monkeypatch.setattr("transformers.models.olmo2.modeling_olmo2.create_causal_mask", lambda **_: square)
    with pytest.raises(spcore.UnsupportedModelError, match="that the model builds itself"):
        model(**batch)
