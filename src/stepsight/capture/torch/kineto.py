"""Stopping torch's profiler and writing its trace, while other threads run on.

torch's own bindings hold the GIL through both, which takes seconds for a busy server's window. ctypes releases it, so
the same C++ functions are called that way. Their mangled names fix their arguments, but not their results or what
they expect of their caller. So this is done only on versions of torch on which the tests have run.
"""

from __future__ import annotations

import ctypes
import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from stepsight.errors import StepsightError
from stepsight.system import versions

TESTED_TORCH = ([2, 11], [2, 12], [2, 13], [2, 14])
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
    if (library := _library(torch.__version__)) is None:
        torch.autograd._disable_profiler().save(str(file))
        return False
    disable, save, destroy, delete, set_terminate = (library[name] for name in _SYMBOLS)
    disable.restype, set_terminate.restype = _UniquePointer, ctypes.c_void_p
    save.restype = destroy.restype = delete.restype = None
    with _surviving_cpp_exception(set_terminate, on_throw):
        result = ctypes.c_void_p(disable().address)
        path = os.fsencode(file)
        save(result, ctypes.byref(_String(text=path, size=len(path), capacity=(len(path), 0))))
        destroy(result)
        delete(result)
    return True


def _library(torch_version: str) -> ctypes.CDLL | None:
    """torch's C++ library, if this is a tested release that has the functions."""
    is_release = re.fullmatch(r"[\d.]+(\+.*)?", torch_version)  # Nightly builds and NVIDIA's are between releases.
    if is_release and versions.numbers(torch_version)[:2] in TESTED_TORCH:
        with suppress(OSError, AttributeError):
            library = ctypes.CDLL("libtorch_cpu.so", os.RTLD_NOLOAD)
            if all(hasattr(library, name) for name in _SYMBOLS):
                return library
    return None


@contextmanager
def _surviving_cpp_exception(set_terminate: Any, on_throw: Callable[[], None]) -> Iterator[None]:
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
