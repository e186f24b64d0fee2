"""What the loop needs of any data."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    import torch

    from stageloom.trainer._data.tokens.tokenizer import Tokenizer


class Split(ABC):
    """The training or the held-out examples, as microbatches."""

    #: Changes when the examples do.
    fingerprint: str
    #: Whether a thread may build microbatches beside a step.
    prefetches: ClassVar[bool] = False

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def microbatch(self, examples: Sequence[int], device: torch.device, drawn: int = 0) -> Any:
        """`drawn` is how many examples the run has used before these."""

    @abstractmethod
    def largest(self, rows: int, device: torch.device) -> Any:
        """The microbatch that memory is planned for."""

    @abstractmethod
    def tokens(self, microbatch: Any) -> int:
        """What the logged speed counts."""

    @abstractmethod
    def extent(self, microbatch: Any) -> tuple[int, int]:
        """Its rows and their length, for an estimate."""

    def typical(self, examples: Sequence[int], rows: int) -> Sequence[int] | None:
        """Those of a microbatch of the usual size, unless that is about the largest."""
        return None

    def microbatches(self, examples: Sequence[int], rows: int, device: torch.device, drawn: int = 0) -> list[Any]:
        """The last one is short if `rows` does not divide the number of examples."""
        return [self.microbatch(examples[at : at + rows], device, drawn + at) for at in range(0, len(examples), rows)]

    def sweep(self, batch: int, rows: int, device: torch.device) -> Iterator[list[Any]]:
        """Every example once, in order, `batch` at a time."""
        examples = range(len(self))
        for start in examples[::batch]:
            yield self.microbatches(examples[start : start + batch], rows, device, start)


@dataclass(frozen=True, kw_only=True)
class Data:
    """A run's examples."""

    train: Split
    held_out: Split | None
    #: For the banner: the sizes of the splits, and then what was truncated, dropped or skipped.
    lines: tuple[str, ...]
    tokenizer: Tokenizer | None = None
    #: What an example is called, and what the speed counts.
    unit: str = "example"
    speed_unit: str = "examples"
