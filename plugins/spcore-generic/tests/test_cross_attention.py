"""Models with cross-attention are exact and split, in training and in generation."""

import copy

import pytest
import torch
import transformers
from torch import nn
from torch.distributed.fsdp import fully_shard

import spcore
from spcore.testing import assert_same_step, enlarge_weights, run_ranks, run_step, shrink_config


def small(model_type, **settings):
    return shrink_config(transformers.AutoConfig.for_model(model_type, **settings))


def build(config, model_class="AutoModelForSeq2SeqLM"):
    torch.manual_seed(0)
    cls = getattr(transformers, model_class)
    model = cls.from_config(config) if model_class.startswith("Auto") else cls(config)
    enlarge_weights(model)
    return model.train()


def texts(target=7, source=19, rows=2):
    generator = torch.Generator().manual_seed(0)
    tokens, labels = (torch.randint(3, 90, (rows, length), generator=generator) for length in (source, target))
    mask = torch.ones_like(tokens)
    mask[0, (source + 1) // 2 :] = 0
    labels[0, 3:5] = -100
    return {"input_ids": tokens, "attention_mask": mask, "labels": labels}


def generated(model, batch, **options):
    prompt = {name: value for name, value in batch.items() if name != "labels"}
    lengths = {"min_new_tokens": 5, "max_new_tokens": 5}
    output = model.eval().generate(**prompt, **lengths, **options, return_dict_in_generate=True, output_logits=True)
    return output.sequences, torch.stack(output.logits)


def assert_exact(model, batches, ranks=2):
    """Each batch's step, and a beam search from the first, with every tower split by token."""
    stock = copy.deepcopy(model)
    steps = [run_step(stock, batch) for batch in batches]
    beams = {"num_beams": 3, "num_return_sequences": 2}
    text = generated(stock, batches[0], **beams)

    def rank():
        spcore.parallelize(model)
        for batch, expected in zip(batches, steps, strict=True):
            step = run_step(model, batch)
            assert_same_step(step, expected)
            assert {split.by for split in spcore.explain(model).splits} == {"token"}
            assert sum(step.tokens.values()) <= 1.4 * sum(expected.tokens.values()) / ranks + 4  # dummy tokens
        torch.testing.assert_close(generated(model, batches[0], **beams), text, rtol=1e-4, atol=1e-4)

    run_ranks(rank, ranks)


def seq2seq(model_type, **settings):
    return lambda: (build(small(model_type, **settings)), [texts(), texts(9, 9)])


def whisper():
    config = small("whisper")
    config.update({"max_source_positions": 15, "suppress_tokens": None, "begin_suppress_tokens": None})
    model = build(config, "AutoModelForSpeechSeq2Seq")
    return model, [{"input_features": torch.randn(2, config.num_mel_bins, 30), "labels": texts()["labels"]}]


def moonshine():
    model = build(small("moonshine", pad_token_id=2), "AutoModelForSpeechSeq2Seq")
    return model, [{"input_values": torch.randn(2, 4000), "labels": texts()["labels"]}]


def bert_to(decoder):
    config = transformers.EncoderDecoderConfig.from_encoder_decoder_configs(small("bert"), small(decoder))
    config.update({"pad_token_id": 0, "decoder_start_token_id": 1})
    return build(config), [texts(), texts(9, 9)]


def blip(model_type):
    config = small(model_type)
    config.update({"num_query_tokens": 5, "image_token_index": 95})
    model = build(config, "AutoModelForImageTextToText")
    labels = texts(source=12)["input_ids"]
    tokens = labels.index_fill(1, torch.arange(5), 95)
    side = config.vision_config.image_size
    batch = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": labels}
    batch["pixel_values"] = torch.randn(2, 3, side, side)
    if model_type == "instructblip":
        question = texts(source=6)
        batch.update(qformer_input_ids=question["input_ids"], qformer_attention_mask=question["attention_mask"])
    return model, [batch]


def mllama():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 3}
    text = {"vocab_size": 100, "num_attention_heads": 4, "num_key_value_heads": 2, "cross_attention_layers": [1]}
    tiles = {"image_size": 28, "max_num_tiles": 2, "supported_aspect_ratios": [[1, 1], [1, 2], [2, 1]]}
    vision = {"num_global_layers": 1, "attention_heads": 2, "intermediate_layers_indices": [0], "vision_output_dim": 64}
    special = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.MllamaConfig(text_config=sizes | text | special, vision_config=sizes | tiles | vision)
    model = build(config, "AutoModelForImageTextToText")
    for name, weight in model.named_parameters():
        if "gate" in name and weight.numel() == 1:
            nn.init.constant_(weight, 0.7)
    tokens = texts(source=13)["input_ids"]
    # No image, then one tile of the first, then the second; in one row with the first, and so with a gap.
    sees = torch.zeros(2, 13, 2, 2, dtype=torch.long)
    sees[:, 2:7, 0, 0] = sees[:, 7:, 1] = sees[1, 7:, 0, 0] = 1
    batch = {
        "input_ids": tokens,
        "labels": tokens,
        "pixel_values": torch.randn(2, 2, 2, 3, 28, 28),
        "aspect_ratio_ids": torch.tensor([[1, 2]] * 2),
        "aspect_ratio_mask": torch.tensor([[[1, 0], [1, 1]]] * 2),
        "cross_attention_mask": sees,
    }
    return model, [batch]


