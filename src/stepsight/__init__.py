"""A GPU profiler that puts a step's tensor-core use and copy overhead into your experiment tracker."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from stepsight.errors import StepsightError
from stepsight.frontends.annotation import annotate

if TYPE_CHECKING:
    from stepsight.api import compare, summarize
    from stepsight.frontends.loop import Profiler
    from stepsight.frontends.serving.decorator import profiled
    from stepsight.report.summary import Summary
    from stepsight.summary.run import Run

__all__ = ["Profiler", "Run", "StepsightError", "Summary", "annotate", "compare", "profiled", "summarize"]

# `annotate` is not among these: torch.compile cannot trace an import.
_LAZY = {
    "Profiler": "frontends.loop",
    "Run": "summary.run",
    "Summary": "report.summary",
    "compare": "api",
    "profiled": "frontends.serving.decorator",
    "summarize": "api",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'stepsight' has no attribute {name!r}")
    return getattr(import_module(f"stepsight.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
