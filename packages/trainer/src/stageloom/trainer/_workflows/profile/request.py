"""`stageloom profile`: a profile that is estimated from a device's sheet or measured on ranks, and its files."""

import json
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from stageloom.core import UsageError, get_backend
from stageloom.profiler import Layout, Profile, Repeats, estimate_profile, read_profile, write_profile
from stageloom.profiler._internal import OBJECTIVES, read_device
from stageloom.trainer._distributed.torchrun import is_rank
from stageloom.trainer._hub import locate, read_json
from stageloom.trainer._log import log
from stageloom.trainer._model.config import PARTS
from stageloom.trainer._train import parts
from stageloom.trainer._train.auto.tuning import tuning_options
from stageloom.trainer._train.configs.load import load_config
from stageloom.trainer._train.configs.parallel import ParallelConfig
from stageloom.trainer._train.configs.schema import Config
from stageloom.trainer._train.job import Job
from stageloom.trainer._train.trainer import prepare_job
from stageloom.trainer._workflows.profile.runnable import MODEL_CONFIG, refusal

JSON, CSV = "profile.json", "profiled_data.csv"
_USUAL_SIZES = (1, 2, 4, 8)
#: A profile is of the blocks, however the config would schedule them. Any batch then has a microbatch for each replica.
_ANY_LAYOUT = ["pipeline.schedule=auto", "pipeline.plan=null", "train.global_batch=4096", "train.micro_batch=1"]
#: Blocks are measured as expert and context ranks would have them, with no such ranks.
_WHOLE = ["parallel.expert=1", "parallel.context=1"]


@dataclass(frozen=True)
class ProfileRequest:
    """The command's options."""

    folder: Path
    name: str
    size: str
    micro_batches: list[int]
    repeats: Repeats

    def check_folder(self, source: str) -> None:
        """An estimate may replace an estimate, and a measurement resumes one. Nothing else is written over."""
        existing = next(path for path in (self.folder, *self.folder.parents) if os.path.lexists(path))
        if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
            raise UsageError(f"A profile needs a folder that can be written to, not {existing}. Use another --out.")
        found = next((path for name in (JSON, CSV) if (path := self.folder / name).exists()), None)
        if found and (found.name == CSV or read_profile(found).source != source):
            raise UsageError(f"{found} holds a profile that was not {source} here. Use another --out.")

    def save(self, profile: Profile) -> None:
        write_profile(self.folder / JSON, profile)
        try:
            write_profile(self.folder / CSV, profile)
        except UsageError as error:
            stale = " The CSV that is there is from an earlier profile." if (self.folder / CSV).exists() else ""
            log.info(f"Wrote {self.folder / JSON}, and no CSV. {error}{stale}")
        else:
            log.info(f"Wrote {self.folder / JSON}\nWrote {self.folder / CSV}, for Tinker")


def micro_batches(listed: list[int] | None, limit: int | None) -> list[int]:
    """The limit is exclusive, as Tinker's is. With no list, it also extends the sweep past 8."""
    if limit is None:
        return listed or list(_USUAL_SIZES)
    sizes = [size for size in listed or (2**power for power in range(21)) if size < limit]
    if not sizes:
        raise UsageError(f"--prof-mbs-limit {limit} leaves no microbatch size, since only those below it are tried.")
    return sizes


def estimate(
    source: Path,
    overrides: Sequence[str],
    sweep: ProfileRequest,
    lengths: list[int] | None,
    device: str,
    dtype: str | None,
    options: dict[str, Any],
) -> Profile:
    """`source` is a run's config, or a transformers config.json or its folder. `options` are `estimate_profile`'s."""
    name, sheets = (
        "",
        [read_device(each.strip()) for each in ([device] if Path(device).is_file() else device.split(","))],
    )
    if source.is_dir() or source.suffix.lower() == ".json":
        if overrides:
            raise UsageError(f"{overrides[0]} is a setting for a run's YAML file, and {source} is a model's config.")
        if lengths is None:
            raise UsageError("A model's config has no sequence length. Give one with --sequence-lengths 4096.")
        settings = read_json(source / "config.json" if source.is_dir() else source, "the model's config")
        is_whole, notes = False, list[str]()
    else:
        config = load_config(source, [*overrides, "parallel.data=1", "parallel.tensor=1"])
        lengths, dtype = lengths or [config.data.length], dtype or config.precision.dtype
        settings, name = _settings(config, max(lengths)), config.model.name or ""
        is_whole = config.model.compile
        notes = ["The estimate takes the weights in optimizer.frozen to be trained."] * bool(config.optimizer.frozen)
        options = {"stack": "stageloom", **tuning_options(config), **options}
        options |= {axis: [size] for axis in ("expert", "context") if (size := getattr(config.parallel, axis)) > 1}
    if settings.get("vision_config"):
        notes.append("The vision tower is left out, so its plans are for text alone. For images, leave out --device.")
    if dtype in (None, "auto"):
        dtype = "bf16" if all("bf16" in sheet.dtypes for sheet in sheets) else "fp32"
    profile = estimate_profile(
        settings,
        sheets,
        lengths,
        micro_batches=sweep.micro_batches,
        dtype=dtype,
        name=sweep.name or name,
        size=sweep.size,
        **options,
    )
    if profile.is_of_pipeline:  # Other software has limits of its own.
        taken = (each for each in profile.measurements if not refusal(settings, each.setting, profile.about))
        profile = replace(
            profile, measurements=tuple(each for each in taken if not is_whole or each.setting.tensor == 1)
        )
    return replace(profile, notes=(*profile.notes, *notes), about={**profile.about, MODEL_CONFIG: json.dumps(settings)})


