"""docs/api.md and docs/api/: the names in each public module's `__all__`, with their signatures and docstrings."""

import ast
import re
from collections.abc import Iterator
from importlib import import_module

from tasks.reference.prose import fenced, inline, paragraphs, table
from tasks.reference.source import ROOT, Definition, Module, files, module

_DOCS = "../"
_SPECIAL = {f"__{name}__" for name in ("init", "new", "call", "enter", "exit", "getitem", "iter", "len", "contains")}
_WIDTH = 88


def pages() -> dict[str, list[str]]:
    public = [name for name in sorted(files()) if "._" not in name and module(name).find("__all__")]
    exported = {name: _exports(module(name)) for name in public}
    places = {
        definition: f"{_page(name)}#{export.lower()}"
        for name, exports in exported.items()
        for export, definition in exports.items()
        if definition.name == export
    }
    found, index = {}, []
    for name, exports in exported.items():
        about = ast.get_docstring(module(name).tree)
        index.append([f"[`{name}`](api/{_page(name)})", paragraphs(about)[0]])
        blocks = found[f"api/{_page(name)}"] = [f"# {name}", *paragraphs(about, _DOCS)]
        blocks.append(", ".join(f"[`{export}`](#{export.lower()})" for export in exports))
        for export, definition in exports.items():
            blocks += [f"## {export}", *_describe(name, export, definition, places)]
    return {"api.md": [table(["Module", "What it is for"], index)], **found}


def _page(name: str) -> str:
    return f"{name.removeprefix('stageloom.')}.md"


def _exports(public: Module) -> dict[str, Definition]:
    return {name: public.find(name) for name in ast.literal_eval(public.find("__all__").node.value)}


def _describe(owner: str, name: str, definition: Definition, places: dict[Definition, str]) -> Iterator[str]:
    if definition.name != name and definition in places:
        yield f"Another name for [`{definition.name}`]({places[definition]})."
        return
    source = f"[Source](../../{definition.module.file.relative_to(ROOT).as_posix()})"
    if isinstance(definition.node, ast.ClassDef):
        yield from _class(name, definition, places, source)
        return
    if isinstance(definition.node, ast.FunctionDef):
        yield fenced(_function(name, definition.node), "py")
    elif isinstance(definition.node, ast.AnnAssign):
        yield fenced(f"{name}: {_code(definition.node.annotation)}", "py")
    else:
        yield f"`{getattr(import_module(owner), name)!r}`"
    yield from (*paragraphs(definition.text, _DOCS), source)


def _class(name: str, definition: Definition, places: dict[Definition, str], source: str) -> Iterator[str]:
    members, bases = _members(definition, places)
    builder = members.get("__init__") or members.get("__new__")
    if builder:
        parameters = _parameters(builder.node, bound=True)
    elif "NamedTuple" in bases or "dataclass" in _decorators(definition.node):
        by_name = any("kw_only=True" in ast.unparse(each) for each in definition.node.decorator_list)
        parameters = ["*"] * by_name + [text for member in members.values() if (text := _field(member.node))]
    else:
        parameters = None
    yield fenced(f"class {name}" if parameters is None else _signature(f"class {name}", parameters), "py")
    yield from paragraphs(definition.text, _DOCS)
    yield from paragraphs(builder.text if builder else "", _DOCS)
    shown = [text for text in bases.values() if text]
    yield f"Derives from {', '.join(shown)}. {source}" if shown else source

    attributes, methods = [], []
    for key, member in members.items():
        # The conformance suite's tests are inherited, and nobody calls them by name.
        if key in ("__init__", "__new__") or (key.startswith(("_", "test_")) and key not in _SPECIAL):
            continue
        node = member.node
        if isinstance(node, ast.FunctionDef) and not _decorators(node) & {"property", "cached_property"}:
            signature = _function(key, node, bound="staticmethod" not in _decorators(node))
            methods += [f"### {inline(f'{name}.{key}')}", fenced(signature, "py"), *paragraphs(member.text, _DOCS)]
        else:
            kind = getattr(node, "annotation", None) or getattr(node, "returns", None)
            attributes.append([f"`{key}`", f"`{_code(kind)}`" if kind else "", inline(member.text, _DOCS)])
    # A bare field says nothing that the signature has not said.
    in_signature = {f"`{text.partition(':')[0]}`" for text in parameters or () if not builder}
    yield table(["Attribute", "Type", "Meaning"], [row for row in attributes if row[2] or row[0] not in in_signature])
    yield from methods


