"""No public name, argument, flag or config key disappears."""

from importlib import import_module

import pytest

promises = import_module("integration-tests.promises")


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")  # from importing megatron-core
def test_the_record_is_kept_and_complete():
    recorded, current = promises.recorded(), promises.current()
    assert promises.broken(recorded, current) == []
    assert current == recorded, "run integration-tests/promises.py to record what is new, if it is meant to be public"


OLD = {"m.f": "(a, b=1, *, c=2)", "m.C": "class", "m.C needs x": "required", "stageloom go": "command"}
OLD |= {"stageloom go --to": "required", "stageloom go --fast": "False", "config a.b": "1"}


@pytest.mark.parametrize(
    "change",
    [
        *({subject: None} for subject in ("m.f", "m.C", "stageloom go --fast", "config a.b")),
        *({"m.f": terms} for terms in ("(a, b=1)", "(a, b=2, *, c=2)", "(a, *, b=1, c=2)", "(a, b, *, c=2)")),
        *({"m.f": terms} for terms in ("(a, d=0, b=1, *, c=2)", "(a, b=1, *, c=2, d)", "(a, /, b=1, *, c=2)")),
        *({subject: "required"} for subject in ("m.C needs y", "stageloom go --at", "stageloom go --fast", "config c")),
        {"m.f": "(x, b=1, *, c=2)"},
        {"config a.b": "2"},
    ],
    ids=str,
)
def test_a_break_is_noticed(change):
    assert promises.broken(OLD, {subject: terms for subject, terms in (OLD | change).items() if terms})


@pytest.mark.parametrize(
    "change",
    [
        *({"m.f": terms} for terms in ("(a=0, b=1, *, c=2)", "(a, b=1, d=0, *, e=0, c=2)", "(a, b=1, c=2, **more)")),
        {"stageloom go --to": "'here'"},
        {"m.C needs x": None},
        {"stageloom new": "command", "stageloom new #1": "required"},
    ],
    ids=str,
)
def test_an_addition_is_no_break(change):
    assert promises.broken(OLD, {subject: terms for subject, terms in (OLD | change).items() if terms}) == []
