"""What `stageloom profile` is asked for, and the files that it leaves."""

import os
from dataclasses import dataclass
from pathlib import Path

from stageloom.core import UsageError
from stageloom.profiler import Profile, Repeats, read_profile, write_profile

JSON, CSV = "profile.json", "profiled_data.csv"
_USUAL_SIZES = (1, 2, 4, 8)


@dataclass(frozen=True)
class ProfileRequest:
    """The command's options."""

    folder: Path
    name: str
    size: str
    micro_batches: list[int]
    repeats: Repeats

    def check_folder(self, source: str) -> None:
        """An estimate may replace an estimate, and a measurement resumes one. Nothing else is written over."""
        existing = next(path for path in (self.folder, *self.folder.parents) if os.path.lexists(path))
        if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
            raise UsageError(f"A profile needs a folder that can be written to, not {existing}. Use another --out.")
        found = next((path for name in (JSON, CSV) if (path := self.folder / name).exists()), None)
        if found and (found.name == CSV or read_profile(found).source != source):
            raise UsageError(f"{found} holds a profile that was not {source} here. Use another --out.")

    def save(self, profile: Profile) -> list[str]:
        """Returns a line for each file."""
        write_profile(self.folder / JSON, profile)
        try:
            write_profile(self.folder / CSV, profile)
        except UsageError as refusal:
            stale = " The CSV that is there is from an earlier profile." * (self.folder / CSV).exists()
            return [f"Wrote {self.folder / JSON}, and no CSV. {refusal}{stale}"]
        return [f"Wrote {self.folder / JSON}", f"Wrote {self.folder / CSV}, for Tinker"]


def micro_batches(listed: list[int] | None, limit: int | None) -> list[int]:
    """The limit is exclusive, as Tinker's is. With no list, it also extends the sweep past 8."""
    if limit is None:
        return listed or list(_USUAL_SIZES)
    sizes = [size for size in listed or (2**power for power in range(21)) if size < limit]
    if not sizes:
        raise UsageError(f"--prof-mbs-limit {limit} leaves no microbatch size, since only those below it are tried.")
    return sizes
