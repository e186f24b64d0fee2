"""evaluation.best and evaluation.patience."""

from collections.abc import Callable, Iterable

from stageloom.core import UsageError
from stageloom.trainer._checkpoint.best import Best
from stageloom.trainer._log import log
from stageloom.trainer._train.callback import Callback, TrainerState
from stageloom.trainer._train.job import Job
from stageloom.trainer._train.metrics import HELD_OUT
from stageloom.trainer._train.progress import Progress

#: A resume may change these, and the same weights then have other figures.
_IN_THE_FIGURES = (
    *(f"objective.{key}" for key in ("args", "reduction", "beta", "gamma", "loss_type", "label_smoothing")),
    *(f"objective.{key}" for key in ("temperature", "divergence", "teacher_top_k")),
    "hiddens.",
)


def check_best(job: Job) -> None:
    if job.config.evaluation.figure and job.data.held_out is None:
        raise UsageError(
            "evaluation.best and evaluation.patience need held-out examples, and this run has none. "
            "Name some in data.held_out_path, or leave those keys out."
        )


def best_so_far(job: Job, before: Progress | None, changed_keys: Iterable[str] = ()) -> Best | None:
    """A run that no longer asks for a best step keeps the one that it had."""
    config, saved = job.config.evaluation, before.best if before else None
    if saved and any(key.startswith(_IN_THE_FIGURES) for key in changed_keys):
        saved = saved._replace(data="")  # No later figure compares with it.
    if not config.figure or job.data.held_out is None:
        return saved
    fresh = Best(HELD_OUT + config.figure, config.seeks_highest(), job.data.held_out.fingerprint)
    if not saved:
        return fresh
    return saved if saved[:3] == fresh[:3] else fresh._replace(earlier=saved.steps_to_keep)


def is_out_of_patience(job: Job, best: Best | None) -> bool:
    return best is not None and 0 < job.config.evaluation.patience <= best.waited


class BestStep(Callback):
    """Keeps `state.best`, and stops the run early. By `on_log` all ranks have the same figures, and so decide alike."""

    def __init__(self, job: Job, best: Best, figures: Callable[[], Iterable[str]]) -> None:
        """`figures` evaluates, which finds a wrong name before the first step. A callback may add any name."""
        self._job = job
        if not (best.until or job.callbacks or job.config.evaluation.figure == "loss"):
            _require(best.figure, [HELD_OUT + name for name in figures()])

    def on_train_begin(self, state: TrainerState) -> None:
        if (best := state.best) and best.earlier and not best.until:
            log.info(
                "best         is sought anew, since the figure, its data or the objective has changed. "
                f"The checkpoint of step {best.earlier[-1]}, the best until now, stays."
            )

    def on_log(self, state: TrainerState) -> None:
        best, metrics = state.best, state.metrics
        if best is None or f"{HELD_OUT}loss" not in metrics:
            return
        if not (best.until or state.stopping):  # A step that a callback has stopped is evaluated after its turn.
            _require(best.figure, [name for name in metrics if name.startswith(HELD_OUT)])
        if best.figure in metrics:
            value = None if isinstance(metrics[best.figure], str) else metrics[best.figure]
            state.best = best.after(state.step, value, self._job.config.evaluation.min_delta)
            state.stopping |= is_out_of_patience(self._job, state.best)

    def on_train_end(self, state: TrainerState) -> None:
        assert state.best
        if is_out_of_patience(self._job, state.best):
            why = state.best.describe_wait(self._job.config.evaluation.min_delta)
            log.info(f"stopped      at step {state.step}, since {why}")
        advice = ". `stageloom export` takes it with --step best" * bool(state.best.step)
        log.info(f"best         {state.best.describe()}{advice}")


def _require(figure: str, found: list[str]) -> None:
    if figure not in found:
        names = ", ".join(name.removeprefix(HELD_OUT) for name in found)
        raise UsageError(f"evaluation.best={figure.removeprefix(HELD_OUT)} is no figure of this run. It has {names}.")
