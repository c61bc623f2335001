"""The manual's links, anchors and source paths lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
DOCS = sorted((ROOT / "docs").glob("*.md"))
OTHERS = ("README.md", "CHANGELOG.md", "benchmarks/README.md", "examples/README.md")
PAGES = [*DOCS, *(ROOT / name for name in OTHERS)]
# A page may give a path from the root, from a package's folder, or from the C++ sources.
BASES = [ROOT, *ROOT.glob("*/instep_*/"), ROOT / "kernels/instep_kernels/cpu/src"]

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def anchors(page):
    titles = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def links(page):
    """The file and the anchor of each link inside the repository."""
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


@each_page
def test_links_and_anchors_exist(page):
    broken = [
        f"{target}#{anchor}"
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


@each_page
def test_source_paths_exist(page):
    paths = re.findall(r"`(\w[\w/.-]*/[\w.-]+\.(?:py|h|cpp|sh|txt|yaml|binpb))`", prose(page))
    if page.stem in ("architecture", "development"):  # Other pages name users' folders too.
        paths += re.findall(r"`(\w[\w/]*/)`", prose(page))
    missing = [
        path
        for path in paths
        if "NAME" not in path and not any((base / path).exists() for base in BASES)
    ]
    assert missing == []


def test_the_readme_lists_every_page():
    listed = {target for target, _ in links(ROOT / "README.md")}
    assert [page.name for page in DOCS if page.resolve() not in listed] == []
