"""Turning the options of `stageloom schedule` into a case, and refusing those that cannot go together."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from stageloom.core import UsageError
from stageloom.schedules import BlockCost, Case, Costs, Schedule
from stageloom.trainer._config.checks import byte_size
from stageloom.trainer._workflows.schedule.plans import ScheduleOptions

_ONE_STAGE_A_RANK = ("gpipe", "1f1b", "zb-h1", "zb-h2")


def check_combination(
    kind: str | None, source: Path | None, compare: bool, stages_per_rank: int | None, split: str | None
) -> None:
    if sum((kind is not None, source is not None, compare)) > 1:
        raise UsageError("--kind, --from and --compare each choose the schedule. Give one of them.")
    if source and stages_per_rank is not None:
        raise UsageError("The schedule in --from already has its stages. Leave out --stages-per-rank.")
    if compare and split is not None:
        raise UsageError("One --split cannot suit every kind. Leave it out, or name a --kind.")


def check_outputs(outputs: Sequence[Path | None], inputs: Sequence[Path | None]) -> None:
    """Refuse, before a long search, to write over an input, over another output or to a folder."""
    taken = {path.resolve(): "an input" for path in inputs if path}
    for path in filter(None, outputs):
        if path.is_dir():
            raise UsageError(f"{path} is a folder. Name a file to write.")
        if path.resolve() in taken:
            raise UsageError(f"{path} is also {taken[path.resolve()]}. Write to another file.")
        taken[path.resolve()] = "another output"


def check_shape(given: Schedule, case: Case) -> None:
    for name in ("ranks", "microbatches"):
        if (found := getattr(given, name)) != (wanted := getattr(case, name)):
            raise UsageError(
                f"The schedule has {found} {name}, not {wanted}. To price it as it is, use --{name} {found}."
            )


def unit_blocks(kind: str, ranks: int, options: ScheduleOptions) -> int:
    """One block for each stage, unless a split says otherwise."""
    if options.split is not None:
        return sum(options.split)
    return max(1, ranks) * max(1, options.stages_per_rank or (1 if kind in _ONE_STAGE_A_RANK else 2))


def unit_case(ranks: int | None, microbatches: int | None, blocks: int) -> Case:
    """Each rank's F, I, W and activations add up to 1 however it is cut, so that kinds can be compared."""
    if ranks is None or microbatches is None:
        raise UsageError("Give a case file, or both --ranks and --microbatches for unit costs.")
    try:
        case = Case(costs=Costs.unit(blocks), ranks=ranks, microbatches=microbatches)
    except UsageError as error:
        raise UsageError(f"Unit costs for {ranks} ranks, in {blocks} blocks: {error}") from None
    share = ranks / blocks
    block = BlockCost(forward=share, backward_input=share, backward_weight=share, activation=share, weight_stash=share)
    return replace(case, costs=Costs(blocks=(block,) * blocks))


def overridden(case: Case, ranks: int | None, microbatches: int | None, memory_limit: str | None) -> Case:
    return Case(
        costs=case.costs,
        ranks=case.ranks if ranks is None else ranks,
        microbatches=case.microbatches if microbatches is None else microbatches,
        memory_limit=case.memory_limit if memory_limit is None else _limit(memory_limit),
    )


def _limit(text: str) -> float | None:
    if text.strip().lower() == "none":
        return None
    # With unit costs, a limit such as 2.5 is meant as it stands.
    return float(text) if re.fullmatch(r"[0-9]*\.[0-9]+", text) else byte_size("--memory-limit", text)
