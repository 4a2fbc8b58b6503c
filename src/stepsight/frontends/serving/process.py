"""The one driver and capture that a process's handlers share."""

from __future__ import annotations

import atexit
import threading

from stepsight.config.settings import Settings
from stepsight.frontends import auto
from stepsight.report.summary import Summary
from stepsight.session.calls.call import CallRegistry
from stepsight.session.calls.driver import CallDriver
from stepsight.system.forks import at_worker_exit, in_forked_children
from stepsight.system.messages import Warner, warn
from stepsight.trackers.wandb.own_run import OwnRun

summaries: list[Summary] = []

_lock = threading.RLock()
_settings: Settings | None = None
_has_options = False  # Whether a decorator has given options.
_driver: CallDriver | None = None
_retired: list[CallDriver] = []
_server_run = OwnRun()


def configure(settings: Settings, has_options: bool) -> None:
    """The last decorator to give options sets them for all, and calls are then counted from zero again."""
    global _settings, _has_options
    auto.stand_down()
    with _lock:
        if _settings is not None and (not has_options or settings == _settings):
            _has_options = _has_options or has_options
            return
        if (previous := _driver) is not None:
            if _has_options and not previous.calls.next_number():
                warn("a process's handlers share one capture, so the last @profiled's options hold for all.")
            previous.retire()
            _retired[:] = [each for each in (*_retired, previous) if not each.finished]
        _settings, _has_options = settings, has_options
        _start_afresh(settings, listen=True)


def _start_afresh(settings: Settings, listen: bool) -> None:
    global _driver
    summaries.clear()
    _driver = CallDriver(settings, summaries, _server_run, _close_at_exit)
    CallRegistry.current = _driver.calls
    if listen:  # Or else from the first call on.
        _driver.listen()


def arm() -> None:
    """Record a window as soon as possible. It returns at once, and can be called from any thread."""
    if _driver is not None:
        _driver.arm()


def close() -> None:
    """Close an open window, and wait until its results are saved and logged. Calls may follow."""
    _close(process_ends=False)


def _close(process_ends: bool = True) -> None:
    for each in filter(None, (*_retired, _driver)):
        each.close(process_ends=process_ends)
    with Warner().attempt("finish the W&B run"):
        _server_run.finish()


def _close_at_exit() -> None:
    """Exit handlers run last to first, so this one is registered anew, after those of the job's trackers."""
    atexit.unregister(_close)
    atexit.register(_close)
    at_worker_exit(_close)


def _leave_to_parent() -> None:
    """A forked worker gets a capture of its own. A parent that has made no calls is taken to be a server's."""
    global _lock
    _lock = threading.RLock()
    _retired.clear()
    _server_run.close_pipe()
    if _driver is not None and _settings is not None:
        _driver.leave_to_parent()
        _start_afresh(_settings, listen=not _driver.calls.next_number())


in_forked_children(_leave_to_parent)
