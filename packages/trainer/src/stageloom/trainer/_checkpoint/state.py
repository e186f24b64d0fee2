"""A rank's live weights and optimizer state, as chunks under the unsplit model's names."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from functools import partial
from typing import Any
from urllib.parse import quote, unquote

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from stageloom.core import UsageError
from stageloom.precision import MasterWeights
from stageloom.schedules import Pipeline
from stageloom.trainer._checkpoint.chunks import Chunk, Held
from stageloom.trainer._checkpoint.owners import choose_owners
from stageloom.trainer._distributed.collectives import gather
from stageloom.trainer._distributed.shards import local, pieces

_MODEL, _MASTER, _OPTIMIZER = "model.", "master.", "optimizer."
#: The kind of an optimizer's tensor that is whole on every rank, however its parameter is sharded.
_WHOLE = "whole"
_STORED = "stageloom_stored"
#: A kind of state, a name, and the offsets of a piece.
_Claim = tuple[str, str, tuple[int, ...]]
#: The tensors that the optimizer is expected to keep for a parameter. A snapshot buffer grows if there are more.
StateFields = Callable[[Tensor], Mapping[str, Tensor]]


def store_though_frozen(parameters: Iterable[Tensor]) -> None:
    """For those that another run, or another part of this one, may train. An export then needs no other files."""
    for parameter in parameters:
        vars(parameter)[_STORED] = True


def is_stored(parameter: Tensor) -> bool:
    return parameter.requires_grad or _STORED in vars(parameter)


def _two_moments(parameter: Tensor) -> dict[str, Tensor]:
    moment = torch.empty(parameter.shape, dtype=torch.promote_types(parameter.dtype, torch.float32), device="meta")
    return {"step": torch.empty((), dtype=torch.float32, device="meta"), "exp_avg": moment, "exp_avg_sq": moment}


class TrainingState:
    """Every rank builds it together. `hosts` names each rank's.

    Without `frozen_too` the frozen weights are left out, as a pretrained model's are in its own files.
    """

    def __init__(
        self,
        model: nn.Module,
        pipe: Pipeline,
        optimizer: MasterWeights,
        hosts: Sequence[str],
        *,
        frozen_too: bool,
        fields: StateFields = _two_moments,
    ) -> None:
        self._pipe, self._optimizer = pipe, optimizer
        self._initial_options = [_options(group) for group in optimizer.param_groups]
        # A buffer that is not persistent is derived.
        persistent = model.state_dict(keep_vars=True).keys()
        self._parameters = {name: p for name, p in pipe.named_parameters() if is_stored(p) or frozen_too}
        self._fields = {name: fields(parameter) for name, parameter, _ in self._updated()}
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
            for field, like in self._fields[name].items():
                form = (updated, _MASTER) if _is_split(field, like, updated) else (like, _WHOLE)
                chunks += [
                    chunk._replace(dtype=like.dtype) for chunk, _ in self._chunks(_key(field, name), *form, name)
                ]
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
                if _is_chunked(field, value):
                    kind = _kind(field, value, name, updated, is_known=field in self._fields[name])
                    held += self._chunks(_key(field, name), value, kind, name)
        return held

    def restore(self, saved: Mapping[str, Chunk], fill: Callable[[Held], None]) -> None:
        """`saved` has a chunk of each stored key. With another precision than theirs, weights come from the masters."""
        updated = {name: tensor for name, _, tensor in self._updated()}
        own = {
            key: chunk for key, chunk in saved.items() if key.startswith(_OPTIMIZER) and key.split(".", 2)[2] in updated
        }
        # A host's memory has nothing of a weight whose shards there are empty.
        stored = {key: chunk for theirs in gather(own) for key, chunk in theirs.items()}
        on_device = any(group.get("fused") or group.get("capturable") for group in self._optimizer.param_groups)
        for key, chunk in sorted(stored.items()):
            _, field, name = key.split(".", 2)
            if (like := updated.get(name)) is None:
                continue
            # As torch's own load_state_dict places them.
            device = "cpu" if field == "step" and not on_device else like.device
            if _is_split(field, chunk, like):
                empty = torch.zeros_like(like, dtype=chunk.dtype)
            else:
                empty = torch.zeros(chunk.shape, dtype=chunk.dtype, device=device)
            self._optimizer.state[like][unquote(field)] = empty
        with torch.no_grad():
            held = self._held(self._live_buffers())
            fill([(chunk._replace(key=_source(chunk, saved)), values) for chunk, values in held])

    def state_dict(self) -> dict[str, Any]:
        """What else the optimizer keeps, by parameter: values that are no tensors, and its groups' changes."""
        names, found = {id(tensor): name for name, _, tensor in self._updated()}, {}
        for group, initial in zip(self._optimizer.param_groups, self._initial_options, strict=True):
            changed = {
                key: value
                for key, value in _options(group).items()
                if key not in initial or repr(initial[key]) != repr(value)
            }
            for tensor in group["params"]:
                state = self._optimizer.state.get(tensor, {})
                if (plain := {key: value for key, value in state.items() if not _is_chunked(key, value)}) or changed:
                    found[names[id(tensor)]] = plain, changed
        if strays := [key for key, value in self._optimizer.state.items() if id(key) not in names and value]:
            raise UsageError(
                f"the optimizer keeps state under {strays[0]!r:.40}, which is no parameter, so it could not be resumed"
            )
        return found

    def load_state_dict(self, found: Mapping[str, Any]) -> None:
        names = {id(tensor): name for name, _, tensor in self._updated()}
        for group in self._optimizer.param_groups:
            for tensor in (each for each in group["params"] if names[id(each)] in found):
                plain, changed = found[names[id(tensor)]]
                self._optimizer.state[tensor].update(plain)
                group.update(changed)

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
            fields = [(like, _is_split(field, like, updated)) for field, like in self._fields[name].items()]
            yield (_WHOLE, name, ()), sum(like.nbytes for like, is_split in fields if not is_split)
            size = sum(like.itemsize for like, is_split in fields if is_split) + updated.itemsize * (
                updated is not parameter
            )
            yield from (((_MASTER, name, tuple(at)), size * values.numel()) for at, values in pieces(updated))

    def _chunks(self, key: str, tensor: Tensor, kind: str, name: str) -> Iterator[tuple[Chunk, Tensor]]:
        for piece in pieces(tensor):
            values, offsets = piece.values, tuple(piece.offsets)
            if values.numel():
                group = self._group[kind, name, () if kind == _WHOLE else offsets]
                yield Chunk(key, tensor.dtype, tuple(tensor.shape), offsets, tuple(values.shape), group), values


