"""A run's config, from a file and `key=value` settings, and back to text."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

import yaml

from stageloom.core import UsageError
from stageloom.profiler import read_plan
from stageloom.trainer._config.checks import exists, spelling, user_path
from stageloom.trainer._config.load import instantiate, read_settings, referring_to, values_of
from stageloom.trainer._config.settings import COMMAND_LINE, Setting
from stageloom.trainer._config.trees import escaped, texts_in
from stageloom.trainer._train.configs.loop import USUAL_MICRO_BATCH
from stageloom.trainer._train.configs.parallel import OPTIONS, SIZES
from stageloom.trainer._train.configs.schema import Config


def load_config(path: str | os.PathLike[str] | None = None, overrides: Sequence[str] = ()) -> Config:
    """A YAML file, with `key=value` settings in place of its own. docs/config.md has the keys.

    The settings of `pipeline.plan` replace the file's. `overrides` may replace those that leave its schedule as it is.
    """
    if (
        isinstance(overrides, str)
        or not all(isinstance(each, str) for each in overrides)
        or isinstance(overrides, dict)
    ):
        raise UsageError('overrides must be a list of settings, such as ["train.steps=20"]')
    path = Path(os.devnull if path is None else path)
    config = read_config(path, overrides)
    if not (name := config.pipeline.plan):
        return config
    if exists(user_path(name)) and user_path(name).is_dir():
        raise UsageError(f"the plan {name} is a folder. Name the file that `stageloom plan` wrote.")
    plan = read_plan(user_path(name))
    fixed = {
        "parallel.pipeline": plan.layout.pipeline,
        "parallel.data": plan.layout.data,
        "parallel.tensor": plan.layout.tensor,
        "parallel.expert": plan.layout.expert,
        "parallel.context": plan.layout.context,
        "train.global_batch": plan.global_batch,
        "train.micro_batch": plan.layout.micro_batch,
        "pipeline.schedule": "auto",
        "pipeline.recompute": None,
    }
    sizes = plan.memory_limit if isinstance(plan.memory_limit, tuple) else [plan.memory_limit or 0]
    usual = {
        "parallel.shard": plan.layout.shard,
        "parallel.sequence": str(bool(plan.layout.sequence_parallel) and plan.layout.tensor > 1).lower(),
        "data.sequence_length": plan.sequence_length,
        "precision.dtype": plan.profile.about.get("dtype"),
        "pipeline.memory_limit": plan.memory_limit and ",".join(f"{round(size)}B" for size in sizes),
    }
    settings = [f"{key}={'null' if value is None else value}" for key, value in fixed.items()]
    # Only letters, digits and commas, since a setting may refer to the environment and a plan must not.
    settings += [f"{key}={value}" for key, value in usual.items() if value and str(value).replace(",", "").isalnum()]
    config = read_config(path, [*settings, *overrides])
    for key, value in fixed.items():
        section, _, field = key.partition(".")
        if getattr(getattr(config, section), field) != value or field in config.parallel.auto:
            raise UsageError(f"the plan in {name} decides {key}. Leave that setting out, or make another plan.")
    return config


def read_config(path: Path, overrides: Sequence[str] = ()) -> Config:
    """Without what `pipeline.plan` would change."""
    settings = read_settings(Config, path, overrides)
    _keep_one_length(settings)
    left_open = _take_open_layout(settings)
    _settle_named_dtype(settings)
    _settle_micro_batch(settings)
    _settle_weight_decay(settings)
    config = instantiate(Config, settings)
    config.parallel.auto = left_open
    if config.train.epochs is not None:
        _refuse_references_to_steps(list(settings.values()))
    config.check()
    return config


def config_text(config: Config) -> str:
    """YAML that loads as `config`, with every key written out."""
    values = escaped(values_of(config))
    values["parallel"] |= dict.fromkeys(config.parallel.auto, "auto")
    # PyYAML would write this line end as it is, and read it back as a space.
    return yaml.safe_dump(values, sort_keys=False, allow_unicode="\x85" not in "".join(texts_in(values)))


def _keep_one_length(settings: dict[str, Setting]) -> None:
    """train.steps and train.epochs say the same thing, so one on the command line replaces the other."""
    both = [each for key, each in settings.items() if key in ("train.steps", "train.epochs") and each.value]
    if len(both) == 2:
        if both[1].source != COMMAND_LINE:
            raise UsageError(f"{both[1].source}: train.steps and train.epochs both set the run's length; remove one")
        del settings[both[0].key]


def _take_open_layout(settings: dict[str, Setting]) -> tuple[str, ...]:
    """The `parallel` keys that are `auto`, as all are by default until one size is a number or is referred to."""
    keys = {name: settings.get(f"parallel.{name}") for name in (*SIZES, *OPTIONS)}
    said = [name for name, setting in keys.items() if setting and spelling(setting.value or "") == "auto"]
    numbers = [name for name in SIZES if keys[name] and name not in said]
    for name in said:
        del settings[f"parallel.{name}"]
    if "pipeline" in numbers:
        settings.pop("parallel.cpu_pipeline", None)
    for name in keys:
        if referring := referring_to(f"parallel.{name}", settings):
            if name in said or (name == "pipeline" and "parallel.cpu_pipeline" in settings):
                raise _not_known(referring, f"parallel.{name}")
            numbers.append(name)
    # Replicas that the planner adds may need sharding to fit.
    unsaid = ["shard"] * ("data" in said and "shard" not in numbers) if numbers else keys
    return tuple(name for name in keys if name in said or (name in unsaid and not keys[name]))


def _settle_named_dtype(settings: dict[str, Setting]) -> None:
    """A dtype that is referred to cannot be left to the machine. Unless it is given, it is then fp32."""
    if referring := referring_to(key := "precision.dtype", settings):
        dtype = settings.setdefault(key, Setting(key, "fp32", referring.source))
        if spelling(dtype.value or "") == "auto":
            raise _not_known(referring, key)


def _settle_micro_batch(settings: dict[str, Setting]) -> None:
    referring = referring_to(key := "train.micro_batch", settings)
    if key in settings and spelling(settings[key].value or "") == "auto":
        if referring:
            raise _not_known(referring, key)
        del settings[key]
    elif referring:
        settings.setdefault(key, Setting(key, str(USUAL_MICRO_BATCH), referring.source))


def _settle_weight_decay(settings: dict[str, Setting]) -> None:
    """SGD adds its decay to the gradient, where AdamW's usual one would outweigh the loss."""
    if (name := settings.get("optimizer.name")) and spelling(name.value or "") == "sgd":
        settings.setdefault(key := "optimizer.weight_decay", Setting(key, "0", name.source))


def _not_known(referring: Setting, key: str) -> UsageError:
    return UsageError(
        f"{referring.source}: {referring.key} refers to {key}, which as auto is not known until the run is planned. "
        "Give one of them a value."
    )


def _refuse_references_to_steps(settings: list[Setting]) -> None:
    for setting in settings:
        if re.search(r"(?<!\\)\$\{(\.*train)?\.steps\}", "\n".join(texts_in([setting.value, setting.tree]))):
            raise UsageError(
                f"{setting.source}: {setting.key} refers to train.steps, which under train.epochs is not known until "
                "the data is read. Give it a number, or set train.steps."
            )
