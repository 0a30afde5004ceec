"""What the pages point to exists."""

import itertools
import re
from urllib.parse import unquote, urlsplit

import pytest

from support.pages import PAGES, ROOT, tokens


def anchors(page):
    """As GitHub makes them from the headings."""
    found = set()
    for opening, heading in itertools.pairwise(tokens(page)):
        if opening.type == "heading_open":
            title = "".join(part.content for part in heading.children)
            name = re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")
            numbered = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(1)))
            found.add(next(one for one in numbered if one not in found))
    return found


def links(page):
    parts = [part for token in tokens(page) for part in token.children or ()]
    return [link for part in parts if (link := part.attrs.get("href") or part.attrs.get("src"))]


def resolves(page, link):
    url = urlsplit(link)
    target = (page.parent / unquote(url.path)).resolve() if url.path else page
    return bool(url.scheme) or (target.exists() and (not url.fragment or url.fragment in anchors(target)))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_relative_link_and_anchor_resolves(page):
    assert [link for link in links(page) if not resolves(page, link)] == []


def test_broken_links_are_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# A `b`'s, c\n\n[1](#a-bs-c) [2](page.md#a) ![3](gone.png)\n\n|x|\n|-|\n|[4](gone.md)|")
    assert [link for link in links(page) if not resolves(page, link)] == ["page.md#a", "gone.png", "gone.md"]


def test_the_readme_links_to_every_page():
    linked = {ROOT / urlsplit(link).path for link in links(PAGES[0])}
    assert set(PAGES[1:]) <= linked


def test_the_path_through_the_code_names_what_exists():
    page = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    section = page.partition("## A request's path through the code")[2].partition("\n## ")[0]
    files = [*ROOT.glob("*/foredraft*/**/*.py*"), *ROOT.glob("proto/**/*.proto")]
    source = "".join(file.read_text(encoding="utf-8") for file in files if file.suffix != ".pyc")
    defined = set(re.findall(r"(?:class|def|message) (\w+)", source))
    names = re.findall(r"`([^`]+)`", section)
    assert names
    for name in names:
        if "/" in name or name.endswith(".py"):
            assert any(f"/{name}" in file.as_posix() for file in files), name
        else:
            assert set(name.split(".")) <= defined, name
