"""Layers that rotate a token by its index get the right one on any shard."""

import pytest
import spcore_clip
import torch

from spcore import Example
from spcore.testing import check_family, example_model

_JEPA = {"hidden_size": 36, "num_hidden_layers": 2, "num_attention_heads": 3, "patch_size": 4, "crop_size": 12}
_PREDICTOR = {"pred_hidden_size": 24, "pred_num_attention_heads": 2, "pred_num_hidden_layers": 1}


def test_vjepa2():
    model = example_model("vjepa2", example=Example(config={**_JEPA, **_PREDICTOR}, model_class="AutoModel"))
    batch = {"pixel_values_videos": torch.randn(2, 4, 3, 12, 12)}
    check_family(model, batch, ranks=3, strategies=["ring"], cases=["checkpointed"])


@pytest.mark.slow
@pytest.mark.every_version
def test_sapiens2_with_a_shard_of_prefix_tokens_alone():
    settings = {"num_key_value_attention_heads": 2, "num_register_tokens": 7}
    model = example_model("sapiens2", example=spcore_clip.examples["dinov3_vit"], **settings)
    check_family(model, {"pixel_values": torch.randn(1, 3, 16, 16)}, ranks=3, strategies=["ring"], cases=["plain"])
