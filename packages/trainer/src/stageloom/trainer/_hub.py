"""From `model.name` to a folder, and the JSON files in it."""

import fcntl
import hashlib
import json
import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from huggingface_hub import constants, snapshot_download
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError, RevisionNotFoundError
from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

from stageloom.core import UsageError
from stageloom.trainer._config.checks import user_path
from stageloom.trainer._text import read_text

# The index of the largest public mixtures of experts has about 14 million.
_MAX_JSON_CHARACTERS = 100_000_000
#: What a multimodal model's processor keeps beside the tokenizer's files.
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


def locate(name: str, files: list[str], revision: str | None = None, key: str = "model.name") -> Path:
    """The model's folder. For a hub name, those of `files` that exist are downloaded, and its name is their commit.

    Given a commit, the hub is asked only for what the cache lacks. `key` is the setting that holds `name`.
    """
    path = user_path(name)
    if path.is_dir():
        return path.absolute()
    if path.exists():
        raise UsageError(f"{key}={name} is a file; name the folder that holds it")
    no_folder = f"{key}={name} is not a folder (looked from {Path.cwd()})"
    # Only weights take long enough to need a progress bar.
    progress = nullcontext() if any(file.endswith(".safetensors") for file in files) else _without_progress()
    try:
        with _in_turn(name), progress:
            return Path(snapshot_download(name, allow_patterns=files, revision=revision))
    except HFValidationError:
        raise UsageError(f"{no_folder}, nor a hub name") from None
    except GatedRepoError:
        raise UsageError(f"{key}={name} is gated. Accept its terms on the hub, and run `hf auth login`.") from None
    except RepositoryNotFoundError:
        raise UsageError(
            f"{no_folder}, and the hub has no such model. Check its spelling, or run `hf auth login` if it is private."
        ) from None
    except RevisionNotFoundError:
        raise UsageError(f"{key}={name} has no revision {revision} on the hub") from None
    except Exception as error:  # The HTTP client's own errors come through too.
        raise UsageError(f"{no_folder}, and could not be downloaded: {first_line(error)}") from None


@contextmanager
def _in_turn(name: str) -> Iterator[None]:
    """Of the processes that share a cache, one calls the hub, and the others then find the files there."""
    path = Path(constants.HF_HUB_CACHE, ".locks", f"stageloom-{hashlib.sha256(name.encode()).hexdigest()[:16]}.lock")
    with ExitStack() as cleanup:
        with suppress(OSError):  # The cache may be read-only, and some cluster file systems have no locks.
            path.parent.mkdir(parents=True, exist_ok=True)
            fcntl.flock(cleanup.enter_context(path.open("a")), fcntl.LOCK_EX)
        yield


@contextmanager
def _without_progress() -> Iterator[None]:
    # HF_HUB_DISABLE_PROGRESS_BARS, if it is set, has the last word.
    if constants.HF_HUB_DISABLE_PROGRESS_BARS is not None or are_progress_bars_disabled():
        yield
        return
    disable_progress_bars()
    try:
        yield
    finally:
        enable_progress_bars()


def read_json(path: Path, role: str) -> dict[str, Any]:
    text = read_text(path, role, _MAX_JSON_CHARACTERS)
    try:
        record = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{role} {path} is not valid JSON: {first_line(error)}") from None
    if not isinstance(record, dict):
        raise UsageError(f"{role} {path} should hold a JSON object, not a {type(record).__name__}")
    return record


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


@cache
def import_bitsandbytes() -> Any:
    """On some CPUs its import would download a kernel for inference from the hub, and run it."""
    modules: dict[str, Any] = sys.modules
    before, logger = modules.get("kernels"), logging.getLogger("bitsandbytes.backends.cpu.ops")

    def is_wanted(record: logging.LogRecord) -> bool:
        return "kernels-community" not in record.getMessage()

    modules["kernels"] = None  # Importing it now fails, which bitsandbytes allows for.
    logger.addFilter(is_wanted)
    try:
        return import_module("bitsandbytes")
    finally:
        logger.removeFilter(is_wanted)
        del modules["kernels"]
        if before:
            modules["kernels"] = before
