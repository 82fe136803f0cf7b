"""`spcore check` for speech models and encoder-decoders."""

import numpy as np
import pytest
import soundfile
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from spcore import SpcoreError
from spcore.cli.check.files import read_sound
from spcore.cli.models import find_source
from spcore.testing import check_family

pytestmark = pytest.mark.timeout(180)
WORDS = ["[UNK]", "[PAD]", "[EOS]", "the", "ferry", "left", "<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>"]
TONE = 0.5 * np.sin(2 * np.pi * 220 * np.arange(16_000) / 16_000)


def tokenizer():
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token="[UNK]"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="[PAD]", extra_special_tokens=WORDS[6:]
    )


@pytest.fixture
def recording(tmp_path):
    """Half a second in stereo, at a rate that no model takes."""
    soundfile.write(tmp_path / "noise.flac", np.random.default_rng(0).uniform(-0.5, 0.5, (11_025, 2)), 22_050)
    return tmp_path / "noise.flac"


@pytest.mark.parametrize(("name", "subtype"), [("a.wav", "PCM_16"), ("a.wav", "FLOAT"), ("a.flac", "PCM_24")])
def test_a_file_is_read_as_one_channel_at_the_models_rate(tmp_path, name, subtype):
    tone = 0.5 * np.sin(2 * np.pi * 220 * np.arange(44_100) / 44_100)
    soundfile.write(tmp_path / name, np.stack([1.5 * tone, 0.5 * tone], axis=1), 44_100, subtype)
    np.testing.assert_allclose(read_sound(tmp_path / name).at_rate(16_000), TONE, atol=1e-3)


def test_bad_files_are_refused(tmp_path):
    (tmp_path / "text.wav").write_text("not a sound")
    soundfile.write(tmp_path / "empty.wav", TONE[:0], 16_000)
    soundfile.write(tmp_path / "nan.wav", TONE * np.nan, 16_000, "FLOAT")
    reasons = {"text": "Format not recognised", "missing": "No such file", "empty": "no samples", "nan": "not finite"}
    for name, reason in reasons.items():
        with pytest.raises(SpcoreError, match=reason):
            read_sound(tmp_path / f"{name}.wav")


def test_options_that_do_not_apply_are_refused(refusal, recording):
    assert "takes no sound. Leave out --audio" in refusal(f"check llama --audio {recording}")
    assert "Leave out --generate" in refusal("check wav2vec2 --generate 2")
    assert "Leave out --generate" in refusal("check parakeet_ctc --generate 2")
    assert "Leave out --documents" in refusal("bench t5 --device cpu --length 16 --documents 2")


def test_a_ctc_checkpoint_hears_the_file(report, recording, tmp_path):
    find_source("wav2vec2").build().save_pretrained(tmp_path)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)
    result = report(f"check {tmp_path} --audio {recording} --float64")
    assert result["inputs"] == {"input_values": [1, 8000], "labels": [1, 2]}
    assert max(result["errors"].values()) < 1e-9


@pytest.mark.slow
def test_a_language_model_hears_the_file_through_its_processor(report, recording, tmp_path):
    sizes = {"d_model": 16, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 16}
    config = transformers.Qwen2AudioConfig(
        audio_config={**sizes, "num_mel_bins": 80, "max_source_positions": 50},
        text_config=find_source("qwen2").config.to_dict(),
        audio_token_index=WORDS.index("<|AUDIO|>"),
    )
    transformers.Qwen2AudioForConditionalGeneration(config).save_pretrained(tmp_path)
    extractor = transformers.WhisperFeatureExtractor(chunk_length=1)
    transformers.Qwen2AudioProcessor(extractor, tokenizer()).save_pretrained(tmp_path)
    result = report(f"check {tmp_path} --audio {recording} --generate 2")
    assert result["inputs"]["input_features"] == [1, 80, 100]
    assert len(result["stock"]["tokens"]) == 2 and all(result["stock"]["tokens"].values())


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["whisper", pytest.param("t5", marks=pytest.mark.full)])
def test_an_encoder_decoder_with_generation(report, model_type):
    result = report(f"check {model_type} --generate 2")
    assert result["passed"] and {"logits", "generated logits"} <= result["errors"].keys()


@pytest.mark.full
@pytest.mark.parametrize("model_type", ["whisper", "bart"])
def test_check_family_takes_an_encoder_decoder(model_type):
    check_family(find_source(model_type).build().train(), ranks=2, strategies=["ring"])


@pytest.mark.full
@pytest.mark.parametrize("name", ["openai/whisper-tiny", "google-t5/t5-small"])
def test_a_published_encoder_decoder(report, name):
    assert report(f"check {name} --generate 8")["passed"]
