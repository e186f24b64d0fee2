"""Damaged files are refused, or give something that can be planned, simulated, drawn and written again."""

import random
from contextlib import suppress
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from packages.core.tests.fuzzing import fuzz, mutate_json, mutate_text
from packages.schedules.tests.plan.samples import named, random_costs, random_schedule
from stageloom.core import UsageError
from stageloom.schedules import (
    Case,
    Costs,
    DoesNotFit,
    format_timeline,
    lower_bound,
    read_case,
    read_schedule,
    search,
    simulate,
    with_recompute,
    write_case,
    write_schedule,
    write_svg,
    write_trace,
)
from stageloom.schedules._internal import format_bytes, parse_bytes
from stageloom.schedules._plan import limits


def check(outcomes):
    print(outcomes)
    assert outcomes["accepted"]
    assert outcomes["refused"]


def draw(result, folder, limit=None):
    format_timeline(result.timeline)
    write_trace(folder / "trace.json", None, result.timeline)
    write_svg(folder / "step.svg", {"step": result}, memory_limit=limit)
    ElementTree.parse(folder / "step.svg")


@pytest.mark.parametrize(("suffix", "mutate"), [("json", mutate_json), ("txt", mutate_text), ("csv", mutate_text)])
def test_schedules(tmp_path, suffix, mutate):
    def read(path):
        schedule = read_schedule(path)
        draw(simulate(with_recompute(schedule, "bubble"), Costs.unit(sum(schedule.split))), tmp_path)
        write_schedule(tmp_path / "again.txt", schedule)
        assert read_schedule(tmp_path / "again.txt") == schedule

    path, samples = tmp_path / f"schedule.{suffix}", []
    other = named("1f1b", 2, 1) if suffix == "csv" else random_schedule(random.Random(1), 2, 2, 4)
    for schedule in named("zb-v", 2, 2), other:
        write_schedule(path, schedule)
        samples.append(path.read_bytes())
    check(fuzz(read, samples, path, mutate, cases=120))


def test_cases(tmp_path):
    def read(path):
        case = read_case(path)
        lower_bound(case)
        case = replace(case, microbatches=min(case.microbatches, 4))
        try:
            found = search(case, effort=0)
        except DoesNotFit as refusal:
            case = replace(case, memory_limit=refusal.smallest_limit)
            found = search(case, effort=0)
        result = simulate(found, case.costs)
        assert case.memory_limit is None or max(result.peak_memory) <= case.memory_limit
        draw(result, tmp_path, case.memory_limit)

    path, samples, costs = tmp_path / "case.json", [], random_costs(random.Random(0), 3, True)
    for limit in (None, 400):
        write_case(path, Case(costs=costs, ranks=2, microbatches=2, memory_limit=limit))
        samples.append(path.read_bytes())
    check(fuzz(read, samples, path, mutate_json, cases=30))


def test_sizes(tmp_path):
    def read(path):
        size = parse_bytes(path.read_text(errors="replace"))
        assert 0 <= size <= limits.MAX_AMOUNT
        with suppress(UsageError):  # rounding may carry it past the largest
            assert parse_bytes(format_bytes(size)) == pytest.approx(size, rel=0.01)

    check(fuzz(read, [b"64GiB", b"1.5 GB", b"1_000", b"2e9 bytes"], tmp_path / "size", mutate_text, cases=120))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "rank 0: " + "0F0 " * 101),
        ("a.txt", "".join(f"rank {rank}:\n" for rank in range(7000))),
        ("a.csv", "0F0\n" * 2049),
        ("a.json", "[" + "[]," * 10**4 + "0]"),
    ],
    ids=["operations", "lines", "rows", "values"],
)
def test_a_huge_schedule_is_refused_before_it_is_built(tmp_path, monkeypatch, name, text):
    monkeypatch.setattr(limits, "MAX_OPERATIONS", 100)
    monkeypatch.setattr("stageloom.core._documents.MAX_FILE_ITEMS", 10**4)
    (tmp_path / name).write_text(text)
    with pytest.raises(UsageError, match=r"at most|more than the limit"):
        read_schedule(tmp_path / name)
