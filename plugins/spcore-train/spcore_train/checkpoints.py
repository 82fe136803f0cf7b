"""A Trainer's checkpoints: weights and optimisers are saved by rank, and random generators by group."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from accelerate.utils import gather_object

from spcore_train.counting import by_group, by_rank, state_by_group
from spcore_train.groups import Groups

if TYPE_CHECKING:
    from transformers import Trainer as _Base
else:
    _Base = object


class GroupCheckpoints(_Base):
    """A checkpoint has the files that a stock run on one rank a group would write."""

    _sequence_groups: Groups
    _generators_to_load: str | None = None  # the checkpoint, from the start of a resumed run until they are loaded
    _has_loaded_early = False

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        with by_rank():
            super().save_model(*args, **kwargs)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        with by_rank():
            super()._save_checkpoint(*args, **kwargs)

    def _load_from_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        with by_rank():
            super()._load_from_checkpoint(*args, **kwargs)

    def _load_best_model(self, *args: Any, **kwargs: Any) -> None:
        with by_rank():
            super()._load_best_model(*args, **kwargs)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        self._generators_to_load = checkpoint
        self._has_loaded_early = False
        with by_rank():
            super()._load_optimizer_and_scheduler(checkpoint)

    def _save_rng_state(self, output_dir: str) -> None:
        if self._sequence_groups.is_first:
            with self._arguments_by_group():
                super()._save_rng_state(output_dir)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        self._generators_to_load = None
        if checkpoint is None or self._has_loaded_early:
            return
        if self._has_generators_by_rank(Path(checkpoint)):
            with by_rank():
                super()._load_rng_state(checkpoint)
        elif self._sequence_groups.is_first:
            with self._arguments_by_group():
                super()._load_rng_state(checkpoint)
        self._sequence_groups.share_generators()

    def _load_generators_early(self) -> None:
        """For a trainer that samples as it reads a step's batches. Trainer would load them only after that."""
        if self._generators_to_load is not None:
            self._load_rng_state(self._generators_to_load)
            self._has_loaded_early = True

    def _has_generators_by_rank(self, checkpoint: Path) -> bool:
        """As spcore-train 0.1.0 saved them. The groups decide together, since each node may see only its own files."""
        groups = self._sequence_groups
        first_rank = groups.index * groups.size
        last_rank = first_rank + groups.size - 1
        numbers = range(max(first_rank, groups.count), last_rank + 1)  # those that no group has
        is_found = any((checkpoint / f"rng_state_{number}.pth").exists() for number in numbers)
        with by_group(groups):
            return any(gather_object([is_found]))

    @contextmanager
    def _arguments_by_group(self) -> Iterator[None]:
        state = self.args.distributed_state
        self.args.distributed_state = state_by_group(state, self._sequence_groups)
        try:
            yield
        finally:
            self.args.distributed_state = state
