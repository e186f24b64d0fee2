"""What users' programs can rely on: the public names that the docs show. Run this file to update promises.txt.

Each line there is `subject: terms`. The terms of a function or a class are its signature.
"""

import ast
import enum
import importlib
import inspect
import re
import sys
import tempfile
from collections.abc import Mapping
from functools import reduce
from importlib.metadata import entry_points
from pathlib import Path

ROOT = Path(__file__).parents[1]
RECORD = Path(__file__).with_suffix(".txt")
SOURCES = sorted(ROOT.glob("*/*/src/stageloom/**/*.py"))
USER_DOCS = ("README.md", "docs/**/*.md", "packages/*/README.md", "backends/*/README.md")
SPECIAL = {f"__{name}__" for name in ("call", "enter", "exit", "getitem", "iter", "len", "contains")}
REQUIRED = "required"


class Text(str):
    """Stands for a default that is not a literal."""

    __repr__ = str.__str__


def literal(value):
    value = str(value) if isinstance(value, Path) else value
    try:
        ast.literal_eval(repr(value))
    except (ValueError, SyntaxError):
        return Text("...")
    return value


def signature(function, skip=0):
    parameters = list(inspect.signature(function).parameters.values())[skip:]
    bare = [
        each.replace(annotation=each.empty, default=each.empty if each.default is each.empty else literal(each.default))
        for each in parameters
        if not (each.name.startswith("_") and each.default is not each.empty)
    ]
    return str(inspect.Signature(bare))


def has_no_body(function):
    body = ast.parse(f"if 1:\n{inspect.getsource(function)}").body[0].body[0].body
    return all(isinstance(each, ast.Expr) and isinstance(each.value, ast.Constant) for each in body)


def class_promises(name, cls, public):
    from stageloom.core import Backend
    from stageloom.core.devices import Kernels, TorchKernels, TorchOperators

    ours = [base for base in cls.__mro__ if base.__module__.startswith("stageloom")]
    is_protocol = getattr(cls, "_is_protocol", False)
    built = not is_protocol and any({"__init__", "__new__"} & vars(base).keys() for base in ours)
    yield name, signature(cls) if built and not issubclass(cls, enum.Enum) else "class"
    for base in cls.__mro__[1:]:
        if base in public if base in ours else base.__name__ not in ("object", "Protocol", "Generic", "ABC"):
            yield f"{name} is a {base.__name__}", "yes"
    members = {}
    for base in reversed(ours):
        members |= dict.fromkeys(assigned_attributes(base)) | dict(vars(base))
        members |= dict.fromkeys(getattr(base, "__dataclass_fields__", ()))
    for member, value in members.items():
        # The conformance suite's tests are inherited, and nobody calls them by name.
        if member.startswith(("_", "test_")) and member not in SPECIAL:
            continue
        function = value.fget if isinstance(value, property) else value
        abstract = getattr(value, "__isabstractmethod__", False)
        # The docs have always said to derive from these.
        defaults = {Backend: TorchOperators, Kernels: TorchKernels}.get(cls)
        has_default = bool(defaults) and inspect.isfunction(vars(defaults).get(member))
        if abstract or (is_protocol and inspect.isfunction(function) and has_no_body(function) and not has_default):
            yield f"{name} needs {member}", REQUIRED
        if isinstance(value, classmethod | staticmethod):
            yield f"{name}.{member}", signature(getattr(cls, member))
        else:
            yield f"{name}.{member}", signature(value, skip=1) if inspect.isfunction(value) else "attribute"


def assigned_attributes(cls):
    initializer = vars(cls).get("__init__")
    if not inspect.isfunction(initializer) or Path(initializer.__code__.co_filename) not in SOURCES:
        return []
    nodes = ast.walk(ast.parse(f"if 1:\n{inspect.getsource(initializer)}"))
    stored = [node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)]
    return [node.attr for node in stored if getattr(node.value, "id", "") == "self"]


def public_names():
    for file in SOURCES:
        parts = [part for part in file.with_suffix("").parts[len(ROOT.parts) + 3 :] if part != "__init__"]
        if not any(part.startswith("_") for part in parts):
            module = importlib.import_module(".".join(parts))
            yield from ((f"{module.__name__}.{name}", getattr(module, name)) for name in getattr(module, "__all__", ()))


def python_promises():
    names = dict(public_names())
    classes = [value for value in names.values() if inspect.isclass(value)]
    for name, value in names.items():
        if inspect.isclass(value):
            yield from class_promises(name, value, classes)
        elif isinstance(value, tuple | Mapping):
            yield from ((f"{name} has {each}", "yes") for each in value)
        else:
            yield name, signature(value) if callable(value) else "value"


def command_promises(name, command):
    yield name, "command"
    positional = [each for each in command.params if each.param_type_name == "argument"]
    for parameter in command.params:
        terms = REQUIRED if parameter.required else repr(literal(parameter.default))
        flags = [f"#{positional.index(parameter) + 1}"] if parameter in positional else parameter.opts
        yield from ((f"{name} {flag}", terms) for flag in (*flags, *parameter.secondary_opts))
    for verb, subcommand in getattr(command, "commands", {}).items():
        yield from command_promises(f"{name} {verb}", subcommand)


