"""What a run's folder holds, whether or not the run has finished."""

import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from stageloom.core import UsageError
from stageloom.profiler import Plan, read_plan
from stageloom.trainer._run.folder import CONFIG, METRICS, PREDICTION, SUMMARY
from stageloom.trainer._text import read_text

_MAX_METRICS_CHARACTERS = 1 << 30
_MAX_CHARACTERS = 1 << 20


@dataclass(frozen=True)
class Run:
    """The metrics, prediction, config and summary of a run."""

    #: For each key in metrics.jsonl, its steps and values.
    series: dict[str, list[tuple[float, float]]]
    plan: Plan | None
    config: str
    #: None and empty until the run has finished.
    step_seconds: float | None
    #: For a microbatch of the data's mean size, where the plan's own time is for the largest.
    predicted_seconds: float | None
    peak_bytes: list[float]

    @property
    def steps(self) -> int:
        return round(max((step for step, _ in self.series.get("step", ())), default=0))

    def settings(self) -> dict[str, str]:
        """By dotted key. Empty if the config cannot be read."""
        try:
            # A resolved config has no aliases, with which a small file could unfold into a huge one.
            has_aliases = any(isinstance(each, yaml.AliasEvent) for each in yaml.parse(self.config, yaml.SafeLoader))
            sections = {} if has_aliases else dict(yaml.safe_load(self.config))
        except (yaml.YAMLError, ValueError, TypeError, RecursionError):
            return {}
        return {
            f"{name}.{key}": value if isinstance(value, str) else json.dumps(value, default=str, skipkeys=True)
            for name, section in sections.items()
            if isinstance(section, dict)
            for key, value in section.items()
        }


def read_run(folder: Path) -> Run:
    if not (folder / METRICS).exists():
        raise UsageError(f"{folder} has no {METRICS}. Name a run's folder, or a file from `stageloom plan`.")
    plan = read_plan(folder / PREDICTION) if (folder / PREDICTION).exists() else None
    config = read_text(folder / CONFIG, "the config", _MAX_CHARACTERS) if (folder / CONFIG).exists() else ""
    return Run(_series(folder / METRICS), plan, config, *_measured(folder / SUMMARY))


def _series(path: Path) -> dict[str, list[tuple[float, float]]]:
    series = defaultdict(list)
    lines = read_text(path, "the metrics", _MAX_METRICS_CHARACTERS).split("\n")
    for number, line in enumerate(lines, 1):
        record = _object(line)
        if _is_number(record.get("step")):
            for key, value in record.items():
                if _is_number(value):
                    series[key].append((record["step"], value))
        elif line.strip() and number < len(lines):  # A last line with no end may still be being written.
            raise UsageError(f"{path}, line {number}, is not a JSON object with a step. Mend that line, or delete it.")
    return dict(series)


def _measured(path: Path) -> tuple[float | None, float | None, list[float]]:
    if not path.exists():
        return None, None, []
    match _object(read_text(path, "the summary", _MAX_CHARACTERS)):
        case {
            "version": 1,
            "measured_step_seconds": time,
            "predicted_step_seconds": predicted,
            "measured_peak_bytes": list(peaks),
        } if all(_is_number(value) and value > 0 for value in (time, predicted, *peaks)):
            return time, predicted, peaks
    raise UsageError(f"{path} is not a version 1 summary with its times and peaks. Restore it, or delete it.")


def _object(text: str) -> dict[str, Any]:
    try:
        record = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return record if isinstance(record, dict) else {}


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e100
