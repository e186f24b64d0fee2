"""Keeps a run on the hub commits that it started from, whatever their publishers push meanwhile."""

import re
from functools import partial
from pathlib import Path

from stageloom.core import UsageError
from stageloom.trainer._config.checks import exists, spelling, user_path
from stageloom.trainer._data.config import DataConfig
from stageloom.trainer._distributed import torchrun
from stageloom.trainer._model.config import ModelConfig
from stageloom.trainer._run.folder import REVISIONS, write_json

VERSION = 1
COMMIT = re.compile(r"[0-9a-f]{40}")
#: The commit of each NAME@REVISION.
Commits = dict[str, str]


def pin_revisions(model: ModelConfig, data: DataConfig, run: Path, timeout: float) -> Commits:
    """Replace their revisions with commits. Under torchrun every rank calls this, and the first asks the hub."""
    tokenizer = None if spelling(data.tokenizer or "") == "bytes" else data.tokenizer
    if tokenizer == model.name:
        data.tokenizer_revision = data.tokenizer_revision or model.revision
    named = [
        ("model.name", model.name, "model.revision", model.revision),
        ("data.tokenizer", tokenizer, "data.tokenizer_revision", data.tokenizer_revision),
    ]
    resolve = partial(_resolve, named, run)
    commits = torchrun.from_first_rank(resolve, timeout) if model.name or tokenizer else {}
    for _, name, key, revision in named:
        # A resolved config has commits, and may be given a copy of the model in a folder.
        if revision and _at(name, revision) not in commits and not COMMIT.fullmatch(revision):
            raise UsageError(f"{key}={revision} needs a name on the hub, and not {name or 'none'}. Leave it out.")
    model.revision, data.tokenizer_revision = (commits.get(_at(name, revision)) for _, name, _, revision in named)
    return commits


def write_revisions(run: Path, commits: Commits) -> None:
    if commits:
        write_json(run / REVISIONS, {"version": VERSION, "commits": _recorded(run) | commits})


def _at(name: str | None, revision: str | None) -> str:
    return f"{name}@{revision or 'main'}"


def _resolve(named: list[tuple[str, str | None, str, str | None]], run: Path) -> Commits:
    commits: Commits = {}
    for key, name, _, revision in named:
        if name and not exists(user_path(name)):
            from stageloom.trainer._hub import locate  # The hub's client is slow to import.

            at = _at(name, revision)
            commits[at] = commits.get(at) or _recorded(run).get(at) or locate(name, ["config.json"], revision, key).name
    return commits


def _recorded(run: Path) -> Commits:
    from stageloom.trainer._hub import read_json

    path = run / REVISIONS
    match read_json(path, "the run's revisions") if exists(path) else {"version": VERSION, "commits": {}}:
        case {"version": 1, "commits": dict(commits)} if all(COMMIT.fullmatch(str(each)) for each in commits.values()):
            return commits
    raise UsageError(f"{path} is damaged, or not of version {VERSION}. Remove it, and set model.revision.")
