"""A run's optimizer."""

from stageloom.core import get_backend
from stageloom.precision import MasterWeights
from stageloom.schedules import Pipeline
from stageloom.trainer._model.build import Model
from stageloom.trainer._mup.scaling import scale_groups
from stageloom.trainer._optimizer.adamw import build_adamw, decay_groups
from stageloom.trainer._train.job import Job


def build_optimizer(job: Job, model: Model, pipe: Pipeline) -> MasterWeights:
    config = job.config.optimizer
    groups = scale_groups(job, model, pipe, decay_groups(pipe.parameters(), config))
    return MasterWeights(build_adamw(groups, config, get_backend()))
