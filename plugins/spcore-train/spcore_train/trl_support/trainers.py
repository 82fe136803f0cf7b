"""Which of TRL's trainers are supported, and what is done for each kind."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from torch import nn
from transformers import TrainingArguments

from spcore import SpcoreError
from spcore_train import calls
from spcore_train.compat import find_fused_head, moved, require
from spcore_train.counting import by_group
from spcore_train.groups import Groups
from spcore_train.models import SplitModels
from spcore_train.once import Once
from spcore_train.trl_support import distillation, generation_batch, rollouts

if TYPE_CHECKING:
    from transformers import Trainer

_ONLINE = ("reward_funcs", "ref_model", "use_vllm")
_WITH_TOOLS = ("_tool_call_loop", "environment_factories")

# The trainers that are exact, each with the attributes that spcore-train has to find on it.
SUPPORTED: dict[str, tuple[str, ...]] = {
    "SFTTrainer": (),
    "DPOTrainer": (),
    "KTOTrainer": (),
    "RewardTrainer": (),
    "CPOTrainer": (),
    "ORPOTrainer": (),
    "GRPOTrainer": (*_ONLINE, *_WITH_TOOLS, "rollout_func"),
    "GMPOTrainer": (*_ONLINE, *_WITH_TOOLS, "rollout_func"),
    "RLOOTrainer": _ONLINE,
    "OnlineDPOTrainer": _ONLINE,
    "DistillationTrainer": (*_WITH_TOOLS, "teacher_models", "_compute_loss"),
    "GKDTrainer": ("teacher_model", "generalized_jsd_loss", "_maybe_generate"),
    "GOLDTrainer": ("teacher_model",),
    "IWOPDTrainer": ("teacher_model", "teacher_client"),
    "SDFTTrainer": ("teacher_model", "teacher_client"),
    "SDPOTrainer": ("teacher_model", "teacher_client", "reward_funcs"),
}
# Without a fused head, these would build logits for the whole batch on every rank.
_WITH_FUSED_HEAD = ("GRPOTrainer", "GMPOTrainer", "RLOOTrainer")
# Their batches hold several answers to one prompt.
_WITH_REPEATED_PROMPTS = (
    "DPOTrainer",
    "RewardTrainer",
    "CPOTrainer",
    "ORPOTrainer",
    "GRPOTrainer",
    "GMPOTrainer",
    "RLOOTrainer",
    "OnlineDPOTrainer",
    "SDFTTrainer",
    "SDPOTrainer",
)


def _trl_name(trainer: Trainer) -> str | None:
    """The name of the TRL trainer that this one is, or derives from."""
    for cls in type(trainer).__mro__:
        if cls.__module__.startswith("trl.") and not cls.__name__.startswith("_"):
            return cls.__name__
    return None


def _is_trls(value: object) -> bool:
    return any(cls.__module__.startswith("trl.") for cls in type(value).__mro__)


def before_construction(trainer: Trainer, arguments: Iterable[object], groups: Groups) -> None:
    """Refuse before the constructor loads a model or calls a server."""
    name = _trl_name(trainer)
    if name is None or groups.size == 1:
        return
    if name not in SUPPORTED:
        raise SpcoreError(
            f"TRL's {name} is not known to train exactly when a group of ranks acts as one device. "
            f"Use one of {', '.join(SUPPORTED)}; or run it without sequence parallelism."
        )
    for argument in arguments:
        if isinstance(argument, TrainingArguments):
            groups.connect()
            adapt_arguments(argument, groups)


def adapt_arguments(args: TrainingArguments, groups: Groups) -> None:
    if groups.size > 1 and _is_trls(args):
        rollouts.refuse_other_engines(args)
        generation_batch.count_groups(args, groups)


def generates(trainer: Trainer) -> bool:
    """Whether it is one of TRL's trainers that sample. Only those have attributes listed in `SUPPORTED`."""
    return bool(SUPPORTED.get(_trl_name(trainer) or ""))


def repeats_prompts(trainer: Trainer) -> bool:
    return _trl_name(trainer) in _WITH_REPEATED_PROMPTS


def frozen_models(trainer: Trainer) -> Iterator[tuple[str, nn.Module]]:
    """The teachers and the reward models, each with its role."""
    if not generates(trainer):
        return
    for teacher in (getattr(trainer, "teacher_model", None), *getattr(trainer, "teacher_models", {}).values()):
        if isinstance(teacher, nn.Module):
            yield "teacher", teacher
    for reward in getattr(trainer, "reward_funcs", ()):
        if isinstance(reward, nn.Module):
            yield "reward model", reward


def after_construction(trainer: Any, groups: Groups, models: SplitModels) -> None:
    """Call it before the models are split: spcore's override of `forward` then hides TRL's fused head."""
    name = _trl_name(trainer)
    if name is None or groups.size == 1:
        return
    needs = SUPPORTED[name]
    for attribute in needs:
        require(trainer, attribute, "trl", name)
    if name in _WITH_FUSED_HEAD and find_fused_head(trainer.model) is None:
        raise moved("trl", "add_fused_lm_head", name)

    once = Once(groups, models)
    if "reward_funcs" in needs:
        rollouts.reward_once(trainer, once)
    if "rollout_func" in needs and trainer.rollout_func is not None:
        rollouts.share_rollouts(trainer, once, groups)
    if "_tool_call_loop" in needs:
        rollouts.use_tools_once(trainer, once)
    if "teacher_client" in needs and trainer.teacher_client is not None:
        rollouts.ask_teacher_once(trainer.teacher_client, once)
    if name == "DistillationTrainer":
        distillation.split_divergence(trainer, groups)
    if name == "GKDTrainer":
        distillation.replace_gkd_loss(trainer, groups, models)
        trainer._maybe_generate = functools.partial(_after_resuming, trainer, trainer._maybe_generate)


def _after_resuming(trainer: Any, generate: Callable[[Any], Any], batch: Any) -> Any:
    trainer._load_generators_early()
    return generate(batch)


def adapt_callbacks(trainer: Trainer, groups: Groups) -> None:
    """TRL's callbacks that generate divide prompts among the processes, and gather the completions."""
    for callback in trainer.callback_handler.callbacks:
        if _is_trls(callback):
            for event in ("on_step_end", "on_evaluate"):
                method = functools.partial(getattr(type(callback), event), callback)
                setattr(callback, event, by_group(groups)(calls.step()(method)))
