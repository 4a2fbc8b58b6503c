"""Finding the job's Python processes that ran without the launcher's `sitecustomize`, and so can't reply."""

from __future__ import annotations

import os
import re
import time
from contextlib import suppress
from pathlib import Path

import psutil

from stepsight.launcher.job import HOOK_FOLDER

_SHORTEST_PAUSE_S, _LONGEST_PAUSE_S = 0.2, 10
_OPTIONS = re.compile(r"(?: -[WX] ?\S+| -[bBdEiIOPqsSuv]+)*")  # Python's own, up to the script, -c or -m.


class UnhookedPythons:
    """Looks at a process and its descendants, ever less often.

    Attributes:
        latest: Why the latest such process had no hook, with the remedy.
        with_torch: The same, for one that had loaded torch.
    """

    def __init__(self, pid: int) -> None:
        self.latest: str | None = None
        self.with_torch: str | None = None
        self._pid = pid
        self._began = self._next_look = time.monotonic()

    def look(self) -> None:
        now = time.monotonic()
        if now < self._next_look or self.with_torch:
            return
        self._next_look = now + min(_SHORTEST_PAUSE_S + (now - self._began) / 20, _LONGEST_PAUSE_S)
        with suppress(psutil.Error):
            job = psutil.Process(self._pid)
            for process in (job, *job.children(recursive=True)):
                with suppress(psutil.Error, OSError):
                    if why := _why_unhooked(process):
                        self.latest = why
                        if b"libtorch_python" in Path(f"/proc/{process.pid}/maps").read_bytes():
                            self.with_torch = why


def _why_unhooked(process: psutil.Process) -> str | None:
    if not Path(process.exe()).name.startswith("python"):
        return None
    command = process.cmdline()
    options = _OPTIONS.match("".join(f" {word}" for word in command[1:]))
    if options and (flag := re.search(r" -[a-zOP]*([IES])", options[0])):
        return f"the job's Python runs with -{flag[1]}, which keeps stepsight from starting in it. Leave that out."
    variables = process.environ()  # Empty where the process has set its title.
    if variables and HOOK_FOLDER not in variables.get("PYTHONPATH", "").split(os.pathsep):
        return (
            "the job replaced PYTHONPATH, through which stepsight starts in it. Add to it instead, as in "
            "PYTHONPATH=$PYTHONPATH:src."
        )
    return None
