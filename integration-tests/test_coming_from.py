"""Our side of each pair of configs on the "coming from" pages loads, and the keys that the pages name exist."""

import re
from pathlib import Path

import pytest
import yaml

from stageloom.trainer._config.load import key_types
from stageloom.trainer._train.configs.load import load_config
from stageloom.trainer._train.configs.schema import Config
from tasks.pages import blocks

FOLDER = Path(__file__).parents[1] / "docs/coming-from"
KEYS = key_types(Config)
SECTIONS = {key.partition(".")[0] for key in KEYS}


@pytest.mark.parametrize(("name", "count"), [("trl", 3), ("torchtitan", 1), ("megatron", 1)])
def test_our_configs_load(name, count, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ours = [block for block in blocks(FOLDER / f"{name}.md", "yaml") if "data" in yaml.safe_load(block)]
    assert len(ours) == count
    for block in ours:
        Path("config.yaml").write_text(block, "utf-8")
        load_config("config.yaml")


@pytest.mark.parametrize("page", sorted(FOLDER.glob("*.md")), ids=lambda page: page.stem)
def test_the_keys_in_the_tables_exist(page):
    """A table's first column has the other tool's names."""
    cells = " ".join(re.findall(r"^\|[^|\n]*\|(.*)", page.read_text("utf-8"), re.MULTILINE))
    named = re.findall(r"(?<![\w./])([a-z]+)\.(\w+)(?![\w(])", " ".join(re.findall(r"`([^`]+)`", cells)))
    assert {f"{section}.{name}" for section, name in named if section in SECTIONS} <= KEYS.keys()
