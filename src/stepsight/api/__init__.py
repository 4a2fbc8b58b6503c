"""`summarize` and `compare`: from files to their summary or comparison."""

from stepsight.api.comparing import compare
from stepsight.api.summarizing import summarize

__all__ = ["compare", "summarize"]
