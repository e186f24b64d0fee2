"""transformers' own model for a config, on the meta device."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
import transformers

# Imported here, so that forked ranks share the slow imports that every family needs.
from transformers import LlamaForCausalLM  # noqa: F401

from stageloom.trainer._model.families import FAMILIES


def empty_model(settings: Mapping[str, Any], head: str) -> Any:
    """With a score head, or else a language-model head."""
    family = FAMILIES[settings["model_type"]]
    kind = getattr(transformers, family.reward_model if head == "score" else family.language_model)
    settings = copy.deepcopy(dict(settings))
    if head == "score":
        settings.pop("num_labels", None)
        settings |= {"id2label": {0: "LABEL_0"}, "label2id": {"LABEL_0": 0}}
    with torch.device("meta"):
        return kind(kind.config_class.from_dict(settings))
