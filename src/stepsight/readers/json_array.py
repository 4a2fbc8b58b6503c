"""Takes a long array of objects out of a JSON document a piece at a time, so that the whole is never in memory."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, TypeVar

import msgspec

from stepsight.readers import raw_strings
from stepsight.system.progress import Progress

_T = TypeVar("_T")

PIECE_BYTES = 2**17  # Small enough that each piece reuses the memory of the last, and stays in the cache.
TAKEN = b'"taken out by stepsight"'
_BETWEEN_OBJECTS = re.compile(rb'\}\s*,(?=\s*\{\s*")')
_WHOLE_DOCUMENT = re.compile(rb"(?:\xef\xbb\xbf)?\s*\[")
_OVERLAP = 256  # A key can straddle two pieces.


def take_out(path: Path, key: str, decode: Callable[[bytes], _T], receive: Callable[[_T], None]) -> bytes | None:
    """Decode runs of the array's first elements, each as an array, and return the document with TAKEN in their place.

    The array is the document itself, or the first one under `key`. The result is None if nothing was taken. The
    caller has to check that TAKEN is where it expects it, since the key can also occur deeper down.

    A cut is a guess, which may fall in a string, inside an element or past the array. But a run that starts at an
    element is valid JSON only if it ends at one. So after a wrong guess the run just grows.
    """
    size, held, taken = path.stat().st_size, b"", False
    with path.open("rb") as file, Progress("reading", "MiB") as progress:
        head = _through_bracket(file, key)
        while piece := file.read(max(PIECE_BYTES, len(held))):
            cut = _BETWEEN_OBJECTS.search(piece)
            if (
                cut
                and (run := _decode_if_valid(decode, b"".join((b"[", held, piece[: cut.start()], b"}]")))) is not None
            ):
                receive(run)
                held, taken = piece[cut.end() :], True
            else:
                held += piece
            progress.update(file.tell() >> 20, size >> 20)
    return b"".join((head, TAKEN, b",", held)) if taken else None


def _through_bracket(file: BinaryIO, key: str) -> bytearray:
    """Read as far as the bracket that opens the array, or else to the end."""
    opening = re.compile(rb'"%b"\s*:\s*\[' % re.escape(key).encode())
    head = bytearray(file.read(PIECE_BYTES))
    found = _WHOLE_DOCUMENT.match(head) or opening.search(head)
    while not found and (piece := file.read(PIECE_BYTES)):
        head += piece
        found = opening.search(head, len(head) - len(piece) - _OVERLAP)
    return head[: file.seek(found.end())] if found else bytearray()


def _decode_if_valid(decode: Callable[[bytes], _T], run: bytes) -> _T | None:
    try:
        return raw_strings.decode(decode, run if run.isascii() else run.decode(errors="replace").encode())
    except msgspec.ValidationError:  # No wrong cut causes this.
        raise
    except msgspec.DecodeError:
        return None
