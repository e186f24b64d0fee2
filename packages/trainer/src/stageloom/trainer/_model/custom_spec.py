"""The description of a user's own model: the function that returns its blocks, or the blocks themselves."""

import inspect
import zlib
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn

from stageloom.core import UsageError
from stageloom.core._internal import one_thread
from stageloom.trainer._data.base import Data
from stageloom.trainer._data.prepare import TokenData
from stageloom.trainer._model.config import OFFERED_KEYS
from stageloom.trainer._model.custom import CustomModel
from stageloom.trainer._model.model import Model, ModelSpec, Size
from stageloom.trainer._model.sizes import resized_section
from stageloom.trainer._user_code import blaming, import_named

_SEEDS = (0x5EED0001, 0x5EED0002)


@dataclass(frozen=True, kw_only=True)
class CustomSpec(ModelSpec):
    """Blocks that the user's code makes."""

    length: int
    packs: bool
    is_custom = True

    def build(self) -> Model:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.seed)
            return CustomModel(self, self._own_blocks(), packs=self.packs)

    def counted(self) -> Self:
        """With its number of blocks, which takes building it."""
        with one_thread():
            return replace(self, blocks=len(self.build().blocks))

    def resized(self, size: Size) -> Self:
        if self.config.is_built:
            raise UsageError("muP builds the model at other widths, so give a function that takes `hidden_size`")
        spec = replace(self, config=resized_section(self.config, size))
        return spec if size.layers == self.size().layers else spec.counted()

    def fitted_to(self, data: Data, run: Path) -> Self:
        length = data.length if isinstance(data, TokenData) else self.length
        return self if length == self.length else replace(self, length=length).counted()

    def default_rate(self, scratch: float, tuning: float) -> float:
        """Weights that come out the same under two seeds were loaded, unless the function has seeded them itself."""
        (first, is_seeded), (second, _) = map(self._matrices, _SEEDS)
        same = [
            (size, is_trained)
            for key, (mark, size, is_trained) in first.items()
            if mark and second.get(key) == first[key]
        ]
        is_mostly_same = 2 * sum(size for size, _ in same) > sum(size for _, size, _ in first.values())
        if is_mostly_same and not is_seeded and not self.config.is_built:
            return tuning
        if is_mostly_same or any(is_trained for _, is_trained in same):
            raise UsageError(
                f"some of the weights of model.function={self.config.function} do not depend on run.seed, so they may "
                f"be pretrained, and no learning rate is safe to assume. Set optimizer.lr. The usual ones are "
                f"{tuning:g} for pretrained weights, and {scratch:g} from scratch."
            )
        return scratch

    def _matrices(self, seed: int) -> tuple[dict[str, tuple[int, int, bool]], bool]:
        """Each one's checksum, size and whether it is trained, and whether the function has set a seed of its own."""
        with one_thread(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            named = self._own_blocks().named_parameters()
            found = {name: (_checksum(p), p.numel(), p.requires_grad) for name, p in named if p.dim() > 1}
            return found, torch.initial_seed() != seed

    def _own_blocks(self) -> nn.Sequential | nn.ModuleList:
        what = f"model.function={self.config.function}"
        with blaming(what):
            if self.config.is_built:
                blocks = deepcopy(self.config.given)  # Casting and placing change them.
                for mine, theirs in zip(_parameters(blocks), _parameters(self.config.given), strict=True):
                    vars(mine).update(vars(theirs))  # torch's copy drops marks such as `_no_weight_decay`.
            else:
                function = self.config.given or import_named(self.config.function or "", "model.function")
                blocks = function(**self._arguments(function))
        is_sequence = isinstance(blocks, list | tuple | nn.Sequential | nn.ModuleList)
        if not is_sequence or len(blocks) < 2 or not all(isinstance(block, nn.Module) for block in blocks):
            raise UsageError(
                f"{what} must return a list or an nn.Sequential of at least two modules. "
                "For a transformers model, save it with save_pretrained and set model.name."
            )
        if isinstance(blocks, nn.Sequential) and type(blocks).forward is not nn.Sequential.forward:
            raise UsageError(f"{what} has a forward of its own, which a pipeline would not run. Make that a block.")
        return blocks if isinstance(blocks, nn.Sequential | nn.ModuleList) else nn.ModuleList(blocks)

    def _arguments(self, function: Callable[..., Any]) -> dict[str, Any]:
        """Those of the offered values that its parameters name. A key that is null leaves a parameter's default."""
        offered = {"vocabulary": self.vocabulary or None, "sequence_length": self.length}
        offered |= {key: getattr(self.config, key) for key in OFFERED_KEYS}
        arguments: dict[str, Any] = {}
        for name, parameter in inspect.signature(function).parameters.items():
            required = parameter.default is parameter.empty
            if parameter.kind is parameter.VAR_KEYWORD:
                arguments |= {key: value for key, value in offered.items() if value is not None}
            elif name in offered and (required or offered[name] is not None):
                arguments[name] = offered[name]
            elif required and parameter.kind is not parameter.VAR_POSITIONAL:
                raise UsageError(
                    f"model.function={self.config.function} has the parameter {name}, which needs a default. "
                    f"The values that it can be given are {', '.join(offered)}."
                )
        return arguments


def _parameters(blocks: Any) -> list[nn.Parameter]:
    modules = [blocks] if isinstance(blocks, nn.Module) else [each for each in blocks if isinstance(each, nn.Module)]
    return [parameter for module in modules for parameter in module.parameters()]


def _checksum(parameter: nn.Parameter) -> int:
    """0 for one that has no values yet, or that is a constant or a pattern of two values, as the identity is."""
    if parameter.is_meta:
        return 0
    sample = parameter.detach().to_dense().reshape(-1)[:: parameter.numel() // 4096 | 1].float().cpu()
    return zlib.crc32(sample.contiguous().numpy().data) + 1 if len(sample.unique()) > 2 else 0
