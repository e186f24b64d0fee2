"""Replays real runs on expert, context and sequence ranks under the strictest of NCCL's and HCCL's rules.

The ranks take the paths that they take on a device, and note each collective, message and gather on the host. In the
replay a rank does one thing at a time, and each call needs all of its ranks at once, with the same kind and size.
"""

import os
from collections import Counter, defaultdict
from itertools import combinations

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn import functional

from stageloom.core import get_backend
from stageloom.core.testing import run_ranks
from stageloom.schedules import Pipeline, context_attention, join_tokens, split_tokens
from stageloom.schedules._runtime.comm import peer
from stageloom.schedules._runtime.comm.communicator import Communicator
from stageloom.schedules._runtime.parallel import expert_dispatch
from stageloom.schedules._runtime.parallel.collectives import AxisGroup
from stageloom.schedules._runtime.parallel_dims import PIPELINE

from .test_expert_weights import WIDTH, Grouped

THOROUGH = bool(os.environ.get("STAGELOOM_THOROUGH"))
#: Each axis's dimension in the mesh.
DIMS = {"pipeline": "pp", "data": "dp", "optimizer": "dp", "weights": "dp", "expert": "ep", "context": "cp"}
DIMS |= {"tensor": "tp", "sequence": "tp"}
SCHEDULES = [("zb-h1", "none"), ("zb-v", "advance"), ("1f1b", "full"), ("interleaved", "none"), ("zb-h1", "full")]
#: STAGELOOM_THOROUGH runs every pair and triple.
USUAL = ["pipeline+expert", "pipeline+context", "pipeline+sequence", "weights+expert", "expert+context"]
SPLITS = {"*.qkv": "column", "*.out": "row"}
SEQUENCE = SPLITS | {"*.norm": "sequence", "*.attention": "gather_reduce", "*.mixture": "gather"}


class First(nn.Linear):
    def forward(self, batch):
        return super().forward(split_tokens(batch))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 24), nn.Linear(8, WIDTH)

    def forward(self, hidden, length):
        heads = self.qkv(hidden).unflatten(2, (-1, 3, 2)).permute(3, 0, 2, 1, 4)
        mixed = context_attention(
            lambda *each: functional.scaled_dot_product_attention(*each, is_causal=True), *heads, length
        )
        return self.out(mixed.transpose(1, 2).flatten(2))


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(WIDTH, 5), Grouped(5)

    def forward(self, hidden):
        weights, indices = self.router(rows := hidden.flatten(0, 1)).softmax(-1).topk(2)
        return self.experts(rows, indices, weights).view_as(hidden)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.attention, self.mixture = nn.LayerNorm(WIDTH), Attention(), Mixture()

    def forward(self, hidden, batch):
        hidden = hidden + self.attention(self.norm(hidden), batch.shape[1])
        return hidden + self.mixture(self.norm(hidden))


def build():
    torch.manual_seed(0)
    return nn.ModuleList([First(3, WIDTH), Layer(), Layer(), nn.Linear(WIDTH, 2)]).double()


def loss_fn(output, batch):
    return join_tokens(output.square().sum(2), batch.shape[1]).sum(), len(batch)


class Recorder:
    """`calls` has this rank's, in order: how many ranks meet in each, where, for which time, and in what."""

    def __init__(self):
        self.calls, self._counts = [], Counter()
        backend = type(get_backend())
        start, gather, open_channel = AxisGroup._start, Communicator.gather, backend.open_channel

        def starting(axis, collective, result, *inputs):
            name = getattr(collective, "func", collective).__name__
            shape = result.shape[1:] if name == "all_to_all_single" else result.shape
            ranks = tuple(dist.get_process_group_ranks(axis.group))
            self.note(len(ranks), (ranks, axis.group.group_name), name, str(result.dtype), tuple(shape))
            return start(axis, collective, result, *inputs)

        def gathering(comm, tag, value, axis=PIPELINE, **options):
            self.note(len(ranks := comm.dims.group_ranks[axis]), ranks, "host")
            return gather(comm, tag, value, axis, **options)

        def opening(own, store, **options):
            name = store.compare_set("name", "", os.urandom(8).hex())
            return Channel(open_channel(own, store, **options), lambda *what: self.note(2, name, *what))

        AxisGroup._start, Communicator.gather, backend.open_channel = starting, gathering, opening
        AxisGroup.on_host, peer.INLINE_BYTES, expert_dispatch.CHUNKED_BYTES = lambda *_: False, 0, 0

    def note(self, ranks, place, *what):
        self._counts[place] += 1
        self.calls.append((ranks, place, self._counts[place], *what))

    def take(self):
        calls, self.calls, self._counts = self.calls, [], Counter()
        return calls


