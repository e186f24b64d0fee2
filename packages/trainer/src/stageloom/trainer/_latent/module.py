"""From the `hiddens` section to the library's module."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from typing import Any

import torch

from stageloom.core import UsageError
from stageloom.hiddens import (
    BaseHiddenLoss,
    BaseHiddenTransform,
    HiddensModule,
    get_hiddens_module,
    get_registered_hiddens,
    register_hidden_loss,
    register_hidden_transform,
)
from stageloom.trainer._config.trees import escaped
from stageloom.trainer._user_code import blaming, import_named

# These read the encoder's output unless they have an input_name, so their width need not be written.
_SIZED = ("cond_gaussian", "vq", "fsq", "perceiver")
_OPTIONS = ("enc_output_name", "tokens_loss_weight", "loss_prefix", "reduction")


def build_hiddens(
    section: Mapping[str, Any], classes: Mapping[str, type | str], width: int, seed: int
) -> HiddensModule:
    """With real weights, since a user's class may have no way to fill them later. `classes` are the user's own."""
    cfg = {key: section[key] for key in _OPTIONS if key in section}
    with blaming_the_config(), torch.random.fork_rng(devices=[]), torch.device("cpu"):
        for kind in ("transform", "loss"):
            cfg[kind] = {name: _entry(kind, each, classes, width) for name, each in section.get(kind, {}).items()}
        torch.default_generator.manual_seed(seed)
        return get_hiddens_module({**escaped(cfg), "batch_first": True})


@contextmanager
def blaming_the_config() -> Iterator[None]:
    """One message for the library's refusals, and for a failure in a user's class."""
    with blaming("the hiddens section"):
        try:
            yield
        except UsageError as error:
            text = str(error)
            joint = "." if text.startswith(("transform.", "loss.", "classes.")) else ": "
            own = " Name a class of your own under hiddens.classes." * ("is not a registered" in text)
            raise UsageError(f"hiddens{joint}{text}{own}") from None


def _entry(kind: str, options: Mapping[str, Any], classes: Mapping[str, type | str], width: int) -> dict[str, Any]:
    name = options["cls_name"]
    if name in classes:
        return {**options, "cls_name": _register(kind, name, classes[name])}
    is_sized = name in _SIZED and options.get("input_name", "hiddens") == "hiddens"
    return {"hidden_size": width, **options} if is_sized else dict(options)


def _register(kind: str, name: str, source: type | str) -> str:
    """Under a free name, since one process may build several models whose classes are called alike."""
    found: Any = import_named(source, f"classes.{name}") if isinstance(source, str) else source
    base = BaseHiddenTransform if kind == "transform" else BaseHiddenLoss
    if not isinstance(found, type) or not issubclass(found, base):
        raise UsageError(f"classes.{name}={source} must name a subclass of stageloom.hiddens.{base.__name__}")
    taken = set(get_registered_hiddens()[kind])
    free = next(each for at in count(1) if (each := f"{name} (own class{f' {at}' * (at > 1)})") not in taken)
    register: Any = register_hidden_transform if kind == "transform" else register_hidden_loss
    register(free, found)
    return free
