"""What an installed member holds."""

import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MEMBERS = sorted(file.parent for folder in ("packages", "backends") for file in ROOT.glob(f"{folder}/*/pyproject.toml"))


def wheel_contents(folder, output):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", output], cwd=folder, check=True)
    (wheel,) = output.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        (licence,) = (name for name in archive.namelist() if name.endswith("/LICENSE"))
        assert archive.read(licence) == (ROOT / "LICENSE").read_bytes()
        return {name for name in archive.namelist() if ".dist-info/" not in name}


@pytest.mark.parametrize("member", MEMBERS, ids=lambda member: member.name)
def test_a_wheel_holds_its_own_package_whole_and_typed(member, tmp_path):
    package = f"stageloom/{'backends/' * (member.parent.name == 'backends')}{member.name}/"
    contents = wheel_contents(member, tmp_path)
    assert f"{package}py.typed" in contents
    assert all(name.startswith(package) for name in contents)
    assert {file.relative_to(member / "src").as_posix() for file in member.glob("src/**/*.py")} <= contents


def test_the_root_wheel_holds_no_code(tmp_path):
    assert wheel_contents(ROOT, tmp_path) == set()
