from dataclasses import dataclass, field
from typing import Any

from stageloom.trainer._config.load import instantiate, read_settings


@dataclass
class Section:
    parts: dict[str, Any] = field(default_factory=dict)
    names: dict[str, str] = field(default_factory=dict)


@dataclass
class Schema:
    own: Section = field(default_factory=Section)


def test_a_tree_is_known_by_its_annotation_and_may_name_classes(tmp_path):
    (tmp_path / "a.yaml").write_text("own:\n  parts:\n    my/file.py:A: {every: 1, on: yes}\n    b.c:B: {}\n")
    overrides = ["own.parts.my/file.py:A.every=2", "own.parts.b.c:B=null", "own.parts.x.y=[1e-3]", "own.names.x.y=010"]
    config = instantiate(Schema, read_settings(Schema, tmp_path / "a.yaml", overrides))
    assert config.own == Section({"my/file.py:A": {"every": 2, "on": True}, "x": {"y": [0.001]}}, {"x.y": "010"})
