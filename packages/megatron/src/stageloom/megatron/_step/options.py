"""What the user asks of the schedule."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from stageloom.core import UsageError
from stageloom.schedules import Schedule, validate
from stageloom.schedules._internal import V_KINDS, OpKind, canonical_kind, canonical_mode, parse_bytes

_OTHER_PLACEMENT = (
    "needs another placement: its stages go down the ranks and back up, and Megatron puts chunk c of rank r at stage "
    "c * ranks + r, with the loss on the last rank. Use auto, or stageloom.schedules.Pipeline on the model's blocks."
)


@dataclass(frozen=True)
class Options:
    """The step function's own settings."""

    schedule: str | Schedule
    recompute: str | None
    memory_limit: float | None
    kernels: tuple[tuple[str, str], ...] | None
    timeout: float

    @classmethod
    def checked(
        cls,
        schedule: str | Schedule,
        recompute: str | None,
        memory_limit: float | str | None,
        kernels: Mapping[str, str] | None,
        timeout: float,
    ) -> Options:
        if isinstance(schedule, Schedule):
            validate(schedule)
            if any(stage.rank != index % schedule.ranks for index, stage in enumerate(schedule.stages)):
                raise UsageError(f"This schedule {_OTHER_PLACEMENT}")
            if not in_microbatch_order(schedule):
                raise UsageError(
                    "The step function reads an iterator, so each stage must run its forwards in microbatch order."
                )
        elif (schedule := canonical_kind(schedule)) in V_KINDS:
            raise UsageError(f"{schedule} {_OTHER_PLACEMENT}")
        if not isinstance(timeout, int | float) or not 0 < timeout < 1e9:
            raise UsageError(f"timeout must be a positive number of seconds, not {timeout!r}")
        if kernels is not None and not isinstance(kernels, Mapping):
            raise UsageError(f"kernels must be a dict of the backend's choices, or {{}} for torch's, not {kernels!r}")
        return cls(
            schedule,
            None if recompute is None else canonical_mode(recompute),
            None if memory_limit is None else parse_bytes(memory_limit),
            None if kernels is None else tuple(sorted(kernels.items())),
            timeout,
        )

    def check_shape(self, ranks: int, chunks: int, microbatches: int) -> None:
        request = self.schedule
        if isinstance(request, Schedule):
            wanted = request.ranks, len(request.stages), request.microbatches
            if wanted != (ranks, ranks * chunks, microbatches):
                raise UsageError(
                    "The schedule is for {} ranks, {} stages and {} microbatches, ".format(*wanted)
                    + f"but the step has {ranks}, {ranks * chunks} and {microbatches}."
                )
        elif chunks > 1 and request not in ("auto", "interleaved"):
            raise UsageError(
                f"{request} has one model chunk on each rank, and this model has {chunks}. "
                "Use auto or interleaved, or build the model without virtual pipeline stages."
            )


def in_microbatch_order(schedule: Schedule) -> bool:
    following = [0] * len(schedule.stages)
    for stage, kind, microbatch in (op for row in schedule.order for op in row):
        if kind is OpKind.FORWARD:
            if microbatch != following[stage]:
                return False
            following[stage] += 1
    return True
