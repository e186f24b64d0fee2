"""The backend in docs/writing-a-backend.md is found through its entry point, and passes the conformance suite."""

import re
import tomllib
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[1] / "docs/writing-a-backend.md"


@pytest.mark.slow
def test_the_example_passes_the_conformance_suite(shell, tmp_path):
    files = dict(re.findall(r"[Ii]n `([\w./]+)`:\n\n```\w+\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL))
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text, "utf-8")
    # What pip would install, without the seconds that a build takes.
    project = tomllib.loads(files["pyproject.toml"])["project"]
    ((group, entries),) = project["entry-points"].items()
    metadata = tmp_path / "wide_backend-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Name: {project['name']}\nVersion: {project['version']}\n")
    (metadata / "entry_points.txt").write_text("\n".join([f"[{group}]", *map(" = ".join, entries.items())]))

    summary = shell("python -m pytest -q tests").stdout.splitlines()[-1]
    assert re.match(r"\d\d+ passed", summary) and "skipped" not in summary
