"""The `hiddens` section. It has NeMo's format, and the library checks each transform and loss as it builds them."""

import re
from dataclasses import dataclass, field
from typing import Any

from stageloom.core import UsageError
from stageloom.trainer._config.checks import check_range, choose
from stageloom.trainer._data.config import DataConfig
from stageloom.trainer._model.config import ModelConfig
from stageloom.trainer._objectives.config import ObjectiveConfig
from stageloom.trainer._user_code import is_named

_NAME = re.compile(r"[\w-]+")
_MOST_CLASSES = 1 << 31
_NO_MARGIN = "a latent model learns to reconstruct, and has no likelihood or score, only a sampled bound"


@dataclass
class HiddensConfig:
    """Latent-variable models, which docs/hiddens.md describes."""

    #: The [transforms](docs/hiddens.md#transforms), by name. A transform that reads the encoder may leave `hidden_size`
    #: out.
    transform: dict[str, Any] = field(default_factory=dict)
    #: The [losses](docs/hiddens.md#losses), by name.
    loss: dict[str, Any] = field(default_factory=dict)
    #: What the decoder attends to. A linear layer brings it to the model's width, if it has another.
    enc_output_name: str = "hiddens"
    #: The total is the hidden loss plus this times the token loss.
    tokens_loss_weight: float = 1.0
    #: What the names of these losses start with in `metrics.jsonl`.
    loss_prefix: str | None = "hiddens_"
    #: `mean` or `sum`, over the step's examples.
    reduction: str = "mean"
    #: For a `cls_name` of your own, `FILE.py:CLASS` or `MODULE:CLASS`. It is imported and run, so trust the config's
    #: author. Nothing else in this section imports anything.
    classes: dict[str, Any] = field(default_factory=dict)

    @property
    def enabled(self) -> bool:
        return bool(self.transform or self.loss)

    @property
    def class_count(self) -> int:
        """How many classes the records' labels may have, or 0 if no loss reads them."""
        readers = [each for each in self.loss.values() if each.get("labels_key") or each["cls_name"] == "classifier"]
        counts = [each.get("num_classes") for each in readers]
        return min((count if isinstance(count, int) else _MOST_CLASSES for count in counts), default=0)

    def check(self) -> None:
        self.reduction = choose("hiddens.reduction", self.reduction, ("mean", "sum"))
        check_range("hiddens.tokens_loss_weight", self.tokens_loss_weight, 0)
        for kind, entries in (("transform", self.transform), ("loss", self.loss)):
            for name, options in entries.items():
                if not _NAME.fullmatch(name):
                    raise UsageError(f"hiddens.{kind} has an entry called {name!r}; use letters, digits, _ and -")
                if not isinstance(options, dict):
                    raise UsageError(f"hiddens.{kind}.{name} must be a mapping, as in `NAME: {{cls_name: ...}}`")
                if not isinstance(options.get("cls_name"), str):
                    raise UsageError(f"hiddens.{kind}.{name} has no cls_name. The entries are {', '.join(entries)}.")
        for name, source in self.classes.items():
            if not isinstance(source, str) or not is_named(source):
                raise UsageError(f"hiddens.classes.{name}={source} must be FILE.py:CLASS or MODULE:CLASS")

    def check_run(self, model: ModelConfig, data: DataConfig, objective: ObjectiveConfig) -> None:
        """Refuse what cannot be combined with this section."""
        if not self.enabled:
            if changed := [key for key, usual in vars(HiddensConfig()).items() if getattr(self, key) != usual]:
                raise UsageError(f"hiddens.{changed[0]} needs an entry under hiddens.transform or hiddens.loss")
            if model.num_decoder_layers is not None:
                raise UsageError("model.num_decoder_layers is for the T5 that a hiddens section trains; leave it out")
            return
        refusals = (
            (f"objective.kind={objective.kind}", objective.kind not in ("pretrain", "sft"), _NO_MARGIN),
            (
                "model.function",
                model.function,
                "it is a T5 that the section trains. Your own blocks can use HiddensBlock",
            ),
            ("model.num_key_value_heads", model.num_key_value_heads and not model.name, "T5's heads share no keys"),
            ("data.packing", data.packing, "each example has a latent, and so a row, of its own"),
        )
        for key, is_set, reason in refusals:
            if is_set:
                raise UsageError(f"{key} cannot be used with a hiddens section: {reason}. Leave one of them out.")
        if data.length < 2:
            raise UsageError("with a hiddens section, data.sequence_length must be at least 2: a token and the end")
