import re

import pytest
from safetensors.torch import load_file

pytestmark = pytest.mark.slow


def logged(name, printed):
    return [float(value) for value in re.findall(rf"'{name}': '?([\d.e+-]+)", printed)]


def assert_trained(folder):
    weights = load_file(folder / "adapter_model.safetensors")
    assert len(weights) == 30 * 7 * 2 and all(weight.any() for name, weight in weights.items() if "lora_B" in name)


def test_an_unchanged_sft_script_under_the_launcher(torchrun, tmp_path):
    """The launcher fails if it has split nothing."""
    (tmp_path / "text.txt").write_text("The lighthouse keeper rowed to the mainland every spring to buy oil and books.")
    arguments = ["--text", tmp_path / "text.txt", "--output", tmp_path / "out", "--steps", 3]
    printed = torchrun("plain_sft.py", *arguments, before=["-m", "spcore_train", "--sequence-parallel-size", "2"])
    losses = logged("loss", printed)
    assert len(losses) == 3 and losses[-1] < losses[0]
    assert_trained(tmp_path / "out")


def test_grpo_on_a_long_prompt(torchrun, tmp_path):
    printed = torchrun("grpo.py", "--entries", 40, "--generations", 2, "--steps", 1, "--output", tmp_path)
    assert logged("num_tokens", printed)[0] > 1000 and 0 < logged("reward", printed)[0] < 1
    assert_trained(tmp_path)
