"""What the newest checkpoint in a run's folder says of its run, for the settings that a config leaves open."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from stageloom.trainer._run.folder import CHECKPOINTS

_MANIFEST = "manifest.json"


def saved_steps(run: Path) -> list[Path]:
    """The folders of a run's checkpoints, the newest first. `run` may itself be one."""
    with suppress(OSError, ValueError):
        own = [run / _MANIFEST] if (run / _MANIFEST).is_file() and not (run / CHECKPOINTS).exists() else []
        found = own or sorted((run / CHECKPOINTS).glob(f"step-????????/{_MANIFEST}"), reverse=True)
        return [path.parent for path in found]
    return []


def saved_value(run: Path, *keys: str, part: str = "about") -> Any:
    """None if there is no checkpoint, or it lacks the value. It needs no torch, and the ranks report any damage."""
    for folder in saved_steps(run):
        with suppress(OSError, ValueError, RecursionError, LookupError, TypeError):
            found = json.loads((folder / _MANIFEST).read_bytes())[part]
            for key in keys[:-1]:
                found = found[key]
            return dict(found).get(keys[-1])
    return None
