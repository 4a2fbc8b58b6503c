"""Work that can't wait for its own thread, and falls to whichever of stepsight's threads wakes first.

When a long C call returns, Python hands the GIL to any one of the threads that are waiting for it. The job may get it
back before the others, so only that thread is sure to find the job where the call left it.
"""

from __future__ import annotations

import threading
from collections.abc import Callable

from stepsight.system.forks import in_forked_children
from stepsight.system.messages import attempt_quietly

urgent_tasks: set[Callable[[], None]] = set()  # They must be brief.


def run_urgent_tasks() -> None:
    """A thread that wakes now and then beside the job calls this first."""
    for task in tuple(urgent_tasks):
        with attempt_quietly("do another thread's urgent task"):
            task()


class StopEvent(threading.Event):
    """Ends a thread that polls. Each of that thread's waits for it ends with the urgent tasks."""

    def wait(self, timeout: float | None = None) -> bool:
        is_set = super().wait(timeout)
        run_urgent_tasks()
        return is_set


in_forked_children(urgent_tasks.clear)
