"""Comparisons with other projects' own code, which is kept apart from the shared environment."""

import os
import shutil
from pathlib import Path

import nox

from tasks.environment import ENVIRONMENT, MEMBERS, PYTHON, extra, install_everything, install_groups, install_once, run
from tasks.separate import interpreter, with_siblings

TORCH_NPU = "2.13.0"
NEMO_TOOLKIT = "2.5.3"
#: These only read a wheel, so they are quick enough for `./dev test`.
CONTRACTS = ("megatron-newest", "ascend-contract")


def download(session: nox.Session, requirement: str, *options: str) -> Path:
    """A wheel without its requirements. The session is skipped if there is none to be had."""
    folder = ENVIRONMENT / "downloads" / requirement
    wheel = ["--no-deps", "--only-binary=:all:", "--dest", folder, *options, requirement]
    output = run(session, PYTHON, "-m", "pip", "download", *wheel, silent=True, success_codes=(0, 1))
    if not (wheels := sorted(folder.glob("*.whl"), key=os.path.getmtime)):
        reason = str(output).strip().rpartition("\n")[2]
        session.skip(f"{requirement} cannot be downloaded here: {reason}")
    session.log(f"Reading {wheels[-1].name}")
    return wheels[-1]


@nox.session
def peers(session: nox.Session) -> None:
    """Run every comparison that installs a peer."""
    for name in ("trl", "transformers-4", "quantizers", "nemo", "trackers"):
        session.notify(name)


@nox.session
def trl(session: nox.Session) -> None:
    """Compare DPO, SimPO and reward training with TRL's own trainers."""
    install_everything(session, "test", "trl")
    # Apart and without its requirements, so that it moves nothing that the other sessions use.
    target = ENVIRONMENT / "trl"
    install_once(session, "trl-itself", ["--no-deps", "--upgrade", "--target", str(target), "trl"])
    test = "packages/trainer/tests/test_trl.py"
    run(session, PYTHON, "-m", "pytest", "-q", test, *session.posargs, env={"PYTHONPATH": str(target)})


@nox.session(name="transformers-4")
def transformers_4(session: nox.Session) -> None:
    """Load exports under transformers 4.57, which vLLM has long required, installed in a folder apart."""
    install_everything(session, "test")
    target = ENVIRONMENT / session.name
    install_once(session, session.name, ["--upgrade", "--target", str(target), "transformers==4.57.*"], pinned=False)
    test = "packages/trainer/tests/test_transformers_4.py"
    run(session, PYTHON, "-m", "pytest", "-q", test, *session.posargs, env={"TRANSFORMERS_4": str(target)})


@nox.session
def quantizers(session: nox.Session) -> None:
    """Compare the quantisers with vector-quantize-pytorch, installed in a folder apart."""
    install_everything(session, "test")
    target = ENVIRONMENT / "quantizers"
    packages = ["vector-quantize-pytorch==1.34.1", "einops", "einx", "frozendict", "loguru", "torch-einops-utils"]
    install_once(session, "quantizers", ["--no-deps", "--upgrade", "--target", str(target), *packages])
    test = "packages/hiddens/tests/test_peer.py"
    run(session, PYTHON, "-m", "pytest", "-q", test, *session.posargs, env={"PYTHONPATH": str(target)})


@nox.session
def trackers(session: nox.Session) -> None:
    """Log runs with W&B, offline, and with MLflow, to a local store. Both are installed in a folder apart."""
    install_everything(session, "test")
    target, trainer = ENVIRONMENT / session.name, MEMBERS["trainer"]
    packages = [*extra(trainer, "wandb"), *extra(trainer, "mlflow")]
    install_once(session, session.name, ["--upgrade", "--target", str(target), *packages], pinned=False)
    test = "packages/trainer/tests/test_trackers.py"
    variables = {"PYTHONPATH": str(target), "REAL_TRACKERS": "1"}
    run(session, PYTHON, "-m", "pytest", "-q", test, *session.posargs, env=variables)


@nox.session(name="ascend-contract")
def ascend_contract(session: nox.Session) -> None:
    """Check the Ascend backend against the torch_npu wheel, which is read and never installed."""
    install_everything(session, "test")
    wheel = {"TORCH_NPU_WHEEL": str(download(session, f"torch_npu=={TORCH_NPU}"))}
    run(session, PYTHON, "-m", "pytest", "-q", "backends/ascend/tests/test_contract.py", env=wheel)


@nox.session
def nemo(session: nox.Session) -> None:
    """Compare hiddens, muP and the .nemo reader with nemo_toolkit's own code, which is unpacked and never installed."""
    install_everything(session, "test")
    folder = ENVIRONMENT / "nemo-toolkit"
    shutil.unpack_archive(download(session, f"nemo_toolkit=={NEMO_TOOLKIT}"), folder, "zip")
    tests = "packages/megatron/tests/test_nemo_toolkit.py"
    run(session, PYTHON, "-m", "pytest", "-q", tests, *session.posargs, env={"NEMO_TOOLKIT": str(folder)})


@nox.session(name="megatron-newest")
def megatron_newest(session: nox.Session) -> None:
    """Check the signatures that we rely on against the newest megatron-core wheel, which is read and never imported."""
    install_everything(session, "test")
    folder = ENVIRONMENT / "megatron-newest"
    shutil.rmtree(folder, ignore_errors=True)
    # Releases after 0.16 have wheels for Python 3.12 and later only.
    shutil.unpack_archive(download(session, "megatron-core", "--python-version", "3.12"), folder, "zip")
    tests = "packages/megatron/tests/test_signatures.py"
    run(session, PYTHON, "-m", "pytest", "-q", tests, env={"MEGATRON_SOURCE": str(folder)})


@nox.session(name="megatron-core")
def megatron_core(session: nox.Session) -> None:
    """Run the Megatron tests on the newest megatron-core, or on the release that MEGATRON_CORE names, as in 0.18.

    It has an environment of its own, with Python 3.12 and a torch for it. Arguments are for pytest.
    """
    install_groups(session, "build")
    python = ENVIRONMENT / "images" / session.name / "bin/python"
    if not python.exists():
        session.run(interpreter(session, "3.12"), "-m", "venv", "--without-pip", python.parents[1])
    install = [PYTHON, "-m", "pip", "--python", python, "install"]
    members = [word for name in sorted(with_siblings("megatron") | {"cpu"}) for word in ("-e", MEMBERS[name])]
    # megatron-core imports triton without declaring it, and torch's CPU build does not bring it.
    run(
        session,
        *install,
        *members,
        *extra(MEMBERS["core"], "testing"),
        "numpy",
        "pytest-timeout",
        "triton",
        silent=True,
    )
    release = os.environ.get("MEGATRON_CORE")
    run(session, *install, "--upgrade", f"megatron-core=={release}.*" if release else "megatron-core", silent=True)
    run(session, python, "-c", "from importlib.metadata import version; print('Running', version('megatron-core'))")
    variables = {"OMP_WAIT_POLICY": "PASSIVE", "PYTHONPATH": None}
    run(session, python, "-m", "pytest", "-q", "packages/megatron/tests", *session.posargs, env=variables)
