"""Summaries for the tests of comparing and of reports: recorded ones, and made-up ones."""

import functools
from pathlib import Path

import msgspec
from support import DATA
from traces import GEMM, analyse, kernel, own

from stepsight import Summary, summarize
from stepsight.summary.figures import Finding, Source, Steps
from stepsight.summary.unprofiled import Unprofiled

SLOW = Finding("input-stall", 6, "It waits.", "Set `num_workers=8`.", "The GPU waits for data", 30)
OPAQUE = Finding("opaque-graphs", 0, "They hide.", "Trace nodes.", "CUDA graphs hide their kernels")


@functools.cache
def _summary(name):
    (file,) = DATA.glob(f"{name}.[xg]z")
    return summarize(file).to_json()


def recorded(name):
    """A fresh copy, for the test to edit."""
    return msgspec.json.decode(_summary(name if "." in name else f"gpt-{name}.sqlite"), type=Summary)


def stored(summary, name):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(summary.to_json())
    return name


def timed(mean_ms, baseline_ms, tool="torch"):
    steps = Steps(0, 5, mean_ms, baseline_ms, 100 * (mean_ms / baseline_ms - 1))
    unprofiled = Unprofiled(step_ms=baseline_ms)
    return Summary(source=Source(tool, "file"), window_ms=5 * mean_ms, steps=steps, unprofiled=unprofiled, phases={})


def changed(comparison):
    return {row.name: row for row in comparison.kernels if row.time.verdict != "same"}


def two_steps(busy_ms=10):
    steps = [own("step", at, at + 10, at // 10) + kernel(at, at, at + busy_ms, GEMM) for at in (0, 10)]
    return analyse(*steps)
