import json
import math
from itertools import pairwise, product

import pytest
import torch
import transformers

from stageloom.trainer._optimizer.config import OptimizerConfig
from stageloom.trainer._optimizer.schedule import RateSchedule
from stageloom.trainer._optimizer.spikes import SpikeTest


def schedule(steps, **settings):
    (config := OptimizerConfig(**settings)).check()
    return RateSchedule(config, steps)


@pytest.mark.parametrize(
    ("ours", "name", "theirs"),
    [
        ({"min_lr_ratio": 0.25}, "cosine_with_min_lr", {"min_lr_rate": 0.25}),
        ({"schedule": "linear", "min_lr_ratio": 0}, "linear", {}),
        ({"schedule": "constant_with_warmup"}, "constant_with_warmup", {}),
        *(
            (
                {"schedule": "wsd", "decay_shape": shape, "min_lr_ratio": 0, "decay_ratio": 0.3},
                "warmup_stable_decay",
                {"num_decay_steps": 30, "decay_type": shape.replace("sqrt", "1-sqrt")},
            )
            for shape in ("linear", "cosine", "sqrt")
        ),
    ],
)
def test_the_curves_are_transformers(ours, name, theirs):
    optimizer = torch.optim.SGD([torch.ones(1)], lr=1)
    [curve] = transformers.get_scheduler(name, optimizer, 10, 100, scheduler_specific_kwargs=theirs).lr_lambdas
    for warmup in ({"warmup_ratio": 0.1}, {"warmup_steps": 10}):
        assert list(map(schedule(100, **ours, **warmup).share, range(1, 101))) == pytest.approx(
            list(map(curve, range(1, 101)))
        )
    assert schedule(1, **ours).share(1) == 1


def resumed(earlier, step, steps, **settings):
    later = schedule(steps, **settings)
    later.resume(step, json.loads(json.dumps(earlier.state(step))))
    return later


def test_no_change_of_length_or_curve_makes_a_jump():
    kinds = ("cosine", "linear", "constant", "wsd")
    for old, new, at, steps in product(kinds, kinds, (20, 60, 500, 900, 1000), (1100, 3000)):
        earlier = schedule(1000, schedule=old)
        later = resumed(earlier, at, steps, schedule=new)
        shares = [earlier.share(at), *map(later.share, range(at + 1, steps + 1))]
        # No steeper than the shortest warm-up here, of 50 steps.
        assert max(abs(a - b) for a, b in pairwise(shares)) < 1 / 50, (old, new, at, steps)
        assert shares[-1] == pytest.approx(1 if new == "constant" else 0.1) and max(shares) <= 1
        again = resumed(later, at + 7, steps, schedule=new)
        assert list(map(again.share, range(at + 8, steps + 1))) == shares[8:]


@pytest.mark.parametrize(("before", "at", "steps"), [(1000, 1000, 20020), (10000, 100, 2020), (10000, 100, 4000)])
def test_a_rate_below_a_warm_up_that_is_nearly_over_climbs_to_it(before, at, steps):
    earlier = schedule(before)
    shares = [earlier.share(at), *map(resumed(earlier, at, steps).share, range(at + 1, steps + 1))]
    assert max(b - a for a, b in pairwise(shares)) < 1 / 100 and max(shares) > 0.95


@pytest.mark.parametrize("decay", [{"decay_steps": 4}, {"decay_ratio": 0.2}])
def test_a_decay_starts_from_the_checkpoint(decay):
    later = resumed(schedule(1000, schedule="constant"), 500, 504, schedule="wsd", min_lr_ratio=0, **decay)
    assert list(map(later.share, range(501, 505))) == pytest.approx([0.75, 0.5, 0.25, 0])


def test_a_spike_is_skipped_and_a_lasting_rise_is_not():
    test = SpikeTest(3, 16)
    assert not any(map(test.is_spike, [1, 9, 1, 1, 1, 1, 1, 1, 2.9]))
    assert [test.is_spike(norm) for norm in (3.1, math.nan, math.inf, 1)] == [True, True, True, False]
    assert [test.is_spike(100) for _ in range(12)] == [True] * 8 + [False] * 4
