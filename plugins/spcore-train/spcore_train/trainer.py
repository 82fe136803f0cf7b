"""The mixin that makes a `Trainer` sequence parallel.

Every rank of a group holds the group's whole loss, and the mean of their gradients is the true one. So a group looks
like one process to the Trainer, and only what counts or shards by process has to change.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import nn

import spcore
from spcore import SpcoreError, UnsupportedModelError
from spcore_train import calls, request
from spcore_train.by_group import refuse_other_parallelism, with_mixin
from spcore_train.checkpoints import GroupCheckpoints
from spcore_train.compat import BeforeModelUse, WithoutTensorAxis, find_fused_head
from spcore_train.counting import by_group, by_rank
from spcore_train.liger import replaced_by_liger
from spcore_train.model_parallel import axis_size, check_tensor_axis
from spcore_train.models import SplitModels
from spcore_train.trainer_data import EvaluationBatches, TrainersAccelerator
from spcore_train.trl_support import trainers as trl
from spcore_train.trl_support.fused_head import split_fused_head


class SequenceParallelMixin(BeforeModelUse, WithoutTensorAxis, GroupCheckpoints):
    """A mixin that makes a `Trainer`, or one of TRL's trainers, sequence parallel.

    List it before the trainer: `class MyTrainer(SequenceParallelMixin, Trainer)`.

    Args:
        *args: The trainer's own.
        sequence_parallel_size: How many neighbouring ranks share each batch. A batch size "per device" is then per
            group. If the model has tensor parallelism, a group has its `tp_size` times as many ranks.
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
        tensor_size = axis_size(args[0] if args else kwargs.get("model"), "tp_size")
        wanted = request.resolve(sequence_parallel_size, sequence_parallel_options, tensor_size)
        self._sequence_groups = wanted.groups
        self.sequence_parallel_size = self._sequence_groups.sequence_size
        self._split_models = SplitModels(wanted)
        self._is_evaluating_loss_alone = False
        trl.before_construction(self, [*args, *kwargs.values()], self._sequence_groups)
        with self._step_of_group():  # TRL's constructors seed each process, and size their buffers
            super().__init__(*args, **kwargs)
        self._check_trainer()
        trl.after_construction(self, self._sequence_groups, self._split_models)
        self._parallelize()

    def create_accelerator_and_postprocess(self) -> None:
        check_tensor_axis(self.model, self._sequence_groups)
        # Before accelerate acts on the arguments' config, and again after, since it also reads the environment.
        refuse_other_parallelism(getattr(self.args, "parallelism_config", None))
        with by_rank():
            super().create_accelerator_and_postprocess()
        refuse_other_parallelism(getattr(self.accelerator, "parallelism_config", None))
        if self.args.n_gpu > 1:
            raise SpcoreError("One process sees several GPUs. Launch with torchrun, one process for each.")
        sampling = getattr(self.args, "train_sampling_strategy", None)
        if sampling == "batch_rebalance" and self._sequence_groups.size != 1:
            raise SpcoreError('"batch_rebalance" shards by rank, not by group. Use another train_sampling_strategy.')
        if self.sequence_parallel_size == 1 and not dist.is_initialized():
            return
        self.accelerator.__class__ = with_mixin(type(self.accelerator), TrainersAccelerator)
        self.accelerator._use_groups(self._sequence_groups)
        self.accelerator.pads_streams = trl.generates(self)
        trl.adapt_arguments(self.args, self._sequence_groups)  # the constructor may have made them itself
        # The trainer has bound the method that was just replaced, perhaps with options.
        gather_options = getattr(self.gather_function, "keywords", {})
        self.gather_function = partial(self.accelerator.gather_for_metrics, **gather_options)

    def _parallelize(self) -> None:
        for role, model in (("model", self.model), ("reference model", getattr(self, "ref_model", None))):
            if model is not None and (model not in self._split_models or replaced_by_liger(model)):
                self._parallelize_model(model, role)
        for role, model in trl.frozen_models(self):
            if model not in self._split_models:
                try:
                    self._parallelize_model(model, role)
                except UnsupportedModelError as error:  # whole, it gives the same results
                    self._split_models.leave_whole(model, role, error)
        trl.adapt_callbacks(self, self._sequence_groups)

    def _parallelize_model(self, model: nn.Module, role: str) -> None:
        fused_head = find_fused_head(model)
        keep_logits = self._reads_logits(has_fused_head=fused_head is not None)
        with calls.step():  # an earlier trainer may have left its hooks
            self._split_models.split(
                model,
                role,
                under_fsdp=self.is_fsdp_enabled,
                keep_logits=keep_logits,
                share_prefixes=trl.repeats_prompts(self),
            )
        if fused_head is not None:
            split_fused_head(*fused_head)
        if request.launched is not None:
            calls.run_whole_outside_steps(model)

    @contextmanager
    def _step_of_group(self) -> Iterator[None]:
        with by_group(self._sequence_groups), calls.step(), self._split_models.keeping_logits():
            yield

    def _reads_logits(self, has_fused_head: bool) -> bool:
        """Whether `compute_loss` may pass labels and still read the logits. Trainer's own never does."""
        owners = [cls for cls in type(self).__mro__ if "compute_loss" in vars(cls)]
        known = ("transformers.", "trl.") if has_fused_head else ("transformers.",)
        return not all(cls.__module__.startswith(known) for cls in owners)

    def get_train_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        with by_group(self._sequence_groups):
            return super().get_train_dataloader(*args, **kwargs)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        self._sequence_groups.refuse_sampler_by_rank(self.callback_handler.train_dataloader)
        self._sequence_groups.share_generators()  # a callback may have drawn on the main process alone
        shared = map(self._sequence_groups.first_ranks_batch, epoch_iterator)  # collators and datasets may be random
        with self._step_of_group():  # GKD generates here
            return super().get_batch_samples(shared, *args, **kwargs)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._step_of_group():
            return super().training_step(*args, **kwargs)

    def prediction_step(
        self, model: nn.Module, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        self._is_evaluating_loss_alone = prediction_loss_only
        try:
            with self._step_of_group(), nullcontext() if prediction_loss_only else spcore.keep_logits(self.model):
                return super().prediction_step(model, inputs, prediction_loss_only, *args, **kwargs)
        finally:
            self._is_evaluating_loss_alone = False

    @contextmanager
    def compute_loss_context_manager(self) -> Iterator[None]:
        with self._step_of_group(), super().compute_loss_context_manager():
            yield

    def get_eval_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        with self._evaluating(), by_group(self._sequence_groups):
            return super().get_eval_dataloader(*args, **kwargs)

    def get_test_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        with self._evaluating(), by_group(self._sequence_groups):
            return super().get_test_dataloader(*args, **kwargs)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        self._sequence_groups.refuse_sampler_by_rank(dataloader)
        if isinstance(self.accelerator, TrainersAccelerator):
            dataloader = EvaluationBatches(dataloader, self.accelerator)
        self._sequence_groups.share_generators()
        with self._evaluating():
            return super().evaluation_loop(dataloader, *args, **kwargs)

    def get_total_train_batch_size(self, args: Any) -> int:
        with by_rank():
            return super().get_total_train_batch_size(args) // self._sequence_groups.size

    def get_tp_size(self) -> int:
        """Trainer divides its count of processes by this. A group has taken the tensor axis in already."""
        return super().get_tp_size() // self._sequence_groups.tensor_size

    def floating_point_ops(self, inputs: Any) -> int:
        return (
            super().floating_point_ops(inputs) if self._sequence_groups.is_first else 0
        )  # they are summed over all ranks

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        before = getattr(self.accelerator, "evaluating", False)
        self.accelerator.evaluating = True
        try:
            yield
        finally:
            self.accelerator.evaluating = before
