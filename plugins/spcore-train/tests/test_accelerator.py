"""A loop on `spcore_train.Accelerator`, against accelerate's own on one rank a group."""

import os
import random

import accelerate
import pytest
import spcore_train
import torch
import torch.distributed as dist
from accelerate.utils import DummyOptim, DummyScheduler, broadcast_object_list, gather_object, reduce, set_seed
from stacks import prepare_deepspeed, whole_weights
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

import spcore
from spcore.testing import example_model, run_ranks

ROWS = torch.randint(3, 128, (22, 16), generator=torch.Generator().manual_seed(0))


class Stream(IterableDataset):
    def __iter__(self):
        return iter(ROWS)


def collate(rows):
    """It draws, as a collator that masks tokens does."""
    ids = torch.stack(rows)
    return {"input_ids": ids, "labels": ids.masked_fill(torch.rand(ids.shape) < 0.2, -100)}


def make(size, **options):
    """`size` 0 is accelerate's own."""
    options.setdefault("cpu", True)
    return (
        spcore_train.Accelerator(sequence_parallel_size=size, **options) if size else accelerate.Accelerator(**options)
    )


def stack_options(stack):
    if stack == "fsdp":
        plugin = accelerate.FullyShardedDataParallelPlugin(fsdp_version=2, auto_wrap_policy="transformer_based_wrap")
        mesh = accelerate.ParallelismConfig(dp_shard_size=dist.get_world_size())
        return {"cpu": False, "fsdp_plugin": plugin, "parallelism_config": mesh}
    if stack == "zero":
        sharding = {"stage": 2, "reduce_bucket_size": 8000, "allgather_bucket_size": 8000}
        config = {"zero_allow_untested_optimizer": True, "zero_optimization": sharding}
        config |= dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto")
        return {"cpu": False, "deepspeed_plugin": accelerate.DeepSpeedPlugin(hf_ds_config=config)}
    return {}


def loop(size, folder, stack="ddp", data=ROWS, resume=False):
    accelerator = make(size, gradient_accumulation_steps=2, **stack_options(stack))
    set_seed(5, device_specific=True)
    model = example_model("llama")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, total_iters=12)
    loader = DataLoader(data, batch_size=2, collate_fn=collate)
    wrapped, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
    tokens, log = [], []
    model.model.layers[0].mlp.register_forward_pre_hook(lambda mlp, args: tokens.append(args[0].shape[:-1].numel()))

    if resume:
        accelerator.load_state(folder / "saved")
    for epoch in range(int(resume), 2):
        for batch in loader:
            with accelerator.accumulate(wrapped):
                loss = wrapped(**batch).loss
                accelerator.backward(loss)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            total = accelerator.reduce(loss.detach(), "sum")
            log.append([total.item(), scheduler.get_last_lr()[0], random.random()])
        if epoch == 0:
            accelerator.save_state(folder / "saved")

    wrapped.eval()
    with torch.no_grad():
        predicted = [accelerator.gather_for_metrics(wrapped(**batch).logits[:, -1]) for batch in loader]
    return {"log": log, "predicted": torch.cat(predicted), "weights": whole_weights(model)}, max(tokens)


