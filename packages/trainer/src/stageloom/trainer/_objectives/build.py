"""From the `objective` section to its loss, its extra blocks and its reference model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, cast

from stageloom.schedules import Pipeline
from stageloom.trainer._latent.objective import Reconstruction
from stageloom.trainer._objectives.initial_weights import keep_initial_weights
from stageloom.trainer._objectives.objective import Objective
from stageloom.trainer._objectives.pairs import Preference, Reward
from stageloom.trainer._objectives.reference import LiveReference, Reference
from stageloom.trainer._objectives.reference_cache import CachedReference
from stageloom.trainer._objectives.tokens import NextToken
from stageloom.trainer._train.job import Job

if TYPE_CHECKING:
    from stageloom.trainer._latent.spec import LatentSpec


def build_objective(job: Job) -> Objective:
    config = job.config.objective
    if job.config.hiddens.enabled:
        figures = cast("LatentSpec", job.model).figures
        return Reconstruction(job.config.hiddens.tokens_loss_weight, figures, config.mtp_depth)
    if config.kind == "orm":
        return Reward()
    return Preference(config) if config.compares_pairs else NextToken(config.mtp_depth)


@contextmanager
def open_reference(job: Job, pipe: Pipeline, say: Callable[[str], None]) -> Iterator[Reference]:
    """Every rank enters this while the pipeline still holds the initial weights."""
    config = job.config.objective
    if config.kind != "dpo":
        yield Reference()
    elif config.reference == "cached":
        yield CachedReference(job, pipe, say)
    else:
        with keep_initial_weights(pipe) as weights:
            yield LiveReference(pipe, weights)
