"""The manual's links lead somewhere, and it has a section for every finding."""

import re

import pytest
from manual import PAGES, blocks
from support import ROOT

from stepsight.analysis.findings import RULES

README, CHANGELOG, FINDINGS = ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "docs/findings.md"


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", re.sub(r"(?s)```.*?```", "", page.read_text()))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken(links, folder, page=None):
    targets = [(folder / file if file else page, anchor) for file, anchor in links]
    return [(file, anchor) for file, anchor in targets if not file.exists() or (anchor and anchor not in anchors(file))]


@pytest.mark.parametrize("page", [*PAGES, CHANGELOG], ids=lambda page: page.name)
def test_links(page):
    assert broken(re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()), page.parent, page) == []
    assert page == README or f"({page.relative_to(ROOT)})" in README.read_text()


def test_the_pages_that_the_code_names_exist():
    files = [file for folder in ("src", "examples", "benchmarks") for file in (ROOT / folder).rglob("*.py")]
    named = {link for file in files for link in re.findall(r"(docs/[\w-]+\.md)#?([\w-]*)", file.read_text())}
    assert named and broken(named, ROOT) == []


def test_every_finding_has_its_cause_fix_and_risks():
    sections = dict(re.findall(r"(?ms)^## (.*?)\n(.*?)(?=^## |\Z)", FINDINGS.read_text()))
    assert set(sections) == {rule.id for rule in RULES} | {"straggler"}  # Merging ranks finds that one.
    for finding, text in sections.items():
        assert re.search(r"(?s)\*\*Cause\.\*\*.*(\*\*Fix\.\*\*|\| fix \|).*\*\*Risks\.\*\*", text), finding
        assert f"(#{finding})" in FINDINGS.read_text().partition("\n## ")[0]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_block_is_output_or_a_sample_that_is_run(page):
    assert {language for language, _ in blocks(page)} <= {"text", "python", "sh"}
