"""A finding's `fix` is prose, which one fenced block of Python may follow."""

from __future__ import annotations

from typing import NamedTuple

_OPENING, _CLOSING = "\n\n```python\n", "\n```"


class Fix(NamedTuple):
    """The two parts. `code` is empty where there is nothing to paste."""

    prose: str
    code: str


def split_fix(fix: str) -> Fix:
    prose, _, code = fix.partition(_OPENING)
    return Fix(prose, code.removesuffix(_CLOSING)) if code.endswith(_CLOSING) else Fix(fix, "")


def join_fix(prose: str, code: str) -> str:
    return f"{prose}{_OPENING}{code}{_CLOSING}" if code else prose