class Channel:
    posts_early = False

    def __init__(self, inner, note):
        self._inner, self._note = inner, note
        note("create")

    def send(self, data):
        self._note("message", len(data))
        return self._inner.send(data)

    def receive(self, size):
        self._note("message", size)
        return self._inner.receive(size)

    def close(self):
        self._note("close")
        self._inner.close()


def run(layout, schedule, recompute):
    """Odd replicas have a microbatch fewer. The gradients are compared too, since a device's paths made them."""
    names = tuple(DIMS[axis] for axis in layout)
    mesh = init_device_mesh("cpu", (2,) * len(names), mesh_dim_names=names)
    places = [mesh.get_local_rank(name) for name in names if name in ("dp", "ep")]
    replica, whole = sum(place << at for at, place in enumerate(places)), build()
    everyones = [[torch.randn(1, n, 3).double() for n in (7, 3, 5)[at % 2 :]] for at in range(2 ** len(places))]
    for batch in (every := [batch for own in everyones for batch in own]):
        (loss_fn(whole[3](whole[2](whole[1](whole[0](batch), batch), batch)), batch)[0] / len(every)).backward()
    options = {"shard": next((axis for axis in layout if axis in ("optimizer", "weights")), "none")}
    options |= {"tensor_plan": SEQUENCE if "sequence" in layout else SPLITS} if "tp" in names else {}
    with Pipeline(build(), schedule, recompute, mesh=mesh, experts=["*.experts"], kernels={}, **options) as pipe:
        pipe.step(everyones[replica], loss_fn, len)
        pipe.grad_norm()
        pipe.evaluate(everyones[replica][:1], loss_fn)
        for name, parameter in pipe.named_parameters():
            found = parameter.grad.full_tensor() if hasattr(parameter.grad, "full_tensor") else parameter.grad
            torch.testing.assert_close(found, whole.get_parameter(name).grad, rtol=1e-9, atol=1e-11)


def record(cases):
    recorder = Recorder()
    return [run(*case) or recorder.take() for case in cases]


def left_waiting(rows):
    """The call at which each rank stops for good, if any does."""
    rows = [row[::-1] for row in rows]
    while True:
        waiting = defaultdict(list)
        for row in filter(None, rows):
            waiting[row[-1]].append(row)
        if not (met := [row for call, own in waiting.items() if len(own) == call[0] for row in own]):
            return [row[-1] for row in rows if row]
        for row in met:
            row.pop()


def layouts(size):
    every = (each for each in combinations(DIMS, size) if len({DIMS[axis] for axis in each}) == size)
    return [each for each in every if {"expert", "context", "sequence"} & set(each)]


LAUNCHES = [layouts(1), layouts(2) if THOROUGH else [each.split("+") for each in USUAL]]
LAUNCHES += [layouts(3)[at::8] for at in range(8) if THOROUGH]


@pytest.mark.parametrize("chosen", LAUNCHES)
def test_each_axis_alone_and_with_others_replays_without_deadlock(chosen):
    cases = [(layout, *SCHEDULES[at % len(SCHEDULES)]) for at, layout in enumerate(chosen)]
    recorded = run_ranks(record, 2 ** len(chosen[0]), cases, timeout=170)
    for case, *rows in zip(cases, *recorded, strict=True):
        kinds = {call[3] for call in rows[0]}
        assert ("all_to_all_single" in kinds) >= bool({"expert", "context"} & set(case[0])), case
        assert ("message" in kinds) == ("pipeline" in case[0]), case
        assert any("reduce_scatter" in kind for kind in kinds) >= ("sequence" in case[0]), case
        assert not left_waiting(rows), case


def with_sums_in_either_order():
    """gloo runs each group on threads of its own, so this ends. A device that runs one kernel at a time would not."""
    recorder, groups = Recorder(), [dist.new_group(), dist.new_group()]
    meshes = [dist.DeviceMesh.from_group(group, "cpu", mesh_dim_names=("ep",)) for group in groups]
    axes = [Pipeline(build(), mesh=mesh, experts=["*.experts"])._engine.parallel.data for mesh in meshes]
    found = [recorder.take()]
    for order in (axes, axes[:: 1 - 2 * dist.get_rank()]):
        for axis, pending in [(axis, axis.start_sum(torch.ones(2))) for axis in order]:
            axis.wait(pending)
        found.append(recorder.take())
    return found[1:]


def test_the_replay_notices_a_run_that_only_gloo_survives():
    alike, opposite = zip(*run_ranks(with_sums_in_either_order, 2), strict=True)
    assert not left_waiting(alike)
    assert [call[3] for call in left_waiting(opposite)] == ["all_reduce"] * 2
