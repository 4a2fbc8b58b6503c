"""The verdict, the terminal summary, the timeline and the page."""

import pytest
from traces import GEMM, analyse, kernel, own

from stepsight.report.view import verdict
from stepsight.summary import Finding


def two_steps(busy_ms=10):
    steps = [own("step", at, at + 10, at // 10) + kernel(at, at, at + busy_ms, GEMM) for at in (0, 10)]
    return analyse(*steps)


SLOW = Finding("input-stall", 6, "It waits.", "Set `num_workers=8`.", "The GPU waits for data", 30)
OPAQUE = Finding("opaque-graphs", 0, "They hide.", "Trace nodes.", "CUDA graphs hide their kernels")


@pytest.mark.parametrize(
    ("findings", "busy_ms", "words"),
    [
        ([SLOW, OPAQUE], 7, "The GPU waits for data: a fix could win back about 3.00 ms per step, 30% of the step."),
        ([], 10, "looks healthy: the GPU is busy 100%"),
        ([], 2, "busy only 20%"),
        ([OPAQUE], 10, "not known to be healthy"),
        (None, 10, "summarize its capture again"),
    ],
)
def test_the_verdict_says_what_is_known(findings, busy_ms, words):
    summary = two_steps(busy_ms)
    summary.findings = findings
    assert words in verdict(summary)
