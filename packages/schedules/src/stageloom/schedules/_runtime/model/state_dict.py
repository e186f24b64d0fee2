"""Weights and buffers under the keys of the unsplit model's `state_dict`, to save and to load."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from stageloom.core import UsageError
from stageloom.schedules._runtime.comm import payload
from stageloom.schedules._runtime.comm.communicator import Communicator
from stageloom.schedules._runtime.parallel.weights import full_tensor
from stageloom.schedules._runtime.stage.blocks import LocalModel

# A piece is copied several times on its way, so a large tensor does not travel whole.
_PIECE_ELEMENTS = 1 << 22
#: A name, a tensor's shape (None for another value), where in the tensor the piece starts, and the piece.
_Piece = tuple[str, torch.Size | None, int, Any]


class StateDictAdapter:
    """Maps the blocks' state to the unsplit model's keys. Make it before the blocks are placed."""

    def __init__(self, whole: nn.Module, meta_modules: Sequence[nn.Module], names: Sequence[Mapping[str, str]]) -> None:
        #: The model's name for each of each block's own.
        self._names = names
        held = {
            id(tensor): names[index][own]
            for index, meta_module in enumerate(meta_modules)
            for own, tensor in (*meta_module.named_parameters(), *meta_module.named_buffers())
        }
        #: The name for each key of each block. A wrapper, such as torch's checkpoint_wrapper, makes keys unlike paths.
        self._entries = [
            {own: held.get(id(value)) or self._by_path(at, own) for own, value in _entries(meta_module).items()}
            for at, meta_module in enumerate(meta_modules)
        ]
        entries = _entries(whole)
        tensors = chain(whole.named_parameters(remove_duplicate=False), whole.named_buffers(remove_duplicate=False))
        paths = {path: held.get(id(tensor), path) for path, tensor in tensors}  # for a hook that saves copies
        #: The model's keys, each with the name that it goes by here. A tied weight has several keys and one name.
        self._keys = {key: held.get(id(value)) or paths.get(key, key) for key, value in entries.items()}
        self._spellings = defaultdict(list)
        for key, name in self._keys.items():
            self._spellings[name].append(key)
        in_blocks = {name for block in self._entries for name in block.values()}
        self._known = in_blocks | self._keys.keys()
        self._outside = {key: value for key, value in entries.items() if self._keys[key] not in in_blocks}
        self._whole = weakref.ref(whole)  # It holds the other ranks' blocks too.

    def _name(self, index: int, own: str) -> str:
        return self._entries[index].get(own) or self._by_path(index, own)

    def _by_path(self, index: int, own: str) -> str:
        """An entry that is neither a parameter nor a buffer, such as extra state, goes by its module's name."""
        names, path = self._names[index], own
        while path not in names:
            path = path.rpartition(".")[0]
        return f"{names[path]}.{own.removeprefix(path).lstrip('.')}".strip(".")

    def _own(self, model: LocalModel) -> dict[str, Any]:
        blocks = model.blocks.items()
        return {self._name(at, own): value for at, block in blocks for own, value in block.module.state_dict().items()}

    def local(self, model: LocalModel) -> dict[str, Any]:
        own = {name: _savable(value) for name, value in self._own(model).items()}
        return {key: value for name, value in own.items() for key in self._spellings.get(name, [name])}

    def whole(self, model: LocalModel, comm: Communicator) -> dict[str, Any]:
        """On the first rank. Each rank holds only one tensor whole at a time."""
        first, pieces = comm.dims.everyone[0], self._pieces(model)
        found: dict[str, Any] = {}
        sources: dict[str, int] = {}
        while any(comm.gather("full_state_dict", (piece := next(pieces, None)) is not None)):
            for rank, arrived in enumerate(comm.gather("full_state_dict", piece, only_for=first)):
                if comm.dims.own == first and arrived and sources.setdefault(arrived[0], rank) == rank:
                    assemble(found, *arrived)
        comm.gather_all("the end of full_state_dict", None)
        if comm.dims.own != first:
            return {}
        # A block may have set a buffer that was None, or the reverse.
        later = {name: value for name, value in found.items() if name not in self._known}
        latest = _entries(whole) if self._outside and (whole := self._whole()) is not None else {}
        found |= {self._keys[key]: _on_host(latest.get(key, value)) for key, value in self._outside.items()}
        return {key: found[name] for key, name in self._keys.items() if name in found} | later

    def _pieces(self, model: LocalModel) -> Iterator[_Piece]:
        for name, value in self._own(model).items():
            yield from pieces_of(name, full_tensor(value) if isinstance(value, DTensor) else value)

    def load(self, model: LocalModel, state: Mapping[str, Any], comm: Communicator) -> None:
        """Every rank's part is checked before any is changed, or a caller that goes on would train half of it."""
        refusal = None
        with comm.guarded("load_state_dict"):
            try:
                values = self._values(model, state)
            except UsageError as error:
                refusal = f"on rank {comm.dims.own}, {error}" if len(comm.dims.everyone) > 1 else str(error)
            if not (refusal := next(filter(None, comm.gather_all("load_state_dict", refusal)), None)):
                for index, block in model.blocks.items():
                    entries = block.module.state_dict()  # It carries the versions that modules' loaders read.
                    entries.update({key: values[self._name(index, key)] for key in entries})
                    block.module.load_state_dict(entries)
        if refusal:
            raise UsageError(refusal)

    def _values(self, model: LocalModel, state: Mapping[str, Any]) -> dict[str, Any]:
        own = self._own(model)
        if unknown := [key for key in state if key not in self._known and key not in own]:
            raise UsageError(f"the state has {_some(unknown)}, which the model has not. Pass a state of this model.")
        given = {self._keys.get(key, key): value for key, value in state.items()}
        # What a block holds and `model=` does not is in no state of the unsplit model.
        if missing := [name for name in own if name not in given and name in self._spellings]:
            raise UsageError(
                f"the state lacks {_some(missing)}. Pass the whole model's, or this rank's from the same placement."
            )
        return {name: _fitted(name, given[name], own[name]) if name in given else own[name] for name in own}


