"""A rank's trained weights as they were before the first step, kept in a file and not in memory."""

import hashlib
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from stageloom.core import UsageError
from stageloom.schedules import Pipeline
from stageloom.trainer._checkpoint.state import is_stored
from stageloom.trainer._distributed.shards import local, whole
from stageloom.trainer._model.expert_load import is_router_bias


class InitialWeights:
    """With LoRA the file holds the adapters alone. What optimizer.frozen names may have trained before a resume."""

    def __init__(self, pipe: Pipeline, file: IO[bytes]) -> None:
        self._parameters: list[Tensor] = [parameter for parameter in pipe.parameters() if is_stored(parameter)]
        self._parameters += [buffer for name, buffer in pipe.named_buffers() if is_router_bias(name)]
        self._file = file
        for parameter in self._parameters:
            file.write(_bytes(local(parameter)))
        file.flush()

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Lend them to the blocks. The present weights are set aside.

        Between steps there are no gradients, which are at least as large, so this does not raise the peak of memory.
        """
        present: list[Tensor] = []
        self._file.seek(0)
        try:
            for parameter in self._parameters:
                initial = torch.empty(local(parameter).shape, dtype=parameter.dtype)
                if self._file.readinto(_bytes(initial)) != initial.nbytes:  # type: ignore[attr-defined]
                    raise RuntimeError("the file with the reference's weights has been cut short")
                present.append(_exchange(parameter, initial))
            yield
        finally:
            for parameter, values in zip(self._parameters, present, strict=False):
                _exchange(parameter, values)


def _exchange(parameter: Tensor, values: Tensor) -> Tensor:
    """Give it these values, unseen by the master weights, and return those that it had."""
    if not isinstance(parameter, DTensor):
        earlier, parameter.data = parameter.data, values.to(parameter.device)
        return earlier
    # The Pipeline computes with this very memory.
    earlier = local(parameter).clone()
    local(parameter).data.copy_(values)
    return earlier


@contextmanager
def keep_initial_weights(pipe: Pipeline) -> Iterator[InitialWeights]:
    """The file has no name, so it goes with the process however that ends."""
    with tempfile.TemporaryFile() as file:
        try:
            weights = InitialWeights(pipe, file)
        except OSError as error:
            raise UsageError(
                f"the reference's weights cannot be stored in {tempfile.gettempdir()}: {error.strerror}. "
                "Set TMPDIR to a folder with room for them, or use objective.reference=cached."
            ) from None
        yield weights


def fingerprint_weights(pipe: Pipeline) -> str:
    """A hash of the model's parameters, the same in every layout. Every rank calls this.

    Buffers are left out, since each release of transformers has its own, such as the rotary frequencies.
    """
    # New adapters change nothing, whatever their rank and their seed.
    own = {
        name.replace(".base_layer.", "."): hashlib.sha256(_bytes(whole(tensor))).hexdigest()
        for name, tensor in pipe.named_parameters()
        if ".lora_" not in name
    }
    ranks = pipe.gather(own)
    return hashlib.sha256(repr(sorted({item for hashes in ranks for item in hashes.items()})).encode()).hexdigest()


def _bytes(tensor: Tensor) -> Any:
    """A view of the tensor's own memory, if it is contiguous and on the host."""
    return tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().data
