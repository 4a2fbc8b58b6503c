"""Keeps control characters in a user's text, such as an escape code in a file's name, away from the terminal."""

from __future__ import annotations

import re

_CONTROL = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f"  # C0 except tab and line feed, DEL and C1.
    r"\udc80-\udc9f"  # C1 as the raw bytes of a file's name.
    r"\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069]"  # Line separators, and what changes the direction of text.
)


def without_controls(text: str) -> str:
    """A question mark stands for each one, as in `ls`."""
    return _CONTROL.sub("?", text)


def with_json_escapes(json: str) -> str:
    """The same JSON value, with each one written as an escape. JSON itself asks for that only of C0."""
    return _CONTROL.sub(lambda found: f"\\u{ord(found[0]):04x}", json)
