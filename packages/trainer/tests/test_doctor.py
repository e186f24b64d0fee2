"""`stageloom doctor` on the CPU: each check passes on a sound machine, and fails on one that is broken for it."""

import json
import os
import re
import signal
import time
from contextlib import suppress
from pathlib import Path

import pytest

from packages.trainer.tests.doctor_faults import CHECKS, planted
from packages.trainer.tests.forked import Command, start_server

pytestmark = pytest.mark.usefixtures("forked_ranks")


@pytest.fixture
def doctor(tmp_path):
    start_server()
    started = []

    def start(*arguments, variables=(), **faults):
        environment = {"STAGELOOM_BACKEND": "cpu", **dict(variables)}
        started.append(Command(tmp_path, 0, ["doctor", *arguments], planted(**faults), environment))
        return started[-1]

    yield start
    for command in started:
        command.kill()


def read(path):
    report = json.loads(path.read_text())
    return report, {check["name"]: check for check in report["checks"]}


def assert_ranks_end(folder):
    def lives(pid):
        with suppress(OSError):
            return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"

    ranks, deadline = [path.stem for path in folder.glob("*.pid")], time.monotonic() + 30
    assert ranks
    while any(map(lives, ranks)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_sound_machine_passes(doctor, tmp_path):
    """The simulated device's test trains in each dtype."""
    faults = dict.fromkeys(set(CHECKS) - {"training"}, "nothing") | {"conformance": "few_tests"}
    torchruns = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
    variables = {"PYTEST_ADDOPTS": "-k nothing", **torchruns}
    command = doctor("--ranks", 3, "--out", "new/report.json", variables=variables, **faults).wait()
    report, checks = read(tmp_path / "new/report.json")
    assert (command.status, report["passed"]) == (0, True), command.out
    assert [name for name in checks if "training" in name] == ["training fp32", "training bf16", "training fp16"]
    assert re.findall(r"^(?:ok|warn) +(\S+(?: \S+)?)  ", command.out, re.M) == list(checks)
    assert [pair["ranks"] for pair in checks["links"]["facts"]["pairs"]] == [[0, 1], [1, 2]]
    assert checks["conformance"]["facts"]["passed"] == 3
    assert (checks["recovery"]["facts"]["ranks"], checks["recovery"]["facts"]["killed_after"]) == (3, 2)
    assert {"torch", "transformers", "stageloom-core"} <= set(checks["versions"]["facts"]["packages"])


def test_a_links_speed_counts_the_processors_time(doctor):
    assert "8.39 GB/s and 10 us" in doctor(links="busy_links").succeeds().out


FAULTS = {
    "versions": ("old_torch", r"absent-package is not installed; torch is .*, and stageloom needs >=99"),
    "devices": ("wrong_products", "cpu gave a wrong matrix product"),
    "shared_memory": ("small_shared_memory", r"1.00 MiB free in .*, and the ranks need 32.00 MiB"),
    "conformance": ("wrong_swiglu", "1 test failed and 2 passed: test_swiglu_matches_the_formula"),
    "links": ("wrong_sums", "a sum over the ranks came out wrong on rank 1"),
    "training": ("wrong_gradients", "it differs from the unsplit model: .*the gradient norm by .*"),
    "recovery": ("no_snapshots", "after a kill, the run started again from its first step"),
}


@pytest.mark.parametrize("name", CHECKS)
def test_each_check_can_fail(doctor, tmp_path, name):
    fault, summary = FAULTS[name]
    command = doctor(**{name: fault}).wait()
    report, checks = read(tmp_path / "doctor.json")
    (failed,) = [check for check in checks.values() if check["status"] == "fail"]
    assert (command.status, report["passed"], "recovery" in checks) == (1, False, True)
    assert failed["name"].startswith(name.replace("_", " "))
    assert re.fullmatch(summary, failed["summary"])
    assert f"Remedy: {failed['remedy']}" in " ".join(command.out.split())
    assert failed["remedy"]


def test_a_crash_and_a_hang_are_results_and_the_report_holds_no_secret(doctor, tmp_path):
    variables = {"HF_TOKEN": "hf_0123456789", "NCCL_DEBUG": "INFO", "NCCL_OWN": "private", "HOME": str(tmp_path)}
    faults = {"devices": "crash", "conformance": "hang_after_spawning", "links": "hang"}
    command = doctor("--timeout", 4, variables=variables, **faults).wait()
    report, checks = read(tmp_path / "doctor.json")
    assert command.status == 1
    assert [name for name, check in checks.items() if check["status"] == "fail"] == list(faults)
    assert checks["recovery"]["status"] == "skip"
    assert "killed by signal 11" in checks["devices"]["summary"]
    assert "token <hidden> in ~/file" in checks["devices"]["output"]
    assert "did not finish in 4 s" in checks["links"]["summary"]
    assert "sleeping_rank" in checks["links"]["output"]
    assert "spawned_rank" in checks["conformance"]["output"]
    assert report["environment"]["NCCL_DEBUG"] == "INFO"
    assert not re.search("hf_0123456789|private", json.dumps(report))
    assert_ranks_end(tmp_path)


def test_a_doctor_that_is_stopped_ends_its_check_and_leaves_what_it_has(doctor, tmp_path):
    command = doctor(links="hang")
    while not list(tmp_path.glob("*.pid")):
        assert command.process.is_alive(), command.wait().out
        time.sleep(0.05)
    os.kill(command.process.pid, signal.SIGTERM)
    report, checks = read(command.wait().folder / "doctor.json")
    assert (command.status, report["passed"], list(checks)[-1]) == (143, None, "conformance")
    assert "conformance" in command.out
    assert_ranks_end(tmp_path)


def test_a_report_that_cannot_be_written_is_refused_before_any_check(doctor):
    command = doctor("--out", ".").wait()
    assert (command.status, command.out) == (2, "")
    assert "--out: Cannot write .: Is a directory" in command.err
