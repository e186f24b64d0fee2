"""Finds the examples on a Markdown page."""

import re
import textwrap
from pathlib import Path

SHORT_RUN = "train.steps=3 sample.tokens=4 evaluation.tokens=256"
BOOK = "It stands in for the reader's own text.\n" * 200


def blocks(page: Path, *languages: str) -> list[str]:
    fences = re.findall(r"^( *)```(\w*)[^\n]*\n(.*?)^\1```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)
    return [textwrap.dedent(body) for _, language, body in fences if language in languages]


def script(page: Path) -> str:
    """The page's Python blocks as one program."""
    return "\n".join(blocks(page, "python"))


def commands(page: Path) -> list[str]:
    """The page's `stageloom` commands, apart from templates, which have a placeholder such as CONFIG.

    Training is cut short, and a text that the reader would bring becomes book.txt.
    """
    found = []
    for block in blocks(page, "sh", "bash", "shell", "console"):
        for line in block.replace("\\\n", " ").splitlines():
            line = re.sub(r"^\$ |\s+#.*", "", line)
            ours = re.match(r"stageloom |torchrun --standalone .* -m stageloom", line)
            if ours and not re.search(r" [A-Z]{3,}\b|\.\.\.|<\w+>", line):
                line = re.sub(r"data\.path=(?!builtin:|examples/)\S+", "data.path=book.txt", line)
                found.append(line + f" {SHORT_RUN}" * bool(re.search(r"stageloom(\.trainer)? train ", line)))
    return found
