"""The manual's pages, and the samples in them."""

import re
import textwrap

from support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    """Each fenced block's language and text."""
    found = re.findall(r"(?ms)^ *```(\w*)\n(.*?)^ *```", page.read_text())
    return [(language, textwrap.dedent(text)) for language, text in found]


def python_samples(page):
    return [text for language, text in blocks(page) if language == "python"]


def commands(page):
    """The lines of its shell samples, in order, without their comments."""
    lines = [line for language, text in blocks(page) if language == "sh" for line in text.splitlines()]
    return [line.partition(" #")[0].strip() for line in lines if line]
