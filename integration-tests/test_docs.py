"""The code and the commands in the docs run."""

import re
import shlex
from pathlib import Path

import pytest

from tasks.pages import BOOK, commands, script

ROOT = Path(__file__).parents[1]
PAGES = [page for pattern in ("*.md", "docs/**/*.md", "*/*/README.md") for page in sorted(ROOT.glob(pattern))]
PAGES = [page for page in PAGES if not page.relative_to(ROOT).parts[0].startswith(".")]


def name(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", [page for page in PAGES if script(page)], ids=name)
def test_python_blocks(page, shell, forked, tmp_path):
    code = script(page)
    (tmp_path / "page.py").write_text(code, "utf-8")
    distributed = re.search(r"\b(init_process_group|init_distributed)\(", code)
    if "run_ranks" in code:  # It starts a fork server of its own.
        shell("python page.py")
    else:
        forked(script="page.py", ranks=2 if distributed else 0)


@pytest.mark.timeout(600)
@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=name)
def test_commands(page, shell, forked, tmp_path, monkeypatch):
    if name(page) == "README.md":
        monkeypatch.setenv("TIME_IN_FULL", "1")
    (tmp_path / "book.txt").write_text(BOOK)
    for line in commands(page):
        if re.search(r"[|<>;&$*]", line):
            shell(line)
        else:
            ranks = re.match(r"torchrun .*--nproc-per-node (\d+)", line)
            forked(
                shlex.split(re.split(r"stageloom(?:\.trainer)? ", line, maxsplit=1)[1]), ranks=ranks and int(ranks[1])
            )


def test_the_pages_are_found():
    assert len(commands(ROOT / "docs/training.md")) >= 5
    assert any(script(page) for page in PAGES)
