"""The simulated accelerator is as strict as the tests on it assume."""

import threading

import pytest
import simulated
import torch
import torch.distributed as dist
from simulated import DEVICE, count_waits


def test_it_refuses_what_a_gpu_refuses():
    def on_rank():
        here, elsewhere = torch.ones(3, device=DEVICE), torch.ones(3, device=f"{DEVICE}:{1 - dist.get_rank()}")
        assert here.device.index == dist.get_rank() and torch.empty(3, device=DEVICE).isnan().all()
        for stranger in (torch.ones(3), elsewhere):
            with pytest.raises(RuntimeError, match="same device"):
                here + stranger
        with pytest.raises(TypeError):
            here.numpy()
        with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
            dist.all_reduce(torch.ones(3))
        with pytest.raises(RuntimeError, match="Duplicate GPU"):
            dist.all_reduce(elsewhere)
        dist.all_reduce(here)
        return (here + torch.tensor(1.0)).tolist()

    assert simulated.run_ranks(on_rank, 2) == [[3.0] * 3] * 2
    assert not hasattr(torch, DEVICE), "the device has leaked into this process"


def test_it_has_its_own_generator_and_autograd_thread():
    torch.ones((), requires_grad=True).backward()  # autograd has then looked for devices before the fork

    def on_rank():
        host_state = torch.get_rng_state()
        tensor, threads = torch.randn(3, device=DEVICE, requires_grad=True), []
        assert torch.equal(torch.get_rng_state(), host_state)
        tensor.register_hook(lambda gradient: threads.append(threading.get_ident()))
        tensor.sum().backward()
        assert len(threads) == 1 and threads[0] != threading.get_ident()

    simulated.run_ranks(on_rank, 1)


def test_it_counts_waits():
    def on_rank():
        tensor = torch.ones(3, device=DEVICE, requires_grad=True)
        with count_waits() as none:
            (tensor * torch.ones(3).to(DEVICE, non_blocking=True)).sum().backward()
        with count_waits() as waits:
            tensor.sum().item(), tensor.tolist(), torch.tensor([1], device=DEVICE), tensor[tensor > 0], tensor[[0, 1]]
            tensor.detach()[torch.tensor([0])], tensor.detach().index_put_((tensor > 1,), tensor.detach()[0])
            torch.accelerator.synchronize()
        tensor.register_hook(lambda gradient: gradient.nonzero()[:, 0].float())
        with count_waits() as backward:
            tensor.sum().backward()
        assert not none and waits.total() == 8 and {wait.file for wait in waits} == {__file__}
        assert [wait.in_backward for wait in backward] == [True] and not any(wait.in_backward for wait in waits)

    simulated.run_ranks(on_rank, 1)


def test_the_doubles_refuse_host_tensors_and_their_reads_are_no_waits():
    def on_rank():
        q = torch.randn(4, 2, 8, dtype=torch.float16, device=DEVICE)

        def flash(offsets):
            torch.ops.aten._flash_attention_forward(q, q, q, offsets, offsets, 4, 4, 0.0, True, False, scale=1.0)

        offsets = torch.tensor([0, 4], dtype=torch.int32, device=DEVICE)
        with count_waits() as waits:
            flash(offsets)
        assert not waits
        with pytest.raises(RuntimeError, match="same device"):
            flash(offsets.cpu())

    simulated.run_ranks(on_rank, 1, kernels="cuda")
