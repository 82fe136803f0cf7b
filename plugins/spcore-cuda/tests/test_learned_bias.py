import pytest
import torch

from spcore import AttentionConfig, Tile
from spcore.attention.kernels import distant
from spcore.model.discovery.backends import select_kernel
from spcore.testing import check_kernel


@pytest.mark.parametrize("dropout", [0.0, 0.25])
def test_distant_tiles_run_on_the_fused_ops(device, dropout, monkeypatch):
    monkeypatch.setattr(distant, "_SIDE_ON_CPU", 16)
    monkeypatch.setattr(distant, "_SIDE_ON_DEVICE", 16)
    config = AttentionConfig(2, 32, dtype=torch.bfloat16, learned_bias="by_distance", dropout=dropout)
    kernel = select_kernel(config, torch.device(device), "cuda")
    assert kernel.name.endswith(" and portable")
    check_kernel(kernel, config, device=device, tiles=[Tile(0, 120, 0, 120)])
