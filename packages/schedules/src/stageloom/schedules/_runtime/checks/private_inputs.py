"""Tensors of a microbatch, such as pixels, whose values only the first block reads."""

from __future__ import annotations

import copy
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from stageloom.core import UsageError


@dataclass(frozen=True)
class PrivateInputs:
    """The first block names their keys in an attribute `private_inputs`. Other ranks see only their shapes."""

    keys: tuple[str, ...] = ()
    #: The most elements that they had in any sample, if the costs were measured.
    measured: int | None = None
    #: Whether the plan is for a limit of the user's, under which nothing steps in if a microbatch needs more.
    is_limited: bool = False

    @classmethod
    def of(cls, first: nn.Module, samples: Sequence[Any], *, is_limited: bool) -> PrivateInputs:
        keys = tuple(dict.fromkeys(key for each in first.modules() for key in vars(each).get("private_inputs", ())))
        return cls(keys, max(map(cls(keys)._size, samples), default=None), is_limited)

    def among(self, microbatch: Any) -> dict[str, Tensor]:
        keys = self.keys if self.keys and isinstance(microbatch, Mapping) else ()
        return {key: each for key in keys if isinstance(each := microbatch.get(key), Tensor)}

    def hidden(self, microbatch: Any) -> Any:
        """With meta tensors for them, which are not moved to a device, compared or sent."""
        if not (found := self.among(microbatch)):
            return microbatch
        hidden = copy.copy(microbatch) if isinstance(microbatch, MutableMapping) else dict(microbatch)
        hidden.update({key: each.detach().to("meta") for key, each in found.items()})
        return hidden

    def check_measured(self, microbatches: Sequence[Any]) -> None:
        if self.measured is None or not self.keys or (self.measured and not self.is_limited):
            return
        for index, microbatch in enumerate(microbatches):
            if (size := self._size(microbatch)) > self.measured:
                raise UsageError(
                    f"microbatch {index} has {size:,} values in {' and '.join(self.among(microbatch))}, and the plan "
                    f"was measured on {f'at most {self.measured:,}' if self.measured else 'none'}, so it does not know "
                    "the memory that they need. Pass samples= with some usual microbatches and your largest."
                )

    def _size(self, microbatch: Any) -> int:
        return sum(each.numel() for each in self.among(microbatch).values())
