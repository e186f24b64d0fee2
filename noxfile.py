"""The development tasks behind `./dev`. The everyday ones are here, and the rest in tasks/."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import nox

sys.path.insert(0, str(Path(__file__).resolve().parent))

from tasks import bench, bundle, docs, separate, versions  # noqa: F401
from tasks.environment import (
    MEMBERS,
    MYPY_CACHE,
    PYTHON,
    ROOT,
    install_everything,
    install_groups,
    install_product,
    run,
)
from tasks.peers import CONTRACTS

#: The suites that are worth the imports of several workers.
LARGE = ("tests(trainer)", "tests(schedules)", "integration")
#: An idle thread that spins would take its core from another test.
QUIET = {"OMP_WAIT_POLICY": "PASSIVE"}

nox.options.default_venv_backend = "none"
nox.options.sessions = ["all"]


def pytest(session: nox.Session, target: Path) -> None:
    # Most tests start several ranks, so more workers than this only crowd each other.
    workers = ["--numprocesses=auto", "--maxprocesses=8"] if session.name in LARGE else []
    options = ["-q", "-m", "not slow", *workers]
    run(session, PYTHON, "-m", "pytest", *options, target.relative_to(ROOT), *session.posargs, env=QUIET)


@nox.session(name="all")
def everything(session: nox.Session) -> None:
    """Run the checks and the tests. The small sessions run beside the large ones, and their output comes last."""
    install_everything(session, "lint", "types", "layers", "test")
    small = [name for name in (f"tests({member})" for member in MEMBERS) if name not in LARGE]
    command = [sys.executable, "-m", "nox", "--noxfile", __file__, "--sessions"]
    with tempfile.TemporaryFile("w+") as output:
        beside = [*command, "lint", "layers", "types", *small, *CONTRACTS, "--", *session.posargs]
        with subprocess.Popen(beside, stdout=output, stderr=output) as others:
            failed = subprocess.call([*command, *LARGE, "--", *session.posargs])
        output.seek(0)
        print(output.read(), flush=True)
    if failed or others.returncode:
        session.error("a session above has failed")


@nox.session
def demo(session: nox.Session) -> None:
    """Train the quickstart model. Arguments override its config."""
    install_product(session)
    run(session, PYTHON, "-m", "stageloom.trainer", "train", "examples/quickstart.yaml", *session.posargs)


@nox.session
def lint(session: nox.Session) -> None:
    """Check style and formatting."""
    install_groups(session, "lint")
    run(session, PYTHON, "-m", "ruff", "check")
    run(session, PYTHON, "-m", "ruff", "format", "--check")


@nox.session
def types(session: nox.Session) -> None:
    """Check every member's source with strict mypy."""
    install_everything(session, "types")
    sources = os.pathsep.join(str(member / "src") for member in MEMBERS.values())
    run(session, PYTHON, "-m", "mypy", "--cache-dir", MYPY_CACHE, env={"MYPYPATH": sources})


@nox.session
def layers(session: nox.Session) -> None:
    """Check that imports point down only."""
    install_everything(session, "layers")
    run(session, PYTHON.with_name("lint-imports"))


@nox.session
@nox.parametrize("member", [nox.param(name, id=name) for name in MEMBERS])
def tests(session: nox.Session, member: str) -> None:
    """Run one member's tests."""
    install_everything(session, "test")
    pytest(session, MEMBERS[member] / "tests")


@nox.session
def integration(session: nox.Session) -> None:
    """Test the members together, the packaging and the docs."""
    install_everything(session, "test")
    pytest(session, ROOT / "integration-tests")


@nox.session
def slow(session: nox.Session) -> None:
    """Run the tests that `./dev test` has no time for."""
    install_everything(session, "test")
    suites = MEMBERS["trainer"] / "tests", ROOT / "integration-tests"
    run(session, PYTHON, "-m", "pytest", "-q", "-m", "slow", "--numprocesses=2", *suites, *session.posargs, env=QUIET)