def _settings(config: Config, length: int) -> dict[str, Any]:
    model, objective = config.model, config.objective
    for key, used in (
        ("model.function", model.function),
        ("model.lora_adapter", model.lora_adapter),
        ("model.lora_dora", model.lora_dora),
        ("model.lora_modules_to_save", model.lora_modules_to_save),
        *((f"model.{part}", getattr(model, part)) for part in PARTS),
        ("a hiddens section", config.hiddens.enabled),
        ("objective.mtp_depth", objective.mtp_depth),
        (f"objective.kind={objective.kind}", objective.kind not in OBJECTIVES),
    ):
        if used:
            raise UsageError(f"An estimate does not cover {key}. Leave it out, or measure without --device.")
    if model.name:
        return read_json(locate(model.name, ["config.json"], model.revision) / "config.json", "the model's config")
    spec = parts.describe_model(config, parts.build_objective(config), parts.load_tokenizer(config))
    return spec.settings | {"max_position_embeddings": length}


def measure(config: Path, overrides: list[str], sweep: ProfileRequest, lengths: list[int] | None) -> Profile:
    each_length = [[f"data.sequence_length={length}"] for length in sorted(set(lengths))] if lengths else [[]]
    overrides = [*overrides, *_ANY_LAYOUT]
    asked = load_config(config, overrides).parallel
    overrides += _WHOLE
    if not is_rank():
        # Where the layout is left open, two devices are enough to measure the link.
        linked = "pipeline" in asked.auto and asked.tensor == 1 and get_backend().device_count() > 1
        overrides += ["parallel.data=1", "parallel.pipeline=2"] if linked else ["parallel.data=1"]
    jobs = [prepare_job(load_config(config, [*overrides, *length]), weights=False) for length in each_length]
    layouts = _layouts(jobs, asked)
    if (sweep.folder / JSON).exists():
        log.info(f"Resuming {sweep.folder / JSON}: the sizes that it has are not measured again.")

    from stageloom.trainer._launch.ranks import launch

    return launch(partial(_measure_on_rank, sweep, layouts), jobs, ranks=jobs[0].config.parallel.ranks)


def _layouts(jobs: Sequence[Job], asked: ParallelConfig) -> list[Layout]:
    """With every size that divides the config's, as far as the trainer would take them together."""
    own, found = jobs[0].config.parallel, []
    divisors = ([n for n in range(1, size + 1) if not size % n] for size in (own.tensor, asked.expert, asked.context))
    for tensor, expert, context, sequence in product(*divisors, {False, asked.sequence}):
        parallel = replace(own, data=expert, tensor=tensor, expert=expert, context=context, sequence=bool(sequence))
        try:
            for job in jobs:
                job.in_layout(parallel)
            found.append(parallel.layout())
        except UsageError:
            if (tensor, expert, context) == (own.tensor, asked.expert, asked.context):
                raise
    return found


def _measure_on_rank(sweep: ProfileRequest, layouts: Sequence[Layout], jobs: Sequence[Job]) -> Profile:
    """The jobs rise in sequence length."""
    from stageloom.trainer._train.pipeline.blocks import build_blocks
    from stageloom.trainer._train.pipeline.measure import profile_model

    start = time.monotonic()

    def progress(text: str) -> None:
        log.info(f"{time.monotonic() - start:6.1f} s  {text}")

    model, blocks = build_blocks(jobs[-1])
    progress(", ".join([*map(str.strip, model.describe().splitlines()), f"in {jobs[-1].config.precision.dtype}"]))
    return profile_model(
        jobs,
        model,
        blocks,
        sweep.micro_batches,
        sweep.repeats,
        layouts=layouts,
        path=sweep.folder / JSON,
        name=sweep.name,
        size=sweep.size,
        progress=progress,
    )
