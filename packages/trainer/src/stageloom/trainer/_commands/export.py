"""`stageloom export`."""

from pathlib import Path
from typing import Annotated

import typer

from stageloom.core import UsageError
from stageloom.trainer._config.checks import byte_size, choose, exists
from stageloom.trainer._text import printable


def export(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder.", show_default=False, readable=False)],
    out: Annotated[
        Path,
        typer.Argument(metavar="OUT", help="The folder to write. New, or empty.", show_default=False, readable=False),
    ],
    lora: Annotated[str, typer.Option(help="merged into the weights, or apart as a peft adapter.")] = "merged",
    dtype: Annotated[
        str | None, typer.Option(help="fp32, bf16 or fp16. By default the narrowest that keeps the update.")
    ] = None,
    base: Annotated[
        str | None, typer.Option(help="The adapters' base model, if it has moved or has another name.")
    ] = None,
    shard_size: Annotated[str, typer.Option(help="The size of each weights file.")] = "5GB",
    step: Annotated[int | None, typer.Option(help="A kept checkpoint's step. By default the newest.")] = None,
) -> None:
    """Write a run's model and tokenizer for from_pretrained.

    A later run can start from the result, with model.name=OUT.

    \b
    Example:
      stageloom train examples/quickstart.yaml
      stageloom export runs/quickstart my-model --dtype bf16
    """
    from stageloom.trainer._precision.config import dtype_name

    apart = choose("--lora", lora, ("merged", "apart")) == "apart"
    name = dtype and dtype_name("--dtype", dtype)
    shard_bytes = byte_size("--shard-size", shard_size)
    if not exists(run):  # Before the slow imports.
        raise UsageError(f"{run} is not a folder; name a run's folder, which is its run.dir")

    from stageloom.precision import Policy
    from stageloom.trainer._export.writers import ExportOptions
    from stageloom.trainer._workflows import export as exporting

    options = ExportOptions(apart, Policy(name).dtype if name else None, base, shard_bytes, step)
    notes, code = exporting.export(run, out, options)
    typer.echo(printable("\n".join([*notes, f"Wrote {out}. Load it with", f"  {code}"])))
