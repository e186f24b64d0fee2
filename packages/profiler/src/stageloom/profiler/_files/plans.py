"""A plan's file. It holds the part of the profile that the plan rests on, so it can be priced and drawn again."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from stageloom.core._internal import PathLike, document, naming, parse_json, write_text
from stageloom.profiler._files.records import from_record, unversioned, versioned_text
from stageloom.profiler._plan.candidates import Rejection
from stageloom.profiler._plan.layout import Layout
from stageloom.profiler._plan.plan import Plan
from stageloom.profiler._plan.price import price
from stageloom.profiler._plan.search import Ranking, Trial
from stageloom.profiler._profile import Profile
from stageloom.profiler._values import LATER, Bytes, Checked, Count
from stageloom.schedules import Schedule

#: For readers of the file. They are worked out again when it is read.
_PREDICTED = ("step_seconds", "tokens_per_second", "bubble_rate", "peak_bytes")


@dataclass(frozen=True, kw_only=True)
class _Stored(Checked):
    """What a plan's file holds."""

    layout: Layout
    global_batch: Count
    sequence_length: Count
    memory_limit: Bytes | None
    #: In its place, one for each pipeline rank.
    memory_limits: tuple[Bytes, ...] = field(default=(), metadata=LATER)
    #: The lines of a schedule's text form.
    schedule: tuple[str, ...]
    profile: Profile
    trials: tuple[Trial, ...]
    rejected: tuple[Rejection, ...]


def write_plan(path: PathLike, plan: Plan, *, ranking: Ranking | None = None) -> None:
    """With a `ranking`, the file also keeps what else was tried, for a report."""
    layout = plan.layout
    used = tuple(
        each
        for each in plan.profile.measurements
        if (each.setting.sequence_length, each.setting.micro_batch) == (plan.sequence_length, layout.micro_batch)
        and each.setting.tensor in (1, layout.tensor)
        and (each.setting.expert, each.setting.context) == (layout.expert, layout.context)
    )
    others = [Trial.of(each, each.layout, each.step_seconds) for each in (ranking.plans if ranking else ())]
    stored = _Stored(
        layout=layout,
        global_batch=plan.global_batch,
        sequence_length=plan.sequence_length,
        memory_limit=None if isinstance(plan.memory_limit, tuple) else plan.memory_limit,
        memory_limits=plan.memory_limit if isinstance(plan.memory_limit, tuple) else (),
        schedule=tuple(str(plan.schedule).splitlines()),
        profile=replace(plan.profile, measurements=used),
        trials=_distinct([*others, *(ranking.trials if ranking else ())]),
        rejected=ranking.rejected if ranking else (),
    )
    predicted = {name: getattr(plan, name) for name in _PREDICTED}
    write_text(path, versioned_text("plan", stored, predicted=predicted))


def read_plan(path: PathLike) -> Plan:
    return read_ranking(path).plans[0]


def read_ranking(path: PathLike) -> Ranking:
    """A file's one plan, with the trials and rejections that were stored beside it."""
    with document(path, "the plan") as text:
        record = unversioned(parse_json(text), "plan")
        record.pop("predicted", None)
        stored = from_record(_Stored, record)
        with naming("schedule"):
            schedule = Schedule.parse("\n".join(stored.schedule))
        plan = price(
            stored.profile,
            stored.layout,
            global_batch=stored.global_batch,
            sequence_length=stored.sequence_length,
            memory_limit=stored.memory_limits or stored.memory_limit,
            schedule=schedule,
        )
    return Ranking((plan,), stored.rejected, stored.trials)


def _distinct(trials: Sequence[Trial]) -> tuple[Trial, ...]:
    """A plan that was priced in full stands for the trial that led to it."""
    found: dict[tuple[Layout, int], Trial] = {}
    for trial in trials:
        layout = trial.layout
        laps = len(layout.split) // layout.pipeline if layout.split else layout.stages_per_rank or 0
        key = replace(layout, split=None, stages_per_rank=None), laps if layout.schedule == "interleaved" else 0
        found.setdefault(key, trial)
    return tuple(found.values())
