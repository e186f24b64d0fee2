"""What `stageloom check` expects: a step on the unsplit model, with plain autograd."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from copy import deepcopy
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from stageloom.core import AuxiliaryTerm, collect_auxiliary
from stageloom.trainer._data.microbatch import IGNORED, Microbatch
from stageloom.trainer._model.custom import run_blocks
from stageloom.trainer._model.model import Model
from stageloom.trainer._objectives.objective import Objective


class Document(NamedTuple):
    """One document of a microbatch, without padding."""

    inputs: Tensor
    labels: Tensor
    #: Gives the processor's inputs for its images.
    images: Callable[[], Mapping[str, Tensor]] = dict


def unsplit_step(
    objective: Objective, model: Model, blocks: Sequence[nn.Module], microbatches: Sequence[Any]
) -> Callable[[], float]:
    """Each call adds the step's gradients to the model's, and gives its loss."""
    return objective.unsplit(model, blocks, microbatches) or partial(_by_microbatch, objective, blocks, microbatches)


def _by_microbatch(objective: Objective, blocks: Sequence[nn.Module], microbatches: Sequence[Any]) -> float:
    def terms_of(objective: Objective, microbatch: Any) -> list[AuxiliaryTerm]:
        with collect_auxiliary() as terms:
            total, count = objective.loss(run_blocks(blocks, microbatch), microbatch)
        return [AuxiliaryTerm("loss", total, count, 1.0, "token"), *(term for term in terms if term.weight)]

    # The divisors come first, from copies, since a loss may change its objective's state or its microbatch.
    with torch.no_grad():
        counted = [
            terms_of(*copies)
            for copies in zip([deepcopy(objective)] * len(microbatches), deepcopy(microbatches), strict=True)
        ]
    totals, microbatch_count, result = _step_counts(counted), len(microbatches), 0.0
    for microbatch in microbatches:
        terms = terms_of(objective, microbatch)
        loss = sum(
            _weighted(term, key, terms[0], totals, microbatch_count, objective.reduction) for key, term in _keyed(terms)
        )
        if isinstance(loss, Tensor) and loss.requires_grad:
            loss.backward()  # type: ignore[no-untyped-call, unused-ignore]
        result += float(torch.as_tensor(loss).detach())
    return result


def by_document(
    blocks: Sequence[nn.Module],
    microbatches: Sequence[Microbatch],
    weights: Mapping[str, float],
    counts: Callable[[list[Document]], list[int]],
    sums: Callable[[list[Document], int], tuple[list[Tensor], Tensor | float]],
    reduction: str = "token",
) -> float:
    """A step in which nothing is padded, packed or cut into chunks, and no count comes from the objective's `count`.

    `counts` and `sums` give a figure for each loss in `weights`, from a microbatch's documents and its index. `sums`
    also gives a mixture of experts' weighted balancing loss.
    """

    def own_terms(microbatch: Microbatch, totals: Sequence[Any]) -> list[AuxiliaryTerm]:
        figures = zip(weights.items(), totals, counts(documents_of(microbatch)), strict=True)
        return [AuxiliaryTerm(name, total, count, weight, "token") for (name, weight), total, count in figures]

    def added_terms(microbatch: Microbatch) -> list[AuxiliaryTerm]:
        """A loss that a block adds may depend on the whole microbatch, so here it goes through in one piece."""
        with collect_auxiliary() as terms:
            run_blocks(blocks, microbatch)
        return [term for term in terms if term.weight and term.name not in weights]

    counted, result = [own_terms(each, [0] * len(weights)) for each in microbatches], 0.0
    totals: dict[object, float] | None = None
    for at, microbatch in enumerate(microbatches):
        with collect_auxiliary() as reported:
            own, balancing = sums(documents_of(microbatch), at)
        terms, adds = own_terms(microbatch, own), any(term.weight for term in reported)
        if totals is None:
            with torch.no_grad():
                added = [added_terms(each) if adds else [] for each in microbatches]
            totals = _step_counts([[*first, *second] for first, second in zip(counted, added, strict=True)])
        terms += added_terms(microbatch) if adds else []
        loss: Any = sum(
            _weighted(term, key, terms[0], totals, len(microbatches), reduction) for key, term in _keyed(terms)
        )
        loss = loss if adds else loss + balancing / len(microbatches)
        if loss.requires_grad:  # Text alone reaches nothing that trains, if only a projector does.
            loss.backward()
        result += loss.item()
    return result


def _keyed(terms: Sequence[AuxiliaryTerm]) -> Iterator[tuple[object, AuxiliaryTerm]]:
    """Losses that several blocks report under one name are each averaged."""
    seen: Counter[str] = Counter()
    for term in terms:
        seen[term.name] += 1
        yield (term.name, seen[term.name]), term


def _step_counts(microbatches: Sequence[Sequence[AuxiliaryTerm]]) -> dict[object, float]:
    totals: dict[object, float] = defaultdict(float)
    for key, term in (keyed for terms in microbatches for keyed in _keyed(terms)):
        totals[key] += 0 if term.count is None else float(term.count)
    return totals


def _weighted(
    term: AuxiliaryTerm,
    key: object,
    main: AuxiliaryTerm,
    totals: Mapping[object, float],
    microbatches: int,
    reduction: str,
) -> Tensor | float:
    """The table of losses in docs/pipeline.md."""
    if term.mean == "microbatch":
        divisor = (1 if term.count is None else float(term.count)) * microbatches
    elif reduction == "microbatch":
        divisor = float((main.count if term.count is None else term.count) or 0) * microbatches
    else:
        divisor = totals[("loss", 1) if term.count is None else key]
    return term.total * ((term.weight or 0) / divisor if divisor else 0)


def documents_of(microbatch: Microbatch) -> list[Document]:
    rows = zip(microbatch["input_ids"], microbatch["labels"], microbatch["lengths"], strict=True)
    documents = [
        Document(inputs[end - length : end], labels[end - length : end])
        for inputs, labels, lengths in rows
        for length, end in zip(lengths, accumulate(lengths), strict=True)
    ]
    if images := microbatch.get("images"):
        return [each._replace(images=partial(images.alone, at, each.inputs)) for at, each in enumerate(documents)]
    return documents


def labelled(documents: list[Document], depth: int = 0) -> int:
    return sum(int((each.labels[depth:] != IGNORED).sum()) for each in documents)


def log_probs_of(model: Model, documents: list[Document]) -> tuple[Tensor, Tensor | float]:
    """Each document's, and the balancing loss."""
    outputs, balancing = _run(model, documents)
    return _log_probs(outputs, documents), balancing


