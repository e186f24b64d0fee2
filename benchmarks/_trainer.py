"""The trainer's whole step, as a contestant."""

from pathlib import Path

from stageloom.core import get_backend
from stageloom.trainer._data.batches import TrainingBatches
from stageloom.trainer._objectives.build import build_objective, open_reference
from stageloom.trainer._optimizer.build import build_optimizer
from stageloom.trainer._precision.build import build_policy
from stageloom.trainer._train.job import prepare_job
from stageloom.trainer._train.pipeline.build import build_blocks, build_pipeline
from stageloom.trainer._train.step import TrainStep

QUICKSTART = Path(__file__).parents[1] / "examples/quickstart.yaml"


def quickstart(overrides):
    return prepare_job(QUICKSTART, overrides)


class Trainer:
    def __init__(self, job):
        config = job.config
        self.batches = TrainingBatches(job.data.train, config, get_backend().device)
        model, blocks = build_blocks(job, build_policy(config.precision))
        self.pipe = build_pipeline(job, model, blocks)
        optimizer = build_optimizer(job, model, self.pipe)
        with open_reference(job, self.pipe, print) as reference:
            self._stepper = TrainStep(self.pipe, optimizer, config, build_objective(job), reference)
        self.model, self.optimizer, self.steps = model, optimizer, []

    def __call__(self):
        step = len(self.steps) + 1
        self.steps.append(self._stepper.run(step, self.batches.at(step)))
        if self.steps[-1].skipped_steps:
            raise SystemExit("a step was skipped, so its time would leave out the optimizer")
