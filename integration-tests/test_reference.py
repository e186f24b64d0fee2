"""The generated reference is up to date, and agrees with the code as Python runs it."""

import ast
import re
from importlib import import_module

from tasks.reference import ROOT, pages
from tasks.reference.prose import paragraphs

promises = import_module("integration-tests.promises")
SIGNATURE = re.compile(r"^##+ (\S+)\n\n```py\n(?:@\w+\n)*\w+ \w+(\([^`]*)\n```", re.MULTILINE)


def test_the_reference_is_up_to_date():
    wanted = pages()
    written = {page: page.read_text("utf-8") for page in {*wanted, *ROOT.glob("docs/api/*.md")} if page.exists()}
    stale = [page.name for page in sorted({*wanted, *written}) if wanted.get(page) != written.get(page)]
    assert stale == [], "run ./dev reference"


def outline(parameters):
    """The names and kinds of a signature's parameters, and which have a default."""
    given = ast.parse(f"def f{parameters}: ...").body[0].args
    names = [[each.arg for each in kind] for kind in (given.posonlyargs, given.args, given.kwonlyargs)]
    return names, bool(given.vararg), bool(given.kwarg), len(given.defaults), [bool(each) for each in given.kw_defaults]


def test_the_signatures_are_those_that_python_reports():
    # The reference reads the source, and the promises were recorded with `inspect`.
    shown = {}
    for page in ROOT.glob("docs/api/*.md"):
        text = page.read_text("utf-8").replace("\\_", "_")
        for name, parameters in SIGNATURE.findall(text):
            shown[f"stageloom.{page.stem}.{name}"] = outline(parameters)
    recorded = {
        name: outline(terms) for name, terms in promises.recorded().items() if name in shown and terms[0] == "("
    }
    assert len(recorded) > 200
    assert recorded == {name: shown[name] for name in recorded}


def test_a_docstring_keeps_its_meaning_as_markdown():
    docstring = """Reads <think> and *.bin, but `a<b*c`: docs/config.md#run, or [keys](docs/config.md).

Args:
    size: In bytes,
        or with a unit.
    _name: Such as __this__.

\b
Example:
  stageloom train a.yaml
"""
    assert list(filter(None, paragraphs(docstring, "../"))) == [
        r"Reads \<think> and \*.bin, but `a<b*c`: [Config reference](../config.md#run), or [keys](../config.md).",
        "- `size`: In bytes, or with a unit.\n- `_name`: Such as \\_\\_this__.",
        "Example:",
        "```text\nstageloom train a.yaml\n```",
    ]
