"""Ending the job after its window, which only `--deep` and `--stop-after-window` ask for."""

from __future__ import annotations

import os
import signal
from typing import NoReturn

from stepsight.config.launch import Launch
from stepsight.session.sigterm.guard import on_main_thread
from stepsight.system.messages import say

_PARENT_VARIABLE = "STEPSIGHT_ENDS_WITH_WORKERS"


class WindowDone(SystemExit):
    """Unwinds the job like `sys.exit(0)`, so that what follows its loop, such as saving the model, doesn't run."""


def end_job(launch: Launch, rank: int) -> NoReturn:
    launch.replies.report_end(rank)
    if not rank:
        say("the window is over, so the job ends here.")
        if os.environ.get(_PARENT_VARIABLE) == str(os.getppid()):
            os.kill(os.getppid(), _signal())
    raise WindowDone(0)


def end_server(launch: Launch) -> None:
    """A server is ended as its operator would end it. The launcher's signal reaches its other workers too."""
    say("the window is over, so the server gets SIGTERM.")
    if launch.folder:
        launch.replies.ask_for_sigterm()
    else:
        os.kill(os.getpid(), signal.SIGTERM)


def follow_spawned_workers() -> None:
    """Under ddp_spawn the script's own process would wait for ever for the result of workers that have ended."""

    def end(*_: object) -> NoReturn:
        raise WindowDone(0)

    if on_main_thread() and signal.getsignal(_signal()) is signal.SIG_DFL:
        signal.signal(_signal(), end)
        os.environ[_PARENT_VARIABLE] = str(os.getpid())


def _signal() -> int:
    return signal.SIGRTMIN + 7
