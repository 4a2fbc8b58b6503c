"""This process's heap, as its C library sees it."""

from __future__ import annotations

import ctypes
import functools
from contextlib import suppress

_UNUSED_HEAP_BYTES = 100_000  # With less in glibc's heap, another allocator, such as tcmalloc, has taken over.


class _HeapFigures(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in (
            *("arena", "ordblks", "smblks", "hblks", "hblkhd"),
            *("usmblks", "fsmblks", "uordblks", "fordblks", "keepcost"),
        )
    )


@functools.cache
def _glibc() -> ctypes.CDLL | None:
    with suppress(OSError):
        return ctypes.CDLL("libc.so.6")
    return None


def heap_bytes() -> int:
    """What is allocated now. Before glibc 2.33, and with other allocators, the resident size stands in for it."""
    if (mallinfo2 := getattr(_glibc(), "mallinfo2", None)) is not None:
        mallinfo2.restype = _HeapFigures
        figures = mallinfo2()
        if (allocated := int(figures.uordblks + figures.hblkhd)) > _UNUSED_HEAP_BYTES:
            return allocated
    import psutil

    return int(psutil.Process().memory_info().rss)


def release_freed_memory() -> None:
    """glibc keeps freed memory for later, and a window's events can leave hundreds of megabytes of it."""
    if (glibc := _glibc()) is not None:
        glibc.malloc_trim(0)
