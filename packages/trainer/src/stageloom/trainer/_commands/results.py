"""`stageloom export` and `report`."""

from pathlib import Path
from typing import Annotated

from stageloom.core import UsageError
from stageloom.core._internal import write_text
from stageloom.trainer._commands._arguments import option, positional
from stageloom.trainer._config.checks import byte_size, choose, exists
from stageloom.trainer._log import log
from stageloom.trainer._run.folder import REPORT


def export(
    run: Annotated[Path, positional("RUN", "A run's folder.")],
    out: Annotated[Path, positional("OUT", "The folder to write. New, or empty.")],
    lora: Annotated[str, option("merged into the weights, or apart as a peft adapter.")] = "merged",
    dtype: Annotated[str | None, option("fp32, bf16 or fp16. By default the narrowest that keeps the update.")] = None,
    base: Annotated[str | None, option("The adapters' base model, if it has moved or has another name.")] = None,
    shard_size: Annotated[str, option("The size of each weights file.")] = "5GB",
    step: Annotated[str | None, option("A kept checkpoint's step, or best. By default the newest.", "N")] = None,
) -> None:
    """Write a run's model and tokenizer for from_pretrained.

    A later run can start from the result, with model.name=OUT.

    \b
    Example:
      stageloom train examples/quickstart.yaml
      stageloom export runs/quickstart my-model --dtype bf16
    """
    from stageloom.trainer._checkpoint.best import step_choice
    from stageloom.trainer._precision.config import dtype_name

    apart = choose("--lora", lora, ("merged", "apart")) == "apart"
    name = dtype and dtype_name("--dtype", dtype)
    shard_bytes, choice = byte_size("--shard-size", shard_size), step_choice(step)
    if not exists(run):  # Before the slow imports.
        raise UsageError(f"{run} is not a folder; name a run's folder, which is its run.dir")

    from stageloom.precision import Policy
    from stageloom.trainer._export.writers import ExportOptions
    from stageloom.trainer._workflows import export as exporting

    options = ExportOptions(apart, Policy(name).dtype if name else None, base, shard_bytes, choice)
    notes, code = exporting.export(run, out, options)
    log.info("\n".join([*notes, f"Wrote {out}. Load it with", f"  {code}"]))


def report(
    sources: Annotated[list[Path], positional("SOURCE...", "A run's folder, several to compare, or a plan's file.")],
    out: Annotated[
        Path | None, option("By default report.html in the folder, comparison.html, or the plan's name with .html.")
    ] = None,
) -> None:
    """Make one HTML page of a run, several runs or a plan.

    The page has no scripts and loads nothing, so it can be sent as it is. A run need not have finished.

    \b
    Example:
      stageloom train examples/quickstart.yaml
      stageloom report runs/quickstart --out quickstart.html
      stageloom report runs/quickstart runs/book
    """
    from stageloom.trainer._workflows.report.pages import comparison_page, plan_page, run_page

    source = sources[0]
    if len(sources) > 1:
        page, out = comparison_page(sources), out or Path("comparison.html")
    elif source.is_dir():
        page, out = run_page(source), out or source / REPORT
    else:
        page, out = plan_page(source), out or source.with_suffix(".html")
    if out.suffix.lower() not in (".html", ".htm") or out.resolve() == source.resolve():
        raise UsageError(f"The page will not be written over {out}. Give --out a new name that ends in .html.")
    write_text(out, page)
    log.info(f"Wrote {out}")
