"""The share of a step that goes to the checks which every microbatch and step gets, timed inside them on two ranks."""

import statistics
import time
from collections import Counter
from functools import partial

import torch.distributed as dist
from _contestants import Ours, warmed
from _rounds import everyones, say
from pipelines import SCENARIOS

from stageloom.core import get_backend
from stageloom.core.testing import run_ranks
from stageloom.schedules._runtime.checks.microbatches import DataCheck, WriteWatch
from stageloom.schedules._runtime.checks.shared_buffers import BufferCheck
from stageloom.schedules._runtime.stage.gradients import StepGradients

CHECKS = {
    "graph": [(StepGradients, "audit")],
    "data": [(DataCheck, "__init__"), (DataCheck, "checksum"), (DataCheck, "compare")],
    "writes": [(WriteWatch, "__init__"), (WriteWatch, "changed"), (BufferCheck, "__init__"), (BufferCheck, "report")],
}


def timed(function, spent, name):
    def run(*arguments):
        start = time.perf_counter()
        result = function(*arguments)
        spent[name] += time.perf_counter() - start
        return result

    return run


def measure(rounds=12):
    get_backend().claim(dist.get_rank(), 2)
    spent = Counter()
    for name, methods in CHECKS.items():
        for kind, method in methods:
            setattr(kind, method, timed(getattr(kind, method), spent, name))
    say(f"{'':<12}{'step, ms':>9}" + "".join(f"{name:>8}" for name in (*CHECKS, "all")))
    for scenario, job in SCENARIOS.items():
        step, laps = timed(warmed(partial(Ours, job, "zb-v", measured=False, kernels={}))[0], spent, "step"), []
        for _ in range(rounds):
            spent.clear()
            step()
            laps.append([spent["step"], *(spent[name] / spent["step"] for name in CHECKS)])
        medians = [statistics.median(column) for column in zip(*laps, strict=True)]
        seconds, *shares = max(everyones(medians), key=lambda each: sum(each[1:]))
        say(f"{scenario:<12}{seconds * 1e3:9.0f}" + "".join(f"{share:8.2%}" for share in (*shares, sum(shares))))


if __name__ == "__main__":
    run_ranks(measure, 2, timeout=3600)
