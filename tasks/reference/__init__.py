"""Generates the manual's reference from the code. `python -m tasks.reference` writes it."""

from pathlib import Path

from tasks.reference import api, commands, config
from tasks.reference.source import ROOT

MARK = "<!-- The rest is generated from the code. Change the code, and run `./dev reference`. -->"


def pages() -> dict[Path, str]:
    """What each page should hold. What stands above a page's MARK is written by hand, and is kept."""
    parts = {"config.md": config.page(), "commands.md": commands.page(), **api.pages()}
    found = {}
    for name, blocks in parts.items():
        page = ROOT / "docs" / name
        head = "" if name.startswith("api/") else page.read_text("utf-8").partition(MARK)[0]
        found[page] = head + "\n\n".join(filter(None, [MARK, *blocks])) + "\n"
    return found
