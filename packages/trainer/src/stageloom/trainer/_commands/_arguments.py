"""The arguments that commands share."""

import os
import re
from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from stageloom.core import UsageError
from stageloom.trainer._config.checks import exists
from stageloom.trainer._run.folder import CONFIG

if TYPE_CHECKING:
    from stageloom.trainer._train.configs.schema import Config

_TORCHRUNS = ("RANK", "WORLD_SIZE", "LOCAL_", "GROUP_", "ROLE_", "MASTER_", "TORCHELASTIC_")
_HUB_NAME = re.compile(r"[\w-]+/[\w.-]+(?<!\.yaml)(?<!\.yml)(?<!\.json)")
_SPACED_LISTS = ("--prof-mbs-list", "--prof-repeat-times", "--sequence-lengths", "--widths", "--layers")


def option(meaning: str, metavar: str | None = None, *, names: str = "", **limits: Any) -> Any:
    """A path is not checked here, since what opens it says better what is wrong."""
    return typer.Option(*names.split(), help=meaning, metavar=metavar, readable=False, **limits)


def positional(name: str, meaning: str) -> Any:
    return typer.Argument(metavar=name, help=meaning, show_default=False, readable=False)


ConfigFile = Annotated[str, positional("CONFIG", "A YAML file, or with no file the first key=value.")]
Overrides = Annotated[list[str] | None, positional("KEY=VALUE", "Settings that replace the file's: docs/config.md.")]


def file_and_settings(config: str, overrides: list[str] | None) -> tuple[Path, list[str]]:
    if re.match(r"[\w.+-]+=", config) and not exists(config):
        return Path(os.devnull), [config, *(overrides or [])]
    if exists(resolved := Path(config, CONFIG)):
        raise UsageError(f"{config} is a run's folder. To go on with that run, give its config: {resolved}")
    if _HUB_NAME.fullmatch(config) and not exists(Path(config).parent):
        raise UsageError(f"the config {config} does not exist. For a model on the hub, write model.name={config}")
    return Path(config), overrides or []


def read_config(config: str, overrides: list[str] | None, *more: str) -> "Config":
    from stageloom.trainer._train.configs.load import load_config

    file, settings = file_and_settings(config, overrides)
    return load_config(file, [*settings, *more])


class RunsAlone(TyperCommand):
    """A command that is never one of torchrun's ranks, even in a container that has a rank's variables."""

    def invoke(self, ctx: Any) -> Any:
        for name in [name for name in os.environ if name.startswith(_TORCHRUNS)]:
            del os.environ[name]
        return super().invoke(ctx)


class TakesSettings(TyperCommand):
    """A command with key=value settings among its options."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = {name for each in self.get_params(ctx) for name in (*each.opts, *each.secondary_opts)}
        joined: list[str] = []
        for word in args:
            # Tinker writes `--prof-mbs-list 1 2 4`, which typer would take for one value and two settings.
            if len(joined) > 1 and joined[-2] in _SPACED_LISTS and word.strip(",").isdecimal():
                joined[-1] += f",{word}"
                continue
            if word.startswith("--") and (name := word.partition("=")[0]) not in options:
                _refuse_if_key(name, options)
            joined.append(word)
        return super().parse_args(ctx, joined)


def _refuse_if_key(name: str, options: set[str]) -> None:
    from stageloom.trainer._config.hints import hint_for
    from stageloom.trainer._config.load import key_types
    from stageloom.trainer._train.configs.schema import Config

    keys, remark = hint_for(name[2:], key_types(Config))
    if keys and "." in keys[0] and not get_close_matches(name, options, cutoff=0.85):
        settings = " or ".join(f"{key}=VALUE" for key in keys)
        raise UsageError(
            f"{name} is not an option. Settings are written with no dashes, as {settings}. {remark}".strip()
        )
