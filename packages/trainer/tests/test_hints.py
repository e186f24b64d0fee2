"""A key that does not exist gets a hint that is true, or none."""

import re
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import pytest

from stageloom.trainer._config.hints import hint_for, unknown_key
from stageloom.trainer._config.load import key_types
from stageloom.trainer._config.other_tools import NAMES
from stageloom.trainer._train.configs.schema import Config

KEYS = key_types(Config)
THEIRS = [name for _, names, *_ in NAMES for name in names.split()]


def test_every_hint_names_keys_that_exist():
    for key, names, *remark in NAMES:
        assert {key, *re.findall(r"\b[a-z]+\.[a-z]\w+", "".join(remark))} <= KEYS.keys()
        for name in names.split():
            assert hint_for(name, KEYS) == ([key], "".join(remark)), name
    assert [name for name, count in Counter(THEIRS).items() if count > 1] == []


def test_no_argument_of_transformers_is_taken_for_a_slip():
    source = (Path(find_spec("transformers").origin).parent / "training_args.py").read_text()
    arguments = re.findall(r"^    (\w+): .* = ", source, re.MULTILINE)
    assert len(arguments) > 50
    for name in set(arguments) - set(THEIRS):
        assert all(key.endswith(f".{name}") for key in hint_for(name, KEYS).keys), name


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("optimizer.epsilon", "optimizer.eps"),
        ("optimiser.eps", "optimizer.eps"),
        ("optimizer.warmup_step", "optimizer.warmup_steps"),
        ("optimizer", "optimizer.name"),
        ("lr_scheduler.warmup_steps", "optimizer.warmup_steps"),
        ("training.seq_len", "data.sequence_length"),
        ("training.steps", "train.steps"),
        ("validation.steps", "evaluation.tokens"),
        ("data_path", "data.path"),
        ("lora_alhpa", "model.lora_alpha"),
        ("schedule", "optimizer.schedule or pipeline.schedule"),
        *((each, "") for each in ("optimizer.beta3", "optimizer.fused", "optimizer.implementation", "logging_steps")),
        *((each, "") for each in ("evaluation.batch_size", "validation.seq_len", "checkpoint.folder", "split", "type")),
        *(
            (each, "")
            for each in ("model.flavor", "lora_fan_in_fan_out", "sample.max_length", "label_smoothing_factor")
        ),
    ],
)
def test_what_is_offered(typed, meant):
    assert "".join(re.findall(r"Did you mean (.*?)\?", str(unknown_key(typed, KEYS, "a file")))) == meant
