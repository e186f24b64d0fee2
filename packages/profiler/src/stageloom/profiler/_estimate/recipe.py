"""What an estimate needs beyond the model and the device: the software, and what is trained."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from stageloom.core import UsageError
from stageloom.core._internal import choose, show
from stageloom.profiler._values import check_amount, check_count


class Stack(NamedTuple):
    """What training software does that changes a block's time or memory."""

    attention: str = "flash"
    #: Of `norm`, `rotary`, `activation` and `loss`, those that take one kernel.
    fused: tuple[str, ...] = ("norm", "rotary", "activation")
    #: The passes in which tensor ranks' traffic runs beside their products.
    overlaps: tuple[str, ...] = ("backward",)
    #: Whether recomputation stops at the last tensor that the backward reads.
    stops_early: bool = False
    #: As in `Assumptions`.
    regathers: bool = True
    #: Whether the head takes the vocabulary a slice at a time.
    slices_logits: bool = False


_ALL = ("norm", "rotary", "activation", "loss")
STACKS = {
    "megatron": Stack(),
    "nemo": Stack("flash3", _ALL, ("forward", "backward")),
    "fsdp": Stack(fused=_ALL, overlaps=(), stops_early=True),
    "fsdp-eager": Stack(fused=(), overlaps=(), stops_early=True),
    "stageloom": Stack(fused=_ALL, overlaps=(), stops_early=True, regathers=False, slices_logits=True),
}
#: fp8 is for the layers' products. All else is then in bf16.
WIDTHS = {"fp32": 4, "bf16": 2, "fp16": 2, "fp8": 2}
ATTENTION = ("flash", "flash3", "flash1", "explicit", "selective")
QUANTIZED = ("nf4", "int8", "fp4")
PAIRS = ("dpo", "simpo", "orm")
OBJECTIVES = ("pretrain", "sft", *PAIRS)
OPTIMIZERS = ("adamw", "adamw-8bit", "sgd", "muon")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The keywords of `estimate_profile` that say how the model is trained."""

    stack: str = "megatron"
    dtype: str = "bf16"
    attention: str = "flash"
    lora_rank: int = 0
    lora_targets: tuple[str, ...] = ()
    lora_dropout: float = 0
    quantize: str | None = None
    objective: str = "pretrain"
    live_reference: bool = False
    shared_prompt: float = 0
    optimizer: str = "adamw"

    def __post_init__(self) -> None:
        for name, choices in (("dtype", list(WIDTHS)), ("attention", ATTENTION), ("objective", OBJECTIVES)):
            object.__setattr__(self, name, choose(name, getattr(self, name), choices))
        object.__setattr__(self, "optimizer", choose("optimizer", self.optimizer, OPTIMIZERS))
        if self.lora_rank != 0:
            check_count("lora_rank", self.lora_rank)
        elif self.quantize or self.lora_targets:
            raise UsageError(f"{'quantize' if self.quantize else 'lora_targets'} is for LoRA. Give a lora_rank too.")
        if self.quantize is not None:
            object.__setattr__(self, "quantize", choose("quantize", self.quantize, QUANTIZED))
        check_amount("lora_dropout", self.lora_dropout)
        check_amount("shared_prompt", self.shared_prompt)
        if self.shared_prompt >= 1:
            raise UsageError(f"shared_prompt is a share of the length, such as 0.5, not {show(self.shared_prompt)}.")
        if self.shared_prompt and self.objective not in PAIRS:
            raise UsageError(f"Only pairs share a prompt. Their objectives are {', '.join(PAIRS)}.")
        if self.live_reference and self.objective != "dpo":
            raise UsageError("Only the dpo objective has a reference.")

    @property
    def software(self) -> Stack:
        return STACKS[self.stack]

    @property
    def is_ours(self) -> bool:
        """The other stacks are taken to divide sequences and experts as Megatron does."""
        return self.stack == "stageloom"

    @property
    def sequences(self) -> float:
        """What one row of a microbatch adds, in whole lengths."""
        return 2 - self.shared_prompt if self.objective in PAIRS else 1

    @property
    def squares(self) -> float:
        """Likewise for attention, whose work goes with the length's square."""
        return 2 - self.shared_prompt**2 if self.objective in PAIRS else 1

    @property
    def tuning(self) -> str:
        """In words. It is empty where every weight is trained on single sequences."""
        words = [f"LoRA of rank {self.lora_rank}"] * bool(self.lora_rank)
        words += [f"a base in {self.quantize}"] * bool(self.quantize)
        return ", ".join(words + [f"pairs for {self.objective}"] * (self.objective in PAIRS))
