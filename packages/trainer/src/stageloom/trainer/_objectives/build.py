"""From the `objective` section to its Objective."""

from typing import Any

from stageloom.core import UsageError
from stageloom.trainer._config.checks import choose
from stageloom.trainer._config.load import values_of
from stageloom.trainer._model.model import HEADS
from stageloom.trainer._objectives.config import ObjectiveConfig
from stageloom.trainer._objectives.distill import Distill
from stageloom.trainer._objectives.objective import RECORDS, Objective
from stageloom.trainer._objectives.pairs import Dpo, Reward, Simpo
from stageloom.trainer._objectives.tokens import NextToken, Supervised
from stageloom.trainer._user_code import build_named, is_named

#: Each is built from the section, and lists in `keys` those that it reads.
KINDS: dict[str, Any] = {
    "pretrain": NextToken,
    "sft": Supervised,
    "dpo": Dpo,
    "simpo": Simpo,
    "orm": Reward,
    "distill": Distill,
}


def check_kind(config: ObjectiveConfig) -> None:
    """A setting that would be ignored is more likely a wrong `kind`."""
    if not is_named(config.kind):
        config.kind = choose("objective.kind", config.kind, KINDS, otherwise=", or name a class as FILE.py:CLASS")
    used, usual = KINDS[config.kind].keys if config.kind in KINDS else ("args",), values_of(ObjectiveConfig())
    for key, value in values_of(config).items():
        if key not in ("kind", *used) and value != usual[key]:
            kinds = " or ".join(name for name, kind in KINDS.items() if key in kind.keys) or "a class of your own"
            raise UsageError(
                f"objective.{key}={value} is for {kinds}, and objective.kind is {config.kind}. Change the "
                f"kind, or use objective.{key}={'null' if usual[key] in (None, {}) else usual[key]}."
            )


def build_objective(config: ObjectiveConfig) -> Objective:
    objective: Objective
    if config.kind in KINDS:
        objective = KINDS[config.kind](config)
    else:
        objective = (
            build_named(config.kind, "objective.kind", config.args, Objective) if config.given is None else config.given
        )
    name = type(objective).__name__
    if type(objective).loss is Objective.loss:
        raise UsageError(f"{name} needs a method `loss(self, output, microbatch)` that returns a sum and its count")
    for member, choices in (("records", RECORDS), ("head", HEADS), ("reduction", ("token", "microbatch"))):
        if getattr(objective, member) not in choices:
            raise UsageError(f"{name}.{member} must be one of {', '.join(choices)}, not {getattr(objective, member)!r}")
    return objective
