"""The widths, depths and learning rates on a command line."""

import math
from typing import TYPE_CHECKING

from stageloom.core import UsageError
from stageloom.trainer._config.checks import whole_numbers

if TYPE_CHECKING:
    from stageloom.trainer._model.model import Size
    from stageloom.trainer._train.job import Job

_MOST = 64


def sizes(option: str, text: str | None, high: int) -> list[int]:
    found = sorted(set(whole_numbers(option, text) or ()))
    if len(found) > _MOST or max(found, default=1) > high:
        raise UsageError(f"{option} takes at most {_MOST} whole numbers from 1 to {high:,}, such as 64,128,256")
    return found


def rates(option: str, text: str) -> list[float]:
    """Numbers, powers such as 2^-8, and ranges LOW:HIGH in steps of a factor of two."""
    found = set()
    for word in text.strip("[]() ").replace(",", " ").split() or [""]:
        low, colon, high = word.partition(":")
        first, last = sorted((rate(option, low), rate(option, high if colon else low)))
        found |= {first * 2**step for step in range(math.floor(math.log2(last / first) + 0.01) + 1)}
    if len(found) > _MOST:
        raise UsageError(f"{option} has {len(found)} rates, and the limit is {_MOST}")
    return sorted(found)


def rate(option: str, word: str) -> float:
    try:
        base, power, exponent = word.partition("^")
        value = math.pow(float(base), float(exponent)) if power else float(word)
    except (ValueError, OverflowError):
        value = math.nan
    if not 1e-12 <= value <= 1e3:
        raise UsageError(f"{option} takes rates from 1e-12 to 1000, such as 3e-3 or 2^-8, not {word[:40]!r}")
    return value


def at_width(job: "Job", width: int, grow: str | None) -> "Size":
    """`grow` is "heads" or "head-size". By default it is what the config's model has done since its base."""
    own, mup = job.model.size(), job.config.mup
    if grow is None:
        kept_heads = (mup.base_heads or own.heads) == own.heads and mup.base_width not in (None, own.width)
        grow = "head-size" if kept_heads else "heads"
    if grow == "head-size" or (job.model.is_custom and own.heads * width % own.width):
        return own._replace(width=width)
    if own.heads * width % own.width:
        raise UsageError(
            f"a width of {width} is not a whole number of the model's heads, which take {own.width / own.heads:g} "
            "each. Choose other widths, or pass --grow head-size."
        )
    return own._replace(width=width, heads=own.heads * width // own.width)