def config_promises():
    from omegaconf import OmegaConf

    from stageloom.trainer._config.checks import choose
    from stageloom.trainer._config.load import key_types
    from stageloom.trainer._train.configs.load import load_config
    from stageloom.trainer._train.configs.schema import Config

    defaults = OmegaConf.to_container(OmegaConf.structured(Config))
    for key in key_types(Config):
        default = reduce(dict.get, key.split("."), defaults)
        yield f"config {key}", REQUIRED if default == "???" else repr(default)

    choices = []

    def note_choices(frame, event, _):
        if event == "call" and frame.f_code is choose.__code__:
            choices.extend(f"config {frame.f_locals['key']}={each}" for each in frame.f_locals["choices"])

    with tempfile.TemporaryDirectory() as folder:
        sys.setprofile(note_choices)
        try:
            for example in ("quickstart", "mup", "dpo"):
                load_config(ROOT / f"examples/{example}.yaml", [f"run.dir={folder}"])
        finally:
            sys.setprofile(None)
    yield from ((choice, "yes") for choice in choices)


def current():
    from typer.main import get_command

    from stageloom.hiddens._registry import LOSSES, TRANSFORMS
    from stageloom.trainer._cli import build_app

    def ours(registry):  # Other tests register classes of their own.
        return [name for name in registry.names() if registry.find(name).__module__.startswith("stageloom.")]

    text = "".join(file.read_text() for file in SOURCES)
    return {
        **dict(python_promises()),
        **dict(command_promises("stageloom", get_command(build_app()))),
        **dict(config_promises()),
        **{f"environment {name}": "yes" for name in re.findall(r'"(STAGELOOM_\w+)"', text)},
        **{f"backend {entry.name}": "yes" for entry in entry_points(group="stageloom.backends")},
        **{f"hiddens {name}": signature(kind.find(name)) for kind in (TRANSFORMS, LOSSES) for name in ours(kind)},
    }


def recorded():
    return dict(line.split(": ", 1) for line in RECORD.read_text().splitlines())


def takes_every_call(old, new):
    """Whether each call that suits one signature suits the other, and means the same."""
    old, new = (inspect.signature(eval(f"lambda {terms[1:-1]}: 0")).parameters for terms in (old, new))
    for place, (name, before) in enumerate(old.items()):
        after = new.get(name)
        if after is None or before.default not in (before.empty, after.default):
            return False
        if before.kind != after.kind and after.kind != after.POSITIONAL_OR_KEYWORD:
            return False
        if before.kind <= before.VAR_POSITIONAL and list(new).index(name) != place:
            return False
    added = [each for name, each in new.items() if name not in old]
    return all(each.default is not each.empty or each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in added)


def broken(old, new):
    """What a program written against `old` would notice in `new`."""
    faults = [f"{subject} is gone" for subject in old if subject not in new and " needs " not in subject]
    for subject, terms in new.items():
        before = old.get(subject)
        if before is None:
            owner = re.sub(r" needs \w+$| \S+$", "", subject)
            if terms == REQUIRED and (owner in old or owner == "config"):
                faults.append(f"{subject} is new and required")
        elif before[0] == terms[0] == "(" and not subject.startswith(("stageloom ", "config ")):
            faults += [f"{subject} was {before}, and is {terms}"] * (not takes_every_call(before, terms))
        elif before not in (terms, REQUIRED):
            faults.append(f"{subject} was {before}, and is {terms}")
    return faults


def words_in_code(text):
    return set(re.findall(r"[\w-]+", " ".join(re.findall(r"```.*?```|`[^`]+`", text, re.DOTALL))))


def last_word(subject):
    """The name under which a page would show it. A special method or a requirement goes with its owner."""
    return re.findall(r"[\w-]+", re.sub(r"\.__\w+__$| (needs|is a) \w+$| #\d+$", "", subject))[-1]


def promised(everything, before, words):
    """What the docs show, and what has been promised and still exists."""
    return {subject: terms for subject, terms in everything.items() if subject in before or last_word(subject) in words}


def shown_words():
    pages = {page for pattern in USER_DOCS for page in ROOT.glob(pattern)}
    pages -= {ROOT / "docs/architecture.md"}
    return set().union(*(words_in_code(page.read_text("utf-8")) for page in pages))


def unexplained(old, new, changelog):
    """The breaks whose names the changelog's first section does not show."""
    words = words_in_code(changelog.split("\n## ")[1])
    kept = {subject: terms for subject, terms in old.items() if last_word(subject) not in words}
    return broken(kept, {subject: terms for subject, terms in new.items() if last_word(subject) not in words})


if __name__ == "__main__":
    everything = current()
    if faults := unexplained(recorded(), everything, (ROOT / "CHANGELOG.md").read_text("utf-8")):
        sys.exit("\n".join(["These would break users' programs, and CHANGELOG.md has no upgrade step:", *faults]))
    promises = promised(everything, recorded(), shown_words())
    RECORD.write_text("".join(f"{subject}: {terms}\n" for subject, terms in sorted(promises.items())))
