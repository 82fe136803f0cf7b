import json
import os
import pickle
import signal
import subprocess
import sys
import threading
from types import SimpleNamespace

import psutil
import pytest
import torch
import torch.distributed as dist
import transformers
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

import spcore
from spcore.cli.check.inputs import Inputs, make_batch
from spcore.cli.check.run import Check
from spcore.cli.models import find_source
from spcore.testing import example_model

WORDS = ["[UNK]", "[PAD]", "[EOS]", "the", "ferry", "left"]


def tokenizer(**extra):
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token="[UNK]"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]", **extra)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Saved as published ones are: in bfloat16, and with attention dropout."""
    folder = tmp_path_factory.mktemp("llama")
    example_model("llama", attention_dropout=0.1, max_position_embeddings=40).bfloat16().save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def pictures(tmp_path):
    Image.effect_noise((50, 30), 60).save(tmp_path / "grey.png")
    Image.new("CMYK", (1, 3), (200, 30, 0, 10)).save(tmp_path / "speck.jpg")
    return f"--image {tmp_path / 'grey.png'} --image {tmp_path / 'speck.jpg'}"


@pytest.fixture
def patched_mlp(only_plugins):
    """Registers a plugin that passes the output of Llama's MLP through a function, in split calls alone."""

    def register(change):
        only_plugins("llama")
        target = "transformers.models.llama.modeling_llama.LlamaMLP.forward"
        patch = spcore.Patch(target, lambda original, module, x: change(original(module, x)))
        spcore.register_plugin(SimpleNamespace(spcore_patch=spcore.hookimpl(lambda tower: [patch])), "faulty")

    return register


def batch_of(name, text=None, pictures=(), length=None):
    source = find_source(str(name))
    return make_batch(source, source.skeleton(), Inputs(text, pictures, length, False, 0))


def test_a_model_type(report):
    result = report("check llama --ranks 3 --strategy ulysses --length 20 --generate 3")
    gradients = {f"grad {name}" for name, _ in example_model("llama").named_parameters()}
    assert result["errors"].keys() == {"loss", "logits", "generated tokens", "generated logits", *gradients}
    assert result["passed"] and 0 < max(result["errors"].values()) < 1e-4
    assert result["inputs"]["input_ids"] == [1, 20] and "ulysses" in result["plan"]
    shares = [rank["tokens"]["model"] for rank in result["ranks"]]
    assert sum(shares) == result["stock"]["tokens"]["model"] == 40 and max(shares) <= 16
    assert all(rank["seconds"] > 0 and rank["memory_bytes"] >= 0 for rank in result["ranks"])


def test_a_checkpoint_with_the_users_text(cli, checkpoint, tmp_path):
    (tmp_path / "text").write_text("the ferry left " * 6)
    result = cli(f"check {checkpoint} --text {tmp_path / 'text'}")
    text = " ".join(result.stdout.split())
    assert result.exit_code == 0 and "checkpoint weights" in text and "input_ids [1, 18]" in text
    assert "rank 1 50.0%" in text and "PASSED" in text and "exchanged no keys" not in text
    assert "Rank 1: forward and backward" in result.stderr


def test_text_is_cut_or_repeated(checkpoint):
    assert batch_of(checkpoint, "the ferry left", length=2)["input_ids"].tolist() == [[3, 4]]
    assert batch_of(checkpoint, "the ferry left", length=7)["input_ids"].tolist() == [[3, 4, 5, 3, 4, 5, 3]]
    assert batch_of(checkpoint, "the ferry " * 50)["input_ids"].shape == (1, 40)  # the model's positions
    first, second = (batch_of("llama", text) for text in ("one text", "another!"))
    assert first["input_ids"].shape == (1, 8) and not torch.equal(first["input_ids"], second["input_ids"])
    assert torch.equal(first["labels"], first["input_ids"])


def test_the_users_input_reaches_a_tiny_vision_language_model():
    plain, given = batch_of("qwen2_vl", length=65), batch_of("qwen2_vl", "words", [Image.new("RGB", (9, 9))], 65)
    image_token = find_source("qwen2_vl").config.image_token_id
    assert torch.equal(plain["input_ids"] == image_token, given["input_ids"] == image_token)
    assert given["pixel_values"].shape == plain["pixel_values"].shape and (given["pixel_values"] == -1).all()


def test_tiny_needs_no_weights(report, refusal, tmp_path):
    transformers.MistralConfig().save_pretrained(tmp_path)
    assert report(f"check {tmp_path} --tiny")["weights"] == "random"
    transformers.MistralConfig(num_hidden_layers=1).save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)
    assert "pass --tiny" in refusal(f"check {tmp_path}")


def test_a_type_that_only_the_fallback_covers(report, only_plugins):
    only_plugins("generic")
    assert "(spcore-generic)" in report("check olmo2")["plan"]


def test_an_image_classifier(report, tmp_path, pictures):
    model = example_model("vit")
    model.save_pretrained(tmp_path)
    size = model.config.image_size
    settings = {"image_processor_type": "ViTImageProcessor", "size": {"height": size, "width": size}}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    result = report(f"check {tmp_path} {pictures}")
    assert result["inputs"] == {"pixel_values": [2, 3, size, size], "labels": [2]} and "loss" in result["errors"]


