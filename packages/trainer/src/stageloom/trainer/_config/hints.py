"""What a key that does not exist was meant to be. A guess that may be false is worse than none."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from stageloom.core import UsageError
from stageloom.trainer._config.other_tools import FALSE_FRIENDS, NAMES, PLAIN_SECTIONS

#: What is meant by giving a section a value, as in `precision: bf16`.
_MAIN_KEYS = ("model.name", "data.path", "objective.kind", "optimizer.name", "precision.dtype")
#: Under these of ours, a key may belong to any other. Under `evaluation`, `batch_size` is not the training's.
_BROAD_SECTIONS = ("", "run", "train", "model", "data", *PLAIN_SECTIONS)
#: A shorter name is one slip away from too many others.
_SHORTEST_WITH_A_SLIP = 5
_MOST_LISTED = 80


class Hint(NamedTuple):
    """The keys that may be meant, and how their value differs from another tool's."""

    keys: list[str]
    remark: str = ""


def usual_key(key: str) -> str:
    """NeMo keeps the hiddens section under the model's."""
    return re.sub(r"^model\.(?=hiddens(\.|$))", "", key)


def section_keys(section: str, keys: Collection[str]) -> list[str]:
    return [key.partition(".")[2] for key in keys if key.startswith(f"{section}.")]


def hint_for(key: str, keys: Collection[str]) -> Hint:
    key = key[:200].lower().replace("-", "_").lstrip("+")
    if found := [known for known in keys if known == key] or [k for k in _MAIN_KEYS if k.startswith(f"{key}.")]:
        return Hint(found)
    if key in FALSE_FRIENDS:
        return Hint([])
    section, _, name = key.rpartition(".")
    near = [known for known in keys if section in _BROAD_SECTIONS or known.startswith(f"{section}.")]
    for wanted, allowed in ((key, keys), (name, near)):
        for known, others, *remark in NAMES:
            if wanted in others.split() and known in allowed:
                return Hint([known], *remark)
    joined = key.replace(".", "_")
    return Hint(
        # With `_` for a dot or the reverse, with a slip, under the wrong section, and both of those.
        [known for known in keys if joined in (known.replace(".", "_"), known.partition(".")[2]) and section]
        or [known for known in keys if known.replace(".", "_") == key]
        or _slips(key, keys)
        or [known for known in near if known.partition(".")[2] == name and name]
        or [known for known in near if _slips(name, [known.partition(".")[2]])]
        or _slips(key, _sections(keys))
    )


def _slips(typed: str, known: Iterable[str]) -> list[str]:
    """Those that differ by one letter too many, too few or wrong, or by two in the wrong order."""

    def is_slip(other: str) -> bool:
        at = next((at for at, pair in enumerate(zip(typed, other, strict=False)) if pair[0] != pair[1]), None)
        ours, theirs = (each[min(len(typed), len(other)) if at is None else at :] for each in (typed, other))
        return ours[1:] in (theirs, theirs[1:]) or ours == theirs[1:] or ours == theirs[1::-1] + theirs[2:]

    def numbers(name: str) -> str:
        return re.sub(r"\D", "", name)  # `beta3` is no slip for `beta2`.

    is_long = len(typed) >= _SHORTEST_WITH_A_SLIP
    return [other for other in known if is_long and is_slip(other) and numbers(typed) in ("", numbers(other))]


def unknown_key(key: str, keys: Collection[str], source: str) -> UsageError:
    hint = _question(key, keys)
    if names := section_keys(key, keys):
        return UsageError(f"{source}: {key} is a section.{hint} Set one of its keys: {', '.join(names)}.")
    section = key.lower().partition(".")[0]
    siblings = section_keys(section, keys)
    listing = f"{section} has {', '.join(siblings)}" if siblings else f"The sections are {', '.join(_sections(keys))}"
    return UsageError(f"{source}: unknown key {_shown(key)}.{hint} {listing}.")


def unknown_keys(sources: Mapping[str, str], keys: Collection[str]) -> UsageError:
    """All of a file's at once, since another trainer's config has dozens. `sources` says where each key is."""
    first, *others = sources
    lines = [str(unknown_key(first, keys, sources[first]))]
    if others:
        lines.append(f"The file has {len(others):,} more:")
        lines += [f"  {_shown(key)}.{_question(key, keys)}" for key in others[:_MOST_LISTED]]
    return UsageError("\n".join(lines))


def _question(key: str, keys: Collection[str]) -> str:
    found, remark = hint_for(key, keys)
    if not found or found == [key] or (section_keys(key, keys) and found[0] not in _MAIN_KEYS):
        return ""
    return f" Did you mean {' or '.join(found)}? {remark}".rstrip()


def _shown(key: str) -> str:
    return key[:80] if key.isascii() else ascii(key[:80])


def _sections(keys: Collection[str]) -> list[str]:
    return sorted({known.partition(".")[0] for known in keys if "." in known})
