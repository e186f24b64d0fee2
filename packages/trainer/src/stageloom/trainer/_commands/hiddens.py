"""`stageloom hiddens`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from stageloom.core import UsageError
from stageloom.trainer._commands._arguments import option, positional
from stageloom.trainer._latent.lines import latent_line, read_latents, read_texts
from stageloom.trainer._text import printable

if TYPE_CHECKING:
    from stageloom.trainer._latent.latent_model import LatentModel

app = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    help="""Encode, decode and sample with a model that has latents.

    \b
    Example:
      stageloom train examples/sentence_vae.yaml
      stageloom hiddens sample runs/sentence_vae
    """,
)

Run = Annotated[Path, positional("RUN", "A finished run's folder, or its export.")]
Classes = Annotated[
    list[str] | None, option("A transform of your own that the run uses.", "NAME=FILE.py:CLASS", names="--class")
]
Temperature = Annotated[float, option("For drawing tokens. At 0, each is the likeliest.", "T", min=0)]
Seed = Annotated[int, option("For the random draws.", "N", min=0, max=(1 << 32) - 1)]


@app.command()
def encode(
    run: Run,
    texts: Annotated[list[str] | None, positional("TEXT", "The texts to encode.")] = None,
    file: Annotated[Path | None, option("A text on each line, or - for stdin.")] = None,
    classes: Classes = None,
) -> None:
    """Print each text's latent, as a line of JSON.

    \b
    Examples, after `stageloom train examples/sentence_vae.yaml`:
      stageloom hiddens encode runs/sentence_vae "To be, or not to be"
      stageloom hiddens encode runs/sentence_vae --file README.md > latents.jsonl
    """
    if not (given := [*(texts or []), *(read_texts(file) if file else [])]):
        raise UsageError("there is nothing to encode; give texts after the run's folder, or a --file with some")
    for text, latent in zip(given, _open(run, classes).encode(given), strict=True):
        print(latent_line(text, latent))


@app.command()
def decode(
    run: Run,
    latents: Annotated[Path, positional("LATENTS", "What `encode` printed, or - for stdin.")],
    temperature: Temperature = 0.0,
    seed: Seed = 0,
    classes: Classes = None,
) -> None:
    """Print a line of text for each latent.

    \b
    Example, after `stageloom train examples/sentence_vae.yaml`:
      stageloom hiddens encode runs/sentence_vae "To be, or not to be" > latents.jsonl
      stageloom hiddens decode runs/sentence_vae latents.jsonl
    """
    given, model = read_latents(latents), _open(run, classes)
    for where, rows in given:
        if len(rows[0]) != model.latent_size:
            raise UsageError(f"{where}: the latent is {len(rows[0])} wide, and those of {run} are {model.latent_size}")

    import torch

    tensors = [torch.tensor(rows, dtype=torch.float32) for _, rows in given]
    _show(model.decode(tensors, temperature=temperature, seed=seed))


@app.command()
def sample(
    run: Run,
    count: Annotated[int, option("How many texts.", "N", min=1, max=100_000)] = 8,
    positions: Annotated[
        int | None, option("Latents in each, if no Perceiver fixes that.", "N", min=1, max=4096)
    ] = None,
    temperature: Temperature = 0.0,
    seed: Seed = 0,
    classes: Classes = None,
) -> None:
    """Draw latents from the prior, and print their texts.

    \b
    Example, after `stageloom train examples/sentence_vae.yaml`:
      stageloom hiddens sample runs/sentence_vae --count 20 --temperature 0.7
    """
    model = _open(run, classes)
    _show(model.decode(model.sample(count, positions=positions, seed=seed), temperature=temperature, seed=seed))


@app.command()
def interpolate(
    run: Run,
    start: Annotated[str, positional("START", "The first text.")],
    end: Annotated[str, positional("END", "The last text.")],
    steps: Annotated[int, option("How many points, with both ends.", "N", min=2, max=100_000)] = 7,
    temperature: Temperature = 0.0,
    seed: Seed = 0,
    classes: Classes = None,
) -> None:
    """Print the texts along the line between two texts' latents.

    \b
    Example, after `stageloom train examples/sentence_vae.yaml`:
      stageloom hiddens interpolate runs/sentence_vae "Good morrow, sir." "I will not stay."
    """
    model = _open(run, classes)
    _show(model.decode(model.interpolate(start, end, steps=steps), temperature=temperature, seed=seed))


def _open(run: Path, classes: list[str] | None) -> "LatentModel":
    named = {name: source for name, _, source in (each.partition("=") for each in classes or [])}
    for name, source in named.items():
        if not all(source.rpartition(":")):
            raise UsageError(f"--class {name}={source} must be NAME=FILE.py:CLASS or NAME=MODULE:CLASS")

    from stageloom.trainer._latent.latent_model import LatentModel

    return LatentModel(run, classes=named)


def _show(texts: list[str]) -> None:
    for text in texts:
        print(printable(text).replace("\n", "\\n"))
