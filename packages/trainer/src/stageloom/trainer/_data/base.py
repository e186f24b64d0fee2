"""What the loop needs of any data."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

if TYPE_CHECKING:
    import torch

    from stageloom.trainer._data.tokens.tokenizer import Tokenizer


class Source(NamedTuple):
    """One source's part in a mix."""

    name: str
    #: Its numbers among the mix's.
    examples: range
    fingerprint: str
    #: Its share of the training rows, in whole numbers.
    weight: int


class Split(ABC):
    """The training or the held-out examples, as microbatches."""

    #: Changes when the examples do.
    fingerprint: str
    #: Empty unless it is a mix.
    sources: Sequence[Source] = ()
    #: Whether a thread may build microbatches beside a step.
    prefetches: ClassVar[bool] = False
    #: How many build a step's microbatches.
    threads: ClassVar[int] = 1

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
        """Its size in a profile."""

    @abstractmethod
    def extent(self, microbatch: Any) -> tuple[int, int]:
        """Its rows and their length, for an estimate."""

    def count(self, examples: Sequence[int]) -> int:
        """What the logged speed counts, without building them."""
        return len(examples)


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