def _run(model: Model, documents: list[Document]) -> tuple[list[Tensor], Tensor | float]:
    inputs, images = [each.inputs for each in documents], [each.images() for each in documents]
    return model.run_documents(inputs, images) if any(images) else model.run_documents(inputs)


def _log_probs(outputs: list[Tensor], documents: list[Document]) -> Tensor:
    pairs = zip(outputs, documents, strict=True)
    return -torch.stack([cross_entropy(logits, each.labels, reduction="sum") for logits, each in pairs])


def losses_ahead(
    model: Model, documents: list[Document], depths: int, *, with_z: bool = False
) -> tuple[list[Tensor], Tensor | float]:
    """The summed loss of the next tokens, of each further depth, and `with_z` the z-loss.

    A document gets one position shorter at each depth.
    """
    trunks: list[Tensor] = []
    head: Any = model.blocks[-1]
    norm = model.parts().final_norm if depths else None
    with norm.register_forward_pre_hook(lambda _, inputs: trunks.append(inputs[0])) if norm else nullcontext():
        outputs, balancing = _run(model, documents)
    log_probs = _log_probs(outputs, documents)
    sums = [-log_probs.sum(), *(log_probs.new_zeros(()) for _ in range(depths))]
    for hidden, document in zip(trunks, documents, strict=True) if depths else ():
        modules = list(model.module.get_submodule("mtp.depths").children())
        for depth, module in enumerate(modules[: len(document.inputs) - 1], 1):
            inputs = document.inputs[None, depth:]
            hidden = module(hidden[:, :-1], model.parts().embedding(inputs), {"input_ids": inputs})
            logits = head.lm_head(hidden[0]) * head.scale
            logits = head.soft_cap * (logits / head.soft_cap).tanh() if head.soft_cap else logits
            sums[depth] = sums[depth] + cross_entropy(logits, document.labels[depth:], reduction="sum")
    if with_z:
        counted = torch.cat([each.labels for each in documents]) != IGNORED
        sums.append(torch.cat(outputs)[counted].logsumexp(-1).square().sum())
    return sums, balancing
