import random
from dataclasses import replace

import pytest

from packages.schedules.tests.search.cases import LAYER, checked_time, random_case
from stageloom.schedules import Case, Costs, DoesNotFit, search, simulate
from stageloom.schedules._plan.search import with_slack


def test_late_messages_cost_less():
    costs = Costs(blocks=[LAYER] * 8, overhead=0.1)
    case = Case(costs=costs, ranks=2, microbatches=16)
    tight = search(case, effort=0.3)
    late = replace(costs, transfer=2 * LAYER.work)
    assert simulate(with_slack(tight, case, recompute=True), late).step_time < 0.95 * simulate(tight, late).step_time


def test_with_no_limit_a_large_model_gets_no_more_memory():
    costs = Costs(blocks=[replace(LAYER, activation=2**31, weight_stash=2**30)] * 8, overhead=0.1)
    case = Case(costs=costs, ranks=2, microbatches=8)
    tight = search(case, effort=0.1)
    loose = with_slack(tight, case, recompute=True)
    assert max(simulate(loose, costs).peak_memory) <= max(simulate(tight, costs).peak_memory) + 2**27
    assert not loose.recompute


@pytest.mark.parametrize("seed", [*range(15), 164, 212])
def test_slack_keeps_the_stages_the_limit_and_the_time(seed):
    case = random_case(random.Random(seed))
    try:
        tight = search(case, effort=0.05)
    except DoesNotFit as error:
        case = replace(case, memory_limit=error.smallest_limit)
        tight = search(case, effort=0.05)
    loose = with_slack(tight, case, recompute=True)
    assert loose.stages == tight.stages
    assert checked_time(case, loose) <= 1.005 * checked_time(case, tight)
