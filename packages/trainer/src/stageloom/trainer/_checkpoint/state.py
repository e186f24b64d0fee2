"""A rank's live weights and optimizer state, as chunks under the unsplit model's names."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from stageloom.precision import MasterWeights
from stageloom.schedules import Pipeline
from stageloom.trainer._checkpoint.chunks import Chunk, Held
from stageloom.trainer._checkpoint.owners import choose_owners
from stageloom.trainer._distributed.collectives import gather
from stageloom.trainer._distributed.shards import local, pieces
from stageloom.trainer._model.build import Model

_MODEL, _MASTER, _OPTIMIZER = "model.", "master.", "optimizer."
#: Adam's count of updates. It is one number, however its parameter is sharded.
_STEP = "step"
_MOMENTS = ("exp_avg", "exp_avg_sq")
#: A kind of state, a name, and the offsets of a piece.
_Claim = tuple[str, str, tuple[int, ...]]


class TrainingState:
    """Every rank builds it together. `hosts` names each rank's."""

    def __init__(self, model: Model, pipe: Pipeline, optimizer: MasterWeights, hosts: Sequence[str]) -> None:
        self._pipe, self._optimizer = pipe, optimizer
        # A pretrained model's frozen weights are in its own files, and a buffer that is not persistent is derived.
        frozen_too, persistent = model.spec.checkpoint is None, model.module.state_dict(keep_vars=True).keys()
        self._parameters = {name: p for name, p in pipe.named_parameters() if p.requires_grad or frozen_too}
        self._buffers = {name for name, _ in pipe.named_buffers() if name in persistent}
        shapes = {name: list(tensor.shape) for name, tensor in self._weights()}
        claims = dict(self._claims())
        everyones = gather((claims, shapes, self._buffers))
        holders, sizes = defaultdict(list), dict[_Claim, int]()
        for rank, (theirs, _, _) in enumerate(everyones):
            sizes |= theirs
            for claim in theirs:
                holders[claim].append(rank)
        # Replicas' buffers may differ, so each keeps its own, and the first writes.
        buffers = {name for _, _, names in everyones for name in names}
        same = {claim: ranks for claim, ranks in holders.items() if claim[1] not in buffers}
        owners = {claim: tuple(ranks) for claim, ranks in holders.items()} | choose_owners(same, sizes, hosts)
        #: Each set of ranks that keeps the same chunks in its snapshots. The first one writes them to a checkpoint.
        self.groups = sorted(set(owners.values()))
        numbers = {ranks: number for number, ranks in enumerate(self.groups)}
        self._group = {claim: numbers[owners[claim]] for claim in claims}
        self._own_groups = {number for ranks, number in numbers.items() if dist.get_rank() in ranks}
        #: The shape of each stored weight of the whole model.
        self.shapes: dict[str, list[int]] = {name: size for _, shapes, _ in everyones for name, size in shapes.items()}

    def capture(self) -> Callable[[], Held]:
        """Gives this rank's share of the present step, until the next update. A forward may change a buffer."""
        return partial(self._share, {name: buffer.clone() for name, buffer in self._live_buffers().items()})

    def fingerprint(self) -> list[Tensor]:
        """Each weight's sum. Unlike torch's version counter, it shows a write through `.data` or under a mesh."""
        weights = map(local, self._parameters.values())
        return [each.sum(dtype=each.dtype if each.dtype.itemsize > 4 else torch.float32) for each in weights]

    def chunks_to_keep(self) -> list[Chunk]:
        """This rank's share, with the state that the optimizer has yet to make."""
        chunks = [chunk for chunk, _ in self._held(self._live_buffers()) if not chunk.key.startswith(_OPTIMIZER)]
        for name, _, updated in self._updated():
            chunks.append(Chunk(f"{_OPTIMIZER}{_STEP}.{name}", torch.float32, (), (), (), self._group[_STEP, name, ()]))
            for moment in _MOMENTS:
                chunks += (chunk for chunk, _ in self._chunks(f"{_OPTIMIZER}{moment}.{name}", updated, _MASTER, name))
        return [chunk for chunk in chunks if chunk.group in self._own_groups]

    def live_bytes(self) -> int:
        """What the weights, frozen ones included, and the optimizer take now."""
        others = (values for chunk, values in self._held({}) if not chunk.key.startswith(_MODEL))
        return sum(tensor.nbytes for tensor in (*map(local, self._pipe.parameters()), *others))

    def _share(self, buffers: Mapping[str, Tensor]) -> Held:
        return [entry for entry in self._held(buffers) if entry[0].group in self._own_groups]

    def _held(self, buffers: Mapping[str, Tensor]) -> Held:
        """Views of the live tensors."""
        held: list[tuple[Chunk, Tensor]] = []
        for name, tensor in (*self._parameters.items(), *buffers.items()):
            held += self._chunks(_MODEL + name, tensor, _MODEL, name)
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
            held = self._held(self._live_buffers())
            fill([(chunk._replace(key=_source(chunk, saved)), values) for chunk, values in held])

    def _weights(self) -> Iterator[tuple[str, Tensor]]:
        yield from self._parameters.items()
        yield from self._live_buffers().items()

    def _live_buffers(self) -> dict[str, Tensor]:
        found = self._pipe.named_buffers() if self._buffers else ()
        return {name: buffer for name, buffer in found if name in self._buffers}

    def _updated(self) -> Iterator[tuple[str, Tensor, Tensor]]:
        names = {id(parameter): name for name, parameter in self._parameters.items()}
        return ((names[id(parameter)], parameter, updated) for parameter, updated in self._optimizer.pairs())

    def _claims(self) -> Iterator[tuple[_Claim, int]]:
        """What this rank holds, or will hold once the optimizer has made its state, with its bytes."""
        for name, tensor in self._weights():
            yield from (((_MODEL, name, tuple(offsets)), values.nbytes) for offsets, values in pieces(tensor))
        for name, parameter, updated in self._updated():
            yield (_STEP, name, ()), 4
            copies = len(_MOMENTS) + (updated is not parameter)
            yield from (((_MASTER, name, tuple(at)), copies * values.nbytes) for at, values in pieces(updated))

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
