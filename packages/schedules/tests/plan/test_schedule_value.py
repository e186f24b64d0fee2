import dataclasses
import pickle
import random
import subprocess
import sys

import pytest

from packages.schedules.tests.plan.samples import random_schedule
from stageloom.core import UsageError
from stageloom.schedules import BlockCost, Case, Costs, Op, Schedule, validate
from stageloom.schedules._internal import format_bytes, parse_bytes

TWO = [(0, 1, 0), (1, 2, 1)]


def test_every_spelling_gives_the_same_value():
    spellings = [
        Schedule(TWO, ["0F0 0B0", "1F0, 1b0"]),
        Schedule([[0, 1, 0], [1, 2, 1]], [["0F0", (0, "B", 0)], (Op(1, "F", 0), [1, "B", 0])], [[0], [0]]),
        Schedule.from_order(["0F0 0B0", "1F0 1B0"]),
        Schedule.parse("# two stages\nRank 1: 1F0 1B0\n\nrank 0: 0F0 0B0  # the first\n"),
    ]
    assert len(set(spellings)) == 1
    assert spellings[0].order[1] == (Op(1, "F", 0), Op(1, "B", 0))
    with pytest.raises(dataclasses.FrozenInstanceError):
        spellings[0].order = ()


@pytest.mark.parametrize("seed", range(30))
def test_text_and_pickle_round_trip(seed):
    schedule = random_schedule(random.Random(seed), 3, 3, 6)
    validate(schedule)
    assert Schedule.parse(str(schedule)) == schedule == pickle.loads(pickle.dumps(schedule))


@pytest.mark.parametrize(
    ("stages", "order", "recompute", "message"),
    [
        ([], [""], (), "no stages"),
        (TWO, ["", ""], (), "number of microbatches"),
        ([(0, 1, 0), (2, 3, 1)], ["0F0 0B0", "1F0 1B0"], (), "Stage 1 starts at block 2, not 1"),
        ([(0, 0, 0)], ["0F0 0B0"], (), "at least one block"),
        (TWO, ["0F0 0B0"], (), "Stage 1 is on rank 1, but"),
        (TWO, ["0F0 1F0 0B0", "1B0"], (), "Rank 0 runs 1F0, but stage 1 is on rank 1"),
        (TWO, ["0F0 0B0 5F0", "1F0 1B0"], (), "the stages are 0 to 1"),
        (TWO, ["0F0 0I0", "1F0 1B0"], (), "Stage 0 runs F, I for microbatch 0"),
        (TWO, ["0F0 0B0 0W0", "1F0 1B0"], (), "runs F, B, W"),
        (TWO, ["0F0 0B0 0R0", "1F0 1B0"], (), "runs F, B, R"),
        (TWO, ["0F1 0B1", "1F1 1B1"], (), "runs nothing for microbatch 0"),
        (TWO, [[(0, "F", 0), (0, "FB", 0)], "1F0 1B0"], (), "The kinds are"),
        (TWO, ["0F0 0B0 0F999999999", "1F0 1B0"], (), "number of microbatches"),
        (TWO, ["0F0 0X0", "1F0 1B0"], (), "'0X0' is not an operation"),
        (TWO, "0F0 0B0", (), "order must be a list"),
        (TWO, ["0F0 0B0", "1F0 1B0"], [[2], [0]], "recomputes 2 blocks for microbatch 0, but it has only 1"),
        (TWO, ["0F0 0B0", "1F0 1B0"], [[1]], "a row for each of the 2 stages"),
        (TWO, ["0F0 0B0", "1F0 1B0"], [[-1], [0]], "recompute count"),
        (
            TWO,
            ["0F0 0B0 0F1 0B1", "1F0 1F1 1B0 1B1"],
            (),
            "rank 0 waits at 0B0 for 1B0 on rank 1; rank 1 waits at 1F1 for 0F1 on rank 0",
        ),
        ([(0, 1, 0), (1, 2, 0)], ["1F0 0F0 1B0 0B0"], (), "rank 0 waits at 1F0 for 0F0 on rank 0"),
    ],
)
def test_faults_are_named(stages, order, recompute, message):
    with pytest.raises(UsageError, match=message):
        validate(Schedule(stages, order, recompute))


@pytest.mark.parametrize("bad", [-1, float("nan"), float("inf"), "1", True, None, 10**400])
def test_bad_costs_are_refused(bad):
    with pytest.raises(UsageError, match="backward_input must be a number"):
        BlockCost(forward=1, backward_input=bad, backward_weight=1)
    with pytest.raises(UsageError, match="transfer must be a number"):
        Costs(blocks=Costs.unit(1).blocks, transfer=bad)
    with pytest.raises(UsageError, match="microbatches must be a whole number"):
        Case(costs=Costs.unit(1), ranks=1, microbatches=bad)


@pytest.mark.parametrize(
    ("text", "size"),
    [("64GiB", 2**36), ("1.5 gb", 15 * 10**8), ("8Gi", 2**33), (" 1_000 ", 1000), ("2e9", 2 * 10**9), (7.0, 7)],
)
def test_sizes(text, size):
    assert parse_bytes(text) == size
    assert parse_bytes(format_bytes(size)) == pytest.approx(size, rel=0.005)


@pytest.mark.parametrize("text", ["", "-1GiB", "8G", "1,5GB", "nan", "1e99", -1, True])
def test_bad_or_ambiguous_sizes(text):
    with pytest.raises(UsageError):
        parse_bytes(text)


def test_planning_imports_no_torch():
    program = (
        "import sys, stageloom.schedules as s\n"
        "case = s.Case(costs=s.Costs.unit(2), ranks=2, microbatches=2)\n"
        "s.format_timeline(s.simulate(s.search(case, effort=0.1), case.costs).timeline)\n"
        "sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