def test_bart_with_any_lengths():
    """The queries travel; the lengths are equal; the keys travel; two ranks have neither."""
    batches = [texts(), texts(19, 19), texts(25, 2), texts(1, 1, rows=1)]
    assert_exact(build(small("bart")), batches, ranks=3)


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(seq2seq("t5gemma2"), id="t5gemma2", marks=pytest.mark.slow),
        pytest.param(whisper, id="whisper", marks=pytest.mark.slow),
        pytest.param(mllama, id="mllama", marks=pytest.mark.slow),
        pytest.param(lambda: blip("instructblip"), id="instructblip", marks=pytest.mark.slow),
        pytest.param(lambda: bert_to("gpt2"), id="bert-gpt2", marks=pytest.mark.slow),
        pytest.param(seq2seq("nllb-moe", expert_capacity=5, moe_token_dropout=0.0), id="nllb", marks=pytest.mark.slow),
        pytest.param(seq2seq("t5gemma"), id="t5gemma", marks=pytest.mark.full),
        pytest.param(seq2seq("mvp"), id="mvp", marks=pytest.mark.full),
        pytest.param(moonshine, id="moonshine", marks=pytest.mark.full),
        pytest.param(lambda: blip("blip-2"), id="blip-2", marks=pytest.mark.full),
        pytest.param(lambda: bert_to("bert"), id="bert-bert", marks=pytest.mark.full),
    ],
)
def test_each_kind_of_cross_attention(make):
    assert_exact(*make())


def test_the_memory_and_the_logits_stay_on_their_ranks():
    model, batch = build(small("bart")), texts(16, 40)
    prompt = {name: batch[name] for name in ("input_ids", "attention_mask")}

    def rank():
        spcore.parallelize(model)
        projected, scored = [], []
        model.model.decoder.layers[0].encoder_attn.k_proj.register_forward_hook(
            lambda module, args, output: projected.append(output.shape[1])
        )
        model.lm_head.register_forward_hook(lambda module, args, output: scored.append(output.shape[:-1].numel()))
        assert model(**batch).logits is None
        assert projected.pop() <= 48
        assert 0 < sum(scored) <= 20

        cache = model.eval().generate(**prompt, min_new_tokens=4, max_new_tokens=4, return_dict_in_generate=True)
        keys, _ = cache.past_key_values.layers[0].memory[0]
        assert len(keys) == projected[0] <= 48
        assert max(projected[1:]) <= 2

    run_ranks(rank, 2)


def test_a_callers_own_memory_loop_and_cache():
    model, batch = build(small("bart")).eval(), texts(14)
    tokens, mask = batch["labels"].clamp_min(3), batch["attention_mask"]

    def use(model):
        memory = torch.randn(2, 19, model.config.d_model, generator=torch.Generator().manual_seed(0))
        memory.requires_grad_()
        given = {"encoder_outputs": (memory * 2,), "attention_mask": mask}
        model(**given, labels=batch["labels"]).loss.backward()
        results = [memory.grad]
        halves = transformers.DynamicCache(), transformers.DynamicCache()
        for cache in (None, transformers.EncoderDecoderCache(*halves)):
            for piece in tokens.split([3, 1, 10], dim=1):
                with torch.no_grad():
                    output = model(**given, decoder_input_ids=piece, past_key_values=cache)
                cache = copy.deepcopy(output.past_key_values)
                results.append(output.logits)
        return results

    expected = use(model)
    run_ranks(lambda: torch.testing.assert_close(use(spcore.parallelize(model)), expected, rtol=1e-4, atol=1e-4), 2)


def test_t5gemma_masks_padding_tokens_only_where_stock_has_no_cache():
    model, batch = build(small("t5gemma")), texts()
    model.set_attn_implementation("eager")  # SDPA drops the soft cap in transformers 5.17
    batch["decoder_input_ids"] = batch["labels"].masked_fill(batch["labels"] < 0, model.config.decoder.pad_token_id)
    unlabelled = {name: value for name, value in batch.items() if name != "labels"}

    def use(model):
        return [(model.train(mode)(**batch).loss, model(**unlabelled).logits) for mode in (True, False)]

    expected = use(model)
    torch.testing.assert_close(use(spcore.parallelize(model)), expected, rtol=1e-4, atol=1e-4)


