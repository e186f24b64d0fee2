"""From a config in NeMo's format to a module."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator, Mapping
from typing import Any, overload

from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from stageloom.core import UsageError
from stageloom.hiddens._module import HiddensModule
from stageloom.hiddens._options import UnknownNameError, check_keys, hint
from stageloom.hiddens._registry import LOSSES, TRANSFORMS, Registry
from stageloom.hiddens._schedule import schedule_from

_OPTIONS = ("enc_output_name", "tokens_loss_weight", "loss_prefix", "reduction", "batch_first")
_KEYS = ("transform", "loss", *_OPTIONS)
_MAX_NESTING, _MAX_VALUES, _MAX_MEMBERS = 16, 10_000, 64
# PyYAML leaves these as text, where OmegaConf, and so NeMo, reads numbers.
_EXPONENT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+")


@overload
def get_hiddens_module(cfg: None = None, model_parallel_cfg: Any = None) -> None: ...
@overload
def get_hiddens_module(cfg: Mapping[Any, Any], model_parallel_cfg: Any = None) -> HiddensModule: ...
def get_hiddens_module(cfg: Mapping[Any, Any] | None = None, model_parallel_cfg: Any = None) -> HiddensModule | None:
    """Build the module that a dict or an OmegaConf config describes, or return None without one.

    `model_parallel_cfg` is handed to each transform whose constructor takes it.
    """
    if cfg is None:
        return None
    if not isinstance(cfg, Mapping):
        raise UsageError(f"the hiddens config must be a mapping, not a {type(cfg).__name__}")
    config = _resolved(cfg)
    for key in config:
        if key not in _KEYS:
            raise UsageError(f"the hiddens config has no key {key}.{hint(key, _KEYS)} Its keys are {', '.join(_KEYS)}.")
    entries = {each: list(_entries(each.kind, config.get(each.kind))) for each in (TRANSFORMS, LOSSES)}
    if max(map(len, entries.values())) > _MAX_MEMBERS:
        raise UsageError(f"the hiddens config may have {_MAX_MEMBERS} transforms and as many losses")
    transforms, losses = ([_build(each, *entry, model_parallel_cfg) for entry in entries[each]] for each in entries)
    options = {key: config[key] for key in _OPTIONS if key in config}
    given = {key: value for key, value in options.items() if value is not None or key == "loss_prefix"}
    return HiddensModule(transforms, losses, **given)


def _resolved(cfg: Mapping[Any, Any]) -> dict[Any, Any]:
    try:
        reader = _Reader()
        plain = reader.read(cfg)
        if reader.has_references:
            plain = _Reader().read(OmegaConf.create(plain, flags={"allow_objects": True}))
    except OmegaConfBaseException as error:
        where = f" at {error.full_key}" if error.full_key else ""
        raise UsageError(f"the hiddens config cannot be resolved{where}: {str(error).splitlines()[0]}") from None
    return dict(plain)


class _Reader:
    """Copies a config into plain containers. Reading an OmegaConf node resolves it, against its own root."""

    def __init__(self) -> None:
        self.has_references = False
        self._values = 0

    def read(self, value: Any, depth: int = 0, *, is_resolved: bool = False) -> Any:
        self._values += 1
        if depth > _MAX_NESTING or self._values > _MAX_VALUES:
            raise UsageError(f"the hiddens config may be {_MAX_NESTING} deep and hold {_MAX_VALUES:,} values")
        is_resolved = is_resolved or isinstance(value, DictConfig | ListConfig)
        if isinstance(value, Mapping):
            return {key: self.read(value[key], depth + 1, is_resolved=is_resolved) for key in value}
        if isinstance(value, list | tuple | ListConfig):
            return [self.read(item, depth + 1, is_resolved=is_resolved) for item in value]
        if isinstance(value, str):
            self.has_references |= "${" in value and not is_resolved
            return float(value) if _EXPONENT.fullmatch(value) else value
        return value


def _entries(kind: str, section: object) -> Iterator[tuple[str, dict[Any, Any]]]:
    """A mapping, or a list of mappings. An entry that is null has been switched off."""
    for group in section if isinstance(section, list) else [section]:
        for key, options in group.items() if isinstance(group, dict) else [(None, group)]:
            if options is None:
                continue
            if key is None or not isinstance(options, dict):
                found = repr(options) if key is None else f"{key}: {options!r}"
                raise UsageError(f"{kind} must hold entries such as `NAME: {{cls_name: ...}}`, and it has {found}")
            yield str(key), options


def _build(registry: Registry, key: str, given: dict[Any, Any], model_parallel_cfg: Any) -> Any:
    where, options = f"{registry.kind}.{key}", dict(given)
    if "cls_name" not in options:
        raise UnknownNameError(f"{where} has no cls_name. Give it one of {', '.join(registry.names())}.")
    try:
        cls_name = options.pop("cls_name")
        kind, name = registry.find(cls_name), options.pop("name", key)
        parameters = inspect.signature(kind).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        # A loss written for NeMo has no such argument, and gets its schedule all the same.
        is_late = registry is LOSSES and "weight_schedule" not in parameters
        schedule = schedule_from(options.pop("weight_schedule", None)) if is_late else None
        options |= {"name": name} if takes_any or "name" in parameters else {}
        check_keys(options, kind, cls_name)
        if "model_parallel_cfg" in parameters or (takes_any and registry is TRANSFORMS):
            options["model_parallel_cfg"] = model_parallel_cfg
        member = _construct(kind, options, takes_any)
    except UsageError as error:
        error.args = (f"{where}: {error}",)
        raise
    if "name" not in options:
        member.name = name
    if schedule is not None:
        member.weight_schedule = schedule
    return member


def _construct(kind: type, options: dict[str, Any], takes_any: bool) -> Any:
    try:
        return kind(**options)
    except TypeError as error:
        if takes_any and "unexpected keyword argument" in str(error):
            raise UsageError(str(error)) from error
        raise
