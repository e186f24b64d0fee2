"""A policy is a value: which dtypes to use, and where."""

from __future__ import annotations

import os
import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import nn

from stageloom.core import UsageError
from stageloom.core._internal import compose_yaml, naming, read_text, yaml_value
from stageloom.precision._dtypes import dtype_name, holds, parse_dtype

Pattern = str | type[nn.Module]
Dtype = str | torch.dtype

_VERSION = 1
_MAX_CHARACTERS, _MAX_VALUES = 1 << 18, 20_000
_OVERRIDE_KEYS = ("dtype", "param_dtype", "reduce_dtype")


@dataclass(frozen=True, init=False, repr=False)
class Policy:
    """The dtypes of a model. A pattern is a module's path, a glob over paths, a class or a class's name.

    In a glob, `*` also matches dots. Text that matches no path from the root is tried as a class's name, and then as
    the end of a path. An attribute that is None counts as a match. Of several overrides the deepest decides, and then
    the last. A dtype may be given as "bf16", "bfloat16", "torch.bfloat16" or torch's own object.

    Args:
        dtype: What modules compute in.
        param_dtype: What parameters are stored in. By default, `dtype`.
        reduce_dtype: What gradients are summed in. By default each parameter's own, which torch's optimizers need.
        output_dtype: What the model returns. By default fp32, or `dtype` if that is wider.
        keep_fp32: Patterns for the modules that stay wholly in fp32, or for single parameters.
        overrides: For each pattern, a dtype, or a Policy with the first three of these arguments.
        cast_buffers: Patterns for the buffers that are cast like parameters. The rest keep their exact values.
    """

    dtype: torch.dtype
    param_dtype: torch.dtype
    reduce_dtype: torch.dtype | None
    output_dtype: torch.dtype
    keep_fp32: tuple[Pattern, ...]
    overrides: tuple[tuple[Pattern, Policy], ...]
    cast_buffers: tuple[Pattern, ...]

    def __init__(
        self,
        dtype: Dtype = "fp32",
        *,
        param_dtype: Dtype | None = None,
        reduce_dtype: Dtype | None = None,
        output_dtype: Dtype | None = None,
        keep_fp32: Iterable[Pattern] | Pattern = (),
        overrides: Mapping[Any, Any] | Iterable[tuple[Pattern, Any]] = (),
        cast_buffers: Iterable[Pattern] | Pattern = (),
    ) -> None:
        compute = parse_dtype(dtype, "dtype")
        stored = compute if param_dtype is None else parse_dtype(param_dtype, "param_dtype")
        summed = None if reduce_dtype is None else parse_dtype(reduce_dtype, "reduce_dtype")
        if summed and not holds(summed, stored):
            raise UsageError(
                f"reduce_dtype={dtype_name(summed)} cannot hold the gradients of {dtype_name(stored)} parameters. "
                "Leave it out, or choose a wider one."
            )
        vars(self).update(
            dtype=compute,
            param_dtype=stored,
            reduce_dtype=summed,
            output_dtype=_usual_output(compute) if output_dtype is None else parse_dtype(output_dtype, "output_dtype"),
            keep_fp32=_patterns(keep_fp32, "keep_fp32"),
            overrides=_overrides(overrides),
            cast_buffers=_patterns(cast_buffers, "cast_buffers"),
        )

    @classmethod
    def from_dict(cls, settings: Mapping[str, Any]) -> Policy:
        """The policy with these arguments, as a config holds them. A value of None is left at its default."""
        given = _checked(settings, [*(field.name for field in fields(cls)), "version"], "a policy")
        if str(version := given.pop("version", _VERSION)) != str(_VERSION):
            raise UsageError(f"the policy has version {reprlib.repr(version)}, and this stageloom reads {_VERSION}")
        return cls(**given)

    @classmethod
    def from_yaml(cls, path: str | os.PathLike[str]) -> Policy:
        """Read a file that has the arguments as its keys, or under a `precision:` section."""
        text = read_text(Path(path).expanduser(), "the policy", _MAX_CHARACTERS, pipes=True)
        root = compose_yaml(text.replace("\xa0", " "), path, _MAX_VALUES)
        if not isinstance(settings := root and yaml_value(root, path), dict):
            raise UsageError(f"{path} is not a policy: it should hold keys, such as `dtype: bf16`")
        with naming(path):
            return cls.from_dict(settings.get("precision", settings))

    def to_dict(self) -> dict[str, Any]:
        """What differs from the defaults, as plain data. A class is written as its name."""
        return {"version": _VERSION, **self._arguments()}

    def to_yaml(self) -> str:
        return yaml.safe_dump(self.to_dict(), sort_keys=False, allow_unicode=True)

    def __repr__(self) -> str:
        return f"Policy({', '.join(f'{key}={value!r}' for key, value in self._arguments().items())})"

    def _arguments(self) -> dict[str, Any]:
        arguments = {
            "dtype": dtype_name(self.dtype),
            "param_dtype": self.param_dtype is not self.dtype and dtype_name(self.param_dtype),
            "reduce_dtype": self.reduce_dtype and dtype_name(self.reduce_dtype),
            "output_dtype": self.output_dtype is not _usual_output(self.dtype) and dtype_name(self.output_dtype),
            "keep_fp32": [pattern_text(pattern) for pattern in self.keep_fp32],
            "overrides": {pattern_text(pattern): policy._arguments() for pattern, policy in self.overrides},
            "cast_buffers": [pattern_text(pattern) for pattern in self.cast_buffers],
        }
        return {key: value for key, value in arguments.items() if value}


