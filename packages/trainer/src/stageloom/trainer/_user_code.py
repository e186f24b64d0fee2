"""A user's own code: named in a config as FILE.py:NAME or MODULE:NAME, or given to the Trainer."""

import importlib
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from stageloom.core import UsageError
from stageloom.core._internal import one_thread
from stageloom.trainer._config.checks import user_path

T = TypeVar("T")
#: Stands in a config for the module of something that was given to the Trainer. No module can be called so.
_GIVEN = "<python>"


def is_named(value: str) -> bool:
    return all(value.rpartition(":"))


def name_of(given: Any) -> str:
    """What the run's config says in its place, so that no command can resume the run without it."""
    given = getattr(given, "func", given)
    return f"{_GIVEN}:{getattr(given, '__name__', type(given).__name__)}"


def settings_of(given: Any) -> str:
    """The plain values in a partial, a function or an object, as far as they can be seen without calling it."""
    if isinstance(given, partial):
        return f"{settings_of(given.func)} {_plain(dict(enumerate(given.args)) | given.keywords)}"
    if inspect.isfunction(given):
        used, numbers = inspect.getclosurevars(given), [n for n in given.__code__.co_consts if isinstance(n, float)]
        return _plain({**used.globals, **used.nonlocals, "": (*numbers, *(given.__defaults__ or ()))})
    return "" if isinstance(given, type) else _plain(getattr(given, "__dict__", {}))


def _plain(values: Mapping[Any, object]) -> str:
    def is_plain(value: object) -> bool:
        return all(map(is_plain, value)) if isinstance(value, tuple | list) else isinstance(value, int | float | str)

    return repr(sorted((str(name), repr(value)) for name, value in values.items() if is_plain(value)))


def import_named(name: str, key: str) -> Callable[..., Any]:
    """A function or a class. `key` is the setting that holds `name`."""
    source, _, attribute = name.rpartition(":")
    if source == _GIVEN:
        raise UsageError(f"{key}={name} was given to the Trainer by a script. Run that script.")
    folder, module_name, path = Path.cwd(), source, user_path(source).absolute()
    if source.endswith(".py"):
        if not path.is_file():
            raise UsageError(f"{key} names {source}, which is not a file (looked from {Path.cwd()})")
        folder, module_name = path.parent, path.stem
    # As Python does for a script, so that the file can import those beside it.
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    module = importlib.import_module(module_name)
    if source.endswith(".py") and Path(getattr(module, "__file__", None) or "").resolve() != path.resolve():
        raise UsageError(f"{key} names {source}, but another module is already called {module_name}; rename it")
    found: Callable[..., Any] | None = getattr(module, attribute, None)
    if not callable(found):
        raise UsageError(f"{key}={name}: {source} has no function or class called {attribute}")
    return found


def build_named(name: str, key: str, arguments: Mapping[str, Any], kind: type[T]) -> T:
    """Call it, in the launching process."""
    with blaming(f"{key}={name}"), one_thread():
        built = import_named(name, key)(**arguments)
    if not isinstance(built, kind):
        raise UsageError(f"{key}={name} must give a stageloom.trainer.{kind.__name__}, not a {type(built).__name__}")
    return built


@contextmanager
def blaming(what: str) -> Iterator[None]:
    """A failure before training starts is a mistake, with the user's own line in place of a traceback."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        own = [frame for frame in traceback.extract_tb(error.__traceback__) if not _is_library(frame.filename)]
        where = f" at {own[-1].filename}, line {own[-1].lineno}" if own else ""
        raise UsageError(f"{what} failed{where}: {type(error).__name__}: {error}") from None


def _is_library(file: str) -> bool:
    return file.startswith("<") or any(part in file for part in ("/src/stageloom/", "-packages/", "/lib/python"))


def holds_any(part: object, tensors: Iterable[object]) -> bool:
    """Through its attributes, its closures or its script's globals. What cannot be pickled is refused elsewhere."""
    import cloudpickle
    from torch import Tensor

    reached: set[int] = set()

    class Search(cloudpickle.Pickler):  # type: ignore[misc, unused-ignore]
        def persistent_id(self, value: object) -> int | None:
            if not isinstance(value, Tensor):
                return None
            reached.add(id(value))
            return 0

    with suppress(Exception), Path(os.devnull).open("wb") as nowhere:
        Search(nowhere).dump(part)
    return not reached.isdisjoint(map(id, tensors))
