"""A call that would check nothing raises."""

import pytest
import torch

from spcore import SpcoreError
from spcore.attention.config import AttentionConfig
from spcore.attention.tiles import Tile
from spcore.cli.measuring import measure
from spcore.testing import Step, assert_same_step, check_family, check_generation, check_kernel, families, passes_trial

CONFIG, CPU = AttentionConfig(2, 8), torch.device("cpu")
CALLS = {
    "no case applies": lambda: check_family("vit", cases=["packed", "padded"]),
    "no cases": lambda: check_family("llama", cases=[]),
    "no strategies": lambda: check_family("llama", strategies=iter(())),
    "no ranks": lambda: check_family("llama", ranks=[]),
    "no ranks to generate": lambda: check_generation("llama", ranks=range(2, 2)),
    "no new tokens": lambda: check_generation("llama", new_tokens=0),
    "no tiles": lambda: check_kernel("portable", tiles=[]),
    "a spent iterator of tiles": lambda: check_kernel("portable", tiles=iter(())),
    "tiles without a pair": lambda: check_kernel("portable", tiles=[Tile(3, 3, 0, 5), Tile(0, 5, 2, 2)]),
    "an empty trial": lambda: passes_trial(object, CONFIG, CPU, ()),
    "an empty step": lambda: assert_same_step(Step({}, {}), Step({}, {})),
    "only logits that were dropped": lambda: assert_same_step(
        Step({"loss": torch.ones(())}, {}), Step({"logits": torch.ones(2)}, {})
    ),
    "no steps": lambda: measure(print, CPU, 0),
}


@pytest.mark.parametrize("name", CALLS)
def test_it_raises(name):
    with pytest.raises(SpcoreError, match="nothing would be"):
        CALLS[name]()


def test_the_cases_that_apply_still_run(monkeypatch):
    ran = []
    monkeypatch.setattr(families, "run_ranks", lambda _, size, stock, plain, cases, *rest, device: ran.append([*cases]))
    check_family("vit", ranks=iter([2, 3]), cases=["packed", "plain"])
    assert ran == [["plain"], ["plain"]]
