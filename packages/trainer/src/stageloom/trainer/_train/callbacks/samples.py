"""sample.every."""

from stageloom.core import UsageError
from stageloom.schedules import Pipeline
from stageloom.trainer._data.prepare import TokenData
from stageloom.trainer._files import matching, write_whole
from stageloom.trainer._log import log
from stageloom.trainer._model.model import Model
from stageloom.trainer._run.folder import SAMPLES
from stageloom.trainer._train.callback import Callback, TrainerState
from stageloom.trainer._train.callbacks.evaluation import write_sample
from stageloom.trainer._train.callbacks.logger import writing
from stageloom.trainer._train.job import Job


def check_samples(job: Job) -> None:
    if job.config.sample.every and (not isinstance(job.data, TokenData) or job.objective.head == "score"):
        raise UsageError("this run's model does not predict tokens, so it cannot write. Leave out sample.every.")


class Samples(Callback):
    """Has the model write on every `every`th step. That comes before the step is saved, so none is ever missing."""

    def __init__(self, job: Job, model: Model) -> None:
        self._job, self._model, self._every = job, model, job.config.sample.every

    def write(self, pipe: Pipeline) -> str | None:
        """Every rank calls this. The draws are the same at each step, so a change in the text is the model's."""
        config, data, objective = self._job.config.sample, self._job.data, self._job.objective
        if not (config.tokens and isinstance(data, TokenData)) or objective.head == "score":
            return None
        return write_sample(pipe, self._model, data, config, is_chat=objective.records != "text")

    def on_train_begin(self, state: TrainerState) -> None:
        """Those of steps that have been undone go, as their lines in metrics.jsonl do."""
        with writing(state.folder):
            for path in () if state.rank else matching(state.folder / SAMPLES, "step-*.txt"):
                if (step := path.stem.removeprefix("step-")).isdecimal() and int(step) > state.step:
                    path.unlink()

    def on_log(self, state: TrainerState) -> None:
        if not self._every or state.step % self._every or (text := self.write(state.pipeline)) is None or state.rank:
            return
        with writing(state.folder):
            (state.folder / SAMPLES).mkdir(exist_ok=True)
            write_whole(state.folder / SAMPLES / f"step-{state.step:08d}.txt", text.encode())
        if not state.is_last_step:  # The run's last lines have that one.
            log.info(f"sample       at step {state.step}:\n" + "\n".join(" " * 13 + line for line in text.split("\n")))
