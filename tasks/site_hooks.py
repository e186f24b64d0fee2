"""Hooks for mkdocs.yml, which make the site show what GitHub shows.

The site has the repository's layout, so every relative link works as it is written.
"""

import logging
import posixpath
import re
from collections import Counter
from pathlib import Path
from urllib.parse import unquote, urlsplit
from xml.etree import ElementTree

from markdown.blockprocessors import BlockProcessor
from markdown.extensions import Extension
from markdown_it import MarkdownIt
from mkdocs.structure.files import File, Files, InclusionLevel
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import find_lexer_class_for_filename, get_lexer_by_name

ROOT = Path(__file__).resolve().parents[1]
#: These are copied. Any other text file that is not Markdown is shown as code in a page.
ASSETS = (".css", ".gif", ".jpg", ".png", ".svg")
_FETCHED = re.compile(r'<(?:img|script|iframe|link(?! rel="canonical"))\b[^>]*?\b(?:src|href)="((?:https?:)?//[^"]*)')
log = logging.getLogger("mkdocs.hooks")


def _fence(_renderer, tokens, index, _options, _environment) -> str:
    lexer = get_lexer_by_name((tokens[index].info.split() or ["text"])[0])
    return highlight(tokens[index].content, lexer, HtmlFormatter(wrapcode=True))


def _parser() -> MarkdownIt:
    parser = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    parser.add_render_rule("fence", _fence)
    return parser


class _WholePage(BlockProcessor):
    def test(self, parent, block):
        return True

    def run(self, parent, blocks):
        html = re.sub(r"(?s)<!--.*?-->", "", _parser().render("\n\n".join(blocks)))
        # So any HTML in a page must be well formed: <br/>, and not <br>.
        parent.extend(ElementTree.fromstring(f"<div>{html}</div>"))
        blocks.clear()
        seen = Counter()
        for heading in (each for each in parent.iter() if re.fullmatch("h[1-6]", each.tag)):
            anchor = re.sub(r"[^\w\- ]", "", "".join(heading.itertext()).lower()).replace(" ", "-")
            heading.set("id", f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor)
            seen[anchor] += 1


class CommonMark(Extension):
    """Parses pages as GitHub does. Python-Markdown differs on lists, tables and the anchors of headings."""

    def extendMarkdown(self, md):
        md.parser.blockprocessors.register(_WholePage(md.parser), "commonmark", 1000)
        md.preprocessors.deregister("fenced_code_block")
        md.preprocessors.deregister("html_block")
        md.treeprocessors.deregister("inline")


class Listing(File):
    """A page that stands for a source file or a folder, under that file's own path."""

    def is_documentation_page(self):
        return True


def on_config(config):
    config.markdown_extensions.append(CommonMark())


def on_files(files, config):
    """The README and the manual, and whatever they link to."""
    found = {file.src_uri: file for file in files if file.src_dir != config.docs_dir}
    manual = [page.relative_to(ROOT).as_posix() for page in sorted(ROOT.glob("docs/**/*.md"))]
    waiting = ["README.md", *manual, *config.extra_css]
    while waiting:
        path = waiting.pop()
        # MkDocs reports a link to what is left out here.
        if path not in found and (ROOT / path).exists() and (ROOT / path).resolve().is_relative_to(ROOT):
            file = found[path] = _file(path, config)
            waiting += _links(file) if file.is_documentation_page() else []
    return Files(found.values())


def _file(path: str, config) -> File:
    source = ROOT / path
    text = None if source.suffix in (".md", *ASSETS) else _listing(source)
    if text is None:
        inclusion = InclusionLevel.INCLUDED if path.startswith("docs/") else InclusionLevel.NOT_IN_NAV
        return File(path, str(ROOT), config.site_dir, config.use_directory_urls, inclusion=inclusion)
    file = Listing(path, None, config.site_dir, False, dest_uri=f"{path}.html", inclusion=InclusionLevel.NOT_IN_NAV)
    file.content_string = f"# `{path}`\n\n{text}\n"
    return file


def _listing(source: Path) -> str | None:
    """A folder's entries or a file's text, as Markdown. None for a file that is not text."""
    if source.is_dir():
        entries = [each for each in sorted(source.iterdir()) if not each.name.startswith((".", "__pycache__"))]
        # A link to each subfolder would bring most of the repository into the site.
        return "\n".join(
            f"- `{each.name}/`" if each.is_dir() else f"- [`{each.name}`]({source.name}/{each.name})"
            for each in entries
        )
    code = source.read_text("utf-8", errors="replace")
    if re.search(r"[\0-\x08\x0b-\x1f\ufffd]", code):
        return None
    lexer = find_lexer_class_for_filename(source.name)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}{lexer.aliases[0] if lexer else 'text'}\n{code.rstrip()}\n{fence}"


def _links(file: File) -> list[str]:
    parts = (part for token in _parser().parse(file.content_string) for part in token.children or ())
    urls = (urlsplit(part.attrs.get("href") or part.attrs.get("src") or "") for part in parts)
    folder = posixpath.dirname(file.src_uri)
    return [
        posixpath.normpath(posixpath.join(folder, unquote(url.path))) for url in urls if url.path and not url.scheme
    ]


def on_page_markdown(_markdown, page, **_):
    if isinstance(page.file, Listing):
        page.meta.update(title=page.file.src_uri, hide=["navigation", "toc"], search={"exclude": True})
    elif page.file.src_uri.startswith(("docs/api/", "CHANGELOG.md", "docs/benchmarks.md")):
        page.meta["search"] = {"boost": 0.3}  # A search should lead to the guides first.


def on_page_content(html, page, **_):
    """A search for a config key with no section, such as `lora_rank`, finds it too."""
    if page.file.src_uri == "docs/config.md":
        return re.sub(r"<td><code>\w+\.([a-z]\w+)</code>", r"\g<0> <span hidden>\1</span>", html)
    return html


def on_post_page(output, page, **_):
    for address in _FETCHED.findall(output):
        log.warning(f"{page.file.src_uri} would fetch {address}, and the site fetches nothing from other hosts")
