import gc

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import spcore
from spcore.testing import example_model, run_ranks

psutil = pytest.importorskip("psutil")


def usage():
    gc.collect()
    objects = gc.get_objects()
    tensors = sum(issubclass(type(value), torch.Tensor) for value in objects)
    return tensors, len(objects), psutil.Process().memory_info().rss


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_500_steps_of_changing_lengths_hold_no_more_memory(kit, wrapper):
    def rank():
        gc.freeze()  # what was imported before the fork
        model, alone = spcore.parallelize(example_model("llama", num_hidden_layers=1)), kit.mesh(1, 2)["dp"]
        model.gradient_checkpointing_enable()
        if wrapper == "ddp":
            model = DistributedDataParallel(model, process_group=alone.get_group())
        else:
            kit.shard(model, kit.world(), model.lm_head)
        optimizer, generator, samples = torch.optim.SGD(model.parameters(), 0.01), torch.Generator().manual_seed(0), []
        for step in range(1, 501):
            lengths = torch.randint(2, 60, (3,), generator=generator).tolist()
            positions = torch.cat([torch.arange(length) for length in lengths])[None]
            model(positions + 3, position_ids=positions, labels=positions + 3).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if step in (250, 500):
                samples.append(usage())
        return samples

    for (tensors, objects, resident), later in run_ranks(rank, 2, timeout=540):
        print("tensors, objects and resident bytes at step 250:", tensors, objects, resident, "at step 500:", *later)
        # Bounded caches hold plans of varying size. A leak of one object in each step would add 250.
        assert later[0] - tensors < 20
        assert later[1] - objects < 200
        assert later[2] - resident < 4 << 20
