"""What `stageloom check` expects: a step on the unsplit model, one document at a time, with plain autograd.

Nothing here is padded, packed or cut into chunks, and no count comes from the trainer's objectives.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from stageloom.core import AuxiliaryTerm, collect_auxiliary
from stageloom.trainer._data.microbatch import IGNORED, Microbatch
from stageloom.trainer._latent.unsplit import LatentUnsplit
from stageloom.trainer._model.build import Model
from stageloom.trainer._model.custom import call_block
from stageloom.trainer._objectives.config import ObjectiveConfig
from stageloom.trainer._objectives.multi_token import loss_name
from stageloom.trainer._objectives.pair_losses import reward_loss
from stageloom.trainer._objectives.pairs import preference_loss
from stageloom.trainer._train.schema import Config


class Document(NamedTuple):
    inputs: Tensor
    labels: Tensor


def unsplit_step(
    config: Config, model: Model, blocks: Sequence[nn.Module], microbatches: Sequence[Microbatch]
) -> Callable[[], float]:
    """Each call adds the step's gradients to the model's, and gives its loss. DPO's reference is the model as it is."""
    if config.hiddens.enabled:
        return partial(LatentUnsplit(model, config).backpropagate, microbatches)
    unsplit = _Unsplit(model, blocks, config.objective)
    references = [unsplit.reference(each) if config.objective.kind == "dpo" else None for each in microbatches]
    return partial(unsplit.backpropagate, microbatches, references)


class _Unsplit:
    def __init__(self, model: Model, blocks: Sequence[nn.Module], config: ObjectiveConfig) -> None:
        self._model, self._blocks, self._config = model, blocks, config

    @torch.no_grad()
    def reference(self, microbatch: Microbatch) -> Tensor:
        documents = list(_documents(microbatch))
        return _log_probs(self._model.run_unsplit([each.inputs for each in documents])[0], documents)

    def backpropagate(self, microbatches: Sequence[Microbatch], references: Sequence[Tensor | None]) -> float:
        """Add the step's gradients to the model's, and return its loss with every weighted term in it."""
        config = self._config
        counts = torch.tensor([self._counts(list(_documents(each))) for each in microbatches], dtype=torch.float64)
        divisors = counts.sum(0).expand_as(counts) if config.reduction == "token" else counts * len(counts)
        others = [config.sft_weight] if config.compares_pairs else [config.mtp_weight / (config.mtp_depth or 1)]
        weights = torch.tensor([1, *others * (counts.shape[1] - 1)], dtype=torch.float64)
        total = 0.0
        for at, (microbatch, reference) in enumerate(zip(microbatches, references, strict=True)):
            with collect_auxiliary() as reported:
                sums, balancing = self._sums(list(_documents(microbatch)), reference)
            shares = (weights / divisors[at].clamp(min=1)).tolist()
            if any(term.weight for term in reported):
                terms = [
                    _weighted(term, int(counts[at, 0]), shares[0], len(counts)) for term in self._terms(microbatch)
                ]
            else:
                terms = [balancing / len(counts)]
            loss = torch.stack([share * each for share, each in zip(shares, sums, strict=True)]).sum() + sum(terms)
            loss.backward()  # type: ignore[no-untyped-call, unused-ignore]
            total += loss.item()
        return total

    def _counts(self, documents: list[Document]) -> list[int]:
        if self._config.compares_pairs:
            pairs = len(documents) // 2
            return [pairs, _labelled(documents[:pairs], 0)][: 1 if self._config.kind == "orm" else 2]
        return [_labelled(documents, depth) for depth in range(self._config.mtp_depth + 1)]

    def _sums(self, documents: list[Document], reference: Tensor | None) -> tuple[list[Tensor], Tensor | float]:
        """The sum that goes with each of `_counts`, and a mixture of experts' weighted balancing loss."""
        trunks: list[Tensor] = []
        norm: nn.Module = getattr(self._blocks[-1], "norm", self._blocks[-1])
        with norm.register_forward_pre_hook(lambda _, inputs: trunks.append(inputs[0])):
            outputs, balancing = self._model.run_unsplit([each.inputs for each in documents])
        if self._config.kind == "orm":
            return [reward_loss(torch.stack(outputs)).losses.sum()], balancing
        log_probs = _log_probs(outputs, documents)
        if self._config.compares_pairs:
            lengths = torch.tensor([_labelled([each], 0) for each in documents])
            losses = preference_loss(self._config, log_probs, lengths, reference).losses
            return [losses.sum(), -log_probs[: len(losses)].sum()], balancing
        sums = [-log_probs.sum(), *(log_probs.new_zeros(()) for _ in range(self._config.mtp_depth))]
        for trunk, document in zip(trunks, documents, strict=True) if self._config.mtp_depth else ():
            for depth, loss in enumerate(self._ahead(trunk, document), 1):
                sums[depth] = sums[depth] + loss
        return sums, balancing

    def _ahead(self, hidden: Tensor, document: Document) -> Iterator[Tensor]:
        """Each depth's summed loss. The document gets one position shorter at each."""
        head: Any = self._blocks[-1]
        depths = list(self._model.module.get_submodule("mtp.depths").children())
        for depth, module in enumerate(depths[: len(document.inputs) - 1], 1):
            inputs = document.inputs[None, depth:]
            hidden = module(hidden[:, :-1], self._model.embedding(inputs), {"lengths": ((inputs.shape[1],),)})
            logits = head.lm_head(hidden[0])
            logits = head.soft_cap * (logits / head.soft_cap).tanh() if head.soft_cap else logits
            yield cross_entropy(logits, document.labels[depth:], reduction="sum")

    def _terms(self, microbatch: Microbatch) -> list[AuxiliaryTerm]:
        """A loss that a block adds may depend on the whole microbatch, so here it goes through in one piece."""
        with collect_auxiliary() as terms:
            value = self._blocks[0](microbatch)
            for block in self._blocks[1:]:
                value = call_block(block, value, microbatch)
        counted = {loss_name(depth + 1) for depth in range(self._config.mtp_depth)}
        return [term for term in terms if term.weight and term.name not in counted]


def _weighted(term: AuxiliaryTerm, main_count: int, main_share: float, microbatches: int) -> Tensor | float:
    total = (term.weight or 0) * term.total
    if term.count is not None and not term.count:
        return 0.0
    if term.mean == "microbatch":
        return total / (term.count or 1) / microbatches
    return total * main_share * (1 if term.count is None else main_count / term.count)


def _documents(microbatch: Microbatch) -> Iterator[Document]:
    for inputs, labels, lengths in zip(
        microbatch["input_ids"], microbatch["labels"], microbatch["lengths"], strict=True
    ):
        for length, end in zip(lengths, accumulate(lengths), strict=True):
            yield Document(inputs[end - length : end], labels[end - length : end])


def _labelled(documents: list[Document], depth: int) -> int:
    return sum(int((each.labels[depth:] != IGNORED).sum()) for each in documents)


def _log_probs(logits: list[Tensor], documents: list[Document]) -> Tensor:
    pairs = zip(logits, documents, strict=True)
    return -torch.stack([cross_entropy(each, document.labels, reduction="sum") for each, document in pairs])
