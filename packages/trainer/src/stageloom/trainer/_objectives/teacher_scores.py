"""A teacher's likeliest tokens for documents, from a forward-only pipeline of its own over all the run's ranks."""

import hashlib
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

from stageloom.core import StageloomError, UsageError, get_backend
from stageloom.models._rows.packing import study
from stageloom.precision import Policy
from stageloom.schedules import Pipeline
from stageloom.schedules._internal import format_bytes
from stageloom.trainer._data.microbatch import IGNORED
from stageloom.trainer._distributed.collectives import gather
from stageloom.trainer._model.model import ModelSpec
from stageloom.trainer._model.teacher import build_teacher
from stageloom.trainer._objectives.distill_head import labelled_logits
from stageloom.trainer._objectives.divergences import Divergence, top_k
from stageloom.trainer._precision.build import cast_model

#: For each label: its tokens, and their log-probabilities with the rest's.
Scores = tuple[NDArray[np.int32], NDArray[np.floating[Any]]]
#: Short documents share a microbatch up to so many tokens.
_TOKENS = 2048


class Text(NamedTuple):
    """A document, as far as a teacher's scores depend on it."""

    inputs: NDArray[np.int64]
    #: Whether each position has a label.
    counted: NDArray[np.bool_]

    @property
    def key(self) -> bytes:
        return hashlib.blake2b(self.inputs.astype("<i8").tobytes() + self.counted.tobytes(), digest_size=16).digest()


def texts_of(microbatch: Any) -> Iterator[Text]:
    """Those that have a label, in the labels' order."""
    rows = zip(microbatch["input_ids"].cpu().numpy(), microbatch["host_labels"], microbatch["lengths"], strict=True)
    for inputs, labels, lengths in rows:
        for start, stop in pairwise(accumulate(lengths, initial=0)):
            if (counted := labels[start:stop] != IGNORED).any():
                yield Text(inputs[start:stop], counted)


class TeacherScores:
    """Every rank makes the same calls. The teacher is loaded when it is first needed, and freed by `close`."""

    def __init__(self, spec: ModelSpec, policy: Policy, divergence: Divergence, k: int, **options: Any) -> None:
        """`options` are for its Pipeline."""
        self._options = options
        self.spec, self.policy, self.divergence, self.k = spec, policy, divergence, min(k, divergence.shared)
        ranks = dist.get_world_size()
        #: As many as can be, so that each holds the least of the teacher.
        self.stages = max(size for size in range(1, spec.blocks + 1) if not ranks % size)
        self.replicas = ranks // self.stages
        self.replica = dist.get_rank() % self.replicas
        self.is_leader = dist.get_rank() < self.replicas

    def __call__(self, texts: Sequence[Text]) -> dict[bytes, Scores]:
        """Every rank gives the same ones, and gets those of its own replica."""
        groups = list(self._groups(sorted(texts, key=lambda each: -len(each.inputs))))[self.replica :: self.replicas]
        found: dict[bytes, Scores] = {}
        outputs = self._pipe.evaluate(map(_microbatch, groups), return_outputs=True).outputs or []
        for group, (tokens, log_probs) in zip(groups, outputs, strict=True):
            ends = np.cumsum([each.counted.sum() for each in group])[:-1]
            parts = (np.split(each.cpu().numpy(), ends) for each in (tokens, log_probs))
            found |= {text.key: own for text, own in zip(group, zip(*parts, strict=True), strict=True)}
        if not all(gather(all(np.isfinite(log_probs).all() for _, log_probs in found.values()))):
            raise StageloomError(
                "the teacher gave a logit that is not finite. In fp16, use objective.teacher_dtype=bf16."
            )
        return found

    def close(self) -> None:
        if pipe := vars(self).pop("_pipe", None):
            pipe.close()
            for parameter in pipe.parameters():  # A model's modules are in cycles.
                parameter.data = parameter.new_empty(0)
            get_backend().release_memory()

    def _groups(self, longest_first: list[Text]) -> Iterator[list[Text]]:
        at = 0
        while at < len(longest_first):
            width = len(longest_first[at].inputs)
            rows = max(1, _TOKENS // width) if width <= self._widest_padded else 1
            yield longest_first[at : at + rows]
            at += rows

    @cached_property
    def _widest_padded(self) -> int:
        """Up to this width, a row's logits depend on neither its padding nor the other rows."""
        packing = study(self.spec.transformers_config()).packing
        return (packing.scaled_beyond or _TOKENS) if packing.pads else 0

    @cached_property
    def _pipe(self) -> Pipeline:
        model, backend = build_teacher(self.spec), get_backend()
        cast_model(model.module, model.blocks, self.policy)
        blocks = [*model.blocks[:-1], _TopKHead(model.blocks[-1], self.divergence, self.k)]
        sizes = [sum(each.nbytes for each in block.parameters()) for block in blocks]
        split = _balanced(sizes, self.stages)
        shares = [sum(sizes[start:stop]) for start, stop in pairwise(accumulate(split, initial=0))]
        with backend.track_memory() as meter:
            rooms = gather(backend.memory_capacity() - meter.live)
        for rank, room in enumerate(rooms):
            if (share := shares[rank // self.replicas]) > room:
                raise UsageError(
                    f"rank {rank} has {format_bytes(room)} free, and its share of the teacher takes "
                    f"{format_bytes(share)}. Use more ranks, or 16 bits in objective.teacher_dtype."
                )
        mesh = None
        if self.replicas > 1:
            shape = self.stages, self.replicas
            mesh = init_device_mesh(backend.device.type, shape, mesh_dim_names=("pipeline", "data"))
        options: dict[str, Any] = {"model": model.module, "initialize": model.initialize, "seed": 0, **self._options}
        return Pipeline(blocks, "gpipe", mesh=mesh, split=split, **options).eval()


class _TopKHead(nn.Module):
    """Gives each label's `Scores`."""

    def __init__(self, head: Any, divergence: Divergence, k: int) -> None:
        super().__init__()
        self.head, self._divergence, self._k = head, divergence, k

    def forward(self, state: Any, batch: Any) -> tuple[torch.Tensor, torch.Tensor]:
        logits, divergence = labelled_logits(self.head, state, batch), self._divergence
        tokens, log_probs = top_k(logits, self._k, divergence.temperature, divergence.shared)
        return tokens.int(), log_probs


def _microbatch(texts: list[Text]) -> dict[str, Any]:
    inputs = np.zeros((len(texts), len(texts[0].inputs)), np.int64)
    labels = np.full_like(inputs, IGNORED)
    for row, text in enumerate(texts):
        inputs[row, : len(text.inputs)] = text.inputs
        labels[row, np.flatnonzero(text.counted)] = 0
    device, lengths = get_backend().device, tuple((len(text.inputs),) for text in texts)
    tensors = {"input_ids": torch.from_numpy(inputs).to(device), "labels": torch.from_numpy(labels).to(device)}
    return {**tensors, "host_labels": labels, "lengths": lengths}


def _balanced(sizes: list[int], stages: int) -> list[int]:
    """How many blocks each stage has. Each cut is the nearest to an equal share that leaves every stage a block."""
    ends, cuts = np.cumsum(sizes), [0]
    for stage in range(1, stages):
        nearest = 1 + int(np.abs(ends - ends[-1] * stage / stages).argmin())
        cuts.append(min(max(nearest, cuts[-1] + 1), len(sizes) - stages + stage))
    return [stop - start for start, stop in pairwise([*cuts, len(sizes)])]
