"""The conformance suite covers a channel's behaviour. These cover what it holds on to."""

import os
import signal
import time
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from stageloom.core.devices import open_host_channel
from stageloom.core.testing import run_ranks


def connect(name):
    store = dist.PrefixStore(name, dist.group.WORLD.get_group_store())
    return open_host_channel(store, sending=dist.get_rank() == 0, timeout=30)


def one_message(channel, size=3):
    if dist.get_rank() == 0:
        data = torch.ones(size, dtype=torch.uint8)
        return data, channel.send(data)
    return channel.receive(size)


@pytest.mark.skipif(not Path("/proc/self").exists(), reason="it counts through /proc")
@pytest.mark.parametrize("closed", [False, True])
def test_a_dropped_channel_frees_its_sockets_and_threads(closed):
    def held():
        return [len(list(Path("/proc/self", kind).iterdir())) for kind in ("fd", "task")]

    def open_and_drop():
        before = held()
        for index in range(3):
            channel = connect(str(index))
            one_message(channel, 1000**index)[1].finish()
            during = held()
            dist.barrier()
            if closed:
                channel.close()
            del channel
        deadline = time.monotonic() + 5  # A joined thread stays listed for a moment.
        while held() != before and time.monotonic() < deadline:
            time.sleep(0.01)
        return before, during, held()

    for before, during, after in run_ranks(open_and_drop, 2):
        assert after == before < during


@pytest.mark.parametrize("size", [3, 2**20])
def test_a_finished_transfer_lets_go_of_its_tensor(size):
    def transfer_once():
        data, transfer = one_message(connect("link"), size)
        storage = weakref.ref(data.untyped_storage())
        del data
        transfer.finish()
        transfer.finish()
        dist.barrier()
        return storage()

    assert run_ranks(transfer_once, 2) == [None, None]


def test_a_closed_channel_refuses_messages():
    def use_after_closing():
        channel = connect("link")
        dist.barrier()
        channel.close()
        one_message(channel)[1].finish()

    assert [type(error) for error in run_ranks(use_after_closing, 2, check=False)] == [RuntimeError] * 2


def test_a_dead_peer_ends_the_wait():
    def wait_for_the_dead():
        channel = connect("link")
        dist.barrier()
        if dist.get_rank() == 0:
            time.sleep(0.1)
            os.kill(os.getpid(), signal.SIGKILL)
        channel.receive(1)[1].finish()

    assert type(run_ranks(wait_for_the_dead, 2, check=False)[1]) is RuntimeError


@pytest.mark.parametrize("dies", [False, True])
def test_a_link_cut_in_the_middle_of_a_message_ends_the_waits(dies):
    size = 2**29  # Far more than can cross before the sender's next line.

    def cut():
        channel = connect("link")
        if dist.get_rank() == 1:
            transfers = [channel.receive(each)[1] for each in (size, 1)]
        dist.barrier()
        if dist.get_rank() == 0:
            time.sleep(0.2)  # By now the sender has heard that the receiver is ready.
            transfers = [channel.send(torch.empty(each, dtype=torch.uint8)) for each in (size, 1)]
            if dies:
                os.kill(os.getpid(), signal.SIGKILL)
            channel.close()
        for transfer in transfers:
            with pytest.raises(RuntimeError):
                transfer.finish()
        return "woken"

    sender, receiver = run_ranks(cut, 2, check=False, timeout=20)
    assert receiver == "woken"
    assert dies or sender == "woken"
