"""The checks, in order. This process imports no torch until a check has shown that it can."""

import signal
import sys
import tempfile
import time
from dataclasses import replace
from importlib import import_module
from pathlib import Path

from stageloom.trainer._workflows.doctor.isolation import run_apart
from stageloom.trainer._workflows.doctor.report import Report
from stageloom.trainer._workflows.doctor.result import Request, Result, Status

_REPORT_IT = "If the checks above passed, this is a fault in stageloom: report it, with the JSON file."
#: For a failure that names no remedy of its own, such as a crash.
_REMEDIES = {
    "versions": "Install stageloom and torch again, in a new virtual environment.",
    "devices": "`stageloom backends` says why a backend cannot run. Check the driver with the vendor's tool, that "
    "torch was built for it, and that no other job holds the devices.",
    "shared_memory": "Mount a writable /dev/shm, or set recovery.memory_dir in your runs.",
    "conformance": "Check that the driver suits this build of torch, and unset any variable that rounds float32 "
    "products. If it still fails, report it with the JSON file.",
    "links": "Turn on the log of the vendor's collective library, and run this again. In a container, give it the "
    "host's shared memory. If peer-to-peer copies hang, the library has a variable that turns them off.",
    "training": f"Use another precision.dtype if one passed. {_REPORT_IT}",
    "recovery": f"Check that no other process may take a device or empty /dev/shm during a restart. {_REPORT_IT}",
}
#: What hangs two checks would hang the rest too, each for its whole limit.
_MOST_HANGS = 2


def examine(ranks: int | None, out: Path, timeout: float) -> bool:
    """Whether nothing failed."""
    report, hangs = Report(out, ranks), 0
    for stop in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(stop) != signal.SIG_IGN:
            signal.signal(stop, lambda number, _: sys.exit(128 + number))  # So that the running check is ended too.
    with tempfile.TemporaryDirectory(prefix="stageloom-doctor-", ignore_cleanup_errors=True) as scratch:

        def run(kind: str, ranks: int | None, dtype: str = "") -> Result:
            nonlocal hangs
            start, request = time.monotonic(), Request(Path(tempfile.mkdtemp(dir=scratch)), ranks, dtype or "fp32")
            if hangs < _MOST_HANGS:
                result = run_apart(f"{__package__}.{kind}", request, timeout)
            else:
                result = Result(Status.SKIP, f"{hangs} checks have run out of time")
            hangs += (seconds := time.monotonic() - start) >= timeout
            if result.status is Status.FAIL and not result.remedy:
                result = replace(result, remedy=_REMEDIES[kind])
            report.add(f"{kind.replace('_', ' ')} {dtype}".strip(), result, seconds)
            return result

        if run("versions", ranks).facts.get("forks"):
            # Once for all checks. With an accelerator an import might start its driver, which no fork survives.
            import_module(f"{__package__}.training")
        found = run("devices", ranks).facts
        everyone = ranks or max(2, found.get("count", 0))
        run("shared_memory", everyone)
        run("conformance", ranks)
        run("links", everyone)
        for dtype in found.get("dtypes", ["fp32"]):
            run("training", ranks or 2, dtype)
        run("recovery", ranks or 2)
    return report.finish()
