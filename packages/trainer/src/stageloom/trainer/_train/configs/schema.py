"""The whole config, and the checks that span its sections."""

import shlex
from dataclasses import dataclass, field

from stageloom.core import UsageError
from stageloom.trainer._checkpoint.config import CheckpointConfig
from stageloom.trainer._config.checks import exists, user_path
from stageloom.trainer._data.config import DataConfig
from stageloom.trainer._latent.config import HiddensConfig
from stageloom.trainer._model.config import ModelConfig
from stageloom.trainer._mup.config import MupConfig
from stageloom.trainer._objectives.build import check_kind
from stageloom.trainer._objectives.config import ObjectiveConfig
from stageloom.trainer._optimizer.config import OptimizerConfig
from stageloom.trainer._precision.config import PrecisionConfig
from stageloom.trainer._run.config import RunConfig
from stageloom.trainer._run.folder import CHECKPOINTS, CONFIG, WEIGHTS
from stageloom.trainer._tracking.config import TrackingConfig
from stageloom.trainer._train.configs.loop import EvaluationConfig, SampleConfig, TrainConfig
from stageloom.trainer._train.configs.parallel import ParallelConfig, PipelineConfig
from stageloom.trainer._train.configs.recovery import RecoveryConfig

FORMAT_VERSION = 1
_NOT_FOR_A_LATENT = ("quantize", "new_tokens", "lora_adapter", "lora_modules_to_save", "lora_dora", "compile")


@dataclass
class Config:
    """A run's settings, by section. docs/config.md has the keys."""

    #: The version of the format of the config and of the run's folder. It is always 1, so that a config that gives none
    #: keeps its meaning.
    version: int = 1
    run: RunConfig = field(default_factory=RunConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    objective: ObjectiveConfig = field(default_factory=ObjectiveConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    pipeline: PipelineConfig = field(default_factory=PipelineConfig)
    precision: PrecisionConfig = field(default_factory=PrecisionConfig)
    mup: MupConfig = field(default_factory=MupConfig)
    hiddens: HiddensConfig = field(default_factory=HiddensConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    recovery: RecoveryConfig = field(default_factory=RecoveryConfig)
    evaluation: EvaluationConfig = field(default_factory=EvaluationConfig)
    sample: SampleConfig = field(default_factory=SampleConfig)
    tracking: TrackingConfig = field(default_factory=TrackingConfig)

    def check(self) -> None:
        """Refuse bad values, and put the names of choices in their usual spelling."""
        if self.version != FORMAT_VERSION:
            raise UsageError(f"the config has version {self.version}, and this stageloom reads {FORMAT_VERSION}")
        for name, section in vars(self).items():
            if name != "version":
                section.check()
        self.pipeline.check_ranks(self.parallel)
        check_kind(self.objective)
        _refuse_a_run(self.model.name)
        self.hiddens.check_run(self.model, self.data, self.objective)
        for key in _NOT_FOR_A_LATENT if self.hiddens.enabled else ():
            if getattr(self.model, key):
                raise UsageError(f"model.{key} is for a decoder, and a hiddens section trains a T5. Leave it out.")
        self.mup.check_model(self.model)
        if self.mup.base_width and not self.optimizer.is_built_in:
            raise UsageError(
                "muP has rules for adamw, adamw-8bit, sgd and muon, so leave out the mup section or "
                f"optimizer.name={self.optimizer.name}"
            )
        if self.optimizer.name == "sgd" and (self.mup.scale_eps or (self.mup.base_layers and self.hiddens.enabled)):
            key = "mup.scale_eps" if self.mup.scale_eps else "mup.base_layers in a model with a latent"
            raise UsageError(f"optimizer.name=sgd has no rule for {key}. Leave that out, or use adamw.")
        if self.objective.mtp_depth >= self.data.length:
            raise UsageError(
                f"objective.mtp_depth={self.objective.mtp_depth} looks past the end of every sequence. "
                f"Keep it below data.sequence_length={self.data.length}."
            )


def _refuse_a_run(name: str | None) -> None:
    """The usual first try at going on from an earlier run's result."""
    if not name or not exists(folder := user_path(name)) or exists(folder / "config.json"):
        return
    run = next((part.parent for part in (folder, folder.parent) if part.name in (WEIGHTS, CHECKPOINTS)), folder)
    if exists(run / CONFIG):
        raise UsageError(
            f"model.name={name} is part of a run, not a model. Make one with "
            f"`stageloom export {shlex.quote(str(run))} my-model`, and set model.name=my-model."
        )
