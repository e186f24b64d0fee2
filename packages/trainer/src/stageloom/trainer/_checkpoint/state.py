"""A rank's live weights and optimizer state, as chunks under the unsplit model's names."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping

import torch
from torch import Tensor

from stageloom.precision import MasterWeights
from stageloom.schedules import Pipeline
from stageloom.trainer._checkpoint.chunks import Chunk, Held
from stageloom.trainer._launch.together import gather
from stageloom.trainer._model.build import Model
from stageloom.trainer._parallel.pieces import pieces

_MODEL, _MASTER, _OPTIMIZER = "model.", "master.", "optimizer."
#: Adam's count of updates. It is one number, however its parameter is sharded.
_STEP = "step"
_MOMENTS = ("exp_avg", "exp_avg_sq")


class TrainingState:
    """Every rank builds it together."""

    def __init__(self, model: Model, pipe: Pipeline, optimizer: MasterWeights) -> None:
        self._pipe, self._optimizer = pipe, optimizer
        # A pretrained model's frozen weights are in its own files, and a buffer that is not persistent is derived.
        frozen_too, persistent = model.spec.checkpoint is None, model.module.state_dict(keep_vars=True).keys()
        self._parameters = {name: p for name, p in pipe.named_parameters() if p.requires_grad or frozen_too}
        self._buffers = {name for name, _ in pipe.named_buffers() if name in persistent}
        shapes = {name: list(tensor.shape) for name, tensor in self._weights()}
        everyones = gather((list(self._claims()), shapes))
        holders = defaultdict(list)
        for rank, (claims, _) in enumerate(everyones):
            for claim in claims:
                holders[claim].append(rank)
        #: Each set of ranks that holds the same chunks.
        self.groups = sorted({tuple(ranks) for ranks in holders.values()})
        numbers = {ranks: number for number, ranks in enumerate(self.groups)}
        self._group = {claim: numbers[tuple(holders[claim])] for claim in self._claims()}
        #: The shape of each stored weight of the whole model.
        self.shapes: dict[str, list[int]] = {name: size for _, shapes in everyones for name, size in shapes.items()}

    def held(self, *, copy_buffers: bool = False) -> Held:
        """Views of the live tensors. They hold still until the next update, but a forward may change a buffer."""
        held: list[tuple[Chunk, Tensor]] = []
        for name, tensor in self._weights():
            copied = copy_buffers and name in self._buffers
            held += self._chunks(_MODEL + name, tensor.clone() if copied else tensor, _MODEL, name)
        for name, parameter, updated in self._updated():
            if updated is not parameter:
                held += self._chunks(_MASTER + name, updated, _MASTER, name)
            for field, value in self._optimizer.state.get(updated, {}).items():
                held += self._chunks(f"{_OPTIMIZER}{field}.{name}", value, _STEP if field == _STEP else _MASTER, name)
        return held

    def restore(self, saved: Mapping[str, torch.dtype], fill: Callable[[Held], None]) -> None:
        """`saved` has the stored keys. With another precision than theirs, weights come from the masters."""
        on_device = any(group.get("fused") or group.get("capturable") for group in self._optimizer.param_groups)
        for name, _, updated in self._updated():
            # Only the count is sure to be there: a rank's memory has no moments of a weight whose shard is empty.
            if f"{_OPTIMIZER}{_STEP}.{name}" in saved:
                step = torch.zeros((), dtype=torch.float32, device=updated.device if on_device else "cpu")
                self._optimizer.state[updated] = {_STEP: step} | {key: torch.zeros_like(updated) for key in _MOMENTS}
        with torch.no_grad():
            fill([(chunk._replace(key=_source(chunk, saved)), values) for chunk, values in self.held()])

    def _weights(self) -> Iterator[tuple[str, Tensor]]:
        yield from self._parameters.items()
        yield from ((name, buffer) for name, buffer in self._pipe.named_buffers() if name in self._buffers)

    def _updated(self) -> Iterator[tuple[str, Tensor, Tensor]]:
        names = {id(parameter): name for name, parameter in self._parameters.items()}
        return ((names[id(parameter)], parameter, updated) for parameter, updated in self._optimizer.pairs())

    def _claims(self) -> Iterator[Hashable]:
        """What this rank holds, or will hold once the optimizer has made its state."""
        for name, tensor in self._weights():
            yield from ((_MODEL, name, tuple(piece.offsets)) for piece in pieces(tensor))
        for name, _, updated in self._updated():
            yield _STEP, name, ()
            yield from ((_MASTER, name, tuple(piece.offsets)) for piece in pieces(updated))

    def _chunks(self, key: str, tensor: Tensor, kind: str, name: str) -> Iterator[tuple[Chunk, Tensor]]:
        for piece in pieces(tensor):
            values, offsets = piece.values, tuple(piece.offsets)
            if values.numel():
                group = self._group[kind, name, offsets]
                yield Chunk(key, tensor.dtype, tuple(tensor.shape), offsets, tuple(values.shape), group), values


def _source(chunk: Chunk, saved: Mapping[str, torch.dtype]) -> str:
    if chunk.key.startswith(_OPTIMIZER) or saved.get(chunk.key) == chunk.dtype:
        return chunk.key
    name = chunk.key.partition(".")[2]
    return _MASTER + name if _MASTER + name in saved else _MODEL + name
