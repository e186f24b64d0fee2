"""Whatever the validator admits, the executor runs with the gradients of the unsplit model."""

import os
import random

from torch import nn

from packages.schedules.tests.plan.samples import random_schedule
from packages.schedules.tests.runtime.reference import assert_matches, batches, counted, mlp, squared_error
from stageloom.core.testing import run_ranks
from stageloom.schedules import Schedule


def tied_with_dropout():
    blocks = mlp(5)
    blocks[-1].layers[0].weight = blocks[0].layers[0].weight
    return [*blocks[:2], nn.Dropout(0.3), *blocks[2:]]


def run_random_schedules():
    for seed in range(int(os.environ.get("FUZZ_CASES", 5))):
        rng = random.Random(seed)
        schedule = random_schedule(rng, 3, 3, 6)
        if seed % 3 == 0:  # Its Rs now have nothing to rebuild.
            schedule = Schedule(schedule.stages, schedule.order)
        steps, count_fn = [batches([2, 3, 1], [2, 0, 1])] * 2, rng.choice([counted, None])
        assert_matches(
            tied_with_dropout, steps, squared_error, count_fn=count_fn, schedule=schedule, kernels={}
        ).close()


def test_any_order_on_any_ranks_gives_the_unsplit_gradients(monkeypatch):
    monkeypatch.setenv("STAGELOOM_BACKEND", "cpu")
    run_ranks(run_random_schedules, 3)
