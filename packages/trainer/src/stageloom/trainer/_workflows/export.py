"""`stageloom export`: chooses a run's weights, and hands them to the writer for their kind of model."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from stageloom.core import UsageError
from stageloom.trainer._checkpoint.manager import CheckpointManager
from stageloom.trainer._config.trees import escaped
from stageloom.trainer._export.choosing import open_saved
from stageloom.trainer._export.save import describe
from stageloom.trainer._export.settings import copy_tokenizer
from stageloom.trainer._export.writers import ExportOptions, write_own, write_transformer
from stageloom.trainer._run.folder import CONFIG
from stageloom.trainer._train import parts
from stageloom.trainer._train.configs.load import load_config
from stageloom.trainer._train.job import read_job


def export(run: Path, out: Path, options: ExportOptions) -> tuple[list[str], str]:
    """Write the folder, whole or not at all. Returns notes on its step and dtype, and the code that loads it."""
    saved = open_saved(run, options.step, _rebuilt)
    has_towers = "text_config" in saved.manifest.get("config", ())
    if "lora" not in saved.manifest and (options.adapters_apart or (options.base and not has_towers)):
        raise UsageError(f"{run} was not trained with LoRA, so --lora apart and --base do not apply")
    with _building(out) as folder:
        copy_tokenizer(saved, folder, has_config=not options.adapters_apart)
        write = write_own if "function" in saved.manifest else write_transformer
        if "hiddens" in saved.manifest:
            from stageloom.trainer._latent.stored import write_latent_model as write  # It imports T5.
        why, code = write(saved, folder, out, options)
    source = "the end of the run" if saved.step is None else f"the checkpoint of step {saved.step}"
    notes = [f"{problem}, so it was passed over." for problem in saved.passed_over]
    notes.append(f"The weights are from {source}.")
    if not options.dtype:
        notes.append(f"They are {why}.")
    checkpoints = CheckpointManager(run)
    if (best := checkpoints.best(checkpoints.newest())) and best.step:
        is_best = best.step == (saved.step or checkpoints.newest())
        lead = "That is" if is_best else "They are not the best. --step best takes"
        notes.append(f"{lead} {best.describe()}.")
    return notes, code


def _rebuilt(run: Path, checkpoint: Path) -> dict[str, Any]:
    """Release 0.1.0 described the model only when a run finished."""
    from stageloom.trainer._train.pipeline.blocks import build_blocks

    config = load_config(run / CONFIG, [f"run.dir={escaped(str(run))}"])
    if parts.names_code(config):
        raise UsageError(
            f"{checkpoint} does not describe its model, and building that would run code which the run names. "
            "Resume the run for one more step, and export then."
        )
    job = read_job(config)
    return describe(build_blocks(job)[0], job.data.tokenizer, run)


@contextmanager
def _building(out: Path) -> Iterator[Path]:
    target = out.resolve()
    partial = target.parent / f".{target.name}.{uuid.uuid4().hex[:8]}.partial"
    try:
        if os.path.lexists(target) and (not target.is_dir() or any(target.iterdir())):
            raise UsageError(f"{out} already exists and is not an empty folder; remove it, or name another")
        # A folder that exists may be a mount point or the working folder, so it is filled and not replaced.
        partial = target / partial.name if target.exists() else partial
        partial.mkdir(parents=True)
        yield partial
        if partial.parent == target:
            for file in partial.iterdir():
                file.rename(target / file.name)
        else:
            partial.rename(target)
    except (OSError, SafetensorError) as error:
        raise UsageError(f"the export to {out} failed: {error}") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)
