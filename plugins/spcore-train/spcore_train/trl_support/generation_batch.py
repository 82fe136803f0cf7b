"""The size of the batch that GRPO and RLOO generate at once, for groups in place of ranks.

Their configs take either `generation_batch_size` or `steps_per_generation`, and work out the other from the number of
processes. That happens before the mixin knows the size of a group, and leaves no sign of which one was given. So
importing this module makes `TrainingArguments` note it.
"""

from __future__ import annotations

import functools
import logging
from typing import Any

from transformers import TrainingArguments

from spcore import SpcoreError
from spcore_train.groups import Groups

logger = logging.getLogger(__name__)

_NOTE = "_generation_batch_size_was_given"
_stock_post_init = TrainingArguments.__post_init__


@functools.wraps(_stock_post_init)
def _noting_post_init(args: Any) -> None:
    if hasattr(args, "generation_batch_size"):  # TRL's configs call this first
        setattr(args, _NOTE, args.generation_batch_size is not None)
    _stock_post_init(args)


TrainingArguments.__post_init__ = _noting_post_init


def count_groups(args: Any, groups: Groups) -> None:
    """Make the config what it would be on one rank a group. One that is so already stays as it is."""
    if getattr(args, "steps_per_generation", None) is None:
        return
    step_size = args.per_device_train_batch_size * groups.count
    if args.generation_batch_size != step_size * args.steps_per_generation * groups.size:
        return

    was_given = getattr(args, _NOTE, None)
    if was_given is None:
        doubt = (
            f"The {type(args).__name__} was made before spcore_train was imported, so it is not known whether it was "
            "given generation_batch_size or steps_per_generation. Import spcore_train first."
        )
        if args.steps_per_generation != args.gradient_accumulation_steps:
            raise SpcoreError(doubt)
        logger.warning("%s It has the defaults' values, and is taken to have been given neither.", doubt)
    batch_size = args.generation_batch_size if was_given else step_size * args.steps_per_generation
    _refuse_broken_sets("generation_batch_size", batch_size, args.num_generations, groups)
    if args.do_eval and args.eval_strategy != "no":
        evaluated = args.per_device_eval_batch_size * groups.count
        generations = getattr(args, "num_generations_eval", None) or args.num_generations
        _refuse_broken_sets("The evaluation's batch size", evaluated, generations, groups)
    args.generation_batch_size = batch_size
    args.steps_per_generation = batch_size // step_size


def _refuse_broken_sets(name: str, batch_size: int, generations: int, groups: Groups) -> None:
    if batch_size % generations:
        raise SpcoreError(
            f"{name} is {batch_size} over {groups.count} groups of {groups.size} ranks, which is not a multiple of a "
            f"prompt's {generations} generations. A batch size per device counts once for each group: raise it."
        )
