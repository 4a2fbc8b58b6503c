"""Which line of Python the job is on, sampled during a window's detail step.

A synchronization that costs time waits for the GPU with the GIL released, so a sample finds the line that made it.
torch's own stack tracing would slow every Python call.
"""

from __future__ import annotations

import os
import sys
import sysconfig
import threading
from collections.abc import Callable
from pathlib import Path
from types import FrameType

from stepsight.system.messages import attempt_quietly

PERIOD_S = 0.001
MAX_SAMPLES = 50_000
_LIBRARIES = (sysconfig.get_path("stdlib") + os.sep, str(Path(__file__).parents[1]) + os.sep, "<frozen")
_SKIPPED_PACKAGES = [f"-packages{os.sep}{name}{os.sep}" for name in ("torch", "stepsight")]


class LineSampler:
    """Samples the thread that makes it, until `stop`. `on_line` is given each sample, on the sampler's own thread."""

    def __init__(self, on_line: Callable[[str], None]) -> None:
        self._job_thread, self._on_line = threading.get_ident(), on_line
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="stepsight-lines", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()

    def _run(self) -> None:
        with attempt_quietly("sample the job's line"):
            for _ in range(MAX_SAMPLES):
                if self._stopping.wait(PERIOD_S):
                    return
                if line := job_line(sys._current_frames().get(self._job_thread)):
                    self._on_line(line)


def job_line(frame: FrameType | None) -> str | None:
    """The job's own line may be merely `trainer.fit()`, so the innermost one of a package other than torch goes too."""
    library = None
    while frame is not None:
        file = frame.f_code.co_filename
        if "-packages" not in file and not file.startswith(_LIBRARIES):
            return _text(frame) if library is None else f"{_text(frame)}, through {library}"
        if library is None and "-packages" in file and not any(name in file for name in _SKIPPED_PACKAGES):
            library = _text(frame)
        frame = frame.f_back
    return library


def _text(frame: FrameType) -> str:
    """Only the file's name is kept, with no folder and no source text."""
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno} in {frame.f_code.co_name}"
