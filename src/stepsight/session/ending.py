"""Ending the job after its window, which only `--deep` and `--stop-after-window` ask for."""

from __future__ import annotations

import os
import signal
import threading
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from stepsight.config.settings import launch_details
from stepsight.system.messages import say

END_NOW = "end-now"  # A file in the private folder, for a job that can't end itself.
_PARENT_VARIABLE = "STEPSIGHT_ENDS_WITH_WORKERS"


class WindowDone(SystemExit):
    """Unwinds the job like `sys.exit(0)`, so that what follows its loop, such as saving the model, doesn't run."""


def end_job(rank: int) -> NoReturn:
    if folder := launch_details().get("folder"):
        with suppress(OSError):
            Path(folder, f"ended-{rank}").touch()
    if not rank:
        say("the window is over, so the job ends here.")
        if os.environ.get(_PARENT_VARIABLE) == str(os.getppid()):
            os.kill(os.getppid(), _signal())
    raise WindowDone(0)


def end_server() -> None:
    """A server is ended as its operator would end it. The launcher's signal reaches its other workers too."""
    say("the window is over, so the server gets SIGTERM.")
    if folder := launch_details().get("folder"):
        Path(folder, END_NOW).touch()
    else:
        os.kill(os.getpid(), signal.SIGTERM)


def ended_ranks(folder: Path) -> set[int]:
    return {int(file.name.removeprefix("ended-")) for file in folder.glob("ended-*")}


def forget_ended_ranks(folder: Path) -> None:
    (folder / END_NOW).unlink(missing_ok=True)
    for rank in ended_ranks(folder):
        (folder / f"ended-{rank}").unlink()


def follow_spawned_workers() -> None:
    """Under ddp_spawn the script's own process would wait for ever for the result of workers that have ended."""

    def end(*_: object) -> NoReturn:
        raise WindowDone(0)

    if threading.current_thread() is threading.main_thread() and signal.getsignal(_signal()) is signal.SIG_DFL:
        signal.signal(_signal(), end)
        os.environ[_PARENT_VARIABLE] = str(os.getpid())


def _signal() -> int:
    return signal.SIGRTMIN + 7
