"""The `optimizer` section."""

import re
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any

from stageloom.core import UsageError
from stageloom.core._internal import spelling
from stageloom.trainer._config.checks import check_range, choose
from stageloom.trainer._config.load import not_a_key
from stageloom.trainer._user_code import is_named

_ADAMW = ("weight_decay", "beta1", "beta2", "eps")
#: The keys that each built-in optimizer reads, of those that not all do.
_KEYS = {
    "adamw": (*_ADAMW, "amsgrad"),
    "adamw-8bit": _ADAMW,
    "sgd": ("weight_decay", "momentum", "nesterov"),
    "muon": (
        *_ADAMW,
        "amsgrad",
        "momentum",
        "nesterov",
        "ns_steps",
        "adjust_lr",
        "muon_lr_scale",
        "muon_for",
        "adamw_for",
    ),
}
BUILT_IN_KEYS = tuple(dict.fromkeys(key for keys in _KEYS.values() for key in keys))
#: transformers' names for the same optimizers and schedules.
_ALIASES = {"adamwtorch": "adamw", "adamwtorchfused": "adamw", "adamwbnb8bit": "adamw-8bit"}
_SCHEDULE_ALIASES = {"constantwithwarmup": "constant", "cosinewithminlr": "cosine", "warmupstabledecay": "wsd"}
_DECAY_KEYS = ("decay_ratio", "decay_steps", "decay_shape")
_SCHEDULE_KEYS = {
    "cosine": ("min_lr_ratio",),
    "linear": ("min_lr_ratio",),
    "constant": (),
    "wsd": ("min_lr_ratio", *_DECAY_KEYS),
}
#: They change the rates or which steps are used, and not what a step costs.
RATE_KEYS = (
    *("lr", "lr_scales", "muon_lr_scale", "schedule", "warmup_ratio", "warmup_steps", "min_lr_ratio", *_DECAY_KEYS),
    *("spike_factor", "spike_window"),
)


