"""The divergence between a student and its teacher, each rank computing that of its own share of the tokens.

`DistillationTrainer` computes it in chunks from the last hidden states, but would do so for all tokens on every rank.
`GKDTrainer` would build both models' whole logits, so it is given the other's loss.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from accelerate.utils import is_peft_model
from torch import Tensor, nn

import spcore
from spcore_train.compat import require
from spcore_train.counting import View
from spcore_train.groups import Groups
from spcore_train.models import SplitModels

logger = logging.getLogger(__name__)

_DIVERGENCE = "_chunked_divergence_loss"
_IGNORED = -100


def split_divergence(trainer: Any, groups: Groups) -> None:
    from trl.trainer import distillation_trainer

    require(distillation_trainer, _DIVERGENCE, "trl", "splitting the distillation loss")
    trainer._compute_loss = _on_shares(groups)(trainer._compute_loss)


@contextmanager
def _on_shares(groups: Groups) -> Iterator[None]:
    from trl.trainer import distillation_trainer

    stock = getattr(distillation_trainer, _DIVERGENCE)
    setattr(distillation_trainer, _DIVERGENCE, partial(_divergence_of_share, stock, groups))
    try:
        yield
    finally:
        setattr(distillation_trainer, _DIVERGENCE, stock)


def _divergence_of_share(
    stock: Callable[..., tuple[Tensor, Tensor, Tensor]],
    groups: Groups,
    student: Tensor,
    teacher: Tensor,
    student_head: Tensor,
    teacher_head: Tensor,
    mask: Tensor,
    *args: Any,
    num_items_in_batch: Tensor | int,
    **kwargs: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    """TRL's loss, sum of entropies and count of tokens. The hidden states are `[batch, length, hidden]`."""
    is_scored = mask.flatten() != 0
    tokens = is_scored.nonzero()[:, 0]
    if len(tokens) == 0:  # the weights still take a gradient of zero, and FSDP2 still gathers them
        tokens = tokens.new_zeros(1)
    layout = spcore.Layout.contiguous(spcore.Group(groups.sequence), len(tokens))
    mine = layout.split(tokens)
    has_dummy = layout.counts[layout.rank] == 0

    student, teacher = student.flatten(0, 1)[mine], teacher.flatten(0, 1)[mine]
    mask = torch.zeros_like(is_scored[mine]) if has_dummy else is_scored[mine]
    loss, entropy, _ = stock(
        student[None],
        teacher[None],
        student_head,
        teacher_head,
        mask[None],
        *args,
        num_items_in_batch=num_items_in_batch,
        **kwargs,
    )
    return layout.sum(loss), layout.sum(entropy.detach()), is_scored.sum()


def replace_gkd_loss(trainer: Any, groups: Groups, models: SplitModels) -> None:
    from trl.experimental.gkd import GKDTrainer
    from trl.models import utils
    from trl.trainer import distillation_trainer

    for owner, name in (
        (distillation_trainer, _DIVERGENCE),
        (distillation_trainer.DistillationTrainer, "_compute_loss"),
        (distillation_trainer.DistillationTrainer, "_get_last_hidden_state"),
        (utils, "_ForwardRedirection"),
    ):
        require(owner, name, "trl", "splitting the distillation loss")
    is_stock = all(
        getattr(type(trainer), name) is getattr(GKDTrainer, name) for name in ("compute_loss", "generalized_jsd_loss")
    )
    unwrapped = (trainer.accelerator.unwrap_model(each) for each in (trainer.model, trainer.teacher_model))
    if is_stock and all(map(_has_plain_head, unwrapped)):
        trainer.compute_loss = partial(_gkd_loss, trainer, groups, models, trainer.compute_loss)
    else:
        logger.warning(
            "GKD builds the whole logits on every rank, since its loss has been overridden, or a model has code of its "
            "own, layers or an adapter in its head, or a soft prompt. Without these, the loss is chunked and split."
        )


def _has_plain_head(model: Any) -> bool:
    """Whether the logits follow from the backbone's hidden states and the head's weights alone."""
    adapters = getattr(model, "peft_config", {}).values()
    has_soft_prompt = any(config.is_prompt_learning for config in adapters)
    if is_peft_model(model):
        model = model.get_base_model()
    head = model.get_output_embeddings()
    # FSDP2 gives a model another class, so ask where its `forward` was defined.
    is_transformers_own = type(model).forward.__module__.startswith("transformers.")
    if has_soft_prompt or not is_transformers_own or not isinstance(head, nn.Linear):
        return False
    accounted_for = {*model.base_model.parameters(), *head.parameters()}
    return accounted_for.issuperset(model.parameters())


def _gkd_loss(
    trainer: Any,
    groups: Groups,
    models: SplitModels,
    stock: Callable[..., Any],
    model: nn.Module,
    inputs: dict[str, Tensor],
    return_outputs: bool = False,
    num_items_in_batch: Tensor | int | None = None,
) -> Any:
    """`GKDTrainer.compute_loss`, by way of `DistillationTrainer`'s. Only the first token counts as a prompt there."""
    from trl import DistillationTrainer
    from trl.models.utils import _ForwardRedirection

    wants_logits = return_outputs and not trainer._is_evaluating_loss_alone
    # A teacher that spcore does not know may scale its logits in a way that TRL does not know either.
    if wants_logits or models.runs_whole(trainer.teacher_model):
        return stock(model, inputs, return_outputs, num_items_in_batch)

    tokens, attended = inputs["input_ids"], inputs["attention_mask"]
    batch = {
        "prompt_ids": tokens[:, :1],
        "prompt_mask": attended[:, :1],
        "completion_ids": tokens[:, 1:],
        "completion_mask": inputs["labels"][:, 1:] != _IGNORED,
    }

    def last_hidden_state(unwrapped: nn.Module, input_ids: Tensor, scored: Tensor, length: int) -> Tensor:
        """TRL takes one mask for what is scored and what is attended to. In GKD they are independent."""
        return DistillationTrainer._get_last_hidden_state(trainer, unwrapped, input_ids, attended, length)

    redirect = _ForwardRedirection()  # calls a function inside a wrapper's `forward`, for its hooks
    distiller = View(
        trainer,
        teacher_models={None: trainer.teacher_model},
        temperature=1.0,  # GKD's is for sampling alone
        _multi_teacher=False,
        _forward_redirection=redirect,
        _get_last_hidden_state=last_hidden_state,
    )
    student = trainer.accelerator.unwrap_model(model)
    with _on_shares(groups):
        compute = partial(DistillationTrainer._compute_loss, distiller, student, batch, num_items_in_batch)
        loss = redirect(model, student, lambda *_: compute()[0], tokens)
    return (loss, {}) if return_outputs else loss
