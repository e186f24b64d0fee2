"""A model that NeMo has saved."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from omegaconf import DictConfig
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException
from torch import nn

from stageloom.core import UsageError
from stageloom.hiddens import HiddensModule, get_hiddens_module
from stageloom.megatron._nemo import config
from stageloom.megatron._nemo.files import Archive, Folder, read_file
from stageloom.megatron._nemo.weights import hiddens_weights
from stageloom.mup import Scaling
from stageloom.schedules._internal import parse_bytes

_CONFIG = "model_config.yaml"
_MAX_SHAPES_BYTES = 8 << 20
_NO_CALLS = "A value that calls a resolver, or joins several references, counts as missing: write it out."


class NemoModel:
    """A .nemo archive, the folder that one was unpacked to, or a YAML config. Only the config is read at once.

    `max_bytes` limits each file in it, and the weights that its config may ask for.

    Nothing in an archive runs: pickles are parsed, no `target` is imported, and a value that calls a resolver counts as
    missing. Tensor-parallel shards are joined. A YAML config's weights are looked for beside it.
    """

    def __init__(self, path: str | os.PathLike[str], *, max_bytes: int | str = "64GiB") -> None:
        if not isinstance(path, str | os.PathLike):
            raise UsageError(f"path must name a .nemo archive, its folder or a YAML file, not a {type(path).__name__}")
        self._path, self._max_bytes = Path(path), int(parse_bytes(max_bytes))
        self._files: Archive | Folder
        self._top = ""
        if not (self._path.is_file() or self._path.is_dir()):
            raise UsageError(f"there is no file or folder {path}")
        if self._path.is_file() and self._path.suffix.lower() in (".yaml", ".yml"):
            self._files = Folder(self._path.parent, self._max_bytes)
            text, where = read_file(self._path, config.MAX_BYTES), str(path)
        else:
            self._files = (Folder if self._path.is_dir() else Archive)(self._path, self._max_bytes)
            # An archive that was packed again by hand often has a folder around everything.
            names = sorted((name for name in self._files.sizes if PurePosixPath(name).name == _CONFIG), key=len)
            if not names:
                raise UsageError(f"{path} has no {_CONFIG}, so it is not a NeMo model")
            self._top = names[0].removesuffix(_CONFIG)
            text, where = self._files.read(names[0], config.MAX_BYTES), f"{_CONFIG} in {path}"
        #: The model section. References in it resolve when they are read.
        self.config: DictConfig = config.model_section(text, where)

    def hiddens(self, *, weights: bool = True, **overrides: Any) -> HiddensModule:
        """The hiddens module, whole and on the host. `overrides` replace keys of its config, such as `reduction`."""
        section = self._setting("hiddens")
        if not isinstance(section, Mapping):
            raise UsageError(f"hiddens in {self._path} must be a section, with `transform` and `loss` in it")
        try:
            settings = {key: section[key] for key in section if key not in overrides}
            for key, value in settings.items():
                # A reference can spell out a call, and get_hiddens_module would resolve plain text once more.
                if isinstance(value, str) and "${" in value:
                    raise UsageError(f"hiddens.{key} has no value. {_NO_CALLS}")
            settings |= overrides
            with torch.device("meta"):
                wanted = get_hiddens_module(settings).state_dict()
        except (UsageError, OmegaConfBaseException) as error:
            reason = str(error).splitlines()[0]
            advice = f". {_NO_CALLS}" if "Missing mandatory" in reason else ""
            raise UsageError(f"{self._path}: {reason}{advice}") from error
        if (size := sum(tensor.numel() * tensor.itemsize for tensor in wanted.values())) > self._max_bytes:
            raise UsageError(f"the hiddens config in {self._path} asks for {size:,} bytes; raise max_bytes to build it")
        state = hiddens_weights(self._files, self._top, wanted, self._max_bytes) if weights and wanted else None
        module = get_hiddens_module(settings)
        if state is not None:
            module.load_state_dict(state)
        return module

    def save_base_shapes(self, path: str | os.PathLike[str]) -> None:
        """Write muP's `shape_file` to `path`."""
        data = self._base_shapes()
        try:
            Path(path).write_bytes(data)
        except OSError as error:
            raise UsageError(f"{path} cannot be written: {error.strerror}") from None

    def scaling(self, model: nn.Module, **options: Any) -> Scaling:
        """`Scaling.from_base_shapes` on the `shape_file`, for a model with NeMo's parameter names."""
        with tempfile.TemporaryDirectory(prefix="stageloom-nemo-") as folder:
            self.save_base_shapes(path := Path(folder, "shape_file"))
            try:
                return Scaling.from_base_shapes(model, path, **options)
            except UsageError as error:
                raise UsageError(str(error).replace(str(path), f"the shape_file of {self._path}")) from None

    def _base_shapes(self) -> bytes:
        given = str(self._setting("shape_file"))
        name = self._top + PurePosixPath(given.removeprefix("nemo:").replace("\\", "/")).name
        # Only a YAML file that the user has named may point elsewhere on this machine.
        named = self._path.is_file() and isinstance(self._files, Folder) and not given.startswith("nemo:")
        for path in (self._path.parent / given, Path(given)) if named else ():
            if os.path.isfile(path):  # noqa: PTH113, which is false for a name that is too long
                return read_file(path, _MAX_SHAPES_BYTES)
        if name not in self._files.sizes:
            raise UsageError(f"the shape_file {given!r} is not in {self._files.path}")
        return self._files.read(name, _MAX_SHAPES_BYTES)

    def _setting(self, name: str) -> Any:
        try:
            value = self.config[name] if name in list(self.config) else None
        except MissingMandatoryValue:
            raise UsageError(f"{name} in {self._path} has no value. {_NO_CALLS}") from None
        except (OmegaConfBaseException, RecursionError) as error:
            raise UsageError(f"{name} in {self._path} cannot be resolved: {str(error).splitlines()[0]}") from None
        if value is None:
            raise UsageError(f"the model config in {self._path} has no {name}")
        return value