@dataclass
class OptimizerConfig:
    """The optimizer and its learning rate. docs/optimizers.md describes the schedules and the patterns."""

    #: [`adamw`, `adamw-8bit`, `sgd` or `muon`](docs/optimizers.md#choosing-one), or the path of
    #: [any torch optimizer](docs/python.md#an-optimizer), such as `torch.optim.RMSprop`.
    name: str = "adamw"
    #: The arguments of an optimizer that is named by its path.
    args: dict[str, Any] = field(default_factory=dict)
    #: The peak learning rate. For AdamW and Muon, null is 1.5e-3 from scratch. For pretrained weights it is 2e-5, or
    #: 2e-6 for DPO and SimPO, and ten times that with LoRA. For `model.function`,
    #: [its weights decide](docs/models.md#your-own-model). SGD needs one.
    lr: float | None = None
    #: [The learning rate schedule](docs/optimizers.md#schedules): `cosine`, `linear`, `constant` or `wsd`.
    schedule: str = "cosine"
    #: The share of the steps over which the learning rate rises linearly.
    warmup_ratio: float = 0.05
    #: A number of warm-up steps, in place of `optimizer.warmup_ratio`.
    warmup_steps: int | None = None
    #: The share of the peak learning rate that the decay reaches on the last step.
    min_lr_ratio: float = 0.1
    #: For `wsd`: the share of the steps, at the end, over which the rate decays.
    decay_ratio: float = 0.2
    #: A number of decay steps, in place of `optimizer.decay_ratio`.
    decay_steps: int | None = None
    #: For `wsd`: `linear`, `cosine` or `sqrt`.
    decay_shape: str = "linear"
    #: The weight decay of matrices. Biases and the norms' gains do not decay. For `sgd` the default is 0.
    weight_decay: float = 0.1
    #: The decay of AdamW's mean gradient.
    beta1: float = 0.9
    #: The decay of AdamW's mean squared gradient.
    beta2: float = 0.95
    #: What AdamW adds to its divisor.
    eps: float = 1e-8
    #: Divide by the largest mean squared gradient so far. `adamw-8bit` cannot.
    amsgrad: bool = False
    #: Null is 0.9 for SGD and 0.95 for Muon.
    momentum: float | None = None
    #: Use Nesterov momentum. Null is false for SGD and true for Muon.
    nesterov: bool | None = None
    #: Muon's Newton-Schulz steps.
    ns_steps: int = 5
    #: How [Muon](docs/optimizers.md#muon) sizes a matrix's update: `match_rms_adamw` or `original`.
    adjust_lr: str = "match_rms_adamw"
    #: Muon's learning rate, as a multiple of the rate of the parameters that it leaves to AdamW.
    muon_lr_scale: float = 1.0
    #: [Patterns](docs/optimizers.md#patterns) of more matrices for Muon.
    muon_for: list[str] = field(default_factory=list)
    #: Patterns of the matrices that Muon leaves to AdamW.
    adamw_for: list[str] = field(default_factory=list)
    #: Patterns of the parameters that do not train.
    frozen: list[str] = field(default_factory=list)
    #: A factor on the learning rate for each pattern, such as `lm_head:0.5`.
    lr_scales: dict[str, float] = field(default_factory=dict)
    #: A weight decay for each pattern.
    weight_decays: dict[str, float] = field(default_factory=dict)
    #: Clip the whole model's gradient to this norm. 0 turns clipping off.
    max_grad_norm: float = 1.0
    #: [Skip a step](docs/optimizers.md#stability) whose gradient norm is over this many times the recent median.
    spike_factor: float | None = None
    #: How many steps that median is taken over, from 4 to 1,024.
    spike_window: int = 32
    #: The Trainer's class or function, in place of what `name` names.
    given: Any = not_a_key()

    @property
    def peak(self) -> float:
        """`lr`, which a job has filled in for a built-in optimizer."""
        return self.lr or 0.0

    @property
    def is_built_in(self) -> bool:
        return self.name in _KEYS

    def check(self) -> None:
        self._check_name()
        schedule = _SCHEDULE_ALIASES.get(spelling(self.schedule), self.schedule)
        self.schedule = choose("optimizer.schedule", schedule, _SCHEDULE_KEYS)
        self.decay_shape = choose("optimizer.decay_shape", self.decay_shape, ["linear", "cosine", "sqrt"])
        self.adjust_lr = choose("optimizer.adjust_lr", self.adjust_lr, ["match_rms_adamw", "original"])
        advice = "Leave it out." if self.is_built_in else f"Give {self.name} its settings in optimizer.args."
        self._refuse_unread(_KEYS, self.name, advice)
        self._refuse_unread(_SCHEDULE_KEYS, self.schedule, f"Leave it out with optimizer.schedule={self.schedule}.")
        for phase in ("warmup", "decay"):
            if self._is_set(f"{phase}_steps") and self._is_set(f"{phase}_ratio"):
                raise UsageError(f"optimizer.{phase}_steps and optimizer.{phase}_ratio both set one length; remove one")
        if self._is_set("spike_window") and self.spike_factor is None:
            raise UsageError("optimizer.spike_window is for skipping spikes. Set optimizer.spike_factor, such as to 4.")
        if self.nesterov and self.momentum == 0:
            raise UsageError("optimizer.nesterov needs an optimizer.momentum above 0")
        self._check_ranges()

    def _check_name(self) -> None:
        self.name = re.sub(r"^([\w.]+)\.([A-Z]\w*)$", r"\1:\2", self.name)
        if is_named(self.name):
            if self.lr is not None and self.args.get("lr", self.lr) != self.lr:
                raise UsageError("optimizer.lr and optimizer.args.lr both set the rate; remove one")
            return
        name = _ALIASES.get(spelling(self.name), self.name)
        self.name = choose("optimizer.name", name, _KEYS, otherwise=", or name a class as MODULE:CLASS")
        if self.args:
            raise UsageError("optimizer.args is for a class that optimizer.name names, such as torch.optim:AdamW")
        if self.name == "adamw-8bit" and find_spec("bitsandbytes") is None:
            raise UsageError(
                "optimizer.name=adamw-8bit needs bitsandbytes, which is not installed. Run `pip install bitsandbytes`."
            )
        if self.lr is None and self.name == "sgd":
            raise UsageError("optimizer.name=sgd has no rate that suits most models. Set optimizer.lr.")

    def _is_set(self, key: str) -> bool:
        return bool(getattr(self, key) != getattr(OptimizerConfig(), key))

    def _refuse_unread(self, keys: dict[str, tuple[str, ...]], chosen: str, advice: str) -> None:
        for key in (key for own in keys.values() for key in own if key not in keys.get(chosen, ())):
            if self._is_set(key):
                readers = " or ".join(name for name, own in keys.items() if key in own)
                raise UsageError(f"optimizer.{key} is for {readers}. {advice}")

    def _check_ranges(self) -> None:
        ranges: dict[tuple[float, ...], tuple[str, ...]] = {
            (0,): ("lr", "weight_decay", "max_grad_norm", "muon_lr_scale", "warmup_steps", "decay_steps"),
            (0, 1): ("warmup_ratio", "min_lr_ratio", "decay_ratio"),
            (0, 0.999999): ("beta1", "beta2", "momentum"),
            (1e-30,): ("eps",),
            (1, 99): ("ns_steps",),
            (1.01,): ("spike_factor",),
            (4, 1024): ("spike_window",),
        }
        for ends, keys in ranges.items():
            for key in (key for key in keys if getattr(self, key) is not None):
                check_range(f"optimizer.{key}", getattr(self, key), *ends)
        for key in ("lr_scales", "weight_decays"):
            for pattern, value in getattr(self, key).items():
                check_range(f"optimizer.{key}.{pattern}", value, 0)
