"""Saying so when the Lightning callback is given to Fabric, or to nothing that runs it."""

from __future__ import annotations

import atexit
import functools
import mmap
import multiprocessing
import os
import sys
from typing import Any

from stepsight.capture import device
from stepsight.config.launch import LAUNCH_VARIABLE
from stepsight.system.messages import Warner
from stepsight.system.switches import disabled

_INSTEAD = (
    "Start the job with `stepsight run -- python ...`, which needs no change to it, or mark its steps with "
    "`for batch in stepsight.Profiler().steps(loader)`."
)
_warner = Warner()
_accounted_for = mmap.mmap(-1, 1)  # A flag that forked processes share, since under ddp_fork they run the callback.


def keep_for_trainers(callback: Any, name: str, trainers: tuple[type, ...]) -> None:
    """Let only a Trainer's call reach this hook of the class, since `fabric.call` passes whatever the job likes."""
    own = vars(callback).get(name)

    @functools.wraps(getattr(callback, name))  # Lightning looks through this to see whether a hook is overridden.
    def guarded(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(args[0] if args else kwargs.get("trainer"), trainers):
            return warn_of_fabric()
        if own is None:  # A user's subclass may have another callback behind this one.
            return getattr(super(callback, self), name)(*args, **kwargs)
        return own(self, *args, **kwargs)

    setattr(callback, name, guarded)


def warn_of_fabric() -> None:
    if LAUNCH_VARIABLE in os.environ:
        advice = "`stepsight run` looks for the steps by itself, and takes the callback's options as flags."
    else:
        advice = _INSTEAD
    _warn(f"StepsightCallback needs a Lightning Trainer, and does nothing in Fabric. {advice}")
    account_for_callback()


def expect_a_trainer() -> None:
    """Warn at exit unless some callback has been accounted for by then."""
    atexit.unregister(_warn_if_unused)
    atexit.register(_warn_if_unused)


def account_for_callback() -> None:
    """Call when a callback has run, or may run in another process."""
    _accounted_for[0] = True


def _warn_if_unused() -> None:
    failed = hasattr(sys, "last_value")
    is_worker = multiprocessing.parent_process() is not None  # A spawned one runs the top of the script again.
    if not (_accounted_for[0] or failed or is_worker or LAUNCH_VARIABLE in os.environ):
        _warn(
            "nothing was recorded: a StepsightCallback was made, and no Lightning Trainer ran it. Pass it in "
            f"Trainer(callbacks=[...]). Is there no Trainer? {_INSTEAD}"
        )


def _warn(text: str) -> None:
    with _warner.attempt("explain the callback"):
        if not disabled() and not device.global_rank():
            _warner.warn(text)
