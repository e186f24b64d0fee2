"""Every command's help is quick, and has an example that the command accepts."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from typer.main import get_command

from stageloom.schedules import KINDS, RECOMPUTE_MODES
from stageloom.trainer._cli import build_app
from stageloom.trainer._commands import planning
from stageloom.trainer._commands._arguments import file_and_settings
from stageloom.trainer._train.configs.load import load_config

EXAMPLES = Path(__file__).parents[3] / "examples"


def commands(command, words=()):
    yield words, command
    for name, below in getattr(command, "commands", {}).items():
        yield from commands(below, (*words, name))


COMMANDS = dict(commands(get_command(build_app())))


def examples(command):
    """Each example's arguments, without what the shell would take."""
    lines = re.findall(r"^ +(?:\w+=\w+ )?(?:stageloom|torchrun .* stageloom\.trainer) ([^>\n]*)", command.help, re.M)
    return [shlex.split(line) for line in lines]


@pytest.mark.parametrize("words", COMMANDS, ids=" ".join)
def test_the_help_has_an_example_that_is_accepted(words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(EXAMPLES)
    found = examples(COMMANDS[words])
    assert any(tuple(example[: len(words)]) == words for example in found)
    for example in found:
        own = next(each for length in (2, 1) if (each := tuple(example[:length])) in COMMANDS)
        given = COMMANDS[own].make_context("stageloom", example[len(own) :]).params
        assert all(Path(word).exists() for word in example if word.startswith("examples/"))
        if "config" in given and not given.get("device"):
            load_config(*file_and_settings(given["config"], list(given["overrides"] or ())))


def test_the_help_names_every_schedule_and_mode():
    assert planning.SCHEDULES.split(", ") == ["auto", *KINDS]
    assert planning.MODES.split(", ") == list(RECOMPUTE_MODES)


def test_no_summary_is_cut_short():
    assert [words for words, each in COMMANDS.items() if words and each.get_short_help_str(63).endswith("...")] == []


def test_help_imports_nothing_slow():
    script = f"""
import sys
from stageloom.trainer._cli import build_app
for words in {list(COMMANDS)}:
    build_app()([*words, "--help"], standalone_mode=False)
print(sorted({{"torch", "numpy", "omegaconf", "yaml", "rich", "stageloom.schedules"}} & set(sys.modules)))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert done.stdout.splitlines()[-1] == "[]"
