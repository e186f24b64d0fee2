import math
import random
from collections import defaultdict
from dataclasses import replace
from itertools import combinations, pairwise

import pytest

from packages.schedules.tests.plan.samples import named, random_costs
from stageloom.core import UsageError
from stageloom.schedules import KINDS, BlockCost, Costs, generate, place, simulate, validate


def sizes(stages):
    return [stage.stop - stage.start for stage in stages]


def assert_in_microbatch_order(schedule, microbatches):
    turns = defaultdict(list)
    for stage, kind, microbatch in (op for row in schedule.order for op in row):
        for part in {"B": "IW"}.get(kind, kind):
            turns[stage, part].append(microbatch)
    assert list(turns.values()) == [list(range(microbatches))] * (3 * len(schedule.stages))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("ranks", [1, 2, 3, 4, 5, 6])
def test_any_number_of_microbatches(kind, ranks):
    rng = random.Random(ranks)
    for microbatches in range(1, 3 * ranks + 2):
        chunks = rng.randint(1, 4) if kind == "interleaved" else None
        for costs in (None, random_costs(rng, 4 * ranks + 1, extras=True)):
            stages = place(kind, ranks, 4 * ranks + 1, stages_per_rank=chunks)
            schedule = generate(kind, stages, microbatches, costs=costs)
            validate(schedule)
            assert_in_microbatch_order(schedule, microbatches)


@pytest.mark.parametrize("p", [2, 3, 4, 8])
def test_published_bubbles_and_peaks(p):
    m, f, i, w, held, stash = 4 * p, 6, 8, 2, 10, 4
    half = BlockCost(forward=3, backward_input=4, backward_weight=1, activation=5, weight_stash=2)
    costs = Costs(blocks=[half] * 2 * p)
    formulas = {
        "gpipe": ((p - 1) * (f + i + w), lambda r: m * held),
        "1f1b": ((p - 1) * (f + i + w), lambda r: (p - r) * held),
        "interleaved": ((p - 1) * (f + i + w) / 2, lambda r: (3 * p - 1 - 2 * r) * held / 2),
        "zb-h1": ((p - 1) * (f + i - w), lambda r: (p - r) * held + r * stash),
        "zb-h2": ((p - 1) * (f + i - 2 * w), lambda r: (2 * p - 2 * r - 1) * held + 2 * r * stash),
    }
    for kind, (bubble, peak) in formulas.items():
        result = simulate(named(kind, p, m), costs)
        assert result.step_time - m * (f + i + w) == bubble, kind
        assert result.peak_memory == tuple(map(peak, range(p))), kind


@pytest.mark.parametrize("p", [2, 3, 4, 5, 8, 9, 16])
def test_v_shapes(p):
    m, one_f_one_b = 4 * p, 6 * (p - 1)
    results = {kind: simulate(named(kind, p, m), Costs.unit(2 * p)) for kind in KINDS[5:]}
    bubbles = {kind: result.step_time - 6 * m for kind, result in results.items()}
    assert results["zb-v"].span_bubble_rate == 0
    assert results["zb-v"].peak_memory == (2 * p,) * p
    assert (bubbles["dualpipe-v"], max(results["dualpipe-v"].peak_memory)) == (p - 1, 2 * p + 1)
    assert bubbles["v-half"] <= one_f_one_b / 2
    assert max(results["v-half"].peak_memory) == 2 * math.ceil((p + 1) / 2)
    assert bubbles["v-min"] <= 4 * p
    assert max(results["v-min"].peak_memory) == 2 * math.ceil((p + 2) / 3)


@pytest.mark.parametrize("microbatches", [9, 10, 11, 13, 7])
def test_interleaving_keeps_its_bubble_when_the_ranks_do_not_divide_the_microbatches(microbatches):
    result = simulate(named("interleaved", 4, microbatches), Costs.unit(8))
    assert result.step_time - 6 * microbatches == 9


@pytest.mark.parametrize("kind", KINDS[3:])
def test_a_backward_is_split_only_for_a_reason(kind):
    schedule = named(kind, 4, 12)
    for row in schedule.order:
        for op, following in pairwise(row):
            if op.kind == "I" and following == op._replace(kind="W"):
                assert op.stage > 0
                assert schedule.stages[op.stage - 1].rank != schedule.stages[op.stage].rank


