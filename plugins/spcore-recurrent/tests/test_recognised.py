"""The types that are recognised by their functions equal stock, under both exchanges and with a split cache."""

import copy
import sys

import pytest
import transformers
from recurrent_models import slowly_fading, text
from spcore_recurrent import _examples, delta_rule, mamba, mamba2

import spcore
from spcore.testing import assert_same_step, check_family, check_generation, run_ranks, run_step

pytestmark = pytest.mark.timeout(300)

# One type for each shared function. The others call identical copies.
COVERING = ("jamba", "nemotron_h", "kimi_linear")
ALL = [pytest.param(name, marks=pytest.mark.full) for name in _examples.examples]


@pytest.mark.parametrize(
    ("model_type", "strategy"), [("jamba", "ulysses"), ("nemotron_h", "ring"), ("kimi_linear", "ring")]
)
def test_training(model_type, strategy):
    check_family(slowly_fading(model_type), ranks=3, strategies=[strategy], cases=["padded", "packed", "checkpointed"])


@pytest.mark.parametrize("model_type", ["mamba", "nemotron_h"])
def test_generation(model_type):
    check_generation(slowly_fading(model_type), ranks=2, new_tokens=3, strategy="ring")


@pytest.mark.slow
@pytest.mark.every_version
def test_each_other_type_on_a_packed_batch():
    for model_type in _examples.examples:
        if model_type not in COVERING and model_type in transformers.CONFIG_MAPPING:
            check_family(slowly_fading(model_type), ranks=2, strategies=["auto"], cases=["packed"])


@pytest.mark.parametrize("model_type", ALL)
def test_training_everywhere(model_type):
    check_family(slowly_fading(model_type), ranks=(2, 3))
    check_family(slowly_fading(model_type), ranks=4, strategies=["hybrid"], cases=["plain", "packed"])


@pytest.mark.parametrize("model_type", ALL)
def test_generation_everywhere(model_type):
    check_generation(slowly_fading(model_type), ranks=3, strategy="ring")
    check_generation(slowly_fading(model_type), ranks=2, strategy="ulysses", new_tokens=3)


@pytest.mark.parametrize("model_type", ["mamba", "mamba2", "olmo_hybrid"])
def test_a_state_is_carried_from_piece_to_piece(model_type, monkeypatch):
    monkeypatch.setattr(mamba, "_PIECE", 5)
    monkeypatch.setattr(mamba2, "_PIECE_ON_CPU", 5)
    monkeypatch.setattr(delta_rule._Rule, "_piece_length", lambda rule, q: 5)
    stock = slowly_fading(model_type)
    model = spcore.parallelize(copy.deepcopy(stock), keep_logits=True)
    assert_same_step(run_step(model, text(23)), run_step(stock, text(23)))


@pytest.mark.parametrize("heads", [1, 3])
def test_more_ranks_than_heads_share_the_scan(heads, monkeypatch):
    """By default, one head's tokens are divided, and three heads are. Either way a rank scans a third."""
    stock = slowly_fading("mamba2", num_heads=heads, head_dim=96 // heads, n_groups=1, num_hidden_layers=1)
    modeling = sys.modules[type(stock).__module__]
    stock_step = run_step(stock, text(480))
    scan = modeling.mamba2_chunk_scan
    shapes = []

    def counted(hidden_states, *args, **kwargs):
        shapes.append(hidden_states.shape[1:3])
        return scan(hidden_states, *args, **kwargs)

    def on_rank():
        model = spcore.parallelize(stock, keep_logits=True)
        monkeypatch.setattr(modeling, "mamba2_chunk_scan", counted)
        assert_same_step(run_step(model, text(480)), stock_step)
        return sum(tokens * scanned_heads for tokens, scanned_heads in shapes)

    assert max(run_ranks(on_rank, 3)) <= 1.1 * 480 * heads / 3


def test_a_decoding_step_ignores_the_limit_on_time_steps_as_stock_does():
    check_generation(slowly_fading("mamba2", time_step_limit=(0.3, 0.6)), ranks=2, new_tokens=3, strategy="ring")


def test_a_rank_without_tokens():
    stock = slowly_fading("nemotron_h")
    expected = run_step(stock, text(2))

    def on_rank():
        for strategy in ("ring", "ulysses"):
            model = spcore.parallelize(copy.deepcopy(stock), strategy=strategy, keep_logits=True)
            assert_same_step(run_step(model, text(2)), expected)

    run_ranks(on_rank, 3)
