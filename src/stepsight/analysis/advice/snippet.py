"""The lines that a fix gives to paste."""

from __future__ import annotations

import keyword
import textwrap
from string import Template

from stepsight.summary.fixes import join_fix


class Snippet(Template):
    """Python with `$name` for what depends on the job. In a call, `...` stands for the job's own arguments.

    Each is a constant of its module, and a test runs it: `tests/unit/test_advice_text.py` fails for one that none does.
    """

    def __init__(self, text: str) -> None:
        super().__init__(textwrap.dedent(text).strip())


def with_code(prose: str, *snippets: Snippet, **values: object) -> str:
    return join_fix(prose, "\n\n".join(snippet.substitute(values) for snippet in snippets))


def reference_to(path: str) -> str:
    """An expression for the module with this name in the job's `model`."""
    names = path.split(".") if path else []
    if all(name.isidentifier() and not keyword.iskeyword(name) for name in names):
        return ".".join(["model", *names])
    return f"model.get_submodule({path!r})"
