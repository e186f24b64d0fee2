"""Forward-only work: held-out figures, and a sample of what the model writes. Every rank calls these together."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from stageloom.core import get_backend
from stageloom.schedules import Pipeline
from stageloom.trainer._data.split import Split
from stageloom.trainer._latent.sampling import reconstruct
from stageloom.trainer._objectives.accumulator import MetricAccumulator
from stageloom.trainer._objectives.objective import Objective
from stageloom.trainer._objectives.reference import Reference
from stageloom.trainer._train.job import Job
from stageloom.trainer._train.schema import Config


def evaluate(
    pipe: Pipeline, held_out: Split, config: Config, objective: Objective, reference: Reference
) -> dict[str, float]:
    """The loss and the metrics, with each example counted once."""
    statistics = MetricAccumulator(objective, config.objective.reduction)
    with _evaluating(pipe):
        for microbatches in held_out.sweep(config.train.global_batch, config.train.micro_batch, get_backend().device):
            statistics.add(pipe.evaluate(reference.attach(microbatches, "held_out"), objective.loss), microbatches)
    return statistics.figures()


def write_sample(pipe: Pipeline, job: Job) -> str:
    """The prompt and its continuation. Every rank gets the same logits and has the same seed, so all draw alike."""
    config, tokenizer = job.config, job.data.tokenizer
    if config.hiddens.enabled:
        with _evaluating(pipe):
            return reconstruct(pipe, job)
    generator = torch.Generator().manual_seed(config.run.seed)
    tokens = _prompt(job)
    with _evaluating(pipe):
        for _ in range(config.sample.tokens):
            context = tokens[-config.data.length :]
            inputs = {"input_ids": torch.tensor([context], device=get_backend().device), "lengths": ((len(context),),)}
            (logits,) = pipe.evaluate([inputs], return_outputs=True).outputs or []
            # A model may have more rows than its tokenizer has tokens.
            token = _draw(logits.flatten()[: tokenizer.vocabulary], config.sample.temperature, generator)
            if token in (tokenizer.eos_id, *tokenizer.end_ids):
                break
            tokens.append(token)
    return tokenizer.decode(tokens)


def _prompt(job: Job) -> list[int]:
    tokenizer, text = job.data.tokenizer, job.config.sample.prompt
    return tokenizer.encode(text) if job.config.objective.kind == "pretrain" else tokenizer.encode_prompt(text)


def _draw(logits: Tensor, temperature: float, generator: torch.Generator) -> int:
    # The Gumbel-max form of sampling, which at temperature 0 is the likeliest token.
    noise = -torch.empty(len(logits)).exponential_(generator=generator).log()
    return int((logits.to(noise) + temperature * noise).argmax())


@contextmanager
def _evaluating(pipe: Pipeline) -> Iterator[None]:
    was_training = pipe.block(pipe.local_blocks[0]).training
    pipe.eval()
    try:
        yield
    finally:
        pipe.train(was_training)
