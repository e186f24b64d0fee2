"""docs/commands.md: what each command's `--help` says."""

from collections.abc import Iterator
from typing import Any

from tasks.reference.prose import fenced, inline, paragraphs, table


def page() -> list[str]:
    from typer.main import get_command

    from stageloom.trainer._cli import build_app

    commands = dict(_commands("stageloom", get_command(build_app())))
    index = [
        [f"[`{name}`](#{name.replace(' ', '-')})", paragraphs(command.help)[0]]
        for name, command in commands.items()
        if not hasattr(command, "commands")
    ]
    blocks = [table(["Command", "What it does"], index)]
    for name, command in commands.items():
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        options = [each for each in command.params if each not in arguments and not each.hidden]
        usage = [name, *["[OPTIONS]"] * bool(options)]
        usage += [_usage(each) for each in arguments]
        usage += ["COMMAND"] * hasattr(command, "commands")
        blocks += [
            f"{'#' * max(2, len(name.split()))} {name}",
            fenced(" ".join(usage)),
            *paragraphs(command.help),
            table(["Argument", "Meaning"], [[f"`{each.metavar}`", inline(each.help)] for each in arguments]),
            table(["Option", "Default", "Meaning"], [_option(each) for each in options]),
        ]
    return blocks


def _commands(name: str, command: Any) -> Iterator[tuple[str, Any]]:
    yield name, command
    for verb, subcommand in getattr(command, "commands", {}).items():
        yield from _commands(f"{name} {verb}", subcommand)


def _usage(argument: Any) -> str:
    name = argument.metavar.removesuffix("...") + "..." * (argument.nargs == -1)
    return name if argument.required else f"[{name}]"


def _option(option: Any) -> list[str]:
    value = "" if option.is_flag else f" {option.metavar or 'VALUE'}"
    names = ", ".join(f"`{name}{value}`" for name in (*option.opts, *option.secondary_opts))
    has_default = option.default is not None and option.default is not False and option.default != ""
    default = "required" if option.required else f"`{option.default}`" * has_default
    return [names, default, inline(option.help)]
