"""Everything that a run reads from the user, read and checked before a rank starts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from stageloom.core import UsageError
from stageloom.trainer._config.schema import Config
from stageloom.trainer._data.prepare import Data, load_tokenizer, prepare_data
from stageloom.trainer._launch.torchrun import check_world_size
from stageloom.trainer._model.spec import ModelSpec, describe_model
from stageloom.trainer._parallel.checks import check_layout
from stageloom.trainer._pipeline.plan import Plan, read_plan
from stageloom.trainer._pipeline.saved import load_with_plan


@dataclass(frozen=True)
class Job:
    config: Config
    data: Data
    model: ModelSpec
    #: The model's, and one for each depth of multi-token prediction.
    blocks: int
    plan: Plan
    #: How many train.epochs asks for, if it is set.
    examples: float | None = None


def prepare_job(path: Path, overrides: Sequence[str], *, weights: bool = True) -> Job:
    """Tokenising can take long, so it comes after everything else that can be refused.

    Without `weights`, a pretrained model's are neither downloaded nor read.
    """
    config, saved = load_with_plan(path, overrides)
    check_world_size(config.parallel.ranks)
    tokenizer = load_tokenizer(config)
    described = config if weights else replace(config, model=replace(config.model, from_scratch=True))
    model = describe_model(described, tokenizer.vocabulary)
    blocks = model.blocks + config.objective.mtp_depth
    if config.parallel.pipeline > blocks:
        raise UsageError(
            f"parallel.pipeline={config.parallel.pipeline} is more than the model's {blocks} blocks "
            "(its layers, embedding and head). Lower it, or use a model with more layers."
        )
    check_layout(config, model)
    ranks, microbatches = config.parallel.pipeline, config.parallel.most_microbatches(config.train.microbatches)
    plan = read_plan(config.pipeline, ranks=ranks, blocks=blocks, microbatches=microbatches, saved=saved)
    data = prepare_data(config, tokenizer)
    examples = config.train.epochs and config.train.epochs * len(data.train)
    config.train.count_steps(len(data.train))
    return Job(config, data, model, blocks, plan, examples)
