"""Under LoRA, the rows of the embedding and the head that are trained whole, for tokens that the base never learnt."""

import re
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stageloom.core import current_step
from stageloom.core._internal import one_thread
from stageloom.trainer._data.prepare import TokenData
from stageloom.trainer._model.model import ModelSpec

ROWS = "lora_rows"
#: As a share of a typical row's distance from the mean. SmolLM2's base has 0.03 for its chat tokens, and tuned 0.17.
_ALIKE = 0.1
_SAMPLED = 2048
_IN_A_LAYER = re.compile(r"\.\d+\.")


class TokenRows(NamedTuple):
    """Rows that take the place of some of a matrix's. The places count from this rank's first row."""

    values: Tensor
    places: tuple[int, ...]


def add_token_rows(modules: Sequence[Any], tokens: list[int]) -> None:
    """`modules` are the embedding, the head or both."""
    rows: dict[Tensor, nn.Parameter] = {}
    for module in modules:
        new = nn.Parameter(module.weight.new_empty((len(tokens), module.weight.shape[1])))
        module.register_parameter(ROWS, rows.setdefault(module.weight, new))
        forward = _embed if isinstance(module, nn.Embedding) else _score
        vars(module).update(token_ids=tuple(tokens), forward=partial(forward, module))


def rows_of(module: Any) -> TokenRows | None:
    if not hasattr(module, ROWS):
        return None
    total = module.num_embeddings if isinstance(module, nn.Embedding) else module.out_features
    group = step.tensor if (step := current_step()) and len(module.weight) < total else None
    first = group.rank * -(-total // group.size) if group else 0
    return TokenRows(getattr(module, ROWS), tuple(token - first for token in module.token_ids))


def _embed(module: Any, ids: Tensor) -> Tensor:
    hidden: Tensor = type(module).forward(module, ids)
    if rows := rows_of(module):
        # Gemma's embedding scales what it looks up.
        scale = getattr(module, "embed_scale", 1)
        values = rows.values * (scale.to(hidden.dtype) if isinstance(scale, Tensor) else scale)
        for place, row in zip(rows.places, values.unbind(), strict=True):
            hidden = torch.where((ids == place)[..., None], row.to(hidden.dtype), hidden)
    return hidden


def _score(module: Any, hidden: Tensor) -> Tensor:
    logits: Tensor = type(module).forward(module, hidden)
    if rows := rows_of(module):
        logits, own = logits.clone(), hidden @ rows.values.T
        for at, place in enumerate(rows.places):
            if 0 <= place < logits.shape[-1]:
                logits[..., place] = own[..., at] + (0 if module.bias is None else module.bias[place])
    return logits


def never_learnt(matrix: Tensor, candidates: Collection[int], spare: Collection[int]) -> set[int]:
    """Those whose row is zeros, the mean row that resizing gives, or like that of another spare token."""
    sample = matrix[:: -(-len(matrix) // _SAMPLED)].float()
    mean, others = sample.mean(0), sorted({*candidates, *spare})
    near = _ALIKE * (sample - mean).norm(dim=1).median()
    pool = torch.cat([matrix[others].float(), mean[None], torch.zeros_like(mean)[None]])
    # A row's nearest is itself.
    return {token for token in candidates if ((pool - matrix[token].float()).norm(dim=1) <= near).sum() > 1}


def new_tokens(model: ModelSpec, data: TokenData, shapes: Collection[tuple[int, int]]) -> list[int]:
    """The added tokens in the data that the base's own chat template lacks, or whose rows show no training.

    `shapes` are the embedding's and the head's.
    """
    tokenizer, weights = data.tokenizer, model.checkpoint
    if weights is None or not (used := set(tokenizer.added).intersection(data.used_tokens()) - tokenizer.unread):
        return []
    template, own = tokenizer.chat_template or "", tokenizer.own_templates
    found = {token for token in used if tokenizer.added[token] in template and tokenizer.added[token] not in own}
    found -= {tokenizer.eos_id, tokenizer.bos_id}
    spare = [*tokenizer.added, *range(tokenizer.vocabulary, model.vocabulary)]
    with one_thread():
        for key in (
            key for key, entry in weights.entries.items() if entry.shape in shapes and not _IN_A_LAYER.search(key)
        ):
            found |= never_learnt(weights.read(key), used, [token for token in spare if token < model.vocabulary])
    return sorted(found)
