import pytest
import torch
import transformers

from spcore.testing import check_generation

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "The lighthouse keeper rowed to the mainland every spring to buy oil, flour and books. " * 4


@pytest.mark.slow
def test_the_example_runs_under_torchrun(torchrun, tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    printed = torchrun("generate.py", "--text", tmp_path / "text.txt", "--new-tokens", 12)
    assert "lighthouse" in printed.lower() and printed.count("cached tokens") == 2


@pytest.mark.slow
@pytest.mark.full  # `spcore check` generates from a published checkpoint, and each family from a tiny one
def test_a_published_checkpoint_gives_stock_text():
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    chat = [{"role": "user", "content": TEXT + "What does he buy?"}]
    batch = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    check_generation(model, dict(batch), ranks=2, new_tokens=12)
