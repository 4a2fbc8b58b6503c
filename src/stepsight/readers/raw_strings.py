"""Reads the strings that torch writes into a trace as they are, with quotes, backslashes or control characters.

Such a string ends at the first quote after which the JSON can go on. Damage looks similar, so a string is left alone if
it would take in the members around it, and the text then stays malformed.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import TypeVar

import msgspec

_T = TypeVar("_T")

MAX_STRING_BYTES = 2**17

_PLAIN = rb'[^"\\\x00-\x1f]*'
_STRING = rb'"%b(?:\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4})%b)*"' % (_PLAIN, _PLAIN)
# What can follow a member's value, and what can follow a key or an array's element.
_AFTER_VALUE = rb'(?=\s*(?:,\s*(?:%b\s*:|"[^,\n]*":)|\}\s*(?:[,}\]]|\Z)))' % _STRING
_AFTER_OTHER = rb'(?=\s*(?:[:,]\s*[-\d"\[{tfn]|\]\s*(?:[,}\]]|\Z)))'
# No string reaches into the next event, or into a part of the file that was never written.
_OUT_OF_BOUNDS = re.compile(rb'"ph":\s*"|\x00')

# torch writes an event's `pid` next after its name, so a name can hold anything, even JSON.
_RAW_NAME = re.compile(
    rb'(?s)"name": (?!%b%b)"((?:(?!%b).){0,%d}?)"(?=,\s*"pid":)'
    % (_STRING, _AFTER_VALUE, _OUT_OF_BOUNDS.pattern, MAX_STRING_BYTES)
)
_SOUND_STRINGS = re.compile(  # The bound limits the memory that a match takes.
    rb'(?:[^"]*(?::\s*%b%b|[\[{,]\s*%b%b)){1,1000}' % (_STRING, _AFTER_VALUE, _STRING, _AFTER_OTHER)
)
_OPENING = re.compile(rb'[^"]*([:\[{,])\s*(?=")')
_VALUE_END, _OTHER_END = re.compile(b'"' + _AFTER_VALUE), re.compile(b'"' + _AFTER_OTHER)
_BRACKETED = re.compile(rb"\{[^{}]*\}|\[[^\[\]]*\]|\([^()]*\)")
_MEMBERS = re.compile(rb'":\s*[-\d"\[{]|",\s*"')
_NOT_IN_A_KEY = re.compile(rb"[:,{}\n]")


def decode(decoder: Callable[[bytes], _T], text: bytes) -> _T:
    """Decode a trace, or a run of its events, with one of msgspec's decoders. Valid text is never searched."""
    for escape in (_escape_names, _escape_strings):  # The first is far quicker, and usually enough.
        try:
            return decoder(text)
        except msgspec.DecodeError as error:
            malformed = re.match(r"JSON is malformed.*\(byte (\d+)\)", str(error))
            if malformed is None:
                raise
        text = escape(text, _last_sound_place(text, int(malformed[1])))
    return decoder(text)


def _last_sound_place(text: bytes, error: int) -> int:
    """A position shortly before an error that is in no string: the brace or comma before an event's `ph`."""
    key = max(text.rfind(b'"ph":', 0, error), 0)
    return max(text.rfind(b"{", 0, key), text.rfind(b",", 0, key), 0)


def _escape_names(text: bytes, start: int) -> bytes:
    return _with_escaped(text, [name.span(1) for name in _RAW_NAME.finditer(text, start)])


def _escape_strings(text: bytes, position: int) -> bytes:
    """Escape keys, values and elements, from a position outside any string as far as the first damage."""
    spans: list[tuple[int, int]] = []
    while True:
        while sound := _SOUND_STRINGS.match(text, position):
            position = sound.end()
        opening = _OPENING.match(text, position)
        if opening is None or (end := _closing_quote(text, opening.end() + 1, is_value=opening[1] == b":")) is None:
            return _with_escaped(text, spans)
        spans.append((opening.end() + 1, end))
        position = end + 1


def _closing_quote(text: bytes, start: int, *, is_value: bool) -> int | None:
    bound = _OUT_OF_BOUNDS.search(text, start, start + MAX_STRING_BYTES)
    stop = bound.end() if bound else start + MAX_STRING_BYTES
    for quote in (_VALUE_END if is_value else _OTHER_END).finditer(text, start, stop):
        raw = text[start : quote.start()]
        if text.startswith(b":", quote.end()):
            return None if _NOT_IN_A_KEY.search(raw) else quote.start()
        if b'"' not in raw or raw.count(b"{") <= raw.count(b"}"):  # Or else the quote belongs to JSON in the string.
            return None if _MEMBERS.search(_outside_brackets(raw)) else quote.start()
    return None


def _outside_brackets(raw: bytes) -> bytes:
    removed = 1
    while removed:
        raw, removed = _BRACKETED.subn(b"", raw)
    return raw


def _with_escaped(text: bytes, spans: list[tuple[int, int]]) -> bytes:
    if not spans:
        return text
    view, copied = memoryview(text), 0
    parts: list[bytes | memoryview] = []
    for start, end in spans:
        parts += [view[copied:start], msgspec.json.encode(text[start:end].decode(errors="replace"))[1:-1]]
        copied = end
    return b"".join((*parts, view[copied:]))
