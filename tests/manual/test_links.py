"""Every page is in the index, and every link leads to a file and heading that exist."""

import re

import pytest

from tests.manual.pages import PAGES
from tests.support.paths import ROOT


def prose(text):
    return re.sub(r"^```.*?^```", "", text, flags=re.DOTALL | re.MULTILINE)


def links(page):
    """The file and the anchor of each link within the checkout."""
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(PAGES[page]))
    return [(((ROOT / page).parent / target).resolve() if target else ROOT / page, anchor) for target, anchor in found]


def anchors(path):
    headings = re.findall(r"^#+ (.*)", prose(path.read_text()), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    broken = [
        f"{path}#{anchor}"
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert broken == []


def test_the_readme_links_to_the_index():
    assert (ROOT / "docs/README.md", "") in links("README.md")


def test_the_index_links_to_every_page():
    linked = {path for path, _ in links("docs/README.md")}
    assert {page for page in PAGES if ROOT / page not in linked} == {"README.md", "docs/README.md"}
