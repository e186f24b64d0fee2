"""A NeMo config, read so that nothing in it can run."""

from __future__ import annotations

import io
import re
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from stageloom.core import UsageError
from stageloom.core._internal import compose_yaml, decode

MAX_BYTES = 4 << 20
_MAX_VALUES = 100_000
#: A longer text is not parsed for a number or a reference.
_TEXT = 1024
# One reference to another key. A resolver, as in ${oc.env:HOME} or ${eval:...}, is a call, and several can multiply.
_PLAIN = re.compile(r"[^$]*\$\{[\w.\[\] -]+\}[^$]*")


class _Constructor(yaml.constructor.SafeConstructor):
    """Refuses a long number: YAML reads 1:30 as 90, in a time that grows with the square of the length."""

    def construct_scalar(self, node: Any) -> Any:
        text = super().construct_scalar(node)
        if node.tag.endswith((":int", ":float")) and len(text) > _TEXT:
            raise ValueError("a number is too long")
        return text


def model_section(data: bytes, where: object) -> DictConfig:
    """An archive's config is the model section. A training config has it under `model`."""
    text = "".join(decode(io.BytesIO(data), where)).replace("\xa0", " ").expandtabs(2)
    node = compose_yaml(text, where, _MAX_VALUES, fast=True)
    try:
        root = node and _inert(_Constructor().construct_document(node))
    # PyYAML lets the last three out when a value does not suit its tag.
    except (yaml.YAMLError, ValueError, RecursionError, LookupError, AttributeError, OverflowError) as error:
        raise UsageError(f"{where} is not plain YAML: {' '.join(str(error).split())}") from None
    if not isinstance(root, dict):
        raise UsageError(f"{where} is not a NeMo config, which is a mapping of settings")
    if not isinstance(root.get("model"), dict) or "hiddens" in root or "shape_file" in root:
        root = {**root, "model": root}  # so that both ${hidden_size} and ${model.hidden_size} resolve
    try:
        section: DictConfig = OmegaConf.create(root).model
    except (OmegaConfBaseException, RecursionError) as error:
        raise UsageError(f"{where}: {str(error).splitlines()[0]}") from None
    return section


def _inert(value: Any) -> Any:
    """A copy in which every call is a missing value."""
    if isinstance(value, dict):
        return {str(key): _inert(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_inert(item) for item in value]
    if isinstance(value, str):
        return "???" if "${" in value and not (len(value) < _TEXT and _PLAIN.fullmatch(value)) else value
    if isinstance(value, int) and value.bit_length() > _TEXT:  # Python refuses to print the longest
        raise ValueError("a number is too long")
    return value if isinstance(value, int | float | None) else str(value)
