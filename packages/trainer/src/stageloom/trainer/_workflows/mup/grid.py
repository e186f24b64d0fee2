"""The widths, depths and learning rates on a command line."""

import math
import re

from stageloom.core import UsageError

_MOST = 64


def sizes(option: str, text: str, high: int) -> list[int]:
    words = _words(option, text)
    if not all(re.fullmatch(r"[0-9]{1,7}", word) and 1 <= int(word) <= high for word in words):
        raise UsageError(f"{option} takes whole numbers from 1 to {high:,}, such as 64,128,256, not {text[:40]!r}")
    return sorted({int(word) for word in words})


def rates(option: str, text: str) -> list[float]:
    """Numbers, powers such as 2^-8, and ranges LOW:HIGH in steps of a factor of two."""
    found = set()
    for word in _words(option, text):
        low, colon, high = word.partition(":")
        first, last = sorted((rate(option, low), rate(option, high if colon else low)))
        found |= {first * 2**step for step in range(math.floor(math.log2(last / first) + 0.01) + 1)}
    if len(found) > _MOST:
        raise UsageError(f"{option} has {len(found)} rates, and the limit is {_MOST}")
    return sorted(found)


def rate(option: str, word: str) -> float:
    try:
        base, power, exponent = word.replace("**", "^").partition("^")
        value = math.pow(float(base), float(exponent)) if power else float(word)
    except (ValueError, OverflowError):
        value = math.nan
    if not 1e-12 <= value <= 1e3:
        raise UsageError(f"{option} takes rates from 1e-12 to 1000, such as 3e-3 or 2^-8, not {word[:40]!r}")
    return value


def _words(option: str, text: str) -> list[str]:
    words = text.strip("[]() ").replace(",", " ").split()
    if not 1 <= len(words) <= _MOST:
        raise UsageError(f"{option} takes from 1 to {_MOST} values, with commas between them")
    return words
