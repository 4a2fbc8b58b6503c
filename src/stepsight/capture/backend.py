"""The small protocol behind which torch.profiler, nsys and ncu record a window."""

from __future__ import annotations

import subprocess
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass
class Recorded:
    """A stopped window's capture, and what the analysis process needs in order to read it."""

    file: Path
    notes: list[str] = field(default_factory=list)
    raw: Path | None = None  # An nsys report with secrets in it, which becomes `file` once they are removed.
    nsys: str | None = None  # The one that wrote it, and so can read it.
    writer: subprocess.Popen[bytes] | None = None  # Still writing the file; its stdout closes when it is done.
    steps: dict[str, Any] | None = None  # The summary's step figures, for a file that can't hold marks.


class Backend:
    """A way of recording. One instance records one window, and only the thread that runs the windows calls it.

    It gets `describe`, `start`, the calls that follow the steps, and `stop`. If `start` or `stop` raises, the tool must
    not be left recording.
    """

    makes_file = True
    sees_gpu = True
    marks = True  # Whether the window's edges are marked, which makes this process's steps count in a report.
    has_detail = False  # Whether it can record operators.
    # Records a sample of the job's line, and how late it was. Unlike the rest, it is called on the sampler's thread.
    add_line: Callable[[str, int], None] | None = None
    stall_s = 0.0  # How long it may hold up a server's kernels.
    why_cupti_stays: str | None = None  # Attached, after `stop`.

    @property
    def full(self) -> bool:
        """Whether its budget is spent, so that the window has to close. It may have stopped recording already."""
        return False

    def take_turn(self) -> bool:
        """Where worker processes share a tool, say whether this one can use it now."""
        return True

    def end_turn(self) -> None:
        pass

    def start(self, folder: Path) -> None:
        raise NotImplementedError

    def describe(self, steps: dict[str, Any]) -> None:
        """Called before `start` with the window's first step, its stage and its place on the tracker's axis."""

    def set_paused(self, paused: bool) -> None:
        """A hint that what follows belongs to no step, and need not be recorded."""

    def end_timed_step(self) -> bool:
        """Called after each of a loop's timed steps. Says whether the budget has room for another."""
        return True

    def prepare_detail(self) -> str | None:
        """Called after the timed steps, with `has_detail`. Gives the reason if this window can't have one."""
        return None

    def set_detail(self, on: bool) -> None:
        """Record operators and their shapes, or stop doing so."""

    def stop(self) -> Recorded | None:
        raise NotImplementedError

    def leave_to_parent(self) -> None:
        """Called in a child that was forked inside the window. The child must record nothing."""
