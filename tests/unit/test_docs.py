"""The manual's links lead somewhere, and its whole programs run."""

import json
import re
from pathlib import Path

import pytest
from support import PYTHON, ROOT, run, script

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"
    assert page == PAGES[0] or f"({page.relative_to(ROOT)})" in PAGES[0].read_text()


def test_the_example_of_a_tracker():
    section = (ROOT / "docs/trackers.md").read_text().partition("## Adding a tracker")[2]
    run(PYTHON, script(re.search(r"(?s)```python\n(.*?)```", section)[1]))
    assert json.loads(Path("windows.jsonl").read_text())["step"] == 2
