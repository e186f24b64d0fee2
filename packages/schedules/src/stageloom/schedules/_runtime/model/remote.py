"""Another rank's weights. This rank's copies would go stale, so they give up their memory and refuse every use."""

from __future__ import annotations

import copy
import math
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from stageloom.core import UsageError
from stageloom.schedules._runtime.comm.communicator import Communicator
from stageloom.schedules._runtime.model.state_dict import assemble, pieces_of
from stageloom.schedules._runtime.stage.blocks import remote_error
from stageloom.schedules._runtime.utils import internals
from stageloom.schedules._runtime.utils.use_tracking import needs_values, operands

_NAME = "_remote_name"
_living: weakref.WeakSet[RemoteWeights] = weakref.WeakSet()


class RemoteParameter(nn.Parameter):
    """A parameter that another rank trains. It keeps its shape, and gets memory again when it is copied to."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        with internals.plain_tensors():
            if name == "copy_" and type(args[0]) is cls and type(args[1]) is not cls:
                _allocate(args[0])
                return func(*args, **kwargs)
            if not needs_values(func, args):
                return func(*args, **kwargs)
        raise remote_error(next((vars(each)[_NAME] for each in operands(cls, args, kwargs)), "a parameter"))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        with internals.plain_tensors():
            clone = memo[id(self)] = nn.Parameter(self.detach(), self.requires_grad)
        clone.__class__, clone.__dict__ = RemoteParameter, copy.deepcopy(vars(self), memo)
        return clone

    def __repr__(self, *, tensor_contents: Any = None) -> Any:  # type: ignore[override, unused-ignore]
        return f"RemoteParameter({vars(self)[_NAME]}, size={tuple(self.shape)})"


def _release(name: str, parameter: Tensor) -> None:
    if type(parameter) is nn.Parameter and parameter.layout is torch.strided and not parameter.is_meta:
        one = parameter.new_full((), math.nan if parameter.is_floating_point() else 0)
        parameter.data = one.expand(parameter.shape)
        parameter.__class__, parameter.__dict__[_NAME] = RemoteParameter, name


def _allocate(parameter: Tensor) -> None:
    parameter.__class__ = nn.Parameter
    del parameter.__dict__[_NAME]
    parameter.data = parameter.new_empty(parameter.shape)


def fetch(blocks: Sequence[nn.Module | None], comm: Communicator) -> None:
    """Fill the blocks that an earlier Pipeline has left to other ranks, with their buffers. Every rank calls this."""
    own = {at for at, block in enumerate(blocks) if block is not None and _lacks_values(block)}
    lacking = comm.gather("finding the blocks' weights", own)
    for index in sorted(set().union(*lacking)):
        if (source := next((rank for rank, theirs in enumerate(lacking) if index not in theirs), None)) is None:
            raise UsageError(
                f"an earlier Pipeline has spread the weights of block {index}, and no rank of this one has them all. "
                "Load its full_state_dict() into the model on every rank first."
            )
        block = blocks[index]
        tensors = dict((*block.named_parameters(), *block.named_buffers())) if block is not None else {}
        # A tied weight may be here already, and in use on this rank's device.
        wanted = {name for name, t in tensors.items() if type(t) is RemoteParameter or not isinstance(t, nn.Parameter)}
        values = ((name, tensor.detach()) for name, tensor in tensors.items() if comm.rank == source)
        pieces, found = (piece for name, value in values for piece in pieces_of(name, value)), dict[str, Any]()
        while piece := comm.gather(f"the weights of block {index}", next(pieces, None))[source]:
            if index in own and piece[0] in wanted:
                assemble(found, *piece)
        with torch.no_grad():
            for name, value in found.items():
                if type(tensors[name]) is RemoteParameter or not torch.equal(tensors[name].cpu(), value):
                    tensors[name].copy_(value)


def _lacks_values(block: nn.Module) -> bool:
    return any(type(parameter) is RemoteParameter for parameter in block.parameters())


class RemoteWeights:
    """Keeps one Pipeline's weights on their ranks, though a load or another Pipeline may move them meanwhile."""

    def __init__(
        self,
        whole: nn.Module,
        blocks: Sequence[nn.Module | None],
        remote: Iterable[tuple[str, Tensor]],
        own: Iterable[int],
    ) -> None:
        """`own` are the indices of this rank's blocks. None stands for a factory's, which nothing else can have."""
        self._blocks = [None if block is None else weakref.ref(block) for block in blocks]
        # A block that only wraps parts of the model is needed for as long as another Pipeline could move those.
        self._wrappers = weakref.WeakKeyDictionary({whole: list(blocks)})
        self._remote = [(name, weakref.ref(parameter)) for name, parameter in remote]
        self._identities = {id(p) for block in blocks if block is not None for p in block.parameters()}
        self._own, self.displaced = list(own), False
        self._take()
        _living.add(self)

    def reclaim(self, comm: Communicator) -> None:
        """Every rank calls this if it is displaced, before it uses its weights."""
        blocks = [None if block is None else block() for block in self._blocks]
        fetch(blocks, comm)
        for index in self._own:
            if (block := blocks[index]) is not None:
                block.to(comm.backend.device)
        self._take()

    def release(self) -> None:
        for name, reference in self._remote:
            if type(parameter := reference()) is nn.Parameter:
                _release(name, parameter)

    def _take(self) -> None:
        self.release()
        for other in _living:
            other.displaced = other.displaced or other._overlaps(self)
        self.displaced = False

    def _overlaps(self, other: RemoteWeights) -> bool:
        """By the living blocks, since a new parameter may have the identity of one that has been freed."""
        blocks = (block for reference in self._blocks if reference and (block := reference()) is not None)
        return any(id(parameter) in other._identities for block in blocks for parameter in block.parameters())
