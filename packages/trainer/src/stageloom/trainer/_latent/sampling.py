"""The sample at the end of a run with a `hiddens` section."""

from typing import Any

from stageloom.core import get_backend
from stageloom.schedules import Pipeline
from stageloom.trainer._latent.data import UNLABELLED, encode_texts, pair_microbatch
from stageloom.trainer._train.job import Job


def reconstruct(pipe: Pipeline, job: Job) -> str:
    """The prompt, and the likeliest tokens that the decoder gives for its latent. Every rank calls this together."""
    config, tokenizer = job.config, job.data.tokenizer
    limit, end = config.data.length, tokenizer.eos_id
    (prompt,) = encode_texts(tokenizer, [config.sample.prompt], limit)
    source = [*prompt[: limit - 1], end]
    tokens: list[int] = []
    for _ in range(min(config.sample.tokens, limit)):
        inputs: Any = pair_microbatch([(source, [*tokens, end], UNLABELLED)], [0], get_backend().device)
        del inputs["labels"]
        (logits,) = pipe.evaluate([inputs], return_outputs=True).outputs or []
        if (token := int(logits.flatten()[: tokenizer.vocabulary].argmax())) == end:
            break
        tokens.append(token)
    return f"{config.sample.prompt.strip()}\n{tokenizer.decode(tokens)}"
