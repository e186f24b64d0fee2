"""`stageloom train`, `eval`, `check` and `prepare`."""

import json
import os
from pathlib import Path
from typing import Annotated

import typer

from stageloom.core import UsageError
from stageloom.core._internal import write_text
from stageloom.trainer._commands._arguments import ConfigFile, Overrides, option, read_config
from stageloom.trainer._config.checks import exists
from stageloom.trainer._config.trees import escaped
from stageloom.trainer._log import log
from stageloom.trainer._run.folder import CONFIG
from stageloom.trainer._text import printable


def train(
    config: ConfigFile,
    overrides: Overrides = None,
    plan: Annotated[Path | None, option("Run a plan that `stageloom plan` wrote.")] = None,
) -> None:
    """Train a model across a pipeline.

    Starts the ranks on this machine or, under torchrun, joins its ranks. With no layout given, the planner picks one
    for the accelerators. Results go to run.dir, and running the same command again resumes.

    \b
    Examples:
      stageloom train examples/quickstart.yaml
      stageloom train examples/sft.yaml train.epochs=2 optimizer.lr=3e-3
      stageloom train data.path=README.md train.steps=100 parallel.pipeline=2
      torchrun --standalone --nproc-per-node 2 -m stageloom.trainer train examples/dpo.yaml
    """
    from stageloom.trainer._train.trainer import CommandTrainer

    planned = [f"pipeline.plan={escaped(str(plan))}"] if plan else []
    CommandTrainer(read_config(config, overrides, *planned)).fit()


def evaluate(
    config: ConfigFile,
    overrides: Overrides = None,
    step: Annotated[
        str | None, option("A kept checkpoint's step, best, or 0 for the model before training.", "N")
    ] = None,
    out: Annotated[Path | None, option("Also write the figures to this new file, as JSON.")] = None,
) -> None:
    """Score a model or a checkpoint on held-out data.

    Takes the newest checkpoint in run.dir or, if there is none, the model that the config names. CONFIG may be a run's
    folder. Trains nothing, and leaves run.dir alone.

    \b
    Examples:
      stageloom eval examples/quickstart.yaml --step 250 parallel.pipeline=1
      stageloom eval examples/sft.yaml model.name=my-model --step 0 --out scores.json
    """
    from stageloom.trainer._distributed import torchrun
    from stageloom.trainer._train.trainer import CommandTrainer

    if exists(resolved := Path(config, CONFIG)):
        config, overrides = str(resolved), [f"run.dir={escaped(config)}", *(overrides or [])]
    writes = out and not (torchrun.is_rank() and os.environ["RANK"] != "0")
    if out and writes and (exists(out) or not os.access(out.parent, os.W_OK)):
        raise UsageError(f"--out {out} must be a new file, in a folder that can be written to")
    figures = CommandTrainer(read_config(config, overrides)).evaluate(step)
    width = max(map(len, figures))
    lines = (f"{name:{width}}  {'not finite' if value is None else f'{value:.9g}'}" for name, value in figures.items())
    log.info("\n".join(["", *lines]))
    if out and writes:
        write_text(out, json.dumps(figures, indent=2) + "\n")


def check(config: ConfigFile, overrides: Overrides = None) -> None:
    """Compare pipelined gradients with the unsplit model's.

    Runs the config's first batch through the pipeline and through the unsplit model, in float64 where the
    backend has it. Prints the worst differences, and exits 1 if any is more than rounding. Leaves run.dir alone.

    \b
    Example:
      stageloom check examples/quickstart.yaml parallel.pipeline=4 pipeline.schedule=1f1b
    """
    from stageloom.trainer._train.trainer import CommandTrainer

    if not CommandTrainer(read_config(config, overrides)).check():
        raise typer.Exit(1)


def prepare(
    config: ConfigFile,
    overrides: Overrides = None,
    show: Annotated[int, option("How many training examples to print.", "N", min=0)] = 1,
    megatron: Annotated[Path | None, option("Also write the tokens as Megatron's .bin and .idx.", "PREFIX")] = None,
) -> None:
    """Tokenise a run's data, and show what will be learnt.

    Training does the same for itself. Run this first to check a chat template, or to prepare a large corpus once.

    \b
    Examples:
      stageloom prepare examples/sft.yaml --show 3
      stageloom prepare data.path=README.md --megatron corpus/readme
    """
    from rich.console import Console

    from stageloom.trainer._data.batches import describe_repeats
    from stageloom.trainer._data.megatron.stores import check_prefix, write_store
    from stageloom.trainer._data.preview import LEGEND, preview
    from stageloom.trainer._train import parts

    settings = read_config(config, overrides)
    prefix = megatron and check_prefix(megatron)
    parts.pin_commits(settings)
    objective = parts.build_objective(settings)
    data = parts.prepare_alone(settings, objective)
    if prefix and data.images:
        raise UsageError("the data has images, and Megatron's format holds only tokens. Leave out --megatron.")
    tokenizer, sources = data.tokenizer, data.train.sources
    stores = dict(zip([each.name for each in sources] or [""], (part.store for part in data.train.parts), strict=True))
    rows = [("tokenizer", f"{tokenizer.name}, {tokenizer.vocabulary:,} tokens")]
    rows += [("" if index else "data", line) for index, line in enumerate(data.lines)]
    if sources:
        settings.train.count_steps(len(data.train))
        rows.append(("mix", describe_repeats(data.train, settings.train.steps * settings.train.global_batch)))
    rows += [("" if index else "cache", str(store.entry.folder)) for index, store in enumerate(stores.values())]
    for name, store in stores.items() if prefix else ():
        own = Path(f"{prefix}{'_' * bool(name)}{name}")
        written = write_store(store, own, tokenizer.vocabulary, objective.task(settings.objective.kind))
        rows += [("" if index else "wrote", str(file)) for index, file in enumerate(written)]
    console = Console(soft_wrap=True)
    for label, line in rows:
        console.out(printable(f"{label:13}{line}"), highlight=False)
    if show:
        console.out(f"\n{LEGEND}", highlight=False)
    for example in (at for own in [each.examples for each in sources] or [range(len(data.train))] for at in own[:show]):
        console.print(*preview(data.train, example, tokenizer), sep="\n")
