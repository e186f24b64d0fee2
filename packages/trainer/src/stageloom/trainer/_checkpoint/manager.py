"""A run's `checkpoints` folder. A checkpoint is partial until all its parts are there, and one rename finishes it."""

import json
import re
import shutil
import uuid
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from stageloom.core import UsageError
from stageloom.trainer._checkpoint.best import Best, StepChoice
from stageloom.trainer._checkpoint.chunks import Held, Record
from stageloom.trainer._checkpoint.manifest import VERSION, Checkpoint, DamagedError, refuse_newer
from stageloom.trainer._checkpoint.parts import write_part
from stageloom.trainer._files import matching, sync, write_whole
from stageloom.trainer._run.folder import CHECKPOINTS, METRICS

_FINISHED = re.compile(r"step-(\d{8,})")
_PARTIAL = re.compile(r"step-(\d{8,})\.\w+\.partial")
_HEAD = "head.json"


class CheckpointManager:
    """Lists, finishes and prunes a run's checkpoints."""

    def __init__(self, run: Path, *, keep_all: bool = False) -> None:
        self.folder = run / CHECKPOINTS
        self._keep_all = keep_all

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:08d}"

    def steps(self) -> list[int]:
        """Of the finished checkpoints, the newest first."""
        return [step for step, _ in self._named(_FINISHED)]

    def newest(self) -> int:
        return max(self.steps(), default=0)

    def find(self, choice: StepChoice) -> int:
        """The step of a kept checkpoint. A refusal lists those that there are."""
        run, steps = self.folder.parent, self.steps()
        if choice == "best":
            if not ((best := self.best(self.newest())) and best.step):
                why = "it has none yet" if best or not steps else "that takes training with evaluation.best=loss"
                is_damaged = steps and not self._progress(steps[0])
                why = f"{self.path(steps[0])}, which would name it, is damaged" if is_damaged else why
                raise UsageError(f"{run} has no best checkpoint: {why}. It has {self._listed()}.")
            choice = best.step
        if (step := self.newest() if choice is None else choice) not in steps:
            raise UsageError(f"{run} has no checkpoint of step {step}; it has {self._listed()}")
        return step

    def best(self, step: int) -> Best | None:
        """As it stood at that checkpoint."""
        return Best.of(self._progress(step))

    def _progress(self, step: int) -> Record:
        with suppress(DamagedError):
            return Checkpoint.read(self.path(step)).progress
        return {}

    def _listed(self) -> str:
        return ", ".join(map(str, reversed(self.steps()))) or "none"

    def partial(self, lineage: str, step: int) -> "PartialCheckpoint":
        """Parts belong together only if they come from one lineage: ranks that started from the same state."""
        return PartialCheckpoint(self, self.path(step).with_suffix(f".{lineage}.partial"), step)

    def partial_bytes(self) -> int:
        """It changes while any host is writing."""
        size = 0
        for path in matching(self.folder, "*.partial/rank-*/*"):
            with suppress(OSError):
                size += path.stat().st_size
        return size

    def finish_partials(self) -> None:
        for step, path in self._named(_PARTIAL):
            PartialCheckpoint(self, path, step).finish()

    def tidy(self) -> None:
        """Finish the partial ones that are whole, and remove the others. No rank may have anything left to write."""
        self.finish_partials()
        for _, path in self._named(_PARTIAL):
            shutil.rmtree(path, ignore_errors=True)

    def prune(self, step: int, keep: int, best: Best | None = None) -> None:
        """Called only when the checkpoint of `step` is safely on disk.

        A run may go back to any of those that are kept, so the best step of each stays too.
        """
        earlier = [each for each in self.steps() if each < step and not self._keep_all]
        kept, spare = earlier[: keep - 1], earlier[keep - 1 :]
        bests = filter(None, (best, *map(self.best, kept))) if best and spare else ()
        for old in set(spare).difference(*(each.steps_to_keep for each in bests)):
            # Renamed first, so that a kill leaves no half of a checkpoint under a finished name.
            with suppress(OSError):
                self.path(old).rename(self.path(old).with_suffix(".old.partial"))
        for begun, path in self._named(_PARTIAL):
            if begun <= step:
                shutil.rmtree(path, ignore_errors=True)

    def set_aside(self, step: int) -> Path:
        """Free a damaged checkpoint's name. It is kept, since the fault may lie elsewhere."""
        return self.path(step).rename(self.path(step).with_suffix(f".{uuid.uuid4().hex[:8]}.damaged"))

    def refusal(self, step: int, error: OSError) -> UsageError:
        safe = f" The checkpoint of step {newest} is unharmed." if (newest := self.newest()) else ""
        return UsageError(
            f"step {step} cannot be saved in {self.folder}: {error.strerror or error}.{safe} "
            "Make room there, and run the same command again."
        )

    def _named(self, pattern: re.Pattern[str]) -> list[tuple[int, Path]]:
        paths = matching(self.folder, "step-*")
        return sorted(((int(match[1]), p) for p in paths if (match := pattern.fullmatch(p.name))), reverse=True)


