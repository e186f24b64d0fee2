"""The `precision` section."""

from contextlib import suppress
from dataclasses import dataclass, field

from stageloom.core import UsageError
from stageloom.trainer._config.checks import check_range, choose, spelling

DTYPES = ("fp32", "bf16", "fp16")


@dataclass
class PrecisionConfig:
    """Mixed precision."""

    # A Job's is never `auto`.
    #: `fp32`, `bf16` or `fp16`, in any usual spelling. `auto` is bf16 on accelerators that have it and otherwise fp32,
    #: or a resumed run's own. See [Precision](docs/training.md#precision).
    dtype: str = "auto"
    #: Modules that stay in fp32, by path, glob or class name.
    keep_fp32: list[str] = field(default_factory=list)
    #: A dtype for each path, glob or class name, such as `model.layers.0:bf16,lm_head:fp32`.
    overrides: dict[str, str] = field(default_factory=dict)
    #: The loss scale, for fp16 only. Null is dynamic, starting from 65536. A number is a fixed scale.
    loss_scale: float | None = None

    @property
    def scales_loss(self) -> bool:
        return "fp16" in (self.dtype, *self.overrides.values())

    def check(self) -> None:
        self.dtype = dtype_name("precision.dtype", self.dtype, ("auto", *DTYPES))
        self.overrides = {
            path: dtype_name(f"precision.overrides.{path}", name) for path, name in self.overrides.items()
        }
        if self.loss_scale is not None:
            check_range("precision.loss_scale", self.loss_scale, 2**-24, 2**64)


def dtype_name(key: str, value: str, choices: tuple[str, ...] = DTYPES) -> str:
    if spelling(value) not in choices:
        # Imported only for the other spellings, since it imports torch.
        from stageloom.precision import Policy

        with suppress(UsageError):
            value = Policy(value).to_dict()["dtype"]
    return choose(key, value, choices)
