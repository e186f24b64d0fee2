"""Which step has had the best held-out figure. It is saved with each step, so going back restores it too."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from stageloom.core import UsageError
from stageloom.trainer._text import counted

#: A kept checkpoint. None is the newest.
StepChoice = int | Literal["best"] | None


class Best(NamedTuple):
    """The first three fields say what is compared. Figures that differ in any of them are never compared."""

    #: Its key in metrics.jsonl.
    figure: str
    highest: bool
    #: The held-out examples' fingerprint.
    data: str
    #: 0 and None until a figure has been finite.
    step: int = 0
    value: float | None = None
    #: The last value that gained more than evaluation.min_delta, and the evaluations since.
    mark: float | None = None
    waited: int = 0
    #: The first and the last step that were compared.
    since: int = 0
    until: int = 0
    #: The best steps of the run's earlier comparisons. Their checkpoints stay.
    earlier: Sequence[int] = ()

    @classmethod
    def of(cls, progress: dict[str, Any]) -> "Best | None":
        return cls(**found) if (found := progress.get("best")) else None

    @property
    def steps_to_keep(self) -> list[int]:
        return [*self.earlier, self.step] if self.step else [*self.earlier]

    def after(self, step: int, value: float | None, min_delta: float) -> "Best":
        """Of equal figures the first is the best."""

        def gain(over: float | None) -> float:
            if value is None or not math.isfinite(value):
                return -math.inf
            return math.inf if over is None else value - over if self.highest else over - value

        best = self._replace(since=self.since or step, until=step, waited=self.waited + 1)
        best = best._replace(step=step, value=value) if gain(self.value) > 0 else best
        return best._replace(mark=value, waited=0) if gain(self.mark) > min_delta else best

    def describe(self) -> str:
        if self.value is None:
            return f"none, since {self.figure} has never been finite"
        among = f"steps {self.since} to {self.until}"
        return f"step {self.step}, whose {self.figure} of {self.value:.6g} is the best of {among}"

    def describe_wait(self, min_delta: float) -> str:
        by = f" by more than {min_delta:g}" if min_delta else ""
        return f"{self.figure} has not improved{by} in {counted(self.waited, 'evaluation')}"


def step_choice(text: str | int | None) -> StepChoice:
    """From what was given as --step."""
    if text is None:
        return None
    if (word := str(text).strip().lower()) == "best":
        return "best"
    if not (word.isascii() and word.isdecimal() and len(word) < 20):
        raise UsageError(f"--step takes a checkpoint's step or `best`, not {word[:40]!r}")
    return int(word)
