"""Checkpoints that transformers saved in bitsandbytes' form, read as the values that they stand for."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from stageloom.core import UsageError
from stageloom.trainer._hub import first_line, import_bitsandbytes, read_json
from stageloom.trainer._model.architecture import empty_model
from stageloom.trainer._model.quantization import BLOCK, check_installed
from stageloom.trainer._model.weights import TensorInfo, WeightFiles

_STATE = ".quant_state.bitsandbytes__"
_PARTS = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")
_LONGEST_STATE = 4096
_TOWER = re.compile("vision|visual|audio")


def without_bitsandbytes(settings: dict[str, Any]) -> dict[str, Any]:
    """The config.json of the model that the files stand for."""
    match settings.get("quantization_config"):
        case {"quant_method": "bitsandbytes"}:
            return {key: value for key, value in settings.items() if key != "quantization_config"}
    return settings


@dataclass(frozen=True)
class Dequantized(WeightFiles):
    """Packing these values again gives the codes that are stored, since each group's largest is its scale."""

    stored: Mapping[str, TensorInfo] = field(default_factory=dict)
    #: The form of each quantized weight.
    kinds: Mapping[str, str] = field(default_factory=dict)
    transposed: frozenset[str] = frozenset()

    def read(self, key: str) -> Tensor:
        files = WeightFiles(self.folder, dict(self.stored))
        if (kind := self.kinds.get(key)) is None:
            return files.read(key)
        functional = import_bitsandbytes().functional
        if kind == "int8":
            values = functional.int8_vectorwise_dequant(files.read(key), files.read(_scales_of(key)).float())
        else:
            names = (f"{key}{_STATE}{kind}", *(f"{key}.{part}" for part in _PARTS))
            parts = {name: files.read(name) for name in names if name in self.stored}
            try:
                state = functional.QuantState.from_dict(parts, torch.device("cpu"))
                state.dtype = torch.float32
                values = functional.dequantize_4bit(files.read(key).view(torch.uint8).view(-1, 1), state)
            except Exception as error:  # It raises many kinds.
                raise UsageError(f"bitsandbytes cannot read {key} in {self.folder}: {first_line(error)}") from None
        return cast("Tensor", values.T if key in self.transposed else values)

    def is_quantized(self, name: str) -> bool:
        """Whether a layer's parameter is. Under another name, it is known by its layer's number and its module."""
        if name in self.entries:
            return name in self.kinds
        *path, _ = name.split(".")
        keys = (key.split(".") for key in self.kinds if f".{path[-1]}." in key and not _TOWER.search(key))
        return any(_layer(parts) == _layer(path) for parts in keys)


def dequantizing(files: WeightFiles) -> WeightFiles:
    """Any other checkpoint is returned as it is."""
    stored = files.entries
    kinds = {key.partition(_STATE)[0]: key.partition(_STATE)[2] for key in stored if _STATE in key}
    kinds |= {key: "int8" for key in stored if key.endswith(".weight") and _scales_of(key) in stored}
    if not kinds:
        return files
    check_installed(f"the quantized model in {files.folder}")
    model = empty_model(without_bitsandbytes(read_json(files.folder / "config.json", "the model's config")), "lm")
    conv1d = {path.rpartition(".")[2] for path, module in model.named_modules() if isinstance(module, Conv1D)}
    transposed = frozenset(key for key in kinds if key.removesuffix(".weight").rpartition(".")[2] in conv1d)
    entries = dict(stored)
    for key, kind in kinds.items():
        shape = _checked_shape(files, key, kind)
        entries[key] = TensorInfo(stored[key].file, shape[::-1] if key in transposed else shape, "F32")
        for name in (*(f"{key}.{part}" for part in _PARTS), f"{key}{_STATE}{kind}", f"{key}_format", _scales_of(key)):
            entries.pop(name, None)
    return Dequantized(files.folder, entries, files.cache_dir, stored, kinds, transposed)


def _checked_shape(files: WeightFiles, key: str, kind: str) -> tuple[int, ...]:
    """bitsandbytes' kernels trust the sizes that they are given."""
    stored, shape = files.entries, None
    if kind == "int8":
        entry = stored[key]
        is_by_rows = f"{key}_format" not in stored or not files.read(f"{key}_format").any()
        if is_by_rows and (entry.dtype, len(entry.shape), stored[_scales_of(key)].shape) == ("I8", 2, entry.shape[:1]):
            shape = entry.shape
    elif kind in ("nf4", "fp4") and key in stored:
        shape = _shape_in_4_bits(files, key, kind)
    if shape is None:
        raise UsageError(
            f"{key} in {files.folder} is damaged, or is neither int8 by rows nor 4 bits by blocks of {BLOCK}. "
            "Name the model's 16-bit release, and set model.quantize."
        )
    return shape


def _shape_in_4_bits(files: WeightFiles, key: str, kind: str) -> tuple[int, ...] | None:
    stored, name = files.entries, f"{key}{_STATE}{kind}"
    if stored[name].dtype != "U8" or math.prod(stored[name].shape) > _LONGEST_STATE:
        return None
    try:
        state = json.loads(files.read(name).numpy().tobytes())
        (rows, columns), is_nested = state["shape"], f"{key}.nested_absmax" in stored
        blocks = -(-rows * columns // BLOCK)
        wanted = {"absmax": ((blocks,), "U8" if is_nested else "F32")}
        if is_nested:
            wanted["nested_absmax"] = (-(-blocks // state["nested_blocksize"]),), "F32"
            wanted["nested_quant_map"] = (256,), "F32"
        width = {"U8": 1, "BF16": 2, "F16": 2, "F32": 4}[stored[key].dtype]
        fits = all(stored[f"{key}.{part}"][1:] == form for part, form in wanted.items())
        fits &= math.prod(stored[key].shape) * width == (rows * columns + 1) // 2
        return (rows, columns) if fits and (state["blocksize"], state["quant_type"]) == (BLOCK, kind) else None
    except (ValueError, LookupError, TypeError, ArithmeticError, RecursionError):
        return None


def _scales_of(key: str) -> str:
    return key.removesuffix("weight") + "SCB"


def _layer(path: list[str]) -> str | None:
    return next(filter(str.isdigit, path), None)
