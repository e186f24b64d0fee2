"""Plants faults in the ranks of `stageloom train`, which inherit them by fork. benchmarks/fault_drill.py shares it."""

import json
import os
import signal
import threading
import time
from collections import Counter
from importlib import import_module
from itertools import pairwise
from pathlib import Path

#: Where a fault can strike, besides "evaluation", and "any", which is after a delay in seconds.
PLACES = ("forward", "optimizer", "copy", "log", "write", "commit", "prune")
#: These run on rank 0 only.
FIRST_RANKS = ("log", "commit", "prune")


def _note(log, **event):
    with Path(log).open("a") as file:
        file.write(json.dumps({**event, "attempt": _attempt(), "time": time.time()}) + "\n")


def _attempt():
    return int(os.environ["TORCHELASTIC_RESTART_COUNT"])


def planted(*plan):
    """Code for the launcher to run first. The faults and the steps are noted in the file `events`."""
    root = str(Path(__file__).parents[3])
    return f"import sys; sys.path.append({root!r}); import {__name__} as f; f.plant({plan!r}, 'events')"


def plant(plan, log):
    """`plan` has one (kind, rank, place, when) for each attempt. `when` counts arrivals at the place, from 1."""
    import torch

    from stageloom.core import get_backend
    from stageloom.core.devices import HostCopier
    from stageloom.schedules import Pipeline
    from stageloom.trainer._checkpoint import manager as checkpoints
    from stageloom.trainer._checkpoint.manager import CheckpointManager
    from stageloom.trainer._checkpoint.manifest import Checkpoint
    from stageloom.trainer._launch import ranks
    from stageloom.trainer._train.metrics import MetricsLog
    from stageloom.trainer._train.step import TrainStep

    armed, arrivals = [], Counter()

    def strike(*_):
        kind, rank, place, _ = armed.pop()
        _note(log, fault=kind, rank=rank, place=place)
        if kind == "raise":
            raise RuntimeError("planted")
        if kind == "memory":
            torch.empty(1 << 60, dtype=torch.uint8, device=get_backend().device)
        if kind == "hang":
            time.sleep(1000)
        os.kill(os.getpid(), signal.SIGKILL if kind == "kill" else signal.SIGSTOP)

    def reach(place):
        arrivals[place] += 1
        if armed and tuple(armed[0][2:]) == (place, arrivals[place]):
            strike()

    def arm():
        if _attempt() < len(plan) and (fault := plan[_attempt()])[1] == int(os.environ["RANK"]):
            armed.append(fault)
            if fault[2] == "any" and fault[0] in ("kill", "stop"):
                threading.Timer(fault[3], strike).start()
            elif fault[2] == "any":
                signal.signal(signal.SIGALRM, strike)
                signal.setitimer(signal.ITIMER_REAL, fault[3])

    def wrap(owner, name, before=lambda *_: None, after=lambda *_: None):
        original = getattr(owner, name)

        def wrapped(*arguments, **options):
            before(*arguments)
            result = original(*arguments, **options)
            after(*arguments)
            return result

        setattr(owner, name, wrapped)

    def halfway(place, entries):
        for index, entry in enumerate(entries):
            if index == len(entries) // 2:
                reach(place)
            yield entry

    start, write_part = HostCopier.start, checkpoints.write_part
    HostCopier.start = lambda self, copies: start(self, halfway("copy", copies))
    checkpoints.write_part = lambda folder, rank, held: write_part(folder, rank, halfway("write", held))
    wrap(ranks, "init_distributed", before=lambda *_: arm())
    wrap(TrainStep, "_backpropagate", before=lambda *_: reach("forward"))
    # AdamW has a call for each group, so after the first some weights are new and some old.
    for module in map(import_module, ("torch.optim.adam", "torch.optim.adamw")):
        wrap(module, "adam", after=lambda *_: arrivals["forward"] and reach("optimizer"))
    wrap(Pipeline, "evaluate", before=lambda *_: reach("evaluation"))
    wrap(MetricsLog, "write", before=lambda *_: reach("log"))
    wrap(Checkpoint, "write", after=lambda *_: reach("commit"))
    wrap(CheckpointManager, "prune", before=lambda *_: reach("prune"))
    wrap(TrainStep, "run", after=lambda _, step, *__: os.environ["RANK"] == "0" and _note(log, step=step))


def events(log):
    return [json.loads(line) for line in Path(log).read_text().splitlines()]


def restarts(log):
    """For each restart that went on to finish a step, the last step before it and the one that it resumed from."""
    steps = [event for event in events(log) if "step" in event]
    return [
        (a["step"], b["step"] - 1) for a, b in pairwise(steps) if a["attempt"] != b["attempt"] or b["step"] <= a["step"]
    ]


def steps_repeated(log):
    return [last - start for last, start in restarts(log)]
