"""What a run keeps besides its tensors: modules' `get_extra_state`, and the `state_dict` of a user's parts."""

import base64
import io
import pickle
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from stageloom.core import UsageError, get_backend
from stageloom.schedules import Pipeline


class Stateful(NamedTuple):
    """Something whose state is saved with each step."""

    #: For messages.
    title: str
    get: Callable[[], Any]
    set: Callable[[Any], object]
    #: Where ranks differ, another layout takes the state of the first rank for which this is true, or of the first.
    leads: bool = False
    #: Whether it is a dict of which each rank has some entries.
    is_spread: bool = False


def stateful_modules(model: nn.Module, pipe: Pipeline) -> dict[str, Stateful | None]:
    """By name. Those of other ranks are None."""
    here = {module for index in pipe.local_blocks for module in pipe.block(index).modules()}
    return {
        name: Stateful(f"module {name}", module.get_extra_state, module.set_extra_state) if module in here else None
        for name, module in model.named_modules()
        if type(module).get_extra_state is not nn.Module.get_extra_state
    }


class ExtraState:
    """As text, since its size may change from step to step. In the same `layout`, each rank gets back its own."""

    def __init__(self, parts: Mapping[str, Stateful | None], pipe: Pipeline, layout: str) -> None:
        self._pipe, self._layout, self._is_used = pipe, layout, bool(parts)
        self._own = {name: part for name, part in parts.items() if part}

    def record(self) -> dict[str, str]:
        """Every rank's. Every rank calls this."""
        if not self._is_used:
            return {}
        everyones = self._pipe.gather({name: (part.leads, _encode(part)) for name, part in self._own.items()})
        found = [
            (not leads, rank, name, text) for rank, own in enumerate(everyones) for name, (leads, text) in own.items()
        ]
        record: dict[str, str] = {}
        for _, rank, name, text in sorted(found):
            if record.setdefault(name, text) != text:
                record[f"{name}@{self._layout}:{rank}"] = text
        return record

    def restore(self, record: Mapping[str, str]) -> None:
        device = get_backend().device
        for name, part in self._own.items():
            if name in record:
                state = decode(record.get(f"{name}@{self._layout}:{dist.get_rank()}", record[name]), device)
                if part.is_spread:
                    others = (decode(text, device) for key, text in record.items() if key.partition("@")[0] == name)
                    state = {key: value for each in (*others, state) for key, value in each.items()}
                part.set(state)


def decode(text: str, device: torch.device) -> Any:
    """What was on an accelerator goes to `device`."""

    def place(storage: Any, location: str) -> Any:
        return storage if location == "cpu" else storage.to(device=device)

    return torch.load(io.BytesIO(base64.b64decode(text)), place, weights_only=True)


def _encode(part: Stateful) -> str:
    file, state = io.BytesIO(), part.get()
    try:
        torch.save(state, file)
        decode(text := base64.b64encode(file.getvalue()).decode(), torch.device("cpu"))
    except (pickle.PickleError, AttributeError, TypeError):
        raise UsageError(
            f"the extra state of {part.title} could not be resumed, since loading it would run code. "
            "It may hold only tensors, numbers and strings, in lists, tuples and dicts."
        ) from None
    return text
