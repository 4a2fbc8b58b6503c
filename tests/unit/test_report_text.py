"""The verdict, and the tables that the terminal and the page share."""

import re

import pytest
from msgspec.structs import replace
from summaries import OPAQUE, SLOW, two_steps

from stepsight.report.view import verdict
from stepsight.summary.ranks import Rank, Ranks


@pytest.mark.parametrize(
    ("findings", "busy_ms", "words"),
    [
        ([SLOW, OPAQUE], 7, "for data: a fix could win back about 3.00 ms per step, 30% of the profiled step."),
        ([], 10, "busy 100% of the profiled step. With no MFU, its work may still be wasteful"),
        ([], 2, "busy only 20%"),
        ([OPAQUE], 10, "could not be measured"),
        (None, 10, "summarize its capture again"),
    ],
)
def test_the_verdict_says_what_is_known(findings, busy_ms, words):
    summary = two_steps(busy_ms)
    summary.findings = findings
    assert words in verdict(summary)


def test_the_straggler_and_missing_ranks_are_named_among_many():
    rows = [Rank(n, 10, 9 if n == 700 else 4, 6, 0.5 if n == 700 else 5.5, 90) for n in range(1000)]
    summary = replace(two_steps(), ranks=Ranks(1002, rows, 700, [1000, 1001]))
    for text in (repr(summary), summary.to_html()):
        assert re.search(r"rank 700 \(straggler\).*?10.00 ms.*?9.00 ms.*?0.50 ms", text, re.DOTALL)
        assert "no window came from ranks 1000, 1001" in text


def test_each_finding_names_its_section_of_the_manual():
    summary = replace(two_steps(), findings=[SLOW, OPAQUE])
    for text in (repr(summary), summary.to_html()):
        assert ("docs/findings.md#input-stall" in text, "docs/findings.md#opaque-graphs" in text) == (True, True)
