"""Which line of Python the job is on, sampled while a window is open.

A synchronization that costs time waits for the GPU with the GIL released, so a sample finds the line that made it.
torch's own stack tracing would slow every Python call.
"""

from __future__ import annotations

import os
import sys
import sysconfig
import threading
import time
from collections.abc import Callable
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

PERIOD_S = 0.002
MAX_SAMPLES = 50_000
_LIBRARIES = (sysconfig.get_path("stdlib") + os.sep, str(Path(__file__).parents[2]) + os.sep, "<frozen")
_SKIPPED_PACKAGES = [f"-packages{os.sep}{name}{os.sep}" for name in ("torch", "stepsight")]

_Line = tuple[CodeType, int]
_Site = tuple[_Line | None, _Line | None]  # The job's own line, and a library's that it led to.


class CallSites:
    """Samples the thread that makes it, from a thread of its own, until `stop`.

    Times count from the call of `mark_clock`, which ties them to the trace's clock.
    """

    def __init__(self, mark_clock: Callable[[], None]) -> None:
        self._job_thread = threading.get_ident()
        self._samples: list[tuple[int, _Site]] = []
        self._stopping = threading.Event()
        mark_clock()
        self._origin = time.perf_counter_ns()
        threading.Thread(target=self._run, name="stepsight-lines", daemon=True).start()

    def stop(self) -> dict[str, Any]:
        """As `readers.torch_context.Sites`. Only a file's name is kept, with no folder and no source text."""
        self._stopping.set()
        samples = list(self._samples)
        numbers = {site: number for number, site in enumerate(dict.fromkeys(site for _, site in samples))}
        return {
            "lines": [", through ".join(map(_text, filter(None, site))) for site in numbers],
            "times": [at - self._origin for at, _ in samples],
            "at": [numbers[site] for _, site in samples],
        }

    def _run(self) -> None:
        while not self._stopping.wait(PERIOD_S) and len(self._samples) < MAX_SAMPLES:
            site = _site(sys._current_frames().get(self._job_thread))
            if any(site):
                self._samples.append((time.perf_counter_ns(), site))


def _site(frame: FrameType | None) -> _Site:
    """The job's own line may be merely `trainer.fit()`, so the innermost one of a package other than torch goes too."""
    library = None
    while frame is not None:
        file, line = frame.f_code.co_filename, (frame.f_code, frame.f_lineno)
        if "-packages" not in file and not file.startswith(_LIBRARIES):
            return line, library
        if library is None and "-packages" in file and not any(name in file for name in _SKIPPED_PACKAGES):
            library = line
        frame = frame.f_back
    return None, library


def _text(line: _Line) -> str:
    code, number = line
    return f"{os.path.basename(code.co_filename)}:{number} in {code.co_name}"
