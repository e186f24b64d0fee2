"""A pretrained tokenizer's files: read at one revision, and handed on as they are but for what a run has changed."""

import shutil
from pathlib import Path
from typing import Any, NamedTuple

from transformers import AutoTokenizer

from stageloom.trainer._config.checks import user_path
from stageloom.trainer._hub import locate, read_json
from stageloom.trainer._run.folder import write_json

SETTINGS = "tokenizer_config.json"
_SPECIALS, _TEMPLATE, _TEMPLATES = "special_tokens_map.json", "chat_template.jinja", "additional_chat_templates"
_FILES = [
    *("tokenizer.json", SETTINGS, _SPECIALS, "added_tokens.json", "tekken.json", "vocab.json", "vocab.txt"),
    *("merges.txt", "*.model", "tokenizer.model.v*", "*.tiktoken", _TEMPLATE, f"{_TEMPLATES}/*.jinja"),
]
_NAMED = ("bos_token", "eos_token", "pad_token")


class _State(NamedTuple):
    """What a tokenizer was like when it was read."""

    template: Any
    named: dict[str, str | None]
    #: What only the tokenizer's own writer can store.
    rules: object


def tokenizer_folder(name: str, key: str, revision: str | None) -> Path:
    """`key` is the setting that holds `name`. transformers chooses the tokenizer's class by the model's config too."""
    return locate(name, ["config.json", *_FILES], revision, key)


def read_tokenizer(name: str, folder: Path) -> Any:
    """`folder` is `tokenizer_folder`'s."""
    # transformers corrects some published tokenizers, which it knows by their hub names.
    where, revision = (str(folder), None) if user_path(name).is_dir() else (name, folder.name)
    # With mistral-common installed, transformers would wrap that, which has no Jinja template and no added tokens.
    options: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False, "mistral_format": False}
    source: Any = AutoTokenizer.from_pretrained(where, revision=revision, **options)
    source.as_read = folder, _state(source)
    return source


def write_tokenizer(source: Any, folder: Path) -> None:
    """In place of `save_pretrained`, whose files only its own major release of transformers can read."""
    origin, was = getattr(source, "as_read", (None, None))
    now = _state(source)
    files = [file for pattern in _FILES for file in origin.glob(pattern)] if origin else []
    if not files or was is None or was.rules != now.rules:
        source.save_pretrained(folder)
        return
    for file in files:
        (target := folder / file.relative_to(origin)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, target)
    if named := {key: token for key, token in now.named.items() if token != was.named[key]}:
        _update(folder / SETTINGS, named)
        if (folder / _SPECIALS).exists():
            _update(folder / _SPECIALS, named)
    if now.template != was.template:
        shutil.rmtree(folder / _TEMPLATES, ignore_errors=True)
        (folder / _TEMPLATE).unlink(missing_ok=True)
        _update(folder / SETTINGS, {"chat_template": None})
        templates: dict[str, Any] = now.template if isinstance(now.template, dict) else {"default": now.template}
        for name, template in templates.items():
            if template:
                path = folder / (_TEMPLATE if name == "default" else f"{_TEMPLATES}/{name}.jinja")
                path.parent.mkdir(exist_ok=True)
                path.write_text(template, "utf-8")


def _state(source: Any) -> _State:
    backend = getattr(source, "backend_tokenizer", None)
    rules = len(source), str(backend.post_processor) if backend else None
    return _State(source.chat_template, {key: getattr(source, key) for key in _NAMED}, rules)


def _update(path: Path, changes: dict[str, Any]) -> None:
    """None removes a key."""
    settings = (read_json(path, "the tokenizer's settings") if path.exists() else {}) | changes
    write_json(path, {key: value for key, value in settings.items() if key not in changes or value is not None})
