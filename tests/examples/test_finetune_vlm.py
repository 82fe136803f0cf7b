import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

from spcore.testing import example_model

SCRIPT = Path(__file__).parents[2] / "docs" / "examples" / "finetune_vlm.py"
SAMPLES = [
    {"images": ["wide.png"], "question": "what is this", "answer": "a fractal"},
    {"question": "what is a fractal", "answer": "this"},
    {"images": ["small.png", "wide.png"], "question": "is this this", "answer": "this is a fractal"},
]
TEMPLATE = (
    "{% for message in messages %}{{ message.role }} {% for part in message.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }} {% endfor %}{% endfor %}"
    "{{ 'assistant' if add_generation_prompt }}"
)


def save_tiny_checkpoint(folder):
    words = ["<unk>", "user", "assistant", "what", "is", "this", "a", "fractal"]
    backend = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>", pad_token="<unk>")
    images = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
    processor = transformers.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=TEMPLATE)
    model = example_model("idefics3", image_token_id=processor.image_token_id)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor


@pytest.mark.slow
def test_two_ranks_train_as_one_stock_process_does(tmp_path):
    stock, processor = save_tiny_checkpoint(tmp_path / "tiny")
    for name, size in (("wide.png", (40, 20)), ("small.png", (12, 12))):
        Image.effect_mandelbrot(size, (-2, -1, 1, 1), 20).save(tmp_path / name)
    (tmp_path / "samples.jsonl").write_text("\n".join(map(json.dumps, SAMPLES)))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    arguments = ["tiny", "samples.jsonl", "tuned", "--epochs", "2", "--learning-rate", "1e-3"]
    result = subprocess.run(
        [*torchrun, "--nproc-per-node", "2", SCRIPT, *arguments],
        cwd=tmp_path,
        env={**os.environ, "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert result.returncode == 0, result.stderr

    encode, losses = runpy.run_path(str(SCRIPT))["encode"], []
    optimizer = torch.optim.AdamW(stock.parameters(), lr=1e-3)
    for sample in SAMPLES * 2:
        batch = encode(processor, sample, tmp_path)
        assert processor.decode(batch["labels"][batch["labels"] != -100]) == sample["answer"]
        loss = stock(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert [float(loss) for loss in re.findall(r"loss (\S+)", result.stdout)] == pytest.approx(losses, rel=1e-4)
    assert re.search(r"vision_model .* 48 tokens, 24 on each of 2 ranks", result.stdout)
    tuned, batch = type(stock).from_pretrained(tmp_path / "tuned"), encode(processor, SAMPLES[0], tmp_path)
    assert tuned(**batch).loss.item() == pytest.approx(stock(**batch).loss.item(), rel=1e-4)
