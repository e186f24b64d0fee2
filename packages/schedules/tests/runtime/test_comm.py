"""The connections between ranks: who may open one, what crosses them, and what they cost as ranks are added."""

import json
import os
import pickle
import random
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from stageloom.core import RankError, UsageError, get_backend
from stageloom.core.testing import run_ranks
from stageloom.schedules import Costs, Pipeline
from stageloom.schedules._runtime.comm.communicator import Communicator
from stageloom.schedules._runtime.comm.connection import _listen, connect, wait_readable
from stageloom.schedules._runtime.parallel_dims import ParallelDims

from .reference import assert_matches, batches, mlp, squared_error
from .ways import take_way


def _held():
    """Threads and open files. Those of torch's own groups are there before and after."""
    return [len(list(Path("/proc/self", kind).iterdir())) for kind in ("task", "fd")]


def _growth_and_a_fault():
    found = {}
    for ranks in (4, 12):
        group = dist.new_group(list(range(ranks)))
        for axis in ("pipeline", "data") if dist.get_rank() < ranks else ():
            mesh, before = DeviceMesh.from_group(group, get_backend().device.type, mesh_dim_names=(axis,)), _held()
            with Pipeline(mlp(12), "1f1b", mesh=mesh, kernels={}) as pipe:
                pipe.step(batches([3000]), squared_error)  # too large for a header
                found[axis, ranks] = [now - then for now, then in zip(_held(), before, strict=True)]
                pipe.gather(None)
    pipe = Pipeline(blocks := mlp(12), "1f1b", kernels={})
    blocks[7].register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises((RankError, ZeroDivisionError)) as caught:
        pipe.step(batches([2]), squared_error)
    return found, str(caught.value)


@pytest.mark.skipif(not Path("/proc/self").exists(), reason="it counts through /proc")
def test_a_rank_holds_hardly_more_at_twelve_ranks_than_at_four_and_all_hear_of_a_fault():
    counts, errors = zip(*run_ranks(_growth_and_a_fault, 12, timeout=300), strict=True)
    for axis in ("pipeline", "data"):
        (threads, files), (more_threads, more_files) = (
            map(max, zip(*(each[axis, ranks] for each in counts[:ranks]), strict=True)) for ranks in (4, 12)
        )
        assert 0 < more_threads <= threads + 4
        assert more_files <= files + 5
    assert set(errors) == {"division by zero", "rank 7 failed in 7F0: ZeroDivisionError: division by zero"}


def _on_threads(ranks, work, timeout=60):
    store = dist.HashStore()

    def run(rank):
        comm = Communicator(store, ParallelDims.pipeline_only(rank, ranks), get_backend(), timeout, local=True)
        try:
            with comm.guarded("the test"):
                return work(comm)
        except RankError as error:
            return error
        finally:
            comm.close()

    with ThreadPoolExecutor(ranks) as pool:
        return list(pool.map(run, range(ranks)))


@pytest.mark.parametrize("ranks", [2, 3, 7, 16])
def test_a_gather_gives_every_value_in_order_whatever_its_size(ranks):
    draw = random.Random(ranks)
    values = [draw.randbytes(draw.choice([0, 9, 200_000])) for _ in range(ranks - 1)] + [draw.randbytes(3 << 20)]
    chosen = draw.randrange(ranks)

    def work(comm):
        everyones, one = (comm.gather("a gather", values[comm.rank], only_for=at) for at in (None, chosen))
        return everyones == values, comm.rank != chosen or one == values

    assert _on_threads(ranks, work) == [(True, True)] * ranks


@pytest.mark.parametrize("odd", range(9))
def test_one_rank_in_another_call_is_found_wherever_it_is(odd):
    def work(comm):
        if comm.rank == odd:
            comm.announce("a step", ())
            comm.drain()
        comm.gather("a gather", None)

    for error in _on_threads(9, work):
        assert isinstance(error, UsageError)
        assert "the ranks disagree" in str(error)


def test_a_long_wait_is_no_stall_while_a_rank_anywhere_makes_progress():
    def work(comm):
        for _ in range(60 * (comm.rank == 8)):
            time.sleep(0.05)
            comm.poll()
        comm.gather("a gather", None)
        return comm._monitor._suspect

    assert _on_threads(9, work, timeout=2) == [None] * 9


def _stop_inside_the_tree():
    # Rank 6's one neighbour in the tree is the rank that stops, and it would never time out itself.
    pipe = Pipeline(blocks := mlp(7), "1f1b", kernels={}, timeout=600 if dist.get_rank() == 6 else 4)
    blocks[2].register_forward_hook(lambda *_: os.kill(os.getpid(), signal.SIGSTOP))
    pipe.step(batches([2]), squared_error)