@pytest.mark.parametrize(
    ("blocks", "expected"), [(8, [2, 2, 2, 2]), (9, [3, 2, 2, 2]), (10, [3, 2, 2, 3]), (11, [3, 2, 3, 3])]
)
def test_spare_blocks_go_to_the_ends(blocks, expected):
    assert sizes(place("1f1b", 4, blocks)) == sizes(place("zb-v", 2, blocks)) == expected


def test_layouts():
    assert [stage.rank for stage in place("Interleaved", 2, 6, stages_per_rank=3)] == [0, 1, 0, 1, 0, 1]
    assert place("ZB_V", 2, 10, split=[1, 2, 3, 4]) == ((0, 1, 0), (1, 3, 1), (3, 6, 1), (6, 10, 0))


@pytest.mark.parametrize("seed", range(20))
def test_the_balanced_cut_is_the_best_of_all_cuts(seed):
    costs = random_costs(random.Random(seed), 11)

    def score(edges):
        return sum(sum(block.work for block in costs.blocks[a:b]) ** 4 for a, b in pairwise([0, *edges, 11]))

    found = [stage.start for stage in place("auto", 4, 11, costs=costs, stages_per_rank=1)][1:]
    assert score(found) == min(map(score, combinations(range(1, 11), 3)))


def test_a_heavy_head_gets_a_stage_of_its_own():
    light, layer, head = (BlockCost(forward=t, backward_input=t, backward_weight=t) for t in (0.01, 1, 8))
    assert sizes(place("1f1b", 2, 10, costs=Costs(blocks=[light, *[layer] * 8, head]))) == [9, 1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: place("zb-v", 4, 7), "needs at least 8 blocks, but the model has 7"),
        (lambda: place("interleave", 2, 8), "Did you mean 'interleaved'"),
        (lambda: place("1f1b", 2, 8, stages_per_rank=2), "one stage a rank"),
        (lambda: place("1f1b", 2, 8, split=[4, 3]), "adds up to 7 blocks"),
        (lambda: place("1f1b", 2, 8, split=[8, 0]), "Each entry of split"),
        (lambda: place("interleaved", 2, 8, split=[2, 3, 3]), "same number of stages"),
        (lambda: place("1f1b", 0, 8), "ranks must be"),
        (lambda: generate("zb-v", place("interleaved", 2, 8), 4), r"ranks \[0, 1, 1, 0\]"),
        (lambda: generate("1f1b", place("1f1b", 2, 8), 0), "microbatches must be"),
        (lambda: generate("1f1b", place("1f1b", 64, 64), 60000), "over the limit"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(UsageError, match=message):
        call()


def test_a_very_deep_model_is_still_balanced():
    costs = random_costs(random.Random(0), 2000)
    loads = [sum(block.work for block in costs.blocks[a:b]) for a, b, _ in place("1f1b", 100, 2000, costs=costs)]
    assert max(loads) <= sum(loads) / 100 + max(block.work for block in costs.blocks)


@pytest.mark.parametrize("kind", ["1f1b", "zb-h2", "interleaved"])
@pytest.mark.parametrize("microbatches", [8, 160])
def test_a_memory_limit_moves_blocks_to_ranks_with_room(kind, microbatches):
    costs = Costs(blocks=[replace(block, weight_stash=0, state=1) for block in Costs.unit(32).blocks])

    def placed(limit):
        stages = place(kind, 4, 32, costs=costs, memory_limit=limit, microbatches=microbatches)
        return stages, max(simulate(generate(kind, stages, microbatches, costs=costs), costs).peak_memory)

    balanced, peak = placed(None)
    assert placed(0.85 * peak)[1] <= 0.85 * peak
    assert placed(peak)[0] == placed(10)[0] == balanced
    assert place(kind, 4, 32, costs=costs, memory_limit=0.85 * peak, microbatches=8, recompute=True) == balanced


def test_a_memory_limit_counts_the_larger_groups_of_an_uneven_interleaved_step():
    costs = Costs(blocks=[replace(block, weight_stash=0, state=1) for block in Costs.unit(52).blocks])

    def peak(limit):
        stages = place("interleaved", 8, 52, costs=costs, stages_per_rank=4, memory_limit=limit, microbatches=23)
        return max(simulate(generate("interleaved", stages, 23), costs).peak_memory)

    assert peak(limit := 0.97 * peak(None)) <= limit
