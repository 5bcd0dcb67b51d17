"""No Markdown file has a broken link, and no source file names a page that is missing."""

import re
from collections import Counter
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

from harness import ROOT, assert_succeeded, run_command

pytestmark = pytest.mark.skipif(
    not (ROOT / "README.md").exists(), reason="the tests were copied without the repository"
)
MARKDOWN = MarkdownIt().enable("table")


def repository_files():
    command = ["git", "-c", f"safe.directory={ROOT}", "ls-files", "-z", "--cached", "--others"]
    listing = run_command([*command, "--exclude-standard"], cwd=ROOT)
    assert_succeeded(listing)
    return [ROOT / name for name in listing.stdout.split("\0") if (ROOT / name).is_file()]


def tokens_of(page):
    return MARKDOWN.parse(page.read_text(encoding="utf-8"))


def links_in(page):
    for block in tokens_of(page):
        for token in block.children or ():
            if token.type in ("link_open", "image"):
                yield token.attrGet("href") or token.attrGet("src")


def anchors_of(page):
    """As GitHub makes them from the headings. A repeated one gets a number."""
    tokens, seen = tokens_of(page), Counter()
    for index, token in enumerate(tokens):
        if token.type == "heading_open":
            text = "".join(part.content for part in tokens[index + 1].children)
            anchor = re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-")
            yield f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor
            seen[anchor] += 1


def exists(path, anchor):
    if anchor and path.suffix == ".md" and path.is_file():
        return anchor in anchors_of(path)
    return path.exists()


def broken_links(page):
    broken = []
    for link in links_in(page):
        url = urlsplit(link)
        path = page.parent / unquote(url.path) if url.path else page
        if not url.scheme and not exists(path, unquote(url.fragment)):
            broken.append(link)
    return broken


def test_broken_links_are_found(tmp_path):
    (tmp_path / "other.md").write_text("## The `C++` and C\n```\n# A comment\n```\n")
    good = ["other.md", "other.md#the-c-and-c", "#title", "#title-1", ".", "https://example.org/x"]
    bad = ["missing.md", "other.md#a-comment", "#title-2"]
    page = tmp_path / "page.md"
    cells = "".join(f"| [text]({link}) |\n" for link in good + bad)
    page.write_text(f"# Title\n# Title\n| Link |\n|---|\n{cells}\n![plot](missing.svg) `[a](b)`\n")
    assert broken_links(page) == [*bad, "missing.svg"]


def test_no_page_has_a_broken_link():
    pages = [path for path in repository_files() if path.suffix == ".md"]
    assert ROOT / "docs/index.md" in pages
    broken = [f"{page.relative_to(ROOT)}: {link}" for page in pages for link in broken_links(page)]
    assert not broken, "\n".join(broken)


def test_every_page_that_a_file_names_exists():
    missing = [
        f"{path.relative_to(ROOT)}: {mention[0]}"
        for path in repository_files()
        for mention in re.finditer(
            r"(?<![\w/])(docs/[\w/-]+\.md)(?:#([\w-]+))?", path.read_text("utf-8", "replace")
        )
        if not exists(ROOT / mention[1], mention[2])
    ]
    assert not missing, "\n".join(missing)


def test_the_contents_list_every_page():
    contents = ROOT / "docs/index.md"
    listed = {(contents.parent / urlsplit(link).path).resolve() for link in links_in(contents)}
    assert set(contents.parent.rglob("*.md")) - listed == {contents}
