"""Backends are found through real entry points, in a process of their own."""

import os
import subprocess
import sys

import pytest

PLUGINS = """
class Slow:
    name, priority = "slow", 50
    def unavailable(self): return None
    def describe(self): return "an abacus"
class Fast(Slow):
    name, priority = "fast", 60
class Absent(Slow):
    name, priority = "absent", 70
    def unavailable(self): return "it is unplugged"
"""
ENTRIES = "slow = plugins:Slow\nfast = plugins:Fast\nabsent = plugins:Absent\nbroken = no_such_module:Backend\n"
# Only the plug-ins are seen, so that the outcome is the same on a machine with a GPU.
PREAMBLE = """
import importlib.metadata as metadata, os, sys
every = metadata.entry_points
metadata.entry_points = lambda group: [each for each in every(group=group) if "stageloom" not in each.value]
from stageloom.core import *
from stageloom.core._internal import backend_states, choose_backend
"""


@pytest.fixture
def run(tmp_path):
    def run(code, setting="", entries=ENTRIES):
        metadata = tmp_path / "plugins-1.dist-info"
        metadata.mkdir(exist_ok=True)
        (metadata / "METADATA").write_text("Name: plugins\nVersion: 1\n")
        (metadata / "entry_points.txt").write_text(f"[stageloom.backends]\n{entries}")
        (tmp_path / "plugins.py").write_text(PLUGINS)
        environment = os.environ | {"STAGELOOM_BACKEND": setting}
        done = subprocess.run(
            [sys.executable, "-c", PREAMBLE + code], cwd=tmp_path, env=environment, capture_output=True
        )
        return (done.stdout + done.stderr).decode().strip()

    return run


def test_importing_core_imports_no_torch(run):
    assert run("print('torch' in sys.modules)") == "False"


def test_the_best_available_is_chosen_with_a_reason(run):
    code = "print(get_backend().name, choose_backend().reason)"
    assert run(code) == "fast it is the best of those available (fast, slow)"
    pair = "slow = plugins:Slow\nabsent = plugins:Absent\n"
    assert run(code, entries=pair) == "slow no other can run here (absent: it is unplugged)"


@pytest.mark.parametrize("setting", ["slow", " SLOW\r"])
def test_a_name_is_obeyed(run, setting):
    assert run("print(get_backend().name, choose_backend().reason)", setting) == "slow STAGELOOM_BACKEND names it"


def test_only_the_named_backend_is_imported(run):
    entries = "slow = plugins:Slow\nother = this:Backend\n"
    assert run("get_backend(); print('this' in sys.modules)", "slow", entries) == "False"


def test_the_variable_is_read_at_each_call_and_a_backend_is_made_once(run):
    code = "a = get_backend(); os.environ['STAGELOOM_BACKEND'] = 'fast'; print(a is get_backend())\n"
    assert run(code + "os.environ['STAGELOOM_BACKEND'] = 'slow'; print(get_backend().name)").split() == ["True", "slow"]


@pytest.mark.parametrize(
    ("setting", "cause"), [("tpu", "names no installed"), ("absent", "cannot run"), ("broken", "cannot run")]
)
def test_a_bad_name_lists_what_is_installed(run, setting, cause):
    output = run("get_backend()", setting)
    assert f"BackendError: STAGELOOM_BACKEND={setting} {cause}" in output
    for line in ("fast: ready", "absent: it is unplugged", "broken: it failed to load (ModuleNotFoundError"):
        assert line in output


def test_with_none_installed_the_fix_is_given(run):
    assert "./backends/cpu" in run("get_backend()", entries="")


def test_states(run):
    output = run("print([(s.name, bool(s.problem), s.description) for s in backend_states()][1:3])")
    assert output == "[('broken', True, ''), ('fast', False, 'an abacus')]"