def _source(chunk: Chunk, saved: Mapping[str, Chunk]) -> str:
    if chunk.key.startswith(_OPTIMIZER) or (chunk.key in saved and saved[chunk.key].dtype == chunk.dtype):
        return chunk.key
    name = chunk.key.partition(".")[2]
    return _MASTER + name if _MASTER + name in saved else _MODEL + name


def _key(field: str, name: str) -> str:
    return f"{_OPTIMIZER}{quote(field, safe='').replace('.', '%2E')}.{name}"


def _options(group: Mapping[str, Any]) -> dict[str, Any]:
    """The loop sets the rate anew on each step."""
    return deepcopy({key: value for key, value in group.items() if key not in ("params", "param_names", "lr")})


def _is_chunked(field: object, value: Any) -> bool:
    is_tensor = type(value) in (Tensor, DTensor, nn.Parameter)
    return isinstance(field, str) and is_tensor and value.layout is torch.strided and value.numel() > 0


def _is_split(field: str, value: Tensor | Chunk, parameter: Tensor) -> bool:
    return field != "step" and value.shape == parameter.shape


def _kind(field: str, value: Tensor, name: str, parameter: Tensor, *, is_known: bool) -> str:
    placements = getattr(value, "placements", None)
    if _is_split(field, value, parameter) and placements == getattr(parameter, "placements", None):
        return _MASTER
    if placements or (
        value.dim() and isinstance(parameter, DTensor) and (value.shape == parameter.shape or not is_known)
    ):
        raise UsageError(
            f"the optimizer's {field} for {name} is neither one number nor split as that weight is, so it could not "
            "be resumed. Use this optimizer with parallel.tensor=1 and parallel.shard=none."
        )
    return _WHOLE