def test_word_of_a_stall_gets_past_the_stalled_rank():
    errors = run_ranks(_stop_inside_the_tree, 7, check=False)
    del errors[2]
    assert all("rank 2 has stalled: it does not answer" in str(error) for error in errors)


def _die_beside_a_worker(done):
    pipe = Pipeline(mlp(2), "1f1b", kernels={}, timeout=15)
    if dist.get_rank() == 0:
        try:
            return pipe.gather(None)
        finally:
            done.touch()
    if os.fork():
        os.kill(os.getpid(), signal.SIGKILL)
    for _ in range(600):
        if not done.exists():
            time.sleep(0.05)
    os._exit(0)


def test_a_death_is_noticed_though_the_rank_has_forked_a_worker(tmp_path):
    assert "rank 1 died" in str(run_ranks(_die_beside_a_worker, 2, tmp_path / "done", check=False)[0])


def _exit_after_the_step():
    pipe = Pipeline(mlp(3), "1f1b")
    if dist.get_rank() == 0:  # It is slow to pass the step's result on to the last rank.
        tell = Communicator._tell
        Communicator._tell = lambda comm, rank, *rest: (time.sleep(0.3 * (rank == 2)), tell(comm, rank, *rest))
    count = pipe.step(batches([2]), squared_error).count
    if dist.get_rank() == 1:
        pipe._engine.comm._monitor._tell = lambda *_: None  # as if its process had ended without a word
        pipe.close()
    return count


def test_a_rank_that_has_finished_may_exit_before_the_others_have():
    assert run_ranks(_exit_after_the_step, 3) == [2, 2, 2]


def _far_ahead(way):
    def blocks():
        made = mlp(2)
        made[1].register_forward_hook(lambda *_: time.sleep(0.01))
        return made

    take_way(way)
    assert_matches(blocks, [batches([1500] * 30 + [5, 3000])], squared_error, schedule="gpipe").close()


@pytest.mark.parametrize("way", ["inline", "gloo"])
def test_a_sender_may_run_further_ahead_than_a_socket_holds(way):
    run_ranks(_far_ahead, 2, way)


class Marker:
    """Unpickling it makes a folder."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("local", [True, False])
def test_only_a_rank_can_connect_and_nothing_else_is_unpickled(local, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store, body = dist.HashStore(), pickle.dumps(Marker(tmp_path / "unpickled"))
    with ThreadPoolExecutor(1) as pool:
        listening = pool.submit(connect, store, 1, [0], local=local, timeout=30)
        family, address, _ = json.loads(store.get("1"))
        assert family == socket.AF_UNIX or address[0] == "127.0.0.1"
        address = address if family == socket.AF_UNIX else tuple(address)
        with socket.socket(family) as silent, socket.socket(family) as wrong:
            silent.connect(address)
            wrong.connect(address)
            wrong.sendall(bytes(20) + len(body).to_bytes(8) + body)
            first, second = connect(store, 0, [1], local=local, timeout=30)[1], listening.result()[0]
    first.send("from a rank")
    wait_readable([second.socket], (), 30)
    assert second.read() == ["from a rank"]
    assert not list(tmp_path.iterdir())
    with socket.socket(family) as late, pytest.raises(ConnectionRefusedError):
        late.connect(address)
    first.close()
    second.close()


def test_an_address_of_the_hosts_name_that_cannot_be_bound_is_skipped(monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    found = [(socket.AF_INET6, 0, 0, "", ("fe80::1", 0, 0, 0)), (socket.AF_INET, 0, 0, "", ("127.0.0.1", 0))]
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: found)
    with _listen(local=False) as listener:
        assert listener.getsockname()[0] == "127.0.0.1"


def test_a_rank_that_never_connects_is_named():
    for own in (0, 1):
        with pytest.raises(RankError, match=f"could not connect to rank {1 - own}: timed out"):
            connect(dist.HashStore(), own, [1 - own], local=True, timeout=0.05)


def _own_costs():
    """Costs that differ would order the messages differently."""
    orders = []
    pipe = Pipeline(mlp(4), "zb-v", costs=replace(Costs.unit(4), transfer=7.0 * dist.get_rank()))
    pipe.step(batches([2] * 4), squared_error)
    for each in pipe._engine._program(4).program.instructions:
        orders += [message.route.key for message in (*each.before, *each.after)]
    return orders


def test_ranks_agree_on_the_order_of_messages_though_their_costs_differ():
    first, second = run_ranks(_own_costs, 2)
    assert first == second != []
