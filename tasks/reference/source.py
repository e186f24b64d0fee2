"""Reads the packages' source without importing it, which keeps `#:` comments and annotations as they are written."""

import ast
import itertools
from dataclasses import dataclass
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


@dataclass(frozen=True)
class Definition:
    """A statement that defines a name."""

    module: "Module"
    node: ast.stmt

    @property
    def name(self) -> str:
        match self.node:
            case ast.Assign(targets=[target]) | ast.AnnAssign(target=target):
                return ast.unparse(target)
        return getattr(self.node, "name", None) or ""

    @property
    def text(self) -> str:
        """Its docstring, or the `#:` comment above an assignment."""
        if isinstance(self.node, ast.ClassDef | ast.FunctionDef):
            return ast.get_docstring(self.node) or ""
        above = (line.strip() for line in reversed(self.module.lines[: self.node.lineno - 1]))
        comment = itertools.takewhile(lambda line: line.startswith("#:"), above)
        return " ".join(reversed([line[2:].strip() for line in comment]))

    def members(self) -> list["Definition"]:
        return [member for node in self.node.body if (member := Definition(self.module, node)).name]


class Module:
    def __init__(self, file: Path):
        self.file = file
        self.lines = file.read_text("utf-8").split("\n")
        self.tree = ast.parse("\n".join(self.lines))

    def find(self, name: str) -> Definition | None:
        """Follow imports and aliases to where a name is defined. None if that is outside stageloom."""
        # Names that are imported on first use stand under `if TYPE_CHECKING`.
        for node in (each for top in self.tree.body for each in (top.body if isinstance(top, ast.If) else [top])):
            if isinstance(node, ast.ImportFrom):
                for alias in node.names:
                    if (alias.asname or alias.name) == name:
                        return module(node.module).find(alias.name) if node.module in files() else None
            elif (found := Definition(self, node)).name == name:
                return self.find(node.value.id) if isinstance(getattr(node, "value", None), ast.Name) else found
        return None


@cache
def files() -> dict[str, Path]:
    """Every module's file, by the module's name."""
    return {
        ".".join(file.relative_to(folder).with_suffix("").parts).removesuffix(".__init__"): file
        for pattern in ("packages/*/src", "backends/*/src")
        for folder in ROOT.glob(pattern)
        for file in folder.rglob("*.py")
    }


@cache
def module(name: str) -> Module:
    return Module(files()[name])