def _entries(module: nn.Module) -> dict[str, Any]:
    return module.state_dict(keep_vars=True)


def _savable(value: Any) -> Any:
    """torch.save fails on a DTensor whose share starts inside a storage. This one has the same memory as its own."""
    if not isinstance(value, DTensor) or not (share := value.to_local()).storage_offset() or not share.is_contiguous():
        return value
    start = share.storage_offset() * share.element_size()
    alias = share.new_empty(0).set_(
        share.untyped_storage()[start : start + share.nbytes], 0, share.shape, share.stride()
    )
    return DTensor.from_local(alias, value.device_mesh, value.placements, shape=value.shape, stride=value.stride())


def pieces_of(name: str, whole: Any) -> Iterator[_Piece]:
    if type(whole) is not Tensor or whole.layout is not torch.strided or whole.is_quantized or whole.is_meta:
        yield name, None, 0, _on_host(whole)
        return
    for at, part in enumerate(whole.reshape(-1).split(_PIECE_ELEMENTS)):
        layout, dense = payload.dense(part.cpu())  # As bytes, since torch cannot unpickle every dtype.
        yield name, whole.shape, at * _PIECE_ELEMENTS, (layout, payload.host_bytes(dense))


def assemble(found: dict[str, Any], name: str, shape: torch.Size | None, start: int, part: Any) -> None:
    if shape is None:
        found[name] = part
        return
    part = payload.restore(part[0], part[1], torch.device("cpu"))
    if not start:
        found[name] = part.new_empty(shape)
    found[name].view(-1)[start : start + len(part)] = part


def _on_host(value: Any) -> Any:
    """A copy, since pickling a view takes all of its base."""
    return value.detach().to("cpu", copy=True) if isinstance(value, Tensor) and not value.is_meta else value


def _fitted(name: str, value: Any, into: Any) -> Any:
    if not isinstance(into, Tensor) or name.endswith("_extra_state"):
        return value
    if not isinstance(value, Tensor) or value.shape != into.shape or value.is_meta:
        found = (
            f"has shape {tuple(value.shape)}" if isinstance(value, Tensor) and not value.is_meta else "has no values"
        )
        raise UsageError(f"{name} {found} in the state, but the model needs a tensor of shape {tuple(into.shape)}")
    if isinstance(value, DTensor) and not isinstance(into, DTensor):
        raise UsageError(f"{name} is one rank's share in the state, but is whole here. Pass a full_state_dict().")
    if isinstance(into, DTensor) and not isinstance(value, DTensor):
        return distribute_tensor(value.detach(), into.device_mesh, into.placements, src_data_rank=None)
    return value


def _some(names: Sequence[str]) -> str:
    return ", ".join(map(str, names[:3])) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
