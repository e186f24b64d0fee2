"""A run's folder in host memory, where each of the host's ranks keeps its buffers."""

import fcntl
import hashlib
import os
import stat
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import count, islice
from pathlib import Path

from stageloom.core import UsageError
from stageloom.core.devices import HostCopier
from stageloom.trainer._checkpoint.chunks import Held
from stageloom.trainer._files import matching
from stageloom.trainer._train.configs.schema import Config
from stageloom.trainer._train.recovery.buffer import Snapshot, SnapshotBuffer


class HostMemory:
    """The folder, which the host's ranks and their supervisors share."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        #: Where a supervisor tells the ranks that it restarts that the last ones ran out of memory.
        self.failure_file = folder / "failure.note"
        #: It exists once the kernel has killed one of this command's ranks for lack of memory.
        self.kill_file = folder / "kill.note"
        #: Ranks touch it while they put off a stop signal.
        self.stop_file = folder / "stop.note"

    @classmethod
    def of(cls, config: Config, run_id: str) -> "HostMemory":
        """Neither a new run in an old place nor a copy of a run's folder writes to the original's memory."""
        name = hashlib.sha256(os.fsencode(f"{run_id} {config.run.folder.resolve()}")).hexdigest()[:24]
        return cls(config.recovery.memory_folder / f"stageloom-{name}")

    @classmethod
    def all_in(cls, folder: Path) -> list["HostMemory"]:
        """Those of all this user's runs."""
        return [cls(path) for path in matching(folder, "stageloom-*") if _is_own_folder(path)]

    def ranks(self) -> list[int]:
        """Those that have a buffer here."""
        return sorted({int(path.name.partition(".")[0]) for path in matching(self.folder, "*.slot")})

    def claim(self, rank: int, *, wait: bool) -> "RankMemory | None":
        """None while the rank lives, or another process is saving its step."""
        self._make()
        lock = _lock(self.folder / f"{rank}.lock", os.O_CREAT, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        return None if lock is None else RankMemory(self.folder, rank, lock)

    def name(self) -> str:
        """The same for just those ranks that share this folder, which a host's name does not tell in a container."""
        link = self.folder / "name.note"
        with suppress(FileExistsError):
            link.symlink_to(uuid.uuid4().hex)
        return str(link.readlink())

    def note_origin(self, run: Path) -> None:
        with suppress(FileExistsError):
            (self.folder / "origin.note").symlink_to(run.resolve())

    def origin(self) -> Path | None:
        """Where the folder of its run was."""
        with suppress(OSError):
            return (self.folder / "origin.note").readlink()
        return None

    def snapshots(self) -> list[Snapshot]:
        return [snapshot for path in matching(self.folder, "*.slot") if (snapshot := SnapshotBuffer(path).snapshot)]

    def whole(self, own: Snapshot, rank: int) -> Snapshot:
        """A rank's snapshot, with the shares that its replicas on this host have kept."""

        def held() -> Held:
            # Its own comes last, and so counts where replicas differ.
            paths = sorted(matching(self.folder, "*.slot"), key=lambda path: path.name.startswith(f"{rank}."))
            found = (snapshot for path in paths if (snapshot := SnapshotBuffer(path).snapshot))
            wanted = own.step, own.about["lineage"]
            return [entry for each in found if (each.step, each.about["lineage"]) == wanted for entry in each.held()]

        return replace(own, held=held)

    def stack_file(self, rank: int) -> Path:
        """Where a rank that hangs leaves its stack."""
        return self.folder / f"{rank}.stack"

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Held by a living run. It waits for a reaper that is still saving what an earlier one left."""
        lock = None
        while lock is None:
            self._make()
            lock = _lock(self.folder, 0, fcntl.LOCK_SH)
        try:
            yield
        finally:
            os.close(lock)
            self.remove_if_empty()

    @contextmanager
    def abandoned(self) -> Iterator[bool]:
        """Whether no living run has it. Then none can take it meanwhile. It waits for another that is saving it."""
        while (lock := _lock(self.folder, 0, fcntl.LOCK_EX | fcntl.LOCK_NB)) is None and self.folder.exists():
            if (shared := _lock(self.folder, 0, fcntl.LOCK_SH | fcntl.LOCK_NB)) is not None:
                os.close(shared)
                break
            time.sleep(0.2)
        try:
            yield lock is not None
        finally:
            if lock is not None:
                os.close(lock)

    def remove_if_empty(self) -> None:
        if not self.ranks():
            for path in (path for kind in ("lock", "stack", "note") for path in matching(self.folder, f"*.{kind}")):
                path.unlink(missing_ok=True)
            with suppress(OSError):
                self.folder.rmdir()

    def _make(self) -> None:
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(
                f"recovery.memory_dir {self.folder.parent} cannot be used: {error.strerror}. Choose another."
            ) from None
        if not _is_own_folder(self.folder) and os.path.lexists(self.folder):
            raise UsageError(f"{self.folder} belongs to another user. Choose another recovery.memory_dir.")


class RankMemory:
    """One rank's buffers."""

    def __init__(self, folder: Path, rank: int, lock: int) -> None:
        self.folder, self.rank = folder, rank
        self._lock: int | None = lock
        self._buffers = [SnapshotBuffer(path) for path in matching(folder, f"{rank}.*.slot")]

    @property
    def size(self) -> int:
        return sum(buffer.size for buffer in self._buffers)

    def snapshots(self) -> dict[int, Snapshot]:
        return {snapshot.step: snapshot for buffer in self._buffers if (snapshot := buffer.snapshot)}

    def reserve(self, buffers: int, size: int, copier: HostCopier) -> bool:
        """Have just this many, with the newest snapshots among them. Returns whether all are pinned."""
        self._buffers.sort(key=lambda buffer: -buffer.step)
        while len(self._buffers) > buffers:
            self._buffers.pop().remove()
        paths = (self.folder / f"{self.rank}.{number}.slot" for number in count())
        taken = {buffer.path for buffer in self._buffers}
        unused = (path for path in paths if path not in taken)
        self._buffers += map(SnapshotBuffer, islice(unused, buffers - len(taken)))
        pinned = [buffer.reserve(size, copier) for buffer in self._buffers]
        return all(pinned)

    def oldest_buffer(self, but: int = 0) -> SnapshotBuffer | None:
        """`but` is a step that has to stay."""
        return min((b for b in self._buffers if not but or b.step != but), key=lambda b: b.step, default=None)

    def keep_only(self, step: int) -> None:
        for buffer in self._buffers:
            if buffer.step != step:
                buffer.clear()

    def free(self) -> None:
        while self._buffers:
            self._buffers.pop().remove()

    def close(self) -> None:
        self._buffers.clear()
        if self._lock is not None:
            os.close(self._lock)
        self._lock = None


def _is_own_folder(path: Path) -> bool:
    with suppress(OSError):
        found = path.lstat()
        return found.st_uid == os.getuid() and stat.S_ISDIR(found.st_mode)
    return False


def _lock(path: Path, flags: int, kind: int) -> int | None:
    """None if another process has it, or has removed it."""
    try:
        descriptor = os.open(path, os.O_RDONLY | flags, 0o600)
    except FileNotFoundError:
        return None
    with suppress(BlockingIOError, FileNotFoundError):
        fcntl.flock(descriptor, kind)
        if os.path.samestat(os.fstat(descriptor), path.stat()):
            return descriptor
    os.close(descriptor)
    return None
