"""The `objective` section."""

from dataclasses import dataclass, field
from typing import Any

from stageloom.core import UsageError
from stageloom.trainer._config.checks import check_range, choose
from stageloom.trainer._config.load import not_a_key
from stageloom.trainer._precision.config import dtype_name

LOSS_TYPES = ("sigmoid", "hinge", "ipo")
DIVERGENCES = ("forward_kl", "reverse_kl", "js")
DPO_BETA, SIMPO_BETA, SIMPO_GAMMA = 0.1, 2.5, 1.4
MTP_WEIGHT = 0.1


@dataclass
class ObjectiveConfig:
    """The loss. docs/objectives.md has the formulas. A key that the chosen kind would ignore is refused."""

    #: `pretrain`, `sft`, `dpo`, `simpo`, `orm`, `distill`, or [a class of your own](docs/python.md#an-objective) as
    #: `FILE.py:CLASS`.
    kind: str = "pretrain"
    #: The arguments of an objective class of your own.
    args: dict[str, Any] = field(default_factory=dict)
    #: For `pretrain` and `sft`, what the loss is averaged over: `token` or `microbatch`.
    reduction: str = "token"
    #: For `pretrain` and `sft`: how many further tokens multi-token prediction (MTP) predicts. It must be below the
    #: sequence length.
    mtp_depth: int = 0
    #: The weight of the MTP loss, which is the average over the depths.
    mtp_weight: float = MTP_WEIGHT
    #: For `pretrain`, `sft` and `distill`: the weight of the [z-loss](docs/optimizers.md#stability).
    z_loss: float = 0.0
    #: β of DPO or SimPO. Null is 0.1 for DPO and 2.5 for SimPO. Under `divergence=js` it is the teacher's share of the
    #: mixture, and null is 0.5.
    beta: float | None = None
    #: SimPO's target margin: gamma itself, not gamma over beta. Null is 1.4.
    gamma: float | None = None
    #: For DPO and SimPO: `sigmoid`, `hinge` or `ipo`.
    loss_type: str = "sigmoid"
    #: For the `sigmoid` loss only: the label smoothing ε, which is below 0.5.
    label_smoothing: float = 0.0
    #: The weight of an added next-token loss. For DPO and SimPO, that loss is on the chosen answers. For `distill`, it
    #: is added to the loss against the teacher.
    sft_weight: float = 0.0
    #: Whether DPO's reference log-probabilities are `cached` or computed `live`.
    reference: str = "cached"
    #: The file of those cached log-probabilities, which several runs can share. Null is `reference.cache` in the run's
    #: folder.
    reference_cache: str | None = None
    #: For [`distill`](docs/distillation.md): the teacher's name on the hub, or its folder.
    teacher: str | None = None
    #: The teacher's branch, tag or commit. A run stays on the commit that it began with.
    teacher_revision: str | None = None
    #: The teacher's dtype: `fp32`, `bf16` or `fp16`. Null is `precision.dtype`.
    teacher_dtype: str | None = None
    #: Cache this many of the teacher's likeliest tokens before training. With null the teacher runs live.
    teacher_top_k: int | None = None
    #: The folder of that cache, which runs can share. Null is `teacher.cache` in the run's folder.
    teacher_cache: str | None = None
    #: For `distill`: `text` reads the data as `pretrain` does, and `answers` as `sft` does.
    records: str = "text"
    #: For `distill`: divides both models' logits. The loss is multiplied by its square.
    temperature: float = 1.0
    #: For `distill`: `forward_kl`, or with a live teacher also `reverse_kl` or `js`.
    divergence: str = "forward_kl"
    #: The Trainer's, in place of what `kind` names.
    given: Any = not_a_key()

    def check(self) -> None:
        self.reduction = choose("objective.reduction", self.reduction, ["token", "microbatch"])
        self.loss_type = choose("objective.loss_type", self.loss_type, LOSS_TYPES)
        self.reference = choose("objective.reference", self.reference, ["cached", "live"])
        check_range("objective.mtp_depth", self.mtp_depth, 0, 1024)
        check_range("objective.mtp_weight", self.mtp_weight, 0)
        check_range("objective.z_loss", self.z_loss, 0)
        check_range("objective.gamma", self.gamma or 0, 0)
        beta = DPO_BETA if self.beta is None else self.beta
        check_margin_options(beta, self.loss_type, self.label_smoothing, self.sft_weight, prefix="objective.")
        if self.reference_cache is not None and not self.reference_cache.strip():
            raise UsageError("objective.reference_cache is empty; name a file, or leave it out")
        if self.reference_cache and self.reference == "live":
            raise UsageError("objective.reference=live uses no cache; leave out objective.reference_cache")
        self._check_teacher()

    def _check_teacher(self) -> None:
        for key in ("teacher", "teacher_revision", "teacher_cache"):
            if (value := getattr(self, key)) is not None and not value.strip():
                raise UsageError(f"objective.{key} is empty; give it a value, or leave it out")
        self.records = choose("objective.records", self.records, ["text", "answers"])
        self.divergence = choose("objective.divergence", self.divergence, DIVERGENCES)
        check_range("objective.temperature", self.temperature, 0.01, 100)
        if self.teacher_dtype is not None:
            self.teacher_dtype = dtype_name("objective.teacher_dtype", self.teacher_dtype)
        if self.teacher_top_k is not None:
            check_range("objective.teacher_top_k", self.teacher_top_k, 1, 1 << 20)
        if self.teacher_cache and not self.teacher_top_k:
            raise UsageError("objective.teacher_cache needs objective.teacher_top_k, such as 64; or leave both out")
        if self.teacher_top_k and self.divergence != "forward_kl":
            raise UsageError(
                f"objective.divergence={self.divergence} needs the teacher's probability of every token that the "
                "student might write. Leave out objective.teacher_top_k, and the teacher runs live."
            )


def check_margin_options(beta: float, loss_type: str, smoothing: float, sft_weight: float, prefix: str = "") -> None:
    check_range(f"{prefix}beta", beta, 0)
    if not beta:
        raise UsageError(f"{prefix}beta must be more than 0")
    if loss_type not in LOSS_TYPES:
        raise UsageError(f"{prefix}loss_type must be one of {', '.join(LOSS_TYPES)}, not {loss_type!r}")
    if not 0 <= smoothing < 0.5:
        raise UsageError(f"{prefix}label_smoothing must be at least 0 and less than 0.5, not {smoothing}")
    if smoothing and loss_type != "sigmoid":
        raise UsageError(f"{prefix}label_smoothing is for the sigmoid loss only; leave it out with {loss_type}")
    check_range(f"{prefix}sft_weight", sft_weight, 0)
