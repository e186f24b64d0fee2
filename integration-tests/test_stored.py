"""What each release stored still opens, and gives what it gave then."""

import json
import shlex
import shutil
from importlib import import_module
from pathlib import Path

import pytest

USES = import_module("integration-tests.stored.uses").USES
RELEASES = sorted(file.parent for file in Path(__file__).parent.glob("stored/*/expected.json"))
CASES = [(release, name) for release in RELEASES for name in json.loads((release / "expected.json").read_text())]
#: Another processor rounds 16-bit products differently.
IN_FP16 = ("resume-sft", "precision")
#: A plan is priced again when it is read, and a later release may come nearer to the real peak.
PREDICTED_PEAK = ("plan", 3, 0)


def leaves(value, path=()):
    if not isinstance(value, dict | list | tuple):
        return {path: value}
    entries = value.items() if isinstance(value, dict) else enumerate(value)
    return {place: leaf for key, entry in entries for place, leaf in leaves(entry, (*path, key)).items()}


@pytest.mark.parametrize(("release", "name"), CASES, ids=lambda value: getattr(value, "name", value))
def test_it_opens(release, name, forked, workplace, monkeypatch):
    shutil.copytree(release, workplace, dirs_exist_ok=True)
    monkeypatch.chdir(workplace)
    expected = leaves(json.loads((release / "expected.json").read_text())[name])
    found = leaves(USES[name](lambda line: forked(shlex.split(line)).out))
    tolerance = 5e-3 if name in IN_FP16 else 1e-4
    near = {place: pytest.approx(x, rel=tolerance) if isinstance(x, float) else x for place, x in expected.items()}
    if name == "plans":
        near[PREDICTED_PEAK] = pytest.approx(expected[PREDICTED_PEAK], rel=0.05)
    assert {place: found.get(place) for place in expected} == near


def test_every_use_has_stored_files():
    assert {name for _, name in CASES} == set(USES)