def _members(cls: Definition, places: dict[Definition, str]) -> tuple[dict[str, Definition], dict[str, str]]:
    """A class's members with those of its private bases, and its other bases as the page shows them."""
    members, bases = {}, {}
    for base in reversed(cls.node.bases):
        name = ast.unparse(base.value if isinstance(base, ast.Subscript) else base)
        if (ours := cls.module.find(name)) in places:
            bases[name] = f"[`{name}`]({places[ours]})"
        elif ours:
            inherited, further = _members(ours, places)
            members, bases = members | inherited, bases | further
        else:
            bases[name] = "" if name in ("ABC", "Generic") else f"`{name}`"
    own = [member for member in cls.members() if "setter" not in _decorators(member.node)]
    members |= {member.name: member for member in own}
    for node in ast.walk(members["__init__"].node) if "__init__" in members else ():
        stored = Definition(members["__init__"].module, node)
        if re.fullmatch(r"self\.\w+", stored.name):
            members.setdefault(stored.name.removeprefix("self."), stored)
    return members, bases


def _decorators(node: ast.stmt) -> set[str]:
    called = (getattr(each, "func", each) for each in getattr(node, "decorator_list", ()))
    return {ast.unparse(each).rpartition(".")[2] for each in called}


def _function(name: str, node: ast.FunctionDef, *, bound: bool = False) -> str:
    marks = sorted(_decorators(node) & {"abstractmethod", "classmethod", "contextmanager", "staticmethod"})
    returns = f" -> {_code(node.returns)}" if node.returns else ""
    return "".join(f"@{mark}\n" for mark in marks) + _signature(f"def {name}", _parameters(node, bound), returns)


def _signature(start: str, parameters: list[str], end: str = "") -> str:
    line = f"{start}({', '.join(parameters)}){end}"
    return line if len(line) <= _WIDTH else f"{start}(\n" + "".join(f"    {each},\n" for each in parameters) + f"){end}"


def _parameters(function: ast.FunctionDef, bound: bool) -> list[str]:
    given = function.args
    positional = [*given.posonlyargs, *given.args]
    defaults = [None] * (len(positional) - len(given.defaults)) + given.defaults
    found = [_parameter(each.arg, each.annotation, value) for each, value in zip(positional, defaults, strict=True)]
    if given.posonlyargs:
        found.insert(len(given.posonlyargs), "/")
    if given.vararg or given.kwonlyargs:
        found.append("*" + (_parameter(given.vararg.arg, given.vararg.annotation) if given.vararg else ""))
    for each, value in zip(given.kwonlyargs, given.kw_defaults, strict=True):
        found.append(_parameter(each.arg, each.annotation, value))
    if given.kwarg:
        found.append("**" + _parameter(given.kwarg.arg, given.kwarg.annotation))
    return found[bound:]


def _field(node: ast.stmt) -> str | None:
    """A dataclass's field as a parameter, if it is one."""
    if not isinstance(node, ast.AnnAssign) or not isinstance(node.target, ast.Name):
        return None
    name, kind, value = node.target.id, _code(node.annotation), node.value
    if kind.endswith("KW_ONLY"):
        return "*"
    if isinstance(value, ast.Call) and ast.unparse(value.func).endswith("field"):
        options = {each.arg: each.value for each in value.keywords}
        if getattr(options.get("init"), "value", True) is False:
            return None
        factory = options.get("default_factory")
        value = ast.Call(factory, [], []) if factory else options.get("default")
    hidden = kind.startswith("ClassVar") or (name.startswith("_") and value)
    return None if hidden else _parameter(name, node.annotation, value)


def _parameter(name: str, annotation: ast.expr | None, default: ast.expr | None = None) -> str:
    return name + (f": {_code(annotation)}" if annotation else "") + (f" = {ast.unparse(default)}" if default else "")


def _code(annotation: ast.expr) -> str:
    """An annotation, without the quotes of a forward reference."""
    return annotation.value if isinstance(getattr(annotation, "value", None), str) else ast.unparse(annotation)
