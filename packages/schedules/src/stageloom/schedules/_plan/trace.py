"""Traces in the Trace Event format, which ui.perfetto.dev opens."""

from __future__ import annotations

import json
from collections.abc import Iterator

from stageloom.core._internal import PathLike, write_text
from stageloom.schedules._plan.operations import TRAITS
from stageloom.schedules._plan.simulator import Timeline

_Event = dict[str, object]


def write_trace(path: PathLike, measured: Timeline | None, simulated: Timeline | None) -> None:
    """Write a measured step above a simulated one. Each starts at zero, with a track and a memory counter per rank."""
    timelines = {"measured": measured, "simulated": simulated}
    events = [
        json.dumps(event, separators=(",", ":"))
        for process, (title, timeline) in enumerate(timelines.items(), 1)
        if timeline is not None
        for event in _events(process, title, timeline)
    ]
    write_text(path, '{"displayTimeUnit":"ms","traceEvents":[\n' + ",\n".join(events) + "\n]}\n")


def _events(process: int, title: str, timeline: Timeline) -> Iterator[_Event]:
    origin = min((row[0].start for row in timeline if row), default=0.0)
    yield {"ph": "M", "pid": process, "name": "process_name", "args": {"name": title}}
    yield {"ph": "M", "pid": process, "name": "process_sort_index", "args": {"sort_index": process}}
    for rank, row in enumerate(timeline):
        # Perfetto takes thread ids to be unique across processes, and 0 to be the idle thread.
        track = {"pid": process, "tid": process * 10_000 + rank}
        yield {"ph": "M", **track, "name": "thread_name", "args": {"name": f"rank {rank}"}}
        counted = any(span.memory for span in row)
        for op, start, end, memory in row:
            # Whole nanoseconds, so that rounding cannot make neighbours overlap.
            first, last = round((start - origin) * 1e9), round((end - origin) * 1e9)
            when = {"ts": first / 1e3, "dur": (last - first) / 1e3}
            details = {"stage": op.stage, "microbatch": op.microbatch}
            yield {"ph": "X", **track, **when, "name": str(op), "cat": TRAITS[op.kind].label, "args": details}
            if counted:
                name = f"rank {rank} memory"
                yield {"ph": "C", "pid": process, "ts": when["ts"], "name": name, "args": {"bytes": memory}}