@pytest.mark.parametrize(
    ("stack", "groups", "size", "data"),
    [
        ("ddp", 2, 2, ROWS),
        pytest.param("ddp", 2, 2, Stream(), marks=pytest.mark.slow),
        pytest.param("ddp", 1, 3, ROWS, marks=pytest.mark.full),
        pytest.param("fsdp", 2, 2, ROWS, marks=[pytest.mark.slow, pytest.mark.every_version]),
        pytest.param("zero", 2, 2, ROWS, marks=pytest.mark.slow),
    ],
)
def test_a_loop_and_its_resumption(request, tmp_path, stack, groups, size, data):
    if stack != "ddp":
        request.getfixturevalue("sharding")
    if stack == "zero":
        prepare_deepspeed()
    expected = run_ranks(loop, groups, 0, tmp_path / "stock", stack, data, timeout=90)
    results = run_ranks(loop, groups * size, size, tmp_path, stack, data, timeout=90)
    # Whole weights resume from accelerate's own checkpoint too.
    folder = tmp_path / "stock" if stack == "ddp" else tmp_path
    resumed = run_ranks(loop, groups * size, size, folder, stack, data, True, timeout=90)
    for rank in range(groups * size):
        (reference, whole), (actual, share), (later, _) = expected[rank // size], results[rank], resumed[rank]
        assert len(reference["predicted"]) == len(ROWS) and share < 0.7 * whole
        torch.testing.assert_close(actual, reference, rtol=1e-4, atol=1e-5)
        second_epoch = reference["log"][len(reference["log"]) // 2 :]
        torch.testing.assert_close(later, {**reference, "log": second_epoch}, rtol=1e-4, atol=1e-5)


def test_a_group_is_one_process():
    def main(size):
        accelerator = make(size)
        index, seen = accelerator.process_index, {}
        mine = torch.arange(index + 2.0)
        seen["counts"] = (accelerator.num_processes, index)
        seen["tensors"] = accelerator.gather(accelerator.pad_across_processes(mine)).tolist()
        seen["reduced"] = [reduce(mine.sum(), how).item() for how in ("sum", "mean")]
        seen["objects"] = gather_object([index] if accelerator.is_main_process else [index, None])
        seen["broadcast"] = broadcast_object_list([index], from_process=1)
        with accelerator.split_between_processes(list(range(5))) as share:
            seen["share"] = share
        if dist.get_rank() == dist.get_world_size() - 1:
            accelerator.set_trigger()
        seen["trigger"] = [accelerator.check_trigger(), accelerator.check_trigger()]
        return seen, (accelerator.is_main_process, accelerator.is_last_process)

    expected = run_ranks(main, 2, 0)
    for rank, (seen, roles) in enumerate(run_ranks(main, 4, 2)):
        assert seen == expected[rank // 2][0] and roles == (rank == 0, rank == 3)


def test_unseeded_batches_and_a_module_that_is_no_transformer():
    def main():
        torch.manual_seed(dist.get_rank())
        accelerator, own = make(2), random.Random(dist.get_rank())
        loader = DataLoader(
            ROWS, batch_size=2, shuffle=True, collate_fn=lambda rows: torch.stack(rows)[:, own.randrange(8) :]
        )
        model, probe, loader = accelerator.prepare(example_model("llama"), torch.nn.Linear(128, 1), loader)
        rest = accelerator.skip_first_batches(loader, 8)
        return [probe(model(ids).logits).sum().item() for ids in (*loader, *rest)]

    first, second = run_ranks(main, 2)
    assert first == second and len(first) == 14


@pytest.mark.slow
def test_deepspeeds_own_schedule_has_the_length_for_the_groups(sharding):
    prepare_deepspeed()

    def main():
        options = stack_options("zero")
        config = options["deepspeed_plugin"].deepspeed_config
        config["optimizer"] = {"type": "AdamW", "params": {"lr": "auto", "torch_adam": True}}
        steps = dict.fromkeys(("warmup_max_lr", "warmup_num_steps", "total_num_steps"), "auto")
        config["scheduler"] = {"type": "WarmupDecayLR", "params": steps}
        accelerator, model = make(2, **options), example_model("llama")
        optimizer = DummyOptim(model.parameters())
        accelerator.prepare(model, optimizer, DataLoader(ROWS), DummyScheduler(optimizer, 11, 2))
        return config["scheduler"]["params"]["total_num_steps"]

    assert run_ranks(main, 2) == [11, 11]


def test_one_process_and_refusals():
    def main():
        with pytest.raises(spcore.SpcoreError, match=r"Choose from \[1, 2\]"):
            make(3)
        config = accelerate.ParallelismConfig()
        config.cp_size = 2
        with pytest.raises(spcore.SpcoreError, match="cp_size is 2"):
            make(2, parallelism_config=config)
        with pytest.raises(spcore.SpcoreError, match="makes 2 shares"):
            make(2).prepare(DataLoader(ROWS, sampler=DistributedSampler(ROWS)))
        accelerate.utils.operations._gpu_gather_object = lambda values: values * dist.get_world_size()
        with pytest.raises(spcore.SpcoreError, match=r"counting a group as one process.*accelerate>="):
            make(2)

    def alone():
        dist.destroy_process_group()
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
            del os.environ[name]
        with pytest.raises(spcore.SpcoreError, match=r"not initialised.*use_cpu"):
            make(2)
        accelerator = make(1)
        model, loader = accelerator.prepare(example_model("llama"), DataLoader(ROWS, batch_size=11))
        return len(accelerator.gather_for_metrics(model(next(iter(loader))).logits))

    run_ranks(main, 2)
    assert run_ranks(alone, 1) == [11]
