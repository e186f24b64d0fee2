"""The tests that every backend has to pass, on the one that a run would use."""

import os

import pytest

from stageloom.core import get_backend
from stageloom.trainer._text import counted
from stageloom.trainer._workflows.doctor.result import Request, Result, Status

_MODULE = """from stageloom.core.testing.conformance import BackendConformance


class TestBackend(BackendConformance):
    backend_name = {!r}
"""
_NAMED = 3


class _Outcomes:
    """A pytest plugin that keeps each test's outcome."""

    def __init__(self) -> None:
        self.passed = 0
        self.others: dict[str, str] = {}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not report.passed:
            self.others[report.nodeid.rpartition("::")[2]] = "\n".join(report.longreprtext.splitlines()[-30:])
        self.passed += report.passed and report.when == "call"


def check(request: Request) -> Result:
    module, settings, outcomes = request.folder / "test_backend.py", request.folder / "pytest.ini", _Outcomes()
    module.write_text(_MODULE.format(get_backend().name))
    # Nothing of the user's own use of pytest may bear on it.
    settings.write_text("[pytest]\n")
    os.environ.update(PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", PYTEST_ADDOPTS="", PYTEST_PLUGINS="")
    options = ["-v", "--tb=short", "--noconftest", "-p", "no:cacheprovider", "-p", "no:faulthandler", "--capture=no"]
    status = pytest.main([*options, "-c", str(settings), f"--basetemp={request.folder}/tests", str(module)], [outcomes])
    facts = {"passed": outcomes.passed, "failed": outcomes.others}
    if failed := list(outcomes.others):
        names = ", ".join(failed[:_NAMED]) + (", ..." if len(failed) > _NAMED else "")
        summary = f"{counted(len(failed), 'test')} failed and {outcomes.passed} passed: {names}"
        return Result(Status.FAIL, summary, facts=facts)
    if status != pytest.ExitCode.OK:
        return Result(Status.FAIL, f"the tests could not run (pytest's status is {int(status)})", facts=facts)
    return Result(Status.OK, f"{outcomes.passed} tests of the backend passed", facts=facts)
