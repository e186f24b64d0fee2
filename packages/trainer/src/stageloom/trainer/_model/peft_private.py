"""The private names of peft that the trainer uses."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module


@contextmanager
def without_bitsandbytes() -> Iterator[None]:
    """peft imports it to look for its layers, which ours never are. That takes a second, and asks the hub."""
    names = vars(import_module("peft.tuners.lora.model"))
    asked: dict[str, object] = {
        name: names[name] for name in ("is_bnb_available", "is_bnb_4bit_available") if name in names
    }
    names.update(dict.fromkeys(asked, lambda: False))
    try:
        yield
    finally:
        names.update(asked)
