"""`stageloom prepare`."""

from pathlib import Path
from typing import Annotated

import typer

from stageloom.trainer._commands._arguments import ConfigFile, Overrides, file_and_settings


def prepare(
    config: ConfigFile,
    overrides: Overrides = None,
    show: Annotated[int, typer.Option(min=0, metavar="N", help="How many training examples to print.")] = 1,
    megatron: Annotated[
        Path | None,
        typer.Option(metavar="PREFIX", help="Also write the tokens as Megatron's .bin and .idx.", readable=False),
    ] = None,
) -> None:
    """Tokenise a run's data, and show what will be learnt.

    Training does the same for itself. Run this first to check a chat template, or to prepare a large corpus once.

    \b
    Examples:
      stageloom prepare examples/sft.yaml --show 3
      stageloom prepare data.path=README.md --megatron corpus/readme
    """
    from rich.console import Console

    from stageloom.trainer._data.megatron.stores import check_prefix, write_store
    from stageloom.trainer._data.preview import LEGEND, preview
    from stageloom.trainer._text import printable
    from stageloom.trainer._train import parts
    from stageloom.trainer._train.configs.load import load_config

    settings = load_config(*file_and_settings(config, overrides))
    prefix = megatron and check_prefix(megatron)
    parts.pin_commits(settings)
    objective = parts.build_objective(settings)
    data = parts.prepare_tokens(settings, objective)
    tokenizer, store = data.tokenizer, data.train.store
    written = (
        write_store(store, prefix, tokenizer.vocabulary, objective.task(settings.objective.kind)) if prefix else []
    )
    rows = {
        "tokenizer": [f"{tokenizer.name}, {tokenizer.vocabulary:,} tokens"],
        "data": list(data.lines),
        "cache": [str(store.entry.folder)],
        "wrote": [str(file) for file in written],
    }
    for label, lines in rows.items():
        for index, line in enumerate(lines):
            print(printable(f"{'' if index else label:13}{line}"))
    if show:
        print(f"\n{LEGEND}")
    console = Console(soft_wrap=True)
    for example in range(min(show, len(data.train))):
        for text in preview(data.train, example, tokenizer):
            console.print(text)