def pattern_text(pattern: Pattern) -> str:
    return pattern if isinstance(pattern, str) else pattern.__name__


def _usual_output(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _checked(settings: object, keys: Iterable[str], what: str) -> dict[str, Any]:
    keys = list(keys)
    if not isinstance(settings, Mapping):
        raise UsageError(f"{what} has keys such as dtype, and cannot be {reprlib.repr(settings)}")
    for key in settings:
        if key not in keys:
            hint = "".join(f" Did you mean {near}?" for near in get_close_matches(str(key).lower(), keys, 1))
            raise UsageError(f"{what} has no key {reprlib.repr(key)}.{hint} Its keys are {', '.join(keys)}.")
    return {key: value for key, value in settings.items() if value is not None}


def _patterns(given: object, key: str) -> tuple[Pattern, ...]:
    several = isinstance(given, Iterable) and not isinstance(given, str | Mapping | nn.Module)
    items = list(given) if several else [given]  # type: ignore[call-overload]
    return tuple(dict.fromkeys(_pattern(item, key) for item in items))


def _pattern(given: object, key: str) -> Pattern:
    if isinstance(given, type) and issubclass(given, nn.Module):
        return given
    if type(given) in (str, int) and str(given).strip():
        return str(given).strip()
    found = f"a {type(given).__name__} itself" if isinstance(given, nn.Module) else reprlib.repr(given)
    raise UsageError(f"{key} takes module paths such as 'ae', globs such as '*.norm', and classes, not {found}")


def _overrides(given: Any) -> tuple[tuple[Pattern, Policy], ...]:
    try:
        pairs = dict(None if isinstance(given, list) and str in map(type, given) else given)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        raise UsageError(
            f"overrides maps patterns to dtypes, as {{'head': 'fp32'}}, not {reprlib.repr(given)}"
        ) from None
    return tuple((_pattern(pattern, "overrides"), _override(pattern, value)) for pattern, value in pairs.items())


def _override(pattern: object, value: object) -> Policy:
    what = f"the override for {reprlib.repr(pattern)}"
    if isinstance(value, Policy):
        value = value._arguments()
    if not isinstance(value, Mapping):
        return Policy(parse_dtype(value, what))
    settings = _checked(value, _OVERRIDE_KEYS, what)
    if "dtype" not in settings:
        raise UsageError(f"{what} needs a dtype to compute in")
    return Policy(**settings)
