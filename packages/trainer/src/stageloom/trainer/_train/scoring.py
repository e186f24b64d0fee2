"""A job as `stageloom eval` takes it, with no need for training data or for a schedule that fits the layout."""

from collections.abc import Callable
from dataclasses import replace

from stageloom.core import UsageError
from stageloom.trainer._data.holding_out import HeldOutSplitter
from stageloom.trainer._data.prepare import TokenData
from stageloom.trainer._train.configs.loop import EvaluationConfig
from stageloom.trainer._train.configs.schema import Config
from stageloom.trainer._train.job import Job


def scoring_job(config: Config, prepare: Callable[[Config], Job]) -> Job:
    pipeline = replace(config.pipeline, schedule="auto", plan=None, recompute=None, memory_limit=None)
    config, data = replace(config, pipeline=pipeline), config.data
    if data.held_out_path and not (data.path or data.function or data.sources):
        data = replace(
            data, path=data.held_out_path, split=data.held_out_split, held_out_path=None, held_out_split=None
        )
        return _all_held_out(prepare(replace(config, data=data, evaluation=EvaluationConfig(tokens=0))))
    if (job := prepare(config)).data.held_out is None:
        raise UsageError("there is nothing to score: name data.held_out_path, and keep evaluation.tokens above 0")
    return job


def _all_held_out(job: Job) -> Job:
    """Records are as for training, which would leave out the last short row of a text."""
    data, config = job.data, job.config
    assert isinstance(data, TokenData)
    splitter = HeldOutSplitter(config.data, job.objective.task(config.objective.kind), data.cache, "token")
    whole = data.train
    if whole.store.marks is None:
        whole = splitter.whole(whole.store)
    lines = f"{config.data.path}: {whole.size}, all held out", *data.lines[1:]
    return replace(job, data=replace(data, held_out=whole, lines=lines))