class Smoothing(nn.Linear):
    def forward(self, memory):
        return super().forward(memory + 1e-3 * memory.roll(1, dims=1))


def test_the_guard_refuses_a_layer_that_mixes_the_memorys_tokens():
    model = build(small("bart"))
    width = model.config.d_model
    model.model.decoder.layers[0].encoder_attn.k_proj = Smoothing(width, width)
    with pytest.raises(spcore.UnsupportedModelError, match=r"encoder_attn.k_proj` \(Smoothing\) mixes tokens"):
        spcore.parallelize(model)(**texts())


def test_refusals_leave_the_model_usable():
    model, batch = spcore.parallelize(build(small("bart"))), texts()
    memory = torch.zeros(2, 19, model.config.d_model)
    for arguments, reason in [
        ({"encoder_outputs": (memory[:1],), "attention_mask": None}, "Pass a row of at least one token for each"),
        ({"encoder_outputs": (memory[:, :7],)}, r"attend to 7 tokens each. Pass \[2, 7\]"),
        ({"encoder_outputs": (memory.repeat(1, 2, 1),)}, r"attend to 38 tokens each"),
    ]:
        with pytest.raises(spcore.SpcoreError, match=reason):
            model(**{**batch, **arguments})
    with pytest.raises(spcore.SpcoreError, match="return_timestamps=True works"):
        model.generate(batch["input_ids"], return_token_timestamps=True)
    assert model(**batch).loss.isfinite()


def test_token_logprobs_scores_the_decoders_tokens():
    model, batch = build(small("bart")), texts(9, 9)
    target = batch.pop("labels").clamp_min(3)
    logits = model(**batch, decoder_input_ids=target).logits
    expected = logits[:, :-1].log_softmax(-1).gather(-1, target[:, 1:, None]).squeeze(-1)
    spcore.parallelize(model)
    torch.testing.assert_close(spcore.token_logprobs(model, **batch, decoder_input_ids=target), expected)
    with pytest.raises(spcore.SpcoreError, match="the start token, and then the target"):
        spcore.token_logprobs(model, **batch, labels=target)


@pytest.mark.parametrize("name", ["position_ids", "decoder_position_ids", "cu_seq_lens_q"])
def test_a_packed_batch_is_refused(name):
    model, batch = spcore.parallelize(build(small("t5gemma"))), texts(10, 10, rows=1)
    del batch["attention_mask"]
    marks = torch.tensor([0, 5, 10]) if name == "cu_seq_lens_q" else torch.arange(10)[None] % 5
    with pytest.raises(spcore.SpcoreError, match="cross-attention does not keep documents apart"):
        model(**batch, **{name: marks})


def test_a_row_without_a_source_is_exact_or_refused():
    model, batch = build(small("bart")), texts()
    batch["attention_mask"][0] = 0
    expected = run_step(model, batch)
    assert_same_step(run_step(spcore.parallelize(model), batch), expected)
    averaging = [build(small("bart")), build(small("t5", decoder_start_token_id=0))]
    averaging[0].set_attn_implementation("eager")
    for model in averaging:
        with pytest.raises(spcore.SpcoreError, match="Leave a token of each row unmasked"):
            spcore.parallelize(model)(**batch)


@pytest.mark.slow
def test_explain_accounts_for_the_traffic_of_cross_attention():
    model = build(small("bart"))

    def rank():
        spcore.parallelize(model)
        sent = []
        for batch in (texts(8, 40), texts(40, 8)):
            model(**batch).loss.backward()
            decoder = spcore.explain(model).towers[-1]
            assert "layers 0-1: cross-attention" in repr(spcore.explain(model))
            sent.append(decoder.cross_bytes[0])
        return sent

    # Cut between its rows, a batch would send nothing. With three ranks, the shorter side has to travel.
    shorter_side = 6 * 16 * model.config.d_model * 4
    for sent in run_ranks(rank, 3)[0]:
        assert 0 < sent < shorter_side


@pytest.mark.slow
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_recomputes_the_same_dropout(reentrant):
    config = small("bart")
    config.attention_dropout = 0.3
    model, batch = build(config), texts()

    def rank():
        spcore.parallelize(model)
        torch.manual_seed(0)
        plain = run_step(model, batch)
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        torch.manual_seed(0)
        assert_same_step(run_step(model, batch), plain)

    run_ranks(rank, 2)


@pytest.mark.slow
def test_generation_under_fsdp():
    model, batch = build(small("bart")), texts()
    expected = generated(model, batch)

    def rank():
        spcore.parallelize(model)
        for module in (*model.model.encoder.layers, *model.model.decoder.layers, model):
            fully_shard(module)
        torch.testing.assert_close(generated(model, batch), expected, rtol=1e-4, atol=1e-4)

    run_ranks(rank, 2)
