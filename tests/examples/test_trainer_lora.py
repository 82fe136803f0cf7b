import re

import pytest
from safetensors.torch import load_file


@pytest.mark.slow
def test_the_example_learns_and_saves_its_adapters(torchrun, tmp_path):
    (tmp_path / "text.txt").write_text("The lighthouse keeper rowed to the mainland every spring to buy oil and books.")
    printed = torchrun("trainer_lora.py", "--text", tmp_path / "text.txt", "--output", tmp_path / "out", "--steps", 3)
    losses = [float(loss) for loss in re.findall(r"'loss': '?([\d.]+)", printed)]
    assert len(losses) == 3 and losses[-1] < losses[0]
    weights = load_file(tmp_path / "out/adapter_model.safetensors")
    assert all(weight.any() for name, weight in weights.items() if "lora_B" in name) and len(weights) == 30 * 7 * 2
