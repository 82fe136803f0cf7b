"""The distillation loss on shares of the tokens, against TRL's on all of them, for seeded shapes and masks."""

import random

import torch
import torch.distributed as dist
from spcore_train.groups import Groups
from spcore_train.trl_support.distillation import _on_shares
from trl.trainer import distillation_trainer

from spcore.testing import run_ranks


def check(seed, groups):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    shape = (rng.randint(1, 3), rng.randint(1, 6))
    mask = (torch.rand(shape) < rng.choice([0, 0.2, 0.9])).long()  # often fewer tokens than ranks, or none
    student, head = torch.randn(*shape, 4, requires_grad=True), torch.randn(9, 4, requires_grad=True)
    arguments = (student, torch.randn(*shape, 5), head, torch.randn(9, 5), mask, rng.choice([0, 0.4, 1]))

    def results():
        loss, entropy, count = distillation_trainer._chunked_divergence_loss(*arguments, num_items_in_batch=7)
        return [loss, entropy, count], torch.autograd.grad(loss, (student, head))

    expected = results()
    with _on_shares(groups):
        values, gradients = results()
    for gradient in gradients:  # as DDP would
        dist.all_reduce(gradient)
        gradient /= groups.size
    torch.testing.assert_close((values, gradients), expected, msg=lambda text: f"seed {seed}: {text}")


def test_equal_to_trls():
    def main():
        groups = Groups(3)
        groups.device = torch.device("cpu")
        for seed in range(30):
            check(seed, groups)

    run_ranks(main, 3, timeout=60)
