"""Making one native call at a moment when no other thread of the process can run. It needs Linux's /proc.

Threads can't be stopped safely, so this waits until each is asleep in a way that rules it out:

- A thread that waits on a private futex with no timeout wakes only if another thread wakes it. Idle thread pools wait
  like that: OpenMP's, autograd's, and Python's own.
- A Python thread in `time.sleep` or in one of `_PYTHON_WAITS` needs the GIL to go on, and the caller keeps that.
- The threads in `_KNOWN_THREADS` may wake by themselves, but they do nothing for the job when they do.

Each thread's CPU clock must also stand still from before the check until the call, which shows that all were asleep
at the same time.
"""

from __future__ import annotations

import gc
import os
import platform
import re
import sys
import sysconfig
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import FrameType

from stepsight.system.polling import wait_until
from stepsight.system.stacks import innermost_frames

IDLE_TIMEOUT_S = 0.25  # For a busy thread to come to rest, as a loader's does once it has pinned the batches in hand.
_RETRY_S = 0.005
_TASKS = Path("/proc/self/task")
_SYSTEM_CALLS = {
    "x86_64": {"202": "futex", "230": "clock_nanosleep"},
    "aarch64": {"98": "futex", "115": "clock_nanosleep"},
}.get(platform.machine(), {})
_FUTEX_PRIVATE = 0x80
_UNTIL_MONOTONIC_TIME = [1, 1]  # CLOCK_MONOTONIC and TIMER_ABSTIME, as `time.sleep` asks from Python 3.11 on.
_LONG_SWITCH_INTERVAL_S = 60
_HAS_GIL = not sysconfig.get_config_var("Py_GIL_DISABLED")

# Each is a module and a function in it, which calls nothing native but a lock, a pipe or a socket.
_PYTHON_WAITS = {
    ("threading", "wait"),  # Events, conditions and queues.
    ("selectors", "select"),  # Event loops, and a DataLoader's pin-memory thread between batches.
    ("socket", "accept"),
    ("socket", "readinto"),
    ("multiprocessing.connection", "_recv"),
    ("torch._inductor.compile_worker.subproc_pool", "_recv_msg"),
    ("stepsight.session.sigterm.guard", "_await_signal"),
}
_PROFILER_THREAD = "stepsight-cupti"
# The profiler's own, the CUDA driver's own, and that of the memory allocator in pyarrow.
_KNOWN_THREADS = re.compile(_PROFILER_THREAD + "|cuda-EvtHandlr|cuda[0-9a-f]{11}|jemalloc_bg_thd")


@contextmanager
def naming_profiler_threads() -> Iterator[None]:
    """Put this around a profiler's start. Its threads have no name of their own, and take that of their creator."""
    name = Path("/proc/thread-self/comm")
    with ExitStack() as undo:
        with suppress(OSError):
            usual = name.read_bytes().removesuffix(b"\n")
            name.write_text(_PROFILER_THREAD)
            undo.callback(name.write_bytes, usual)
        yield


def call_alone(call: Callable[[], object], prepare: Callable[[], None]) -> list[str]:
    """Make `call`, which must keep the GIL. Or else return the names of the threads that could have run beside it.

    `prepare` may release the GIL. No other thread runs between it and `call`.
    """
    threads: list[int] = []

    def was_called() -> bool:
        nonlocal threads
        threads = _try_call(call, prepare)
        return not threads

    wait_until(was_called, IDLE_TIMEOUT_S, _RETRY_S)
    return sorted(set(map(_name, threads)))


def _try_call(call: Callable[[], object], prepare: Callable[[], None]) -> list[int]:
    cpu_times = {thread: _cpu_time(thread) for thread in _other_threads()}
    prepare()
    if awake := [thread for thread in _other_threads() if thread not in cpu_times or not _is_ruled_out(thread)]:
        return awake
    with _keeping_the_gil():
        for thread, before in cpu_times.items():
            if _cpu_time(thread) != before:
                return [thread]
        call()
    return []


@contextmanager
def _keeping_the_gil() -> Iterator[None]:
    """Python would hand it to a thread that has waited 5 ms, and so could a finalizer that the collector runs."""
    usual_interval, collects = sys.getswitchinterval(), gc.isenabled()
    try:
        gc.disable()
        sys.setswitchinterval(_LONG_SWITCH_INTERVAL_S)
        yield
    finally:
        sys.setswitchinterval(usual_interval)
        if collects:
            gc.enable()
        time.sleep(0)  # A thread that woke meanwhile is waiting out the long interval.


def _other_threads() -> set[int]:
    return set(map(int, os.listdir(_TASKS))) - {threading.get_native_id()}


def _cpu_time(thread: int) -> int | None:
    """None for a thread that has ended. Reading the clock keeps the GIL."""
    clock = ~thread << 3 | 6  # What pthread_getcpuclockid gives. Native threads have no handle to ask it with.
    try:
        return time.clock_gettime_ns(clock)
    except OSError:
        return None


def _is_ruled_out(thread: int) -> bool:
    try:
        number, *words = (_TASKS / str(thread) / "syscall").read_text().split()
    except OSError:
        return False
    if not number.isdecimal():  # It is running, or in a page fault.
        return False
    system_call, arguments = _SYSTEM_CALLS.get(number), [int(word, 16) for word in words]
    if system_call == "futex":
        _, operation, _, timeout, *_ = arguments
        if operation & _FUTEX_PRIVATE and not timeout:
            return True
    if (frame := _innermost_frame(thread)) is None:
        return bool(_KNOWN_THREADS.fullmatch(_name(thread)))
    if not _HAS_GIL:
        return False
    if system_call == "clock_nanosleep":
        return arguments[:2] == _UNTIL_MONOTONIC_TIME and "sleep" in frame.f_code.co_names
    return (frame.f_globals.get("__name__"), frame.f_code.co_name) in _PYTHON_WAITS


def _python_thread(thread: int) -> threading.Thread | None:
    return next((each for each in threading.enumerate() if each.native_id == thread), None)


def _innermost_frame(thread: int) -> FrameType | None:
    if (python_thread := _python_thread(thread)) is None:
        return None
    with innermost_frames() as frames:
        return frames.get(python_thread.ident or 0)


def _name(thread: int) -> str:
    if (python_thread := _python_thread(thread)) is not None:
        return python_thread.name
    try:
        name = (_TASKS / str(thread) / "comm").read_text(errors="replace")
        is_inherited = name == Path("/proc/self/comm").read_text(errors="replace")
    except OSError:
        return "a thread that has ended"
    return "an unnamed native thread" if is_inherited else name.strip()
