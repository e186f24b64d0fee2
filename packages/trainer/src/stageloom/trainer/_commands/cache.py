"""`stageloom cache`."""

import time
from pathlib import Path
from typing import Annotated

import typer

from stageloom.core import UsageError


def cache(
    folder: Annotated[
        Path | None,
        typer.Argument(help="A config's data.cache_dir, if it has one.", show_default=False, readable=False),
    ] = None,
    clear: Annotated[bool, typer.Option("--clear", help="Remove the entries, but for those in use.")] = False,
    older_than: Annotated[
        float, typer.Option(min=0, metavar="DAYS", help="Only entries that have not been used for so long.")
    ] = 0,
) -> None:
    """List the tokenised data in the cache, or clear it.

    Clearing is safe while runs are going on. What it removes is tokenised again when it is next needed.

    \b
    Examples:
      stageloom cache
      stageloom cache --clear --older-than 30
    """
    from stageloom.trainer._data.config import cache_folder
    from stageloom.trainer._data.stores.eviction import list_entries, remove_entry
    from stageloom.trainer._text import printable

    root = cache_folder(str(folder) if folder else None)
    if folder and not root.is_dir():
        raise UsageError(f"{folder} is not a folder; name a config's data.cache_dir, or leave it out")
    before = time.time() - older_than * 86400
    entries = [entry for entry in list_entries(root) if not older_than or entry.used <= before]
    removed = [entry for entry in entries if clear and remove_entry(entry.folder)]
    for entry in entries:
        state = "" if not clear else "removed  " if entry in removed else "in use   "
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.used))
        print(printable(f"{state}{used}{_megabytes(entry.bytes):>14}  {entry.about}"))
    counted = removed if clear else entries
    total = f"{len(counted):,} {'entry' if len(counted) == 1 else 'entries'}"
    print(f"{root}: {total}{' removed' * clear}, {_megabytes(sum(entry.bytes for entry in counted))}")


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"
