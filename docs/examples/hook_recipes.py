"""Forward hooks that need more than this rank's tokens. Make each call on every rank of the group.

A router here is a module like Mixtral's `layer.mlp.gate`: for `n` tokens it returns the logits `[n, experts]`, and the
weights and numbers `[n, k]` of the chosen experts.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import spcore


def distillation_loss(student: nn.Module, module: nn.Module, batch: dict[str, Tensor], target: Tensor) -> Tensor:
    """The model's loss, plus the distance of a module's output from a teacher's features `[batch, length, width]`."""
    features = []

    def record(module: nn.Module, args: tuple, output: Tensor) -> None:
        features.append(spcore.current_shard().gather(output))

    with module.register_forward_hook(record):
        loss = student(**batch).loss
    return loss + F.mse_loss(features[0], target)


@contextmanager
def replaying(router: nn.Module, choices: Tensor) -> Iterator[None]:
    """Send each token to its experts in `choices [batch, length, k]`. With checkpoints, call `backward` inside too."""

    def replay(module: nn.Module, args: tuple, output: tuple) -> tuple:
        logits, mine = output[0], spcore.current_shard().split(choices)[0]
        return logits, logits.float().gather(-1, mine).softmax(-1), mine

    with router.register_forward_hook(replay):
        yield


@contextmanager
def counting(router: nn.Module, experts: int) -> Iterator[Tensor]:
    """Yields how many of the batch's tokens each expert gets. Call `backward` outside, or a checkpoint counts twice."""
    counts = torch.zeros(experts, dtype=torch.long)

    def count(module: nn.Module, args: tuple, output: tuple) -> None:
        layout = spcore.current_shard().layout
        mine = output[2][: layout.counts[layout.rank]]  # a rank without tokens holds one dummy row
        counts.add_(layout.sum(mine.flatten().bincount(minlength=experts)).cpu())

    with router.register_forward_hook(count):
        yield counts
