"""On a data x sequence mesh, each way of training gives the stock model's results for the global batch."""

import copy
import os
from unittest import mock

import pytest
import simulated
import torch
import torch.distributed as dist
from device_under_test import BACKENDS, DEVICE, IS_SIMULATED, launcher
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import spcore
from spcore.testing import Step, assert_same_step, example_model
from spcore.testing.families import enable_checkpointing

ROWS = torch.randint(3, 128, (8, 29), generator=torch.Generator().manual_seed(0))


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().cpu()


def two_steps(model, parameters, rows):
    """The logits and gradients of the second: FSDP2 prefetches and DDP orders its buckets by what the first did."""
    optimizer = torch.optim.SGD(parameters.values(), lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        output = model(input_ids=rows, labels=rows, use_cache=False)
        output.loss.backward()
        optimizer.step()
    return Step({"logits": whole(output.logits)}, {name: whole(value.grad) for name, value in parameters.items()})


def shard(model, mesh):
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


WRAPPERS = {
    "DDP": lambda model, mesh: DistributedDataParallel(model, bucket_cap_mb=0.02),
    "FSDP2 over the world": lambda model, mesh: shard(model, init_device_mesh(DEVICE, (mesh.size(),))),
    "FSDP2 over data": lambda model, mesh: shard(model, mesh["data"]),
    "FSDP2, replicated over data": shard,
}


def check_wrappers(stock, expected, backend, strategy):
    mesh = init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("data", "sequence"))
    part = mesh["data"].get_local_rank()
    mine = Step({"logits": expected.outputs["logits"].chunk(2)[part]}, expected.gradients)
    for name, wrap in WRAPPERS.items():
        model = copy.deepcopy(stock).to(DEVICE)
        enable_checkpointing(model)
        spcore.parallelize(model, mesh["sequence"], strategy=strategy, backend=backend, keep_logits=True)
        wrapped = wrap(model, mesh)
        try:
            assert_same_step(two_steps(wrapped, dict(model.named_parameters()), ROWS[part : part + 1].to(DEVICE)), mine)
        except Exception as error:
            error.add_note(f"With {name}.")
            raise


@pytest.mark.parametrize(("strategy", "backend"), [("ring", BACKENDS[0]), ("ulysses", BACKENDS[-1])])
def test_ddp_and_fsdp2(strategy, backend):
    stock, reference = example_model("llama"), example_model("llama")
    expected = two_steps(reference, dict(reference.named_parameters()), ROWS[:2])
    launcher(backend)(check_wrappers, 4, stock, expected, backend, strategy)


def train(model, folder, sequence_parallel_size, settings):
    """With a size of 0, the stock Trainer. Gives the logged losses and norms, and the weights."""
    from spcore_train import SequenceParallelMixin
    from transformers import Trainer, TrainingArguments

    class SplitTrainer(SequenceParallelMixin, Trainer):
        pass

    os.environ.setdefault("MASTER_ADDR", "127.0.0.1")  # accelerate asks for it even when the group exists
    if IS_SIMULATED and sequence_parallel_size:
        simulated.introduce_to_accelerate()
    data_ranks = dist.get_world_size() // sequence_parallel_size if sequence_parallel_size else 1
    arguments = TrainingArguments(
        folder,
        per_device_train_batch_size=2 // data_ranks,
        gradient_accumulation_steps=2,
        num_train_epochs=1,
        optim="sgd",  # Adam would hide a wrong scale of the gradients
        learning_rate=0.05,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **settings,
    )
    dataset = [{"input_ids": row, "labels": row} for row in ROWS]
    if sequence_parallel_size:
        trainer = SplitTrainer(model, arguments, train_dataset=dataset, sequence_parallel_size=sequence_parallel_size)
    else:
        trainer = Trainer(model, arguments, train_dataset=dataset)
    trainer.train()
    assert model.device.type == ("cpu" if arguments.use_cpu else DEVICE)
    assert trainer.is_fsdp_enabled == ("fsdp" in settings)
    logged = {key: torch.tensor([log[key] for log in trainer.state.log_history[:-1]]) for key in ("loss", "grad_norm")}
    return Step({**logged, **{name: whole(value) for name, value in model.state_dict().items()}}, {})


@pytest.mark.parametrize("settings", [{}, {"fsdp": True, "fsdp_config": {"version": 2}}], ids=["DDP", "FSDP2"])
def test_trainer(settings, tmp_path):
    pytest.importorskip("accelerate")
    with mock.patch.dict(os.environ):  # accelerate leaves its settings there
        expected = train(example_model("llama"), tmp_path, 0, {"use_cpu": True})
    for actual in launcher(BACKENDS[0])(train, 4, example_model("llama"), tmp_path, 2, settings):
        assert_same_step(actual, expected)
