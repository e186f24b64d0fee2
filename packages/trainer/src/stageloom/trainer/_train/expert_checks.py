"""Which models' experts can be shared out among ranks."""

from stageloom.core import UsageError
from stageloom.trainer._model.model import ModelSpec
from stageloom.trainer._model.supported import EXPERTS, text_settings

_counts: dict[str, int] = {}


def check_experts(ranks: int, model: ModelSpec) -> None:
    """A user's blocks are checked on the ranks."""
    if not model.is_custom and (problem := _problem(model)):
        raise UsageError(f"parallel.expert={ranks} cannot be used with {problem}. Leave it out.")


def expert_sizes(model: ModelSpec) -> tuple[int, ...]:
    """The numbers of expert ranks that hold equal shares. Others run too."""
    count = 1 if model.is_custom or _problem(model) else _count(model)
    return tuple(ways for ways in range(1, count + 1) if not count % ways)


def _problem(model: ModelSpec) -> str | None:
    name = f"model.name={model.config.name}" if model.config.name else "this model"
    if model.config.name and _count(model):
        return None
    if any(text_settings(model.settings).get(key) for key in EXPERTS):
        kind = model.settings.get("model_type")
        return f"{name}: the layers of {kind} have no experts that go through transformers' experts interface"
    return f"{name}, which has no experts"


def _count(model: ModelSpec) -> int:
    if (key := repr(model.settings)) not in _counts:  # The planner asks for each layout.
        if "expert" not in key:
            return 0
        from stageloom.schedules._internal import is_experts
        from stageloom.trainer._model.architecture import empty_model

        modules = filter(is_experts, empty_model(model.settings, model.head).modules())
        _counts[key] = min((len(each.down_proj) for each in modules), default=0)
    return _counts[key]
