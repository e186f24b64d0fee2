"""The pieces of a page. Each takes plain text and escapes it, unless its argument is called `html`."""

from collections.abc import Mapping, Sequence
from html import escape

from stageloom.trainer._text import printable

_STYLE = """
:root{--page:#f6f8fa;--card:#fff;--ink:#1f2328;--soft:#5b6570;--line:#d5dbe2;--grid:#e6eaee;
--c0:#2f6fdb;--c1:#e08a12;--c2:#0e8f8a;--c3:#9a5bd1;--c4:#55861f;--c5:#8793a1;--mark:#e5484d;color-scheme:light dark}
@media (prefers-color-scheme:dark){:root{--page:#0b0f14;--card:#11161d;--ink:#e6edf3;--soft:#9aa5b1;--line:#30363d;
--grid:#232b34;--c0:#6aa1f7}}
body{margin:0;background:var(--page);color:var(--ink);font:15px/1.5 -apple-system,"Segoe UI",Helvetica,Arial,sans-serif}
main{max-width:1100px;margin:auto;padding:24px 16px 48px}
h1{font-size:26px;margin:0;overflow-wrap:anywhere}h2{font-size:18px;margin:32px 0 8px}
p{margin:4px 0 10px;color:var(--soft);overflow-wrap:anywhere}
svg{display:block;max-width:100%;height:auto}
.tiles,.charts{display:grid;gap:12px;margin:12px 0}
.tiles{grid-template-columns:repeat(auto-fit,minmax(170px,1fr))}
.charts{grid-template-columns:repeat(auto-fit,minmax(min(420px,100%),1fr))}
.box,figure,pre{background:var(--card);border:1px solid var(--line);border-radius:10px;padding:10px 14px;margin:0}
.box,pre,.wide{overflow-x:auto}.wide svg{min-width:800px}pre{white-space:pre-wrap;overflow-wrap:anywhere;font-size:13px}
.tiles b{display:block;font-size:22px}.tiles span,.tiles small,th{color:var(--soft)}
figcaption{font-weight:600}figure svg{width:100%;font-size:11px}figure text{fill:var(--soft)}
figure span{font-size:13px;margin-right:14px;color:var(--soft);display:inline-block}
figure i{display:inline-block;width:10px;height:10px;border-radius:5px;margin-right:5px}
table{border-collapse:collapse;width:100%;font-size:13px;font-variant-numeric:tabular-nums}
td,th{padding:3px 8px;text-align:right;white-space:nowrap}th{font-weight:600}td{border-top:1px solid var(--grid)}
.words{text-align:left;white-space:normal}summary{cursor:pointer;margin:20px 0 8px;font-weight:600}
"""


def text(value: str) -> str:
    return escape(printable(value))


def page(title: str, html: Sequence[str]) -> str:
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">\n'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">\n"""
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{text(title)}</title><style>{_STYLE}</style></head>\n<body><main><h1>{text(title)}</h1>\n"
        + "\n".join(html)
        + "\n</main></body></html>\n"
    )


def heading(title: str) -> str:
    return f"<h2>{text(title)}</h2>"


def paragraph(words: str) -> str:
    return f"<p>{text(words)}</p>"


def verbatim(words: str) -> str:
    return f"<pre>{text(words)}</pre>"


def folded(title: str, html: str) -> str:
    return f"<details><summary>{text(title)}</summary>{html}</details>"


def grid(html: Sequence[str]) -> str:
    return f'<div class="charts">{"".join(html)}</div>'


def tiles(figures: Mapping[str, tuple[str, str]]) -> str:
    """For each label, a figure and a remark."""
    cells = (
        f'<div class="box"><span>{text(label)}</span><b>{text(figure)}</b><small>{text(remark)}</small></div>'
        for label, (figure, remark) in figures.items()
    )
    return f'<div class="tiles">{"".join(cells)}</div>'


def table(rows: Sequence[Sequence[str]], left: int = 0) -> str:
    """The first row is the header. The first `left` columns hold words, and the rest figures."""

    def line(row: Sequence[str], tag: str) -> str:
        starts = [f'<{tag} class="words">' if at < left else f"<{tag}>" for at in range(len(row))]
        return (
            "<tr>" + "".join(f"{start}{text(cell)}</{tag}>" for start, cell in zip(starts, row, strict=True)) + "</tr>"
        )

    lines = [line(rows[0], "th"), *(line(row, "td") for row in rows[1:])]
    return '<div class="box"><table>' + "\n".join(lines) + "</table></div>"
