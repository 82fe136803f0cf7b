"""The mixin that makes a `Trainer` sequence parallel.

Every rank of a group holds the group's whole loss, and the mean of their gradients is the true one. So a group looks
like one process to the Trainer, and only what counts or shards by process has to change.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

import spcore
from spcore import SpcoreError
from spcore_train.accelerator import ByGroup, EvaluationBatches
from spcore_train.compat import BeforeModelUse, find_fused_head
from spcore_train.data import from_first_rank, make_mesh
from spcore_train.fused_head import split_fused_head


class SequenceParallelMixin(BeforeModelUse):
    """A mixin that makes a `Trainer`, or one of TRL's trainers, sequence parallel.

    List it before the trainer: `class MyTrainer(SequenceParallelMixin, Trainer)`.

    Args:
        *args: The trainer's own.
        sequence_parallel_size: How many neighbouring ranks share each batch. A batch size "per device" is then per
            group.
        sequence_parallel_options: Further arguments for `spcore.parallelize`.
        **kwargs: The trainer's own.
    """

    gather_function: Callable[..., Any]

    def __init__(
        self,
        *args: Any,
        sequence_parallel_size: int = 1,
        sequence_parallel_options: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        self.sequence_parallel_size = sequence_parallel_size
        self._parallel_options = dict(sequence_parallel_options or {})
        self._parallel_models: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._mesh: DeviceMesh | None = None
        self._by_group: ByGroup | None = None
        super().__init__(*args, **kwargs)
        self._check_trainer()
        self._parallelize()

    def create_accelerator_and_postprocess(self) -> None:
        # Before accelerate acts on the arguments' config, and again after, since it also reads the environment.
        _refuse_other_parallelism(getattr(self.args, "parallelism_config", None))
        super().create_accelerator_and_postprocess()
        _refuse_other_parallelism(getattr(self.accelerator, "parallelism_config", None))
        if self.args.n_gpu > 1:
            raise SpcoreError("One process sees several GPUs. Launch with torchrun, one process for each.")
        sampling = getattr(self.args, "train_sampling_strategy", None)
        if sampling == "batch_rebalance" and self.sequence_parallel_size != 1:
            raise SpcoreError('"batch_rebalance" shards by rank, not by group. Use another train_sampling_strategy.')
        if self.sequence_parallel_size == 1 and not dist.is_initialized():
            return
        self._mesh = make_mesh(self.sequence_parallel_size, self.args.device.type)
        self._by_group = ByGroup(self.accelerator, self._mesh)
        self._by_group.install()
        # The trainer has bound the method that was just replaced, perhaps with options.
        gather_options = getattr(self.gather_function, "keywords", {})
        self.gather_function = partial(self.accelerator.gather_for_metrics, **gather_options)

    def _parallelize(self) -> None:
        for model in (self.model, getattr(self, "ref_model", None)):
            # A model that was done may since have been wrapped, so look inside.
            if model is not None and not any(module in self._parallel_models for module in model.modules()):
                self._parallelize_model(model)

    def _parallelize_model(self, model: nn.Module) -> None:
        fused_head = find_fused_head(model)
        group = None if self._mesh is None else self._mesh["sequence"]
        options: dict[str, Any] = {"keep_logits": self._reads_logits(has_fused_head=fused_head is not None)}
        if self.is_fsdp_enabled and self._parallel_options.get("check_inputs", True):
            options["check_weights"] = "deferred"  # FSDP may load them on one rank alone, and hand them out later
        options.update(self._parallel_options)

        if group is not None and not self.is_fsdp_enabled:
            _share_new_weights(model, group)
        spcore.restore(model)  # an earlier trainer may have had it
        spcore.parallelize(model, group, **options)
        self._parallel_models.add(model)
        if fused_head is not None:
            split_fused_head(*fused_head)

    def _reads_logits(self, has_fused_head: bool) -> bool:
        """Whether `compute_loss` may pass labels and still read the logits. Trainer's own never does."""
        owners = [cls for cls in type(self).__mro__ if "compute_loss" in vars(cls)]
        known = ("transformers.", "trl.") if has_fused_head else ("transformers.",)
        return not all(cls.__module__.startswith(known) for cls in owners)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        if self._mesh is not None:  # collators and datasets may be random
            epoch_iterator = map(partial(from_first_rank, sequence=self._mesh["sequence"]), epoch_iterator)
        return super().get_batch_samples(epoch_iterator, *args, **kwargs)

    def get_eval_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        with self._evaluating():
            return super().get_eval_dataloader(*args, **kwargs)

    def get_test_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        with self._evaluating():
            return super().get_test_dataloader(*args, **kwargs)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        batches = dataloader if self._mesh is None else EvaluationBatches(dataloader, self._mesh)
        with self._evaluating():
            return super().evaluation_loop(batches, *args, **kwargs)

    def prediction_step(
        self, model: nn.Module, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        with nullcontext() if prediction_loss_only else spcore.keep_logits(self.model):
            return super().prediction_step(model, inputs, prediction_loss_only, *args, **kwargs)

    @contextmanager
    def compute_loss_context_manager(self) -> Iterator[None]:
        """While the loss is computed, the trainer's accelerator counts groups in place of processes."""
        accelerator = self.accelerator
        self.accelerator: Any = self._by_group or accelerator
        try:
            with super().compute_loss_context_manager():
                yield
        finally:
            self.accelerator = accelerator

    def get_total_train_batch_size(self, args: Any) -> int:
        return super().get_total_train_batch_size(args) // self.sequence_parallel_size

    def floating_point_ops(self, inputs: Any) -> int:
        is_first = self._mesh is None or self._mesh["sequence"].get_local_rank() == 0
        return super().floating_point_ops(inputs) if is_first else 0  # they are summed over all ranks

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        if self._by_group is None:
            yield
            return
        before = self._by_group.evaluating
        self._by_group.evaluating = True
        try:
            yield
        finally:
            self._by_group.evaluating = before


def _refuse_other_parallelism(config: object) -> None:
    for name in ("cp_size", "sp_size", "tp_size"):
        size = getattr(config, name, None)
        if size is not None and size > 1:
            raise SpcoreError(
                f"accelerate's {name} is {size}, and cannot be combined with SequenceParallelMixin. "
                "Set it to 1, and use sequence_parallel_size alone."
            )


@torch.no_grad()
def _share_new_weights(model: nn.Module, sequence: DeviceMesh) -> None:
    """New heads and adapters are drawn before the Trainer sets its seed. DDP, too, would take the first rank's."""
    for parameter in model.parameters():
        is_whole = type(parameter) is nn.Parameter and parameter.numel() > 0 and not parameter.is_meta
        if parameter.requires_grad and is_whole:
            shared = parameter.to(sequence.device_type).contiguous()
            dist.broadcast(shared, group=sequence.get_group(), group_src=0)
            parameter.copy_(shared)
