"""Which curves share a chart, and the page that compares runs."""

import json
import re
from html import unescape

import pytest

from stageloom.core import UsageError
from stageloom.trainer._workflows.report.pages import comparison_page, run_page


def write(folder, config="", **sizes):
    folder.mkdir(parents=True)
    lines = ({"step": step, **{name: size / step for name, size in sizes.items()}} for step in (1, 2))
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    (folder / "config.resolved.yaml").write_text(config)
    return folder


def legends(page):
    found = re.findall(r"(?s)<figcaption>(.*?)</figcaption>.*?id=\"legend_1\"(.*?)</svg>", page)
    return {title: [unescape(each).strip() for each in re.findall(r">([^<]+)</text>", text)] for title, text in found}


def test_losses_of_another_size_have_their_own_axis(tmp_path):
    sizes = {"loss": 2, "held_out_loss": 4, "mtp_1_loss": 3, "z_loss": 1e-3, "held_out_z_loss": 1e-3, "kl_loss": 80}
    assert legends(run_page(write(tmp_path / "run", **sizes))) == {
        "Loss": ["loss", "held out loss", "mtp 1 loss"],
        "Kl loss": ["kl loss"],
        "Z loss": ["z loss", "held out z loss"],
    }


def test_runs_are_compared_with_the_settings_that_differ(tmp_path):
    config = "run: {{dir: {0}, seed: 0}}\ndata: {{path: '{0}'}}"
    first = write(tmp_path / "_a/run", config.format(""), loss=2)
    second = write(tmp_path / "<i>/run", config.format("<b>"), loss=300, held_out_loss=5)
    page = comparison_page([first, second])
    assert legends(page) == {"Loss": ["_a/run", "<i>/run"], "Held-out loss": ["<i>/run"]}
    assert "2.5000 at step 2" in page
    cells = re.findall(r"<td.*?>(.*?)</td>", page.partition("Settings that differ")[2])
    assert cells == ["data.path", "", "&lt;b&gt;"]
    assert "<i>" not in page
    with pytest.raises(UsageError, match="different runs"):
        comparison_page([first, first / "../run"])
