"""The README and the pages under docs/, read as Markdown."""

import functools
import re
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


@dataclass(frozen=True)
class Example:
    page: Path
    line: int
    language: str
    text: str

    def __str__(self):
        return f"{self.page.name}:{self.line}"


@functools.cache
def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


def _language(block):
    """A block without a label counts as shell, so that it is checked, unless it is a formula."""
    return block.info.strip() or ("text" if re.match(r"[\w -]+ = ", block.content) else "sh")


def examples(*languages):
    """Every code block, or those in these languages."""
    return [
        Example(page, token.map[0] + 1, _language(token), token.content)
        for page in PAGES
        for token in tokens(page)
        if token.type in ("fence", "code_block") and (not languages or _language(token) in languages)
    ]
