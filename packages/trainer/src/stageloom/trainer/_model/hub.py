"""From `model.name` to a folder, and the JSON files in it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from huggingface_hub import constants, snapshot_download
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError
from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

from stageloom.core import UsageError
from stageloom.trainer._config.checks import user_path
from stageloom.trainer._text import read_text

# The index of the largest public mixtures of experts has about 14 million.
_MAX_JSON_CHARACTERS = 100_000_000


def locate(name: str, files: list[str], revision: str | None = None) -> Path:
    """The model's folder. For a hub name, those of `files` that exist are downloaded into it."""
    path = user_path(name)
    if path.is_dir():
        return path.absolute()
    if path.exists():
        raise UsageError(f"model.name={name} is a file; name the folder that holds config.json and the weights")
    try:
        # Only weights take long enough to need a progress bar.
        with nullcontext() if any(file.endswith(".safetensors") for file in files) else _without_progress():
            return Path(snapshot_download(name, allow_patterns=files, revision=revision))
    except HFValidationError:
        raise UsageError(f"model.name={name} is not a folder (looked from {Path.cwd()}), nor a hub name") from None
    except GatedRepoError:
        raise UsageError(f"model.name={name} is gated. Accept its terms on the hub, and run `hf auth login`.") from None
    except RepositoryNotFoundError:
        raise UsageError(
            f"model.name={name} is not a folder (looked from {Path.cwd()}), and the hub has no such model. "
            "Check its spelling, or run `hf auth login` if it is private."
        ) from None
    except Exception as error:  # The HTTP client's own errors come through too.
        raise UsageError(
            f"model.name={name} is not a folder (looked from {Path.cwd()}), and could not be downloaded: "
            f"{first_line(error)}"
        ) from None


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
    try:
        record = json.loads(read_text(path, role, _MAX_JSON_CHARACTERS))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{role} {path} is not valid JSON: {first_line(error)}") from None
    if not isinstance(record, dict):
        raise UsageError(f"{role} {path} should hold a JSON object, not a {type(record).__name__}")
    return record


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
