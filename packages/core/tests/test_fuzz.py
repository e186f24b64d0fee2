"""The fuzzer notices each kind of fault that the members' tests rely on it to notice."""

import json
import sys

import pytest

from packages.core.tests.fuzzing import fuzz, mutate_bytes, mutate_json, mutate_text
from stageloom.core import UsageError

SAMPLE = b'{"size": 4, "names": ["a", "b"]}'


@pytest.fixture(autouse=True)
def _fixed_count(monkeypatch):
    monkeypatch.delenv("FUZZ_CASES", raising=False)


def size(path):
    try:
        value = json.loads(path.read_bytes())["size"]
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise UsageError("there is no size") from error
    if type(value) is not int or not 0 <= value < 2**62:
        raise UsageError("the size is not a count")
    return value


@pytest.mark.parametrize("mutate", [mutate_json, mutate_text, mutate_bytes])
def test_a_sound_reader_accepts_some_and_refuses_some(mutate, tmp_path):
    outcomes = fuzz(size, [SAMPLE], tmp_path / "file", mutate)
    assert outcomes["accepted"] and outcomes["refused"] and outcomes.total() == 300


def divides(path):
    return 1 / size(path)


def counts(path):
    for _ in range(size(path)):
        pass


def allocates(path):
    try:
        return bytes(size(path))
    except MemoryError:
        raise UsageError("too large") from None


@pytest.mark.parametrize(
    ("read", "fault"),
    [
        (divides, "division by zero"),
        (counts, "still running"),
        pytest.param(allocates, "too large", marks=pytest.mark.skipif(sys.platform != "linux", reason="no cap")),
    ],
)
def test_a_fault_is_raised_and_its_file_kept(read, fault, tmp_path):
    with pytest.raises(BaseExceptionGroup) as raised:
        fuzz(read, [SAMPLE], tmp_path / "file", mutate_json, cases=400, seconds=0.05 if read is counts else 5)
    assert any(fault in str(error) for error in raised.value.exceptions)
    assert list(tmp_path.glob("case-*-file"))
