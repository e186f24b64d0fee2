"""The `mup` section."""

from dataclasses import dataclass, field

from stageloom.core import UsageError
from stageloom.trainer._config.checks import check_range, choose
from stageloom.trainer._model.config import ModelConfig

# The library's, which cannot be imported without torch.
ROLES = ("fixed", "vector", "input", "hidden", "readout", "router")


@dataclass
class MupConfig:
    """The maximal update parametrization, which docs/mup.md describes."""

    #: The hidden size of the model that you tuned. It turns muP on.
    base_width: int | None = None
    #: That model's number of attention heads. Required, since heads may grow in number or in size. With
    #: `model.function` it defaults to the model's.
    base_heads: int | None = None
    #: That model's number of layers. It turns depth scaling on.
    base_layers: int | None = None
    #: The exponent of depth scaling, from 0.5, which is Depth-muP, to 1, which is CompleteP.
    depth_alpha: float = 1.0
    #: A constant on the logits, to tune with the learning rate.
    output_mult: float = 1.0
    #: Keep rate times decay the same at every width. With false the decay is left alone.
    scale_weight_decay: bool = True
    #: Shrink Adam's epsilon as the gradients shrink.
    scale_eps: bool = False
    #: [Roles](docs/mup.md#rules) that replace the inferred ones, such as `lm_head:hidden`.
    roles: dict[str, str] = field(default_factory=dict)

    def check(self) -> None:
        for name, low, high in (("base_width", 2, 1 << 17), ("base_heads", 1, 1 << 12), ("base_layers", 1, 1024)):
            if (value := getattr(self, name)) is not None:
                check_range(f"mup.{name}", value, low, high)
        check_range("mup.depth_alpha", self.depth_alpha, 0.5, 1)
        check_range("mup.output_mult", self.output_mult, 1e-6, 1e6)
        self.roles = {name: choose(f"mup.roles: {name}", role, ROLES) for name, role in self.roles.items()}
        changed = [name for name, usual in vars(MupConfig()).items() if getattr(self, name) != usual]
        if changed and self.base_width is None:
            raise UsageError(f"mup.{changed[0]} needs mup.base_width, the hidden size of the model that you tuned")
        if "depth_alpha" in changed and self.base_layers is None:
            raise UsageError("mup.depth_alpha needs mup.base_layers, the number of layers of the model that you tuned")

    def check_model(self, model: ModelConfig) -> None:
        if self.base_width is None:
            return
        if model.function and self.base_layers is not None:
            raise UsageError(
                "mup.base_layers scales residual branches, which cannot be found in model.function's blocks. "
                "Leave it out, or use stageloom.mup.Depth in a loop of your own."
            )
        if not model.function and self.base_heads is None:
            raise UsageError(
                "mup.base_width needs mup.base_heads, the number of attention heads of the model that you tuned. "
                "Attention's scale depends on whether the heads have grown in number or in size."
            )
        if not (model.name or model.function) and self.base_width % (2 * (self.base_heads or 1)):
            raise UsageError(
                f"mup.base_width={self.base_width} must be a multiple of twice mup.base_heads={self.base_heads}, "
                "as the hidden size of any Llama is"
            )
