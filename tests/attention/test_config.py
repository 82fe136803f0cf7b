import dataclasses
import math

import pytest
import torch

from spcore import AttentionConfig, SpcoreError


def test_defaults_are_filled_in():
    config = AttentionConfig(4, 16, dtype=torch.bfloat16)
    spelt_out = AttentionConfig(
        4, 16, kv_heads=4, value_size=16, scale=0.25, rotary_size=16, dtype=torch.bfloat16, output_dtype=torch.bfloat16
    )
    assert config == spelt_out
    assert hash(config) == hash(spelt_out)


def test_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        AttentionConfig(4, 16).heads = 2


@pytest.mark.parametrize(
    ("settings", "needs"),
    [
        ({"masking": "local", "window": 3, "positions": "rotate_half", "sinks": True, "value_size": 8}, set()),
        ({"softcap": 30}, {"softcap"}),
        ({"positions": "alibi"}, {"bias"}),
        ({"masking": "symmetric"}, {"allow"}),
        ({"masking": "asymmetric", "bias": True}, {"allow", "bias"}),
        ({"top_k": 8}, {"sparse"}),
    ],
)
def test_needs(settings, needs):
    assert AttentionConfig(4, 16, **settings).needs == needs


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"heads": 0}, "heads must be a positive integer"),
        ({"head_size": 16.0}, "head_size must be a positive integer"),
        ({"kv_heads": 3}, "multiple of kv_heads"),
        ({"value_size": -1}, "value_size must be"),
        ({"max_sequences": 0}, "max_sequences must be"),
        ({"scale": math.nan}, "scale must be"),
        ({"softcap": 0.0}, "softcap must be"),
        ({"softcap": True}, "softcap must be"),
        ({"rotary_theta": None}, "rotary_theta must be"),
        ({"dtype": torch.int32}, "dtype must be one of"),
        ({"output_dtype": "float32"}, "output_dtype must be one of"),
        ({"masking": "sliding"}, "masking must be one of"),
        ({"positions": "rope"}, "positions must be one of"),
        ({"masking": "local"}, "give a window"),
        ({"window": 4}, "give a window"),
        ({"positions": "rotate_half", "rotary_size": 5}, "must be even"),
        ({"positions": "rotate_every_other", "rotary_size": 18}, "at most head_size"),
        ({"positions": "alibi", "trained_frequencies": True}, "need a rotary kind"),
        ({"rotary_size": 8}, "need a rotary kind"),
        ({"sinks": torch.zeros(4)}, "sinks must be True or False"),
    ],
)
def test_invalid(settings, message):
    with pytest.raises(SpcoreError, match=message):
        AttentionConfig(**{"heads": 4, "head_size": 16, **settings})
