"""The Ascend backend's own code on a simulated device. That changes torch for good, so it gets its own process."""

import importlib
import json
import subprocess
import sys

import pytest

from packages.trainer.tests.forked import Command

machine = importlib.import_module("integration-tests.simulated_npu.machine")
pytestmark = pytest.mark.skipif(not machine.is_possible(), reason="this torch has an accelerator already")


def test_the_backend_and_the_library(tmp_path):
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    npus, checks = machine.Machine(tmp_path), machine.SITE.with_name("checks.py")
    run = subprocess.run([*command, checks], env=npus.environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "skipped" not in run.stdout
    assert npus.violations() == []


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_doctor_finds_nothing(tmp_path):
    """It runs the backend's whole conformance suite, and trains in each dtype beside transformers' own model."""
    npus = machine.Machine(tmp_path)
    command = Command(tmp_path, 0, ["doctor"], npus.LOAD, npus.variables)
    try:
        command.process.join(480)
        command.wait()
    finally:
        command.process.terminate()
    checks = {check["name"]: check for check in json.loads((tmp_path / "doctor.json").read_text())["checks"]}
    assert command.status == 0, [command.out, *(check["output"] for check in checks.values())]
    assert checks["devices"]["facts"]["backend"] == "ascend"
    assert [each["device"] for each in checks["devices"]["facts"]["ranks"]] == ["npu:0", "npu:1"]
    assert {"training fp32", "training bf16", "training fp16", "recovery"} < set(checks)
    assert checks["conformance"]["facts"]["passed"] > 30
    assert npus.violations() == []
