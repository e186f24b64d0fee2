"""Channels between two real ranks. The ranks return what they saw, and the tests judge it."""

from __future__ import annotations

import time
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import pytest
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import FileStore, HashStore  # type: ignore[attr-defined, unused-ignore]

from stageloom.core import Backend, get_backend
from stageloom.core.devices import Channel
from stageloom.core.testing._ranks import run_ranks

if TYPE_CHECKING:
    from pathlib import Path

_SIZES = (5, 0, 1, 3 << 20, 5, 0, 4096)


def _open(folder: Path, sender: int, timeout: float = 30) -> Channel:
    store = FileStore(str(folder / f"from{sender}"), -1)
    return get_backend().open_channel(store, sending=dist.get_rank() == sender, timeout=timeout)


def _message(sender: int, index: int) -> Tensor:
    generator = torch.Generator().manual_seed(sender * 100 + index)
    return torch.randint(200, (_SIZES[index],), dtype=torch.uint8, generator=generator)


def _send_both_ways(folder: Path) -> list[Tensor]:
    """Where receives post early, both send everything first, which deadlocks a channel whose sends block."""
    rank, device = dist.get_rank(), get_backend().device
    channels = [_open(folder, sender) for sender in (0, 1)]
    messages = [_message(rank, index).to(device) + 1 for index in range(len(_SIZES))]
    for sender in (rank, 1 - rank) if channels[0].posts_early else (0, 1):
        if sender == rank:
            sends = [channels[sender].send(message) for message in messages]
        else:
            receives = [channels[sender].receive(size) for size in _SIZES]
    for transfer in (*(transfer for _, transfer in receives), *sends):
        transfer.finish()
        transfer.acquire()
    assert all((data.dtype, data.device) == (torch.uint8, device) for data, _ in receives)
    received = [(data - 1).cpu() for data, _ in receives]
    dist.all_reduce(torch.zeros(1))
    for channel in channels:
        channel.close()
    return received


def _send_late(folder: Path) -> list[int]:
    channel = _open(folder, 0, timeout=2)
    if dist.get_rank() == 0:
        time.sleep(2.3)
        data = torch.ones(2, dtype=torch.uint8, device=get_backend().device)
        transfer = channel.send(data)
    else:
        data, transfer = channel.receive(2)
    transfer.finish()
    transfer.acquire()
    values = data.tolist()
    dist.all_reduce(torch.zeros(1))
    return values


def _close_under_a_receive(folder: Path, closer: int) -> bool:
    """Whether the receiver's `finish` has ended as it should: raising, unless it never blocks."""
    channel = _open(folder, 0)
    with ThreadPoolExecutor(1) as helper:
        waiting = helper.submit(channel.receive(8)[1].finish) if dist.get_rank() == 1 else None
        time.sleep(0.1)
        dist.all_reduce(torch.zeros(1))
        if dist.get_rank() == closer:
            channel.close()
        right = waiting is None or isinstance(waiting.exception(), RuntimeError) == channel.posts_early
    dist.all_reduce(torch.zeros(1))
    channel.close()
    channel.close()
    return right


def _receive_while_tracking(folder: Path) -> int:
    backend, channel = get_backend(), _open(folder, 0)
    with backend.track_memory() as meter:
        start = meter.live
        if dist.get_rank() == 0:
            data = torch.ones(1 << 21, dtype=torch.uint8, device=backend.device)
            transfer = channel.send(data)
        else:
            data, transfer = channel.receive(1 << 21)
        transfer.finish()
        backend.synchronize()
        dist.all_reduce(torch.zeros(1))
        return meter.live - start


class ChannelTests:
    """What a backend's channels must do."""

    def test_messages_arrive_in_order_both_ways(self, backend: Backend, tmp_path: Path) -> None:
        for rank, received in enumerate(run_ranks(_send_both_ways, 2, tmp_path)):
            expected = [_message(1 - rank, index) for index in range(len(_SIZES))]
            torch.testing.assert_close(received, expected, rtol=0, atol=0)

    def test_a_transfer_outlasts_the_time_limit_for_connecting(self, backend: Backend, tmp_path: Path) -> None:
        assert run_ranks(_send_late, 2, tmp_path) == [[1, 1], [1, 1]]

    def test_opening_alone_times_out(self, backend: Backend) -> None:
        with pytest.raises(RuntimeError, match=r"(?i)time"):
            backend.open_channel(HashStore(), sending=True, timeout=0.2)

    @pytest.mark.parametrize("closer", [0, 1])
    def test_closing_either_end_ends_a_receive(self, backend: Backend, tmp_path: Path, closer: int) -> None:
        assert run_ranks(_close_under_a_receive, 2, tmp_path, closer) == [True, True]

    def test_receive_buffers_are_counted(self, backend: Backend, tmp_path: Path) -> None:
        assert run_ranks(_receive_while_tracking, 2, tmp_path) == pytest.approx([1 << 21] * 2, abs=1024)
