"""The links in the Markdown files lead somewhere, every page can be found, and every benchmark is described."""

import re
from collections import Counter
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parents[1]
FOLDERS = ("docs", "packages", "backends", "examples", "benchmarks", "integration-tests", ".github")
PAGES = sorted(ROOT.glob("*.md")) + [
    page
    for folder in FOLDERS
    for page in sorted((ROOT / folder).rglob("*.md"))
    if not any(part.startswith(".") for part in page.relative_to(ROOT / folder).parts)
]


@cache
def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text("utf-8"))


def anchors(page):
    """The anchors that GitHub gives a page's headings."""
    found, seen = set(), Counter()
    for opening, heading in zip(tokens(page), tokens(page)[1:], strict=False):
        if opening.type == "heading_open":
            text = "".join(part.content for part in heading.children if part.type in ("text", "code_inline"))
            slug = re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-")
            found.add(f"{slug}-{seen[slug]}" if seen[slug] else slug)
            seen[slug] += 1
    return found


def relative_links(page):
    """Each link or picture that has no scheme: as it is written, its file, and its anchor."""
    for part in (part for token in tokens(page) for part in token.children or ()):
        link = part.attrs.get("href") or part.attrs.get("src")
        if link and not (url := urlsplit(link)).scheme:
            yield link, (page.parent / unquote(url.path)).resolve() if url.path else page, unquote(url.fragment)


def broken_links(page):
    return [
        link
        for link, file, anchor in relative_links(page)
        if not file.exists() or (anchor and file.suffix == ".md" and anchor not in anchors(file))
    ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    assert broken_links(page) == []


def test_broken_links_are_noticed(tmp_path):
    (tmp_path / "other.md").write_text("# The `auto` schedule, again\n## Twice\n## Twice\n```sh\n# comment\n```\n")
    (tmp_path / "page.md").write_text(
        "# Top\n[a](other.md#the-auto-schedule-again) [b](other.md#twice-1) [c](#top) `[code](code.md)` [d](https://a.test/b)\n"
        "[wrapped\ntext](gone.md) ![picture](gone.svg) [e](other.md#comment)\n\n| Cell |\n|---|\n| [f](#bottom) |\n"
    )
    assert broken_links(tmp_path / "page.md") == ["gone.md", "gone.svg", "other.md#comment", "#bottom"]


def test_the_readme_links_to_every_page_of_the_manual():
    linked = {file for index in ("README.md", "docs/api.md") for _, file, _ in relative_links(ROOT / index)}
    manual = set((ROOT / "docs").rglob("*.md"))
    assert manual and manual - linked == set()


def test_the_navigation_of_the_site_has_every_page_of_the_manual_once():
    listed = re.findall(r" (docs/\S+)$", (ROOT / "mkdocs.yml").read_text("utf-8"), re.MULTILINE)
    assert sorted(ROOT / page for page in listed) == sorted((ROOT / "docs").rglob("*.md"))


def test_the_page_of_figures_names_every_benchmark_and_no_other():
    scripts = {script.stem for script in ROOT.glob("benchmarks/[!_]*.py")}
    named = set(re.findall(r"\./dev\s+bench\s+([a-z]\w*)", (ROOT / "docs/benchmarks.md").read_text("utf-8")))
    assert scripts and named == scripts