@dataclass(frozen=True)
class PartialCheckpoint:
    """Any process may add to it or finish it, at the same time as others."""

    checkpoints: CheckpointManager
    path: Path
    step: int

    def announce(self, rank: int) -> None:
        """Say that this rank's state has survived, so that its replicas need not write it."""
        try:
            self.path.mkdir(exist_ok=True)
            (self.path / f"{rank}.present").touch()
        except OSError as error:
            if self.step > self.checkpoints.newest():
                raise self.checkpoints.refusal(self.step, error) from None

    def withdraw(self, rank: int) -> None:
        """Undo `announce`. The folder goes if that leaves it empty."""
        with suppress(OSError):
            (self.path / f"{rank}.present").unlink()
            self.path.rmdir()

    def present(self) -> set[int]:
        return {int(path.stem) for path in matching(self.path, "*.present")}

    def add(self, rank: int, groups: Collection[int], held: Held, about: Record, progress: Record) -> None:
        """Write the chunks of these groups."""
        try:
            self.path.mkdir(exist_ok=True)
            if missing := set(groups) - {group for part in self._parts() for group in part["groups"]}:
                if 0 in missing:
                    head = {"version": VERSION, "about": about, "progress": progress}
                    write_whole(self.path / _HEAD, json.dumps(head).encode())
                part = write_part(self.path, rank, [entry for entry in held if entry[0].group in missing])
                name = part["file"].partition("/")[0]
                write_whole(self.path / f"{name}.part", json.dumps({**part, "groups": sorted(missing)}).encode())
        except (OSError, ValueError) as error:
            if self.step <= self.checkpoints.newest():
                return  # Others have finished this step or a later one, and taken the folder away.
            for spoilt in matching(self.path, f"rank-{rank}-*/"):
                if not spoilt.with_suffix(".part").exists():
                    shutil.rmtree(spoilt, ignore_errors=True)
            raise self.checkpoints.refusal(self.step, error) if isinstance(error, OSError) else error from None

    def finish(self) -> bool:
        """Make it a checkpoint if it is whole. Returns whether the step has one."""
        try:
            if self.step not in self.checkpoints.steps() and (whole := self._whole()):
                whole.write()
                # A run that resumes from here needs the lines up to here.
                with suppress(FileNotFoundError):
                    sync(self.checkpoints.folder.parent / METRICS)
                sync(self.path)
                self._clear(self.path.rename(self.checkpoints.path(self.step)))
                sync(self.checkpoints.folder)
                self.checkpoints.prune(self.step, whole.about["config"]["checkpoint"]["keep"], Best.of(whole.progress))
        except OSError as error:
            if self.step > self.checkpoints.newest():
                raise self.checkpoints.refusal(self.step, error) from None
        return self.step in self.checkpoints.steps()

    def _parts(self) -> list[Record]:
        """Those whose file is all there. In a copy of a run that was saving, some may not be."""
        parts = []
        for path in matching(self.path, "*.part"):
            part = json.loads(path.read_bytes())
            with suppress(FileNotFoundError):
                if (self.path / part["file"]).stat().st_size == part["bytes"]:
                    parts.append(part)
        return parts

    def _whole(self) -> Checkpoint | None:
        if not (self.path / _HEAD).exists():
            return None
        refuse_newer(head := json.loads((self.path / _HEAD).read_bytes()), self.path)
        about, progress = head["about"], head["progress"]
        missing, parts = set(range(len(about["groups"]))), []
        for part in self._parts():
            if used := missing.intersection(part.pop("groups")):
                parts.append({**part, "chunks": [chunk for chunk in part["chunks"] if chunk["group"] in used]})
                missing -= used
        return None if missing else Checkpoint(self.path, about, progress, parts)

    @staticmethod
    def _clear(folder: Path) -> None:
        """Remove what only the partial checkpoint needed, and parts that were cut short or written twice."""
        used = {part["file"].partition("/")[0] for part in Checkpoint.read(folder).parts}
        for path in (*matching(folder, "*.part"), *matching(folder, "*.present"), folder / _HEAD):
            path.unlink(missing_ok=True)
        for path in matching(folder, "rank-*/"):
            if path.name not in used:
                shutil.rmtree(path, ignore_errors=True)


def groups_to_write(about: Record, rank: int, present: Collection[int] | None = None) -> set[int]:
    """Each group falls to the first of its ranks that is present."""
    survivors = ([each for each in ranks if present is None or each in present] for ranks in about["groups"])
    return {group for group, ranks in enumerate(survivors) if ranks[:1] == [rank]}
