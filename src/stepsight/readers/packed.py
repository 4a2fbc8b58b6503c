"""Captures in gzip or xz, and the limits on what they unpack to."""

from __future__ import annotations

import gzip
import lzma
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path

from stepsight.errors import StepsightError
from stepsight.system.progress import Progress

_GZIP = b"\x1f\x8b"
MAGIC = (_GZIP, b"\xfd7zXZ")
_DAMAGE = (EOFError, gzip.BadGzipFile, lzma.LZMAError, zlib.error)
MAX_UNPACKED_BYTES = 8 * 2**30
MAX_EXPANSION, ANY_EXPANSION_BYTES = 500, 256 * 2**20


@contextmanager
def unpacked(path: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="stepsight-") as folder:
        plain = Path(folder, path.stem)
        try:
            _unpack(path, plain)
        except _DAMAGE as error:
            raise StepsightError(f"the compressed file is cut short or damaged ({error}). Copy it again.") from None
        except OSError as error:
            raise StepsightError(
                f"it could not be unpacked into {Path(folder).parent}: {error.strerror}. "
                "Set TMPDIR to a folder with room."
            ) from None
        yield plain


def head(path: Path, size: int) -> bytes:
    """A file's first bytes, unpacked if need be."""
    with path.open("rb") as file:
        try:
            return (_opened(file) if file.peek().startswith(MAGIC) else file).read(size)
        except _DAMAGE as error:
            raise StepsightError(f"{path.name} is cut short or damaged ({error}). Copy it again.") from None


def _opened(packed: BufferedReader) -> gzip.GzipFile | lzma.LZMAFile:
    return gzip.GzipFile(fileobj=packed) if packed.peek().startswith(_GZIP) else lzma.LZMAFile(packed)


def _unpack(path: Path, plain: Path) -> None:
    size = path.stat().st_size
    with path.open("rb") as packed, plain.open("wb") as target, Progress("unpacking", "MiB") as progress:
        source = _opened(packed)
        while chunk := source.read(2**24):
            written = target.tell() + len(chunk)
            if written > MAX_UNPACKED_BYTES:
                raise StepsightError(f"it unpacks to over {MAX_UNPACKED_BYTES / 2**30:g} GiB. Capture fewer steps.")
            if written > max(ANY_EXPANSION_BYTES, MAX_EXPANSION * packed.tell()):
                raise StepsightError(
                    f"it unpacks to over {MAX_EXPANSION} times its size, far more than a capture does. "
                    "If it is one, unpack it yourself."
                )
            target.write(chunk)
            progress.update(packed.tell() >> 20, size >> 20)
