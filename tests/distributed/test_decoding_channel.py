import os
import socket
import tempfile
import time
from datetime import timedelta
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist

from spcore import SpcoreError
from spcore.distributed.decoding_channel import DecodingChannel
from spcore.distributed.group import Group
from spcore.testing.launch import run_ranks


def samples(rank):
    """From one byte to many times a socket's buffer, and not all contiguous."""
    torch.manual_seed(rank)
    dtypes = (torch.float32, torch.bfloat16, torch.int64, torch.bool)
    tensors = [torch.randn(shape).relu().to(dtype) for dtype in dtypes for shape in ((), (0, 2), (3, 5), (700, 1001))]
    return [*tensors, torch.randn(4, 6).T, torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)]


def assert_collectives_work(channel, ranks):
    for mine, *everyones in zip(samples(dist.get_rank()), *map(samples, ranks), strict=True):
        assert torch.equal(channel.all_gather(mine), torch.stack(everyones))
        with channel.generating():
            assert torch.equal(channel.broadcast_(mine.contiguous()), everyones[0])


def test_ranks_of_one_node_exchange_over_sockets_and_leave_nothing_behind(tmp_path, monkeypatch):
    def main():
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
        monkeypatch.chdir(tmp_path)
        subgroup = dist.new_group([0, 2])
        descriptors = len(os.listdir("/dev/fd"))
        channel = DecodingChannel(Group.of(None))
        assert_collectives_work(channel, range(3))
        assert channel._sockets is not None
        if dist.get_rank() != 1:
            assert_collectives_work(DecodingChannel(Group.of(subgroup)), (0, 2))
        del channel
        assert len(os.listdir("/dev/fd")) == descriptors

    run_ranks(main, 3)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("failing", ["bind", "connect"])
def test_all_ranks_use_the_process_group_if_one_is_out_of_reach(failing, monkeypatch):
    def refuse(*args):
        raise FileNotFoundError

    def main():
        if dist.get_rank() == 2:
            monkeypatch.setattr(socket.socket, failing, refuse)
        channel = DecodingChannel(Group.of(None))
        assert_collectives_work(channel, range(3))
        assert channel._sockets is None

    run_ranks(main, 3)


@pytest.mark.parametrize("fault", ["leaves", "stalls"])
@pytest.mark.slow
def test_a_missing_peer_is_an_error_within_the_groups_time_limit(fault):
    def main():
        channel = DecodingChannel(Group.of(dist.new_group(timeout=timedelta(seconds=5))))
        channel.all_gather(torch.ones(1))
        if dist.get_rank() == 0:
            for _ in range(2):
                with pytest.raises(SpcoreError, match="failed or left"):
                    channel.all_gather(torch.ones(1))
        elif fault == "leaves":
            del channel
        dist.barrier()

    run_ranks(main, 2, timeout=60)


def test_a_peer_learns_of_an_interrupt_although_a_forked_worker_holds_the_sockets():
    def main():
        channel = DecodingChannel(Group.of(dist.new_group(timeout=timedelta(seconds=20))))
        channel.all_gather(torch.ones(1))
        if not os.fork():  # as a data loader does; it ends with the rank
            time.sleep(60)
            os._exit(0)
        if dist.get_rank() == 0:
            channel._sockets._read = Mock(side_effect=KeyboardInterrupt)
        start = time.monotonic()
        with pytest.raises((KeyboardInterrupt, SpcoreError)):
            for _ in range(3):
                channel.all_gather(torch.ones(1))
        assert time.monotonic() - start < 10
        assert channel.all_gather_ints([dist.get_rank()]) == [[0], [1]]
        assert_collectives_work(channel, range(2))

    run_ranks(main, 2, timeout=60)
