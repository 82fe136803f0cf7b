"""A step with dropout on. Its draws differ from the stock model's, so only the ranks can be compared."""

import torch
import torch.distributed as dist

import spcore
from sweep.result import FAULTS
from sweep.steps import training_step


def train_with_dropout(model, batch):
    """On each rank: "trains", or "refused: ...". Unequal or infinite gradients raise."""
    try:
        step = training_step(spcore.parallelize(model), batch, seed=dist.get_rank())
    except FAULTS:
        raise
    except spcore.SpcoreError as error:
        return f"refused: {error}"
    gradients = [
        torch.zeros_like(parameter) if step.gradients[name] is None else step.gradients[name]
        for name, parameter in model.named_parameters()
    ]
    mine = torch.cat([gradient.flatten() for gradient in gradients])
    assert mine.isfinite().all(), "with dropout, some gradients are not finite"
    assert mine.any(), "with dropout, all gradients are zero"
    first = mine.clone()
    dist.broadcast(first, 0)
    assert (mine - first).norm() <= 1e-6 * first.norm(), "with dropout, the ranks have different gradients"
    return "trains"
