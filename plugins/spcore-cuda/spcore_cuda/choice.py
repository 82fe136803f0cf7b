"""Which ops serve a config: those that torch offers on the device, and that pass a trial there."""

from __future__ import annotations

import torch

from spcore import AttentionConfig, Kernel, Tile
from spcore.testing import passes_trial
from spcore_cuda.cudnn import CudnnKernel, WithCudnn
from spcore_cuda.efficient import EfficientKernel
from spcore_cuda.flex import FlexKernel
from spcore_cuda.later_flash import later_versions
from spcore_cuda.ragged import FlashKernel
from spcore_cuda.tensors import padded_size

# Padded with the rows that follow, and at the tensors' end with zeros.
_DENSE_TRIAL = (Tile(0, 200, 0, 200, None, 0), Tile(200, 330, 0, 256), Tile(200, 330, 256, 386, None, 0))
# Every kind of band, with lengths that show the alignment of the diagonal and the layout of the statistics.
_RAGGED_TRIAL = (
    Tile(0, 70, 0, 70, None, 0),
    Tile(70, 103, 20, 120, None, 0),
    Tile(0, 45, 120, 150),
    Tile(50, 53, 150, 160),
    Tile(103, 250, 70, 230, 80, 0),
    Tile(103, 150, 230, 242, 3, None),
    Tile(160, 200, 0, 40, 5, 7),
)
_CACHE_TRIALS = [
    (Tile(0, 1, 0, 600),),
    (Tile(0, 4, 0, 600),),
    (Tile(0, 1, 0, 9), Tile(1, 2, 9, 30), Tile(2, 3, 45, 60)),
]
_TRIALS: dict[type, list[tuple[Tile, ...]]] = {
    CudnnKernel: [_DENSE_TRIAL],
    FlashKernel: [_RAGGED_TRIAL, *_CACHE_TRIALS],
    # Only what the op does itself: where the user allows TF32, the portable kernel's share would fail the trial.
    EfficientKernel: [
        (*_RAGGED_TRIAL[:4], Tile(103, 250, 70, 217, 80, 0), Tile(250, 380, 0, 130, 80, 0)),
        _CACHE_TRIALS[-1],
    ],
    FlexKernel: [_RAGGED_TRIAL],
}


def choose_kernel(config: AttentionConfig, device: torch.device) -> Kernel | None:
    """The answer to `spcore_kernel` for dense attention."""
    is_plain = config.needs <= {"dropout"} and config.dropout < 1
    if config.dtype == torch.float64 or not (is_plain or config.needs <= {"softcap", "bias", "allow"}):
        return None

    def passes(kind: type) -> bool:
        return passes_trial(kind, config, device, *_TRIALS[kind])

    if not is_plain:
        return FlexKernel(may_fall_back=True) if passes(FlexKernel) else None
    offered = offered_ops(config, device)
    if FlashKernel in offered and not config.dropout:
        # These are as fast as cuDNN on any tiles, so they get them all. But they have no dropout.
        for later in later_versions(config.implementation, major_capability(device)):
            if passes_trial(later, config, device, *_TRIALS[FlashKernel]):
                return later()
    for ragged in (FlashKernel, EfficientKernel):
        if ragged in offered and passes(ragged):
            with_cudnn = CudnnKernel in offered and passes(CudnnKernel)
            return WithCudnn(ragged()) if with_cudnn else ragged()
    return None


def major_capability(device: torch.device) -> int:
    return torch.cuda.get_device_capability(device)[0]


def offered_ops(config: AttentionConfig, device: torch.device) -> set[type]:
    """torch knows which GPUs, versions and head sizes each op is broken on, and which ops the user switched off."""
    backends = torch.backends.cuda

    def layer(head_size: int, value_size: int) -> torch.backends.cuda.SDPAParams:
        """A small causal layer in training, for torch to judge."""
        q, k, v = (
            torch.empty(1, 2, 256, padded_size(size), dtype=config.dtype, device=device, requires_grad=True)
            for size in (head_size, head_size, value_size)
        )
        return backends.SDPAParams(q, k, v, None, config.dropout, True, False)

    with torch.cuda.device(device), torch.inference_mode(False), torch.enable_grad():
        as_given = layer(config.head_size, config.value_size)
        larger = max(config.head_size, config.value_size)  # flash gets keys and values padded to one size
        offers = {
            FlashKernel: backends.can_use_flash_attention(layer(larger, larger)),
            EfficientKernel: backends.can_use_efficient_attention(as_given),
            # Its lead over flash comes from Hopper's instructions.
            CudnnKernel: major_capability(device) >= 9 and backends.can_use_cudnn_attention(as_given),
        }
    return {kind for kind, offered in offers.items() if offered}
