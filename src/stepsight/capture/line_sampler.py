"""Which line of Python the job is on, sampled by a thread for as long as a window is open.

The thread needs the GIL for each sample, so while the job holds that the sample is late. After a switch interval
Python takes the GIL from the job, at the latest as its C call returns, and the job is then still on the call's line.
So a late sample stands for all the time by which it is late, and is taken by the first of stepsight's threads to get
the GIL. torch's own stack tracing would slow every Python call.
"""

from __future__ import annotations

import itertools
import sys
import threading
import time
from collections.abc import Callable, Iterable

from stepsight import markers
from stepsight.capture.line_names import find_caller, job_line
from stepsight.system.messages import attempt_quietly
from stepsight.system.stacks import innermost_frames
from stepsight.system.wakeups import urgent_tasks

_SAMPLES_AT_ONE_RATE = 10_000  # The rate then halves, so that a window of any length has few samples.
_ON_TIME_NS = 500_000  # A thread takes up to about this long to wake.


class LineSampler:
    """Samples the thread that makes it, until `stop`. A server gives `threads`, its changing list of busy ones.

    `on_line` gets a line, and the nanoseconds by which that sample was late, on one of stepsight's threads at a time.
    """

    def __init__(self, on_line: Callable[[str, int], None], threads: Iterable[int] | None = None) -> None:
        self._on_line = on_line
        self._threads = [threading.get_ident()] if threads is None else threads
        self._caller = find_caller(sys._getframe())
        self._last_line: str | None = None
        self._due_ns: int | None = None  # The next sample's time, until it is taken.
        self._sampling = threading.Lock()
        self._running = threading.Lock()  # Waiting on a lock holds the GIL for less time than waiting on an event.
        self._running.acquire()
        self._thread = threading.Thread(target=self._run, name="stepsight-lines", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        if self._running.locked():
            self._running.release()
        self._thread.join()

    def _run(self) -> None:
        urgent_tasks.add(self._sample_if_due)
        with attempt_quietly("sample the job's line"):
            for count in itertools.count():
                period_ns = markers.LINE_PERIOD_NS * 2 ** (count // _SAMPLES_AT_ONE_RATE)
                self._due_ns = time.perf_counter_ns() + period_ns
                if self._running.acquire(timeout=period_ns / 1e9):
                    break
                self._sample_if_due()
        urgent_tasks.discard(self._sample_if_due)
        with self._sampling:  # Another thread may be taking the last sample.
            self._due_ns = None

    def _sample_if_due(self) -> None:
        with self._sampling:
            if self._due_ns is not None and (late_ns := time.perf_counter_ns() - self._due_ns) >= 0:
                self._due_ns = None
                self._sample(late_ns)

    def _sample(self, late_ns: int) -> None:
        previous, self._last_line = self._last_line, self._current_line()
        if (line := self._last_line) is None:
            return
        # The job gave the GIL up by itself, as any torch call does, so it has left the line that held it.
        if _ON_TIME_NS < late_ns < sys.getswitchinterval() * 1e9 and line != previous:
            line = markers.BEFORE_LINE + line
        self._on_line(line, late_ns)

    def _current_line(self) -> str | None:
        """Of several threads, nothing says which one the GPU waits for, so none is sampled."""
        threads = set(self._threads)
        if len(threads) != 1:
            return None
        with innermost_frames() as frames:
            return job_line(frames.get(threads.pop()), self._caller)
