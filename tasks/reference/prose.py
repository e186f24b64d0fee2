"""Turns docstrings, comments and help texts into Markdown."""

import re
import textwrap

from tasks.reference.source import ROOT

_PARTS = re.compile(
    r"(?P<code>`[^`]+`)|\]\(docs/(?P<target>[^)]+)\)|\b(?P<file>docs/[\w/-]+\.md(#[\w-]+)?)|(?P<sign>[<*]|\b_+)"
)


def inline(text: str, docs: str = "") -> str:
    """One line. The code names a page as docs/PAGE.md, bare or in a link. `docs` is the way from here to docs/."""

    def convert(part: re.Match[str]) -> str:
        if part["target"]:
            return f"]({docs}{part['target']})"
        if part["file"]:
            page = (ROOT / part["file"].partition("#")[0]).read_text("utf-8")
            return f"[{re.search('^# (.*)', page, re.MULTILINE)[1]}]({docs}{part['file'].removeprefix('docs/')})"
        return part["code"] or "".join(f"\\{sign}" for sign in part["sign"])

    return _PARTS.sub(convert, " ".join(text.split()))


def paragraphs(docstring: str, docs: str = "") -> list[str]:
    """An `Args:` section becomes a list, and other indented lines become a block of code."""
    found = []
    for paragraph in filter(None, re.split(r"\n\s*\n", docstring.replace("\b\n", ""))):
        lead, indented = re.fullmatch(r"(?s)(.*?)((?:^|\n) .*|)", paragraph).groups()
        indented = textwrap.dedent(indented).strip("\n")
        if lead == "Args:":
            entries = (entry.split(":", 1) for entry in re.split(r"\n(?=\S)", indented))
            found.append("\n".join(f"- `{name}`: {inline(meaning, docs)}" for name, meaning in entries))
        elif re.search(r"^- ", paragraph, re.MULTILINE):
            found.append("\n".join(inline(item, docs) for item in re.split(r"\n(?=- )", paragraph)))
        else:
            found += [inline(lead, docs), indented and fenced(indented)]
    return found


def fenced(code: str, language: str = "text") -> str:
    return f"```{language}\n{code}\n```"


def table(header: list[str], rows: list[list[str]]) -> str:
    """Empty columns are left out, and so is a table with no rows."""
    columns = [column for column in zip(header, *rows, strict=True) if any(column[1:])]
    lines = ["| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in zip(*columns, strict=True)]
    return "\n".join([lines[0], "|---" * len(columns) + "|", *lines[1:]]) if rows else ""
