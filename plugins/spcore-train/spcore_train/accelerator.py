"""The `Accelerator` for a loop of your own."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from accelerate.utils.deepspeed import DummyScheduler
from torch import nn
from torch.utils.data import DataLoader
from transformers import PreTrainedModel

from spcore_train import calls, counting, request
from spcore_train.by_group import ByGroup, refuse_other_parallelism
from spcore_train.compat import map_batches, require
from spcore_train.counting import View, by_group, by_rank
from spcore_train.model_parallel import refuse_in_accelerate_loop
from spcore_train.models import SplitModels


class Accelerator(ByGroup):
    """Takes the place of accelerate's `Accelerator`. A run on G groups equals accelerate's run on G ranks.

    `prepare` parallelizes each module that holds a transformers model. From the constructor on, accelerate takes a
    group for one process: in loaders, schedulers, seeds, gathers, reductions and saved state.

    Args:
        *args: accelerate's own.
        sequence_parallel_size: How many neighbouring ranks share each batch.
        sequence_parallel_options: Further arguments for `spcore.parallelize`.
        **kwargs: accelerate's own.
    """

    def __init__(
        self,
        *args: Any,
        sequence_parallel_size: int = 1,
        sequence_parallel_options: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        wanted = request.resolve(sequence_parallel_size, sequence_parallel_options)
        refuse_other_parallelism(kwargs.get("parallelism_config"))
        super().__init__(*args, **kwargs)
        refuse_other_parallelism(self.parallelism_config)
        self._use_groups(wanted.groups)
        self._split_models = SplitModels(wanted)
        counting.count(wanted.groups)

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        self._sequence_groups.share_generators()  # a script that sets no seed may still draw its batches
        for each in args:
            self._parallelize_model(each)
        with _steps_counted_by_rank(args, self._sequence_groups.size if not self.split_batches else 1):
            return super().prepare(*args, **kwargs)

    def prepare_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        self._parallelize_model(model)
        return super().prepare_model(model, *args, **kwargs)

    def _parallelize_model(self, model: object) -> None:
        """Any other module runs whole, and the mean of its gradients over all ranks is that over the groups."""
        if not isinstance(model, nn.Module) or model in self._split_models:
            return
        if any(isinstance(module, PreTrainedModel) for module in model.modules()):
            refuse_in_accelerate_loop(model)
            self._split_models.split(model, "model", under_fsdp=self.distributed_type == "FSDP")
            if "keep_logits" not in self._split_models.options:
                calls.keep_logits_in_evaluation(model)

    def prepare_data_loader(self, data_loader: DataLoader, *args: Any, **kwargs: Any) -> Any:
        self._sequence_groups.refuse_sampler_by_rank(data_loader)
        require(super(), "_prepare_device_mesh", "accelerate", "sharding batches over sequence groups")
        with by_group(self._sequence_groups):
            prepared = super().prepare_data_loader(data_loader, *args, **kwargs)
        map_batches(prepared, self._sequence_groups.first_ranks_batch)  # collators and datasets may be random
        return prepared

    def _prepare_device_mesh(self) -> None:
        """For loaders alone. Given a mesh, accelerate would shard them by its ranks."""

    def skip_first_batches(self, dataloader: DataLoader, num_batches: int = 0) -> Any:
        rest = super().skip_first_batches(dataloader, num_batches)
        map_batches(rest, self._sequence_groups.first_ranks_batch)
        return rest

    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        # Every rank writes its generators. Those of the first ranks get the names that one rank a group gives them.
        groups = self._sequence_groups
        with self._generators_file(groups.rank_in_group * groups.count + groups.index):
            return super().save_state(*args, **kwargs)

    def load_state(self, *args: Any, **kwargs: Any) -> None:
        with self._generators_file(self._sequence_groups.index):
            super().load_state(*args, **kwargs)
        # The first rank's file also holds the step, and may lie on another node's disk.
        self.step: int = self._sequence_groups.first_ranks(self.step)
        self._sequence_groups.share_generators()

    @contextmanager
    def _generators_file(self, number: int) -> Iterator[None]:
        """Weights are saved by rank, and the generators in the file that is named after the state's index."""
        state = self.state
        self.state: Any = View(state, process_index=number)
        try:
            with by_rank():
                yield
        finally:
            self.state = state


@contextmanager
def _steps_counted_by_rank(prepared: tuple[Any, ...], size: int) -> Iterator[None]:
    """accelerate divides the length of DeepSpeed's own schedule by the number of ranks, which is `size` too many."""
    schedulers = [each for each in prepared if isinstance(each, DummyScheduler) and each.total_num_steps]
    # One that names a function is handed to it, and not to DeepSpeed's config.
    schedulers = [each for each in schedulers if each.lr_scheduler_callable is None]
    for scheduler in schedulers:
        scheduler.total_num_steps *= size
    try:
        yield
    finally:
        for scheduler in schedulers:
            scheduler.total_num_steps //= size
