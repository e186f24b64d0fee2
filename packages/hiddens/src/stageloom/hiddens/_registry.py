"""The classes that a config may name. A config can reach no others."""

from __future__ import annotations

import pkgutil
from importlib.metadata import entry_points

from stageloom.core import UsageError
from stageloom.hiddens._classifier import ClassifierHiddenLoss
from stageloom.hiddens._concat import ConcatHiddenTransform
from stageloom.hiddens._coupled import InfoNCEHiddenLoss, MMDHiddenLoss
from stageloom.hiddens._divergences import AMIMHiddenLoss, VAEHiddenLoss
from stageloom.hiddens._gaussian import GaussianHiddenTransform
from stageloom.hiddens._loss import BaseHiddenLoss
from stageloom.hiddens._options import UnknownNameError, WrongTypeError, hint, text
from stageloom.hiddens._perceiver import PerceiverHiddenTransform
from stageloom.hiddens._quantizers import (
    CommitmentHiddenLoss,
    FiniteScalarHiddenTransform,
    VectorQuantizerHiddenTransform,
)
from stageloom.hiddens._transform import BaseHiddenTransform


class Registry:
    """Classes by the names that a config gives them."""

    def __init__(self, kind: str, base: type, group: str, classes: dict[str, type | str]) -> None:
        self.kind, self._base, self._group, self._classes = kind, base, group, classes

    def names(self) -> list[str]:
        return list(dict.fromkeys([*self._classes, *sorted(entry_points(group=self._group).names)]))

    def add(self, name: str, source: type | str) -> None:
        if text("cls_name", name) in self.names():
            raise UsageError(f"cannot register a duplicate hidden {self.kind}: the name {name} is taken")
        self._classes[name] = source if isinstance(source, str) else self._checked(name, source)

    def find(self, name: object) -> type:
        """A path is imported only now."""
        source = self._classes.get(name) if isinstance(name, str) else None
        if source is None:
            paths = {point.value for point in entry_points(group=self._group, name=str(name))}
            if len(paths) > 1:
                raise UsageError(f"{' and '.join(sorted(paths))} are both installed as {name}; uninstall one")
            if not paths:
                raise UnknownNameError(
                    f"cls_name={name} is not a registered {self.kind}.{hint(name, self.names())} "
                    f"There are {', '.join(self.names())}."
                )
            source = paths.pop()
        if not isinstance(source, str):
            return source
        try:
            return self._checked(name, pkgutil.resolve_name(source))
        except (ImportError, AttributeError, ValueError) as error:
            if isinstance(error, UsageError):
                raise
            raise UsageError(f"{name} is registered as {source}, which cannot be imported: {error}") from error

    def _checked(self, name: object, found: object) -> type:
        if not isinstance(found, type) or not issubclass(found, self._base):
            raise WrongTypeError(f"{name} must be a subclass of stageloom.hiddens.{self._base.__name__}, not {found!r}")
        return found


TRANSFORMS = Registry(
    "transform",
    BaseHiddenTransform,
    "stageloom.hiddens.transforms",
    {
        "cond_gaussian": GaussianHiddenTransform,
        "vq": VectorQuantizerHiddenTransform,
        "fsq": FiniteScalarHiddenTransform,
        "perceiver": PerceiverHiddenTransform,
        "concat": ConcatHiddenTransform,
    },
)
LOSSES = Registry(
    "loss",
    BaseHiddenLoss,
    "stageloom.hiddens.losses",
    {
        "a_mim": AMIMHiddenLoss,
        "vae": VAEHiddenLoss,
        "commitment": CommitmentHiddenLoss,
        "mmd": MMDHiddenLoss,
        "info_nce": InfoNCEHiddenLoss,
        "classifier": ClassifierHiddenLoss,
    },
)


def register_hidden_transform(cls_name: str, class_path: type[BaseHiddenTransform] | str) -> None:
    """Let configs name a class, given as itself or as `package.module.Class`."""
    TRANSFORMS.add(cls_name, class_path)


def register_hidden_loss(cls_name: str, class_path: type[BaseHiddenLoss] | str) -> None:
    """Let configs name a class, given as itself or as `package.module.Class`."""
    LOSSES.add(cls_name, class_path)


def get_registered_hiddens() -> dict[str, list[str]]:
    """The names under "loss" and "transform", with those of installed entry points."""
    return {"loss": LOSSES.names(), "transform": TRANSFORMS.names()}