def test_a_processor_for_video_needs_no_torchvision(report, tmp_path, pictures):
    parts = "{% for part in messages[0].content %}{{ part.text or 'the <|image_pad|>' }} {% endfor %}"
    words = tokenizer(chat_template=parts)
    words.add_tokens(["<|image_pad|>", "<|video_pad|>"], special_tokens=True)
    words.save_pretrained(tmp_path)
    model = example_model("qwen2_vl", image_token_id=len(WORDS))
    model.save_pretrained(tmp_path)
    patch = model.config.vision_config.patch_size
    settings = {
        "image_processor_type": "Qwen2VLImageProcessor",
        "patch_size": patch,
        "min_pixels": 64,
        "max_pixels": 900,
    }
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({**settings, "processor_class": "Qwen2VLProcessor"}))
    result = report(f"check {tmp_path} {pictures} --length 9")
    assert result["inputs"]["image_grid_thw"] == [2, 3] and all(result["stock"]["tokens"].values())


def test_a_tiny_vision_language_model(cli, pictures):
    result = cli(f"check llava {pictures}")
    assert result.exit_code == 0 and "Share of model.vision_tower" in result.stdout


@pytest.mark.parametrize("fault", ["value", "gradient", "nan"])
def test_a_mismatch_fails(cli, patched_mlp, fault):
    def poison(x):
        if x.requires_grad:
            x.register_hook(lambda grad: grad * torch.nan)
        return x

    faults = {"value": lambda x: x * 1.01, "gradient": lambda x: 2 * x - x.detach(), "nan": poison}
    patched_mlp(faults[fault])
    result = cli("check llama" + " --json" * (fault != "value"))
    assert result.exit_code == 1, result.output
    if fault == "value":
        assert "MISMATCH" in result.stdout and "FAILED" in result.stdout
        return
    found = json.loads(result.stdout)
    assert not found["passed"] and "grad model.layers.0.mlp.up_proj.weight" in found["mismatches"]
    assert "loss" not in found["mismatches"]
    assert (found["errors"]["grad model.layers.0.mlp.up_proj.weight"] is None) == (fault == "nan")


def test_a_dead_rank_leaves_no_process(refusal, patched_mlp):
    def die(x):
        if dist.is_initialized() and dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return x

    patched_mlp(die)
    before = set(psutil.Process().children(recursive=True))
    assert "Rank 1 died (signal SIGKILL)" in refusal("check llama")
    assert set(psutil.Process().children(recursive=True)) <= before


@pytest.mark.slow
@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_ctrl_c_leaves_no_process_and_no_file(tmp_path, number, status):
    with subprocess.Popen(
        [sys.executable, "-m", "spcore", "check", "llama", "--generate", "150", "--ranks", "3"],
        stderr=subprocess.PIPE,
        text=True,
        env={**os.environ, "TMPDIR": str(tmp_path)},
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits "ignore"
    ) as command:
        watchdog = threading.Timer(200, command.kill)
        watchdog.start()
        next(line for line in command.stderr if "Rank" in line)
        ranks = psutil.Process(command.pid).children(recursive=True)
        os.killpg(command.pid, number)  # as a terminal does
        rest = command.stderr.read()
        watchdog.cancel()
    assert command.returncode == status and "Traceback" not in rest
    assert len(ranks) == 3 and not any(rank.is_running() for rank in ranks)
    assert not list(tmp_path.glob("spcore-*"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("llama --ranks 0", "--ranks"),
        ("llama --length 1", "--length"),
        ("llama --length 2", "--length"),
        ("llama --strategy zigzag", "Choose from auto, ulysses, ring, hybrid"),
        ("llama --ranks 4 --ulysses-size 3", "choose from [1, 2, 4]"),
        ("llama --backend absent", "There is no backend called 'absent'"),
        ("llama --device abacus", "Use --device cpu"),
        ("llama --text missing.txt", "Cannot read the text in missing.txt"),
        ("llama {pictures}", "takes no images"),
        (f"vit --text {__file__}", "takes no text"),
        ("vit --generate 2", "does not generate"),
    ],
)
def test_a_mistake_gets_a_remedy(refusal, pictures, options, message):
    assert message in refusal(f"check {options.format(pictures=pictures)}")


def test_a_failure_of_the_stock_model_is_not_blamed_on_the_split(refusal, tmp_path):
    transformers.GPT2Config(n_positions=8).save_pretrained(tmp_path)
    assert "The stock model fails on this input" in refusal(f"check {tmp_path} --tiny --length 30")


def test_spawned_ranks_build_the_same_weights():
    check = Check(find_source("llama"), {}, {}, "cpu", 0)
    weights = check.model.state_dict()
    sent = pickle.loads(pickle.dumps(check))
    assert "model" not in vars(sent)
    torch.testing.assert_close(sent.model.state_dict(), weights, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options", "towers"),
    [
        pytest.param("google/vit-base-patch16-224", "", 1, marks=pytest.mark.full),  # see test_an_image_classifier
        ("google/siglip-base-patch16-224", "{pictures} --strategy ulysses", 2),
        ("HuggingFaceTB/SmolVLM-256M-Instruct", "--generate 3", 2),
    ],
)
def test_published_checkpoints(report, pictures, name, options, towers):
    result = report(f"check {name} {options.format(pictures=pictures)}")
    assert result["weights"] == "checkpoint" and "loss" in result["errors"] and len(result["stock"]["tokens"]) == towers
    for tower, whole in result["stock"]["tokens"].items():
        assert all(0 < rank["tokens"][tower] < 0.6 * whole for rank in result["ranks"])
