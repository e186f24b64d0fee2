"""What exporting has to know besides the weights. Each checkpoint has it, and so have the final weights."""

import shutil
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from stageloom.core import UsageError
from stageloom.trainer._checkpoint.parts import checksum
from stageloom.trainer._data.tokens.tokenizer import Tokenizer
from stageloom.trainer._export.saved import digest
from stageloom.trainer._files import sync
from stageloom.trainer._model.model import Model
from stageloom.trainer._run.folder import TOKENIZER


def names_of(module: nn.Module) -> dict[Tensor, list[str]]:
    names = defaultdict(list)
    for name, tensor in module.state_dict(keep_vars=True).items():
        if isinstance(tensor, Tensor):
            names[tensor].append(name)
    return names


def tokenizer_folder(run: Path, checksums: Mapping[str, str]) -> Path:
    """Named by its content, since a resumed run may write the same tokenizer differently from its earlier steps."""
    return run / TOKENIZER / digest(checksums)[:12]


def describe(model: Model, tokenizer: Tokenizer | None, run: Path, *, into: Path | None = None) -> dict[str, Any]:
    """It writes the tokenizer, by default to its `tokenizer_folder`, and has the checksums of those files."""
    record, spec = model.record(), model.spec
    dtypes = {parameter.dtype for parameter in model.module.parameters()}
    return {
        **record,
        "ties": {alias: found[0] for found in names_of(model.module).values() for alias in found[1:]},
        **(
            _write_tokenizer(tokenizer, run, into, scores=spec.head == "score")
            if tokenizer
            else {"tokenizer_files": {}}
        ),
        "dtypes": sorted(str(dtype).removeprefix("torch.") for dtype in dtypes),
        "from_scratch": spec.checkpoint is None and "function" not in record,
        "initial": spec.checkpoint and {"folder": str(spec.checkpoint.folder), "fingerprint": spec.fingerprint()},
    }


def _write_tokenizer(tokenizer: Tokenizer, run: Path, into: Path | None, *, scores: bool) -> dict[str, Any]:
    # transformers reads a score at the last token that is not padding, so the two must never be the same.
    pad_id = tokenizer.spare_id() if scores else None
    partial = run / f".{TOKENIZER}.partial"
    try:
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        tokenizer.save(partial, pad_id=pad_id)
        files = {
            str(file.relative_to(partial)): checksum(file) for file in sorted(partial.rglob("*")) if file.is_file()
        }
        folder = into or tokenizer_folder(run, files)
        for name in files:
            sync(partial / name)
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (partial / name).replace(folder / name)
    except OSError as error:
        raise UsageError(f"the tokenizer cannot be saved in {run}: {error.strerror}") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    ends = list(dict.fromkeys((tokenizer.eos_id, *tokenizer.end_ids)))
    return {
        "end_token_ids": ends,
        "pad_token_id": pad_id,
        "tokenizer_files": files,
        "tokenizer_class": tokenizer.class_name,
    }
