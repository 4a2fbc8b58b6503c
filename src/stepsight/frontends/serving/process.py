"""The one capture that a process's handlers share."""

from __future__ import annotations

import atexit
import sys
import threading

from stepsight.config.settings import Settings
from stepsight.report.summary import Summary
from stepsight.session.calls.call import Board
from stepsight.session.calls.driver import Controller
from stepsight.system.forks import in_forked_children
from stepsight.system.messages import Warner, warn
from stepsight.trackers.wandb.own_run import OwnRun

summaries: list[Summary] = []

_lock = threading.RLock()
_settings: Settings | None = None
_chosen = False  # Whether a decorator has given options.
_controller: Controller | None = None
_retired: list[Controller] = []
_own_run = OwnRun()


def configure(settings: Settings, chosen: bool) -> None:
    """The last decorator to give options sets them for all, and calls are then counted from zero again."""
    global _settings, _chosen
    with _lock:
        if _settings is not None and (not chosen or settings == _settings):
            _chosen |= chosen
            return
        if (previous := _controller) is not None:
            if _chosen and not previous.board.next_number():
                warn("a process's handlers share one capture, so the last @profiled's options hold for all.")
            previous.retire()
            _retired[:] = [each for each in (*_retired, previous) if not each.finished]
        _settings, _chosen = settings, chosen
        _start_afresh(settings, listen=True)


def _start_afresh(settings: Settings, listen: bool) -> None:
    global _controller
    summaries.clear()
    _controller = Controller(settings, summaries, _own_run, _close_at_exit)
    Board.current = _controller.board
    if listen:  # Or else from the first call on.
        _controller.triggers.listen(_controller.warner)


def arm() -> None:
    """Record a window as soon as possible. It returns at once, and can be called from any thread."""
    if _controller is not None:
        _controller.arm()


def close() -> None:
    """Close an open window, and wait until its results are saved and logged. Calls may follow."""
    _close(for_good=False)


def _close(for_good: bool = True) -> None:
    for each in filter(None, (*_retired, _controller)):
        each.close(for_good=for_good)
    with Warner().attempt("finish the W&B run"):
        _own_run.finish()


def _close_at_exit() -> None:
    """Exit handlers run last to first, so this one is registered anew, after those of the job's trackers."""
    atexit.unregister(_close)
    atexit.register(_close)
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing is not None and multiprocessing.parent_process() is not None:
        from multiprocessing.util import Finalize  # Its workers skip atexit.

        Finalize(None, _close, exitpriority=100)


def _leave_to_parent() -> None:
    """A forked worker gets a capture of its own. A parent that has made no calls is taken to be a server's."""
    global _lock
    _lock = threading.RLock()
    _retired.clear()
    _own_run.let_go()
    if _controller is not None and _settings is not None:
        _controller.stand_aside()
        _start_afresh(_settings, listen=not _controller.board.next_number())


in_forked_children(_leave_to_parent)
