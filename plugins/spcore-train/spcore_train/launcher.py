"""Runs an unchanged script with its trainers and accelerators sequence parallel."""

from __future__ import annotations

import argparse
import inspect
import json
import os
import runpy
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import accelerate
from transformers import Trainer, TrainingArguments
from transformers.integrations.deepspeed import HfTrainerDeepSpeedConfig

import spcore
from spcore_train import counting, request
from spcore_train.accelerator import Accelerator
from spcore_train.by_group import with_mixin
from spcore_train.groups import Groups
from spcore_train.trainer import SequenceParallelMixin


def main() -> None:
    arguments = _parse_arguments()
    groups = Groups(arguments.sequence_parallel_size)
    reported = []

    def report(sentence: str) -> None:
        reported.append(sentence)
        if groups.index == 0 and groups.is_first:
            print(f"spcore_train: {sentence}", file=sys.stderr, flush=True)

    request.launched = request.Request(groups, arguments.sequence_parallel_options, report)
    counting.count(groups)
    _replace_classes()
    _let_arguments_count_groups()

    try:
        _run(arguments)
    except SystemExit as end:
        if end.code not in (None, 0):
            raise
    if not reported:
        sys.exit(
            "spcore_train: the script has ended, and no model was split. It must make a transformers Trainer, or "
            "prepare a transformers model with an Accelerator. In a loop of your own, call spcore.parallelize."
        )


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="torchrun ... -m spcore_train",
        usage="%(prog)s --sequence-parallel-size N [--sequence-parallel-options JSON] (SCRIPT | -m MODULE) [ARGS ...]",
        description=__doc__,
        allow_abbrev=False,
    )
    parser.add_argument(
        "--sequence-parallel-size", type=int, required=True, metavar="N", help="how many ranks share each batch"
    )
    parser.add_argument(
        "--sequence-parallel-options",
        type=_parse_options,
        default={},
        metavar="JSON",
        help="""further arguments for spcore.parallelize, such as '{"tile_mlp": true}'""",
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as `python -m` does")
    parser.add_argument("command", nargs=argparse.PARSER, help="the script or the module, and its arguments")
    arguments = parser.parse_args()

    world, size = int(os.environ.get("WORLD_SIZE", 1)), arguments.sequence_parallel_size
    if size < 1 or world % size:
        parser.error(f"a size of {size} does not divide the {world} ranks; launch a multiple of it with torchrun")
    if arguments.command[0] == "--":
        del arguments.command[0]
    if not arguments.is_module and not Path(arguments.command[0]).exists():
        parser.error(f"there is no script {arguments.command[0]}; put -m before a module's name")
    return arguments


def _parse_options(text: str) -> dict[str, Any]:
    """Checked now, since a script may run for long before it makes its trainer."""
    try:
        options = json.loads(text)
    except ValueError:
        options = None
    if not isinstance(options, dict):
        raise argparse.ArgumentTypeError(f"{text} is not a JSON object")
    parameters = inspect.signature(spcore.parallelize).parameters.values()
    defaults = {each.name: each.default for each in parameters if each.kind is each.KEYWORD_ONLY}
    for name, value in options.items():
        if name not in defaults:
            raise argparse.ArgumentTypeError(f"there is no option {name}; choose from {', '.join(defaults)}")
        if isinstance(defaults[name], bool) and not isinstance(value, bool):
            raise argparse.ArgumentTypeError(f"{name} takes true or false, without quotes")
    return options


def _run(arguments: argparse.Namespace) -> None:
    target = arguments.command[0]
    sys.argv = arguments.command
    if arguments.is_module:
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = str(Path(target).resolve().parent)  # as for `python SCRIPT`
        runpy.run_path(target, run_name="__main__")


def _replace_classes() -> None:
    """From here on, a trainer or an accelerator of any class is made from one that has spcore's class mixed in."""

    def new_trainer(cls: type, *args: Any, **kwargs: Any) -> Any:
        return object.__new__(with_mixin(cls, SequenceParallelMixin))

    def new_accelerator(cls: type, *args: Any, **kwargs: Any) -> Any:
        is_a_trainers = counting.counted_groups() is None  # the mixin adapts that one itself
        if is_a_trainers:
            return object.__new__(cls)
        return object.__new__(Accelerator if cls is accelerate.Accelerator else with_mixin(cls, Accelerator))

    Trainer.__new__ = staticmethod(new_trainer)
    accelerate.Accelerator.__new__ = staticmethod(new_accelerator)


def _let_arguments_count_groups() -> None:
    """Scripts scale losses and shard data by `args.world_size`. Writing files and DeepSpeed's config go by rank."""
    for name, of_groups in (("world_size", "count"), ("process_index", "index")):
        setattr(TrainingArguments, name, _counting_groups(getattr(TrainingArguments, name), of_groups))
    for name in ("should_save", "should_log"):
        setattr(TrainingArguments, name, property(_by_rank(getattr(TrainingArguments, name).fget)))
    for cls, name in ((Trainer, "is_world_process_zero"), (HfTrainerDeepSpeedConfig, "trainer_config_process")):
        setattr(cls, name, _by_rank(getattr(cls, name)))
    TrainingArguments.main_process_first = _first_by_rank(TrainingArguments.main_process_first)


def _counting_groups(stock: property, of_groups: str) -> property:
    def read(args: TrainingArguments) -> int:
        groups = counting.counted_groups()
        return stock.__get__(args) if groups is None else getattr(groups, of_groups)

    return property(read, doc=stock.__doc__)


def _by_rank(function: Callable[..., Any]) -> Callable[..., Any]:
    return counting.by_group(None)(function)


def _first_by_rank(stock: Callable[..., Any]) -> Callable[..., Any]:
    @contextmanager
    def main_process_first(*args: Any, **kwargs: Any) -> Iterator[None]:
        groups = counting.counted_groups()
        with counting.by_rank(), stock(*args, **kwargs), counting.by_group(groups):
            yield

    return main_process_first
