"""The user's code in a rollout: reward functions, tools, environments and `rollout_func`.

Such code is costly, has side effects, and need not give the same answer twice. So a group runs it once.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from spcore import SpcoreError
from spcore_train.compat import require
from spcore_train.groups import Groups
from spcore_train.once import Once


def refuse_other_engines(args: Any) -> None:
    if getattr(args, "use_vllm", False) and args.vllm_mode != "server":
        raise SpcoreError(
            "Colocated vLLM would start an engine on every rank, though a group generates once. "
            'Start a vLLM server and set vllm_mode="server", or set use_vllm=False.'
        )
    if getattr(args, "use_transformers_continuous_batching", False):
        raise SpcoreError(
            "Continuous batching keeps a paged cache, which cannot be split. "
            "Set use_transformers_continuous_batching=False, or use a vLLM server."
        )


def reward_once(trainer: Any, once: Once) -> None:
    """A reward model is split, and runs on all ranks."""
    functions = trainer.reward_funcs  # the user's own list, which another trainer may get
    trainer.reward_funcs = [each if isinstance(each, nn.Module) else once(each, list) for each in functions]


def ask_teacher_once(client: Any, once: Once) -> None:
    client.get_sequence_logprobs = once(require(client, "get_sequence_logprobs", "trl", "a teacher's server"))


def share_rollouts(trainer: Any, once: Once, groups: Groups) -> None:
    """With a server, the first rank does it alone. Without, it generates with the split model, which takes all."""
    rollout = trainer.rollout_func
    if trainer.use_vllm:
        trainer.rollout_func = once(rollout)
    else:
        trainer.rollout_func = lambda *args, **kwargs: groups.first_ranks(rollout(*args, **kwargs))


def use_tools_once(trainer: Any, once: Once) -> None:
    """Every rank has environments, but only the first rank's are reset and stepped."""
    trainer._tool_call_loop = partial(_call_tools, trainer, once, trainer._tool_call_loop)
    if trainer.environment_factories is None:
        return
    for pool in require(trainer, "_environment_pool", "trl", "environments").values():
        for environment in pool:
            environment.reset = once(environment.reset)
    trainer.environment_factories = {
        name: partial(_make_environment, factory, once) for name, factory in trainer.environment_factories.items()
    }


def _make_environment(factory: Callable[[], Any], once: Once) -> Any:
    environment = factory()
    environment.reset = once(environment.reset)
    return environment


def _call_tools(trainer: Any, once: Once, loop: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """TRL lists each sample's tools anew for each batch."""
    for name in ("_sync_tool_dicts", "_async_tool_dicts"):
        for tools in require(trainer, name, "trl", "tools"):
            tools.update({key: once(tool, _as_message) for key, tool in tools.items()})
    return loop(*args, **kwargs)


def _as_message(result: object) -> object:
    """What TRL shows to the model: a list of content blocks, or else text."""
    return result if isinstance(result, list) else str(result)
