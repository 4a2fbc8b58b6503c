"""A GPU profiler that puts a step's tensor-core use and copy overhead into your experiment tracker."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from stepsight.annotation import annotate
from stepsight.errors import StepsightError

if TYPE_CHECKING:
    from stepsight.api import summarize
    from stepsight.comparing import compare
    from stepsight.profiler import Profiler
    from stepsight.serving import profiled
    from stepsight.summary import Summary

__all__ = ["Profiler", "StepsightError", "Summary", "annotate", "compare", "profiled", "summarize"]

# `annotate` is not among these: torch.compile cannot trace an import.
_LAZY = {
    "Profiler": "profiler",
    "Summary": "summary",
    "compare": "comparing",
    "profiled": "serving",
    "summarize": "api",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'stepsight' has no attribute {name!r}")
    return getattr(import_module(f"stepsight.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
