"""Stopping torch's profiler and writing its trace, while other threads run on.

torch's own bindings hold the GIL through both, which takes seconds for a busy server's window. ctypes releases it, so
the same C++ functions are called that way. Their mangled names fix their arguments.
"""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from stepsight.errors import StepsightError

_SYMBOLS = (
    "_ZN5torch8autograd8profiler15disableProfilerEv",
    "_ZN5torch8autograd8profiler14ProfilerResult4saveERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE",
    "_ZN5torch8autograd8profiler14ProfilerResultD1Ev",
    "_ZdlPv",  # operator delete
    "_ZSt13set_terminatePFvvE",
)
_Handler = ctypes.CFUNCTYPE(None)


class _UniquePointer(ctypes.Structure):
    """C++ returns it through memory. The padding makes ctypes expect that."""

    _fields_ = (("address", ctypes.c_void_p), ("padding", ctypes.c_void_p * 7))


class _String(ctypes.Structure):
    """libstdc++'s std::string."""

    _fields_ = (("text", ctypes.c_char_p), ("size", ctypes.c_size_t), ("capacity", ctypes.c_size_t * 2))


def stop_and_save(torch: Any, file: Path, on_throw: Callable[[], None]) -> bool:
    """Call on the thread that started the profiler. Says whether the GIL could be released.

    If torch throws, `on_throw` is called, and this function never returns.
    """
    if not torch.autograd._profiler_enabled():  # There would be no trace behind the result.
        raise StepsightError("something else has stopped torch's profiler.")
    try:
        library = ctypes.CDLL("libtorch_cpu.so", os.RTLD_NOLOAD)
        disable, save, destroy, delete, set_terminate = (library[name] for name in _SYMBOLS)
    except (OSError, AttributeError):
        torch.autograd._disable_profiler().save(str(file))
        return False
    disable.restype, set_terminate.restype = _UniquePointer, ctypes.c_void_p
    save.restype = destroy.restype = delete.restype = None
    with _outliving_a_throw(set_terminate, on_throw):
        result, path = ctypes.c_void_p(disable().address), os.fsencode(file)
        save(result, ctypes.byref(_String(path, len(path), (len(path), 0))))
        destroy(result)
        delete(result)
    with suppress(AttributeError):  # glibc would keep the freed events' memory, which can be gigabytes.
        library.malloc_trim(0)
    return True


@contextmanager
def _outliving_a_throw(set_terminate: Any, on_throw: Callable[[], None]) -> Iterator[None]:
    """ctypes can't catch a C++ exception, and an uncaught one aborts the process. Here it costs only this thread."""
    thread = threading.get_ident()

    @_Handler  # type: ignore[untyped-decorator]
    def handle() -> None:
        set_terminate(usual)
        if threading.get_ident() != thread:
            _Handler(usual.value or 0)()
        on_throw()
        threading.Event().wait()

    usual = ctypes.c_void_p(set_terminate(handle))
    try:
        yield
    finally:
        set_terminate(usual)
