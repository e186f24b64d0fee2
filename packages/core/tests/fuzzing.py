"""Feeds damaged files to a reader, for every member's tests. Each outcome must be a result or a `UsageError`."""

import copy
import json
import os
import re
import resource
import signal
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from random import Random
from typing import Any

from stageloom.core import UsageError

Mutation = Callable[[bytes, Random], bytes]

_INTEGERS = (0, 1, -1, 2, 3, 7, 255, 65536, 10**6, 2**31 - 1, 2**31, 2**40, 2**63 - 1, -(2**63), 10**30, 10**400)
_FLOATS = (0.5, -0.5, 1e-320, 1e18, 1e308, float("inf"), float("nan"))
_TEXTS = ("", " ", "1", "x" * 5000, "\0", "\ud800", "<&\"'>", "../x", "²")
_OTHERS: tuple[object, ...] = (None, True, False, *_TEXTS, [], {}, [[]], {"": None})
_SNIPPETS = (b"\0", b"\xff", b"\xef\xbb\xbf", b"\r", b"\n", b"\t", b'"', b"[" * 5000, b'{"a":' * 5000, b"9" * 5000)
_SNIPPETS_OF_YAML = (b"&a [*a]", b"*a", b"!!python/name:len", b"!!binary x", b"${x}", b"? ", b"- ", b"---\n", b"<<: ")
_WORD = re.compile(rb"-?\d+(?:\.\d+)?(?:e-?\d+)?|[A-Za-z_]+")


class _OutOfTime(BaseException):
    """Not an `Exception`, so that a reader cannot turn it into a refusal."""


def odd_value(random: Random) -> Any:
    return copy.deepcopy(random.choice(random.choice((_INTEGERS, _INTEGERS, _FLOATS, _OTHERS))))


def mutate_value(value: Any, random: Random) -> Any:
    """A copy of nested lists and dicts with one entry replaced, nudged, dropped or repeated."""
    if not isinstance(value, list | dict) or not value or random.random() < 0.03:
        if type(value) in (int, float) and abs(value) < 1e300 and random.random() < 0.4:
            return random.choice((value + 1, value - 1, -value, value * 1000))
        if isinstance(value, str) and random.random() < 0.5:
            return mutate_text(value.encode(errors="replace"), random).decode(errors="replace")
        return odd_value(random)
    changed: Any = copy.copy(value)
    keys = list(value) if isinstance(value, dict) else range(len(value))
    key, roll = random.choice(keys), random.random()
    if roll < 0.08:
        del changed[key]
    elif roll < 0.14:
        changed[key] = changed[random.choice(keys)]
    elif roll < 0.18 and isinstance(changed, list):
        changed += [changed[key]] * random.choice((1, 100))
    elif roll < 0.18:
        changed[str(odd_value(random))] = changed[key]
    else:
        changed[key] = mutate_value(changed[key], random)
    return changed


def mutate_bytes(data: bytes, random: Random) -> bytes:
    """Cut the data short, flip a bit, or overwrite a little-endian integer. Headers are the likeliest place."""
    at = random.randrange(min(len(data), random.choice((64, len(data)))) + 1)
    roll, width = random.random(), random.choice((1, 2, 4, 8))
    if roll < 0.1:
        return data[:at]
    if roll < 0.2:
        return data[:at] + data[max(0, at + random.randint(-32, 32)) :]
    if roll < 0.5 and at < len(data):
        return data[:at] + bytes([data[at] ^ 1 << random.randrange(8)]) + data[at + 1 :]
    return data[:at] + (random.choice(_INTEGERS) % (1 << 8 * width)).to_bytes(width, "little") + data[at + width :]


def mutate_text(data: bytes, random: Random) -> bytes:
    """Replace a word or a number, move a line, or damage the bytes."""
    words, lines, roll = list(_WORD.finditer(data)), data.splitlines(keepends=True), random.random()
    if roll < 0.65 and words:
        word, snippet = random.choice(words), random.choice(_SNIPPETS + _SNIPPETS_OF_YAML)
        new = random.choice((json.dumps(odd_value(random)).encode(),) * 2 + (random.choice(words)[0], snippet))
        return data[: word.start()] + new + data[word.end() :]
    if roll < 0.85 and lines:
        line = lines.pop(random.randrange(len(lines)))
        lines.insert(random.randint(0, len(lines)), line * random.choice((0, 1, 2)))
        return b"".join(lines)
    return mutate_bytes(data, random)


def mutate_json(data: bytes, random: Random) -> bytes:
    """Mostly keep the syntax, so that the checks behind the JSON parser are reached."""
    try:
        value = json.loads(data)
    except (ValueError, RecursionError):
        return mutate_text(data, random)
    return json.dumps(mutate_value(value, random)).encode() if random.random() < 0.85 else mutate_text(data, random)


@contextmanager
def _caps(seconds: float, memory: int) -> Iterator[None]:
    def stop(*_: object) -> None:
        raise _OutOfTime(f"still running after {seconds} s of CPU time")

    limits, sizes = resource.getrlimit(resource.RLIMIT_AS), Path("/proc/self/statm")
    if sizes.exists() and limits[0] == resource.RLIM_INFINITY:
        mapped = int(sizes.read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (mapped + memory, limits[1]))
    # CPU time, so that a busy machine fails no test. SIGALRM is pytest-timeout's.
    handler = signal.signal(signal.SIGPROF, stop)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)
        resource.setrlimit(resource.RLIMIT_AS, limits)


def _is_refusal(error: BaseException) -> bool:
    """A reader that first ran into the cap on memory has not refused the file by itself."""
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, MemoryError) or "allocate memory" in str(cause):
            return False
        cause = cause.__context__
    return isinstance(error, UsageError) and bool(str(error))


def fuzz(
    read: Callable[[Path], object],
    samples: Sequence[bytes],
    path: Path,
    mutate: Mutation,
    *,
    cases: int = 300,
    seconds: float = 5,
    memory: int = 2**30,
) -> Counter[str]:
    """Write mutations of good `samples` to `path` and `read` each, within `seconds` and `memory` more bytes.

    Returns the counts of "accepted" and "refused". Any other outcome is raised at the end, once for each place in the
    code, and its file is kept beside `path`. FUZZ_CASES replaces `cases`.
    """
    for sample in samples:  # This also pays for the reader's imports outside the caps.
        path.write_bytes(sample)
        read(path)
    outcomes: Counter[str] = Counter()
    faults: dict[object, BaseException] = {}
    for case in range(int(os.environ.get("FUZZ_CASES", cases))):
        random = Random(case)
        data = random.choice(samples)
        for _ in range(random.choice((1, 1, 1, 2, 4))):
            data = mutate(data, random)
        path.write_bytes(data)
        try:
            with _caps(seconds, memory):
                read(path)
        except (Exception, _OutOfTime) as error:
            if _is_refusal(error):
                outcomes["refused"] += 1
                continue
            frame = traceback.extract_tb(error.__traceback__)[-1]
            if faults.setdefault((type(error), frame.filename, frame.lineno), error) is error:
                kept = path.with_name(f"case-{case}-{path.name}")
                kept.write_bytes(data)
                error.add_note(f"The file is {kept}")
        else:
            outcomes["accepted"] += 1
    if faults:
        raise BaseExceptionGroup("neither a result nor a refusal", list(faults.values()))
    return outcomes
