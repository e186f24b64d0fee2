"""The results, on the terminal and in a JSON file that is safe to publish."""

import json
import math
import os
import platform
import re
import textwrap
from contextlib import suppress
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from stageloom.core._internal import naming, write_text
from stageloom.trainer._log import log
from stageloom.trainer._text import counted
from stageloom.trainer._workflows.doctor.result import Result, Status

_VERSION = 1
_INDENT, _WIDTH = 22, 120
#: The variables that the report shows. Each vendor puts its own name first.
_SHOWN = re.compile(
    r"STAGELOOM_BACKEND|(OMP|MKL)_NUM_THREADS|(GLOO|\w+CCL)_SOCKET_IFNAME|\w+_VISIBLE_DEVICES|PYTORCH_\w*ALLOC_CONF"
    r"|\w+CCL_(DEBUG|ALGO|PROTO|BUFFSIZE|P2P_LEVEL|(P2P|SHM|IB)_DISABLE|CUMEM_ENABLE|(CONNECT|EXEC)_TIMEOUT)"
    r"|\w+_(MODULE_LOADING|DEVICE_MAX_CONNECTIONS|LAUNCH_BLOCKING)|\w*TF32\w*_OVERRIDE|TORCH_DEVICE_BACKEND_AUTOLOAD"
)
_SECRET = re.compile(r"TOKEN|SECRET|PASSW|KEY|CREDENTIAL|AUTH|PROXY|INDEX_URL", re.IGNORECASE)
_LOGIN = re.compile(r"(?<=://)[^/\s]+(?=@)")


class Report:
    """The file is written after every check, so a doctor that is interrupted leaves what it has."""

    def __init__(self, path: Path, ranks: int | None) -> None:
        self._path = path
        self._checks: list[dict[str, Any]] = []
        self._about = {
            "version": _VERSION,
            "time": datetime.now(UTC).isoformat(timespec="seconds"),
            "system": platform.platform(),
            "cores": os.cpu_count(),
            "ranks": ranks,
            "environment": {name: value for name, value in sorted(os.environ.items()) if _SHOWN.fullmatch(name)},
        }
        self._write(passed=None)

    def add(self, name: str, result: Result, seconds: float) -> None:
        status = result.status.upper() if result.status is Status.FAIL else result.status
        _show(f"{status:<6}{name}", f"{result.summary} [{seconds:.0f} s]")
        if result.remedy:
            _show("", f"Remedy: {result.remedy}")
        self._checks.append({"name": name, "seconds": round(seconds, 1), **asdict(result)})
        self._write(passed=None)

    def finish(self) -> bool:
        failed = [check["name"] for check in self._checks if check["status"] is Status.FAIL]
        self._write(passed=not failed)
        verdict = f"{counted(len(failed), 'check')} failed: {', '.join(failed)}" if failed else "Nothing failed"
        log.info(f"\n{verdict}. The report is in {self._path}.")
        return not failed

    def _write(self, *, passed: bool | None) -> None:
        record = _scrubbed({**self._about, "passed": passed, "checks": self._checks}, _private_words())
        with naming("--out"):
            write_text(self._path, json.dumps(record, indent=2) + "\n")


def _show(label: str, text: str) -> None:
    lines = textwrap.wrap(text, _WIDTH - _INDENT, break_long_words=False, break_on_hyphens=False)
    log.info(label.ljust(_INDENT) + f"\n{' ' * _INDENT}".join(lines))


def _private_words() -> dict[str, str]:
    """What a library's message might quote, and what stands in for each. A short value would match by chance."""
    words = {value: "<hidden>" for name, value in os.environ.items() if _SECRET.search(name) and len(value) >= 8}
    with suppress(RuntimeError):
        words[f"{Path.home()}/"] = "~/"
    words |= dict.fromkeys((platform.node(), platform.node().partition(".")[0]), "<host>")
    return {word: stand_in for word, stand_in in words.items() if len(word) >= 6}


def _scrubbed(value: Any, words: dict[str, str]) -> Any:
    if isinstance(value, dict):
        return {key: _scrubbed(each, words) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_scrubbed(each, words) for each in value]
    if isinstance(value, float) and not math.isfinite(value):  # JSON has no NaN or infinity.
        return str(value)
    if isinstance(value, str):
        for word in sorted(words, key=len, reverse=True):
            value = value.replace(word, words[word])
        return _LOGIN.sub("<hidden>", value)
    return value
