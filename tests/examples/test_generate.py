import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

from spcore.testing import check_generation

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "The lighthouse keeper rowed to the mainland every spring to buy oil, flour and books. " * 4


@pytest.mark.slow
def test_the_example_runs_under_torchrun(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    script = Path(__file__).parents[2] / "docs/examples/generate.py"
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    arguments = [script, "--text", tmp_path / "text.txt", "--new-tokens", "12"]
    result = subprocess.run([*command, *arguments], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    assert "lighthouse" in result.stdout.lower() and result.stdout.count("cached tokens") == 2


@pytest.mark.slow
def test_a_published_checkpoint_gives_stock_text():
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    chat = [{"role": "user", "content": TEXT + "What does he buy?"}]
    batch = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    check_generation(model, dict(batch), ranks=2, new_tokens=12)
