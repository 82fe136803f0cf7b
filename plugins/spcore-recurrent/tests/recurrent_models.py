"""Examples whose states fade slowly, so that a state that is lost, or that leaks into the next document, shows."""

import pytest
import torch
import transformers

from spcore.testing import example_model


def slowly_fading(model_type, **config):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {model_type}")
    model = example_model(model_type, **config)
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.data = torch.linspace(-4, -1, weight.numel()).view_as(weight)
        elif name.endswith(("dt_bias", "dt_proj.bias", "dt_proj_bias")):
            weight.data = torch.linspace(-1, 0.5, weight.numel()).view_as(weight)
    return model


def text(*lengths):
    """One row of packed documents."""
    tokens = torch.randint(3, 128, (1, sum(lengths)), generator=torch.Generator().manual_seed(0))
    if len(lengths) == 1:
        return {"input_ids": tokens, "labels": tokens}
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    return {"input_ids": tokens, "position_ids": positions, "labels": tokens.masked_fill(positions == 0, -100)}
