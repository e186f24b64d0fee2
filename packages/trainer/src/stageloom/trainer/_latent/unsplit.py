"""What `stageloom check` expects of a run with a `hiddens` section: transformers' own T5, one example at a time."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from stageloom.trainer._data.microbatch import IGNORED
from stageloom.trainer._latent.config import HiddensConfig
from stageloom.trainer._latent.data import PairMicrobatch
from stageloom.trainer._objectives.config import ObjectiveConfig


class LatentUnsplit:
    """A step on it, in plain autograd."""

    def __init__(self, t5: Any, section: HiddensConfig, objective: ObjectiveConfig) -> None:
        self._t5, self._section, self._objective = t5, section, objective

    def backpropagate(self, microbatches: Sequence[PairMicrobatch]) -> float:
        """Add the step's gradients to the model's, and return its total loss."""
        section, objective = self._section, self._objective
        by_token, depths = objective.reduction == "token", objective.mtp_depth
        weights = [section.tokens_loss_weight, *(objective.mtp_weight / depths for _ in range(depths))]
        tokens = [
            [int((each["labels"][:, depth:] != IGNORED).sum()) for each in microbatches] for depth in range(depths + 1)
        ]
        examples = [len(each["labels"]) for each in microbatches]
        total = 0.0
        for at, microbatch in enumerate(microbatches):
            sums, hidden_loss = self._losses(microbatch)
            share = examples[at] / sum(examples) if by_token and section.reduction == "mean" else 1 / len(examples)
            loss = share * hidden_loss
            for weight, own, counts in zip(weights, sums, tokens, strict=True):
                loss = loss + weight * own / max(sum(counts) if by_token else counts[at] * len(counts), 1)
            loss.backward()  # type: ignore[no-untyped-call, unused-ignore]
            total += loss.item()
        return total

    def _losses(self, microbatch: PairMicrobatch) -> tuple[list[Tensor | float], Tensor]:
        """The hiddens module gets the examples together, since a loss may compare them. Their padding is NaN."""
        t5, mask = self._t5, microbatch["source_mask"]
        sources = [row[keep] for row, keep in zip(microbatch["source_ids"], mask, strict=True)]
        encoded = [t5.encoder(input_ids=source[None]).last_hidden_state[0] for source in sources]
        outputs = t5.hiddens(pad_sequence(encoded, batch_first=True, padding_value=torch.nan), mask, microbatch)
        sums: list[Tensor | float] = [0.0] * (self._objective.mtp_depth + 1)
        for latent, keep, row in zip(outputs["enc_output"], outputs["hiddens_mask"], microbatch["labels"], strict=True):
            for depth, loss in enumerate(self._decode(latent[keep > 0], row[row != IGNORED])):
                sums[depth] = sums[depth] + loss
        return sums, outputs[f"{t5.hiddens.loss_prefix}loss"]

    def _decode(self, latent: Tensor, labels: Tensor) -> Iterator[Tensor]:
        """The summed loss of the next tokens, and then of each further depth. The target gets shorter at each."""
        t5 = self._t5
        states: list[Tensor] = []
        with t5.decoder.final_layer_norm.register_forward_pre_hook(lambda _, inputs: states.append(inputs[0])):
            logits = t5(encoder_outputs=(t5.latent_projection(latent)[None],), labels=labels[None]).logits
        yield cross_entropy(logits[0], labels, reduction="sum")
        hidden, scale = states[0], t5.config.d_model**-0.5 if t5.config.scale_decoder_outputs else 1
        for depth in range(1, min(self._objective.mtp_depth + 1, len(labels))):
            own = t5.mtp.depths[depth - 1]
            ahead = own.embedding_norm(t5.shared(labels[None, depth - 1 : -1]))
            hidden = own.projection(torch.cat([ahead, own.hidden_norm(hidden[:, :-1])], -1))
            later = hidden.new_full((1, 1, hidden.shape[1], hidden.shape[1]), -torch.inf).triu(1)
            hidden = own.norm(own.layer.feed_forward(own.layer.attention(hidden, later)[0]))
            yield cross_entropy(t5.lm_head(hidden[0] * scale), labels[depth:], reduction="sum")
