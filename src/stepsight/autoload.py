"""What gets stepsight into an unchanged job. Outside `stepsight run`, all of it does nothing.

Lightning calls `callbacks`, as an entry point. The launcher's `sitecustomize` calls the others.
"""

from __future__ import annotations

import os
from typing import Any

from stepsight.config.launch import LAUNCH_VARIABLE, Launch
from stepsight.frontends import auto
from stepsight.system.messages import Warner, attempt_quietly
from stepsight.system.switches import disabled


def _is_wanted() -> bool:
    return LAUNCH_VARIABLE in os.environ and not disabled()


def add_to_torch() -> None:
    """Called once the job has imported torch."""
    if _is_wanted():
        with Warner().attempt("look for the job's steps"):
            auto.start()
    elif disabled():
        with attempt_quietly("reply to the launcher"):
            Launch.read().replies.explained()


def add_to_transformers() -> None:
    """Called once the job has imported `transformers.trainer`."""
    if _is_wanted():
        with Warner().attempt("add the transformers callback"):
            from stepsight.frontends.huggingface.trial import silence_trackers
            from stepsight.huggingface import add_to_every_trainer

            add_to_every_trainer()
            if Launch.read().repeat:
                silence_trackers()


def callbacks() -> list[Any]:
    if _is_wanted():
        with Warner().attempt("add the Lightning callback"):
            from stepsight.frontends.lightning.trial import silence_loggers
            from stepsight.lightning import LauncherCallback
            from stepsight.session.ending import follow_spawned_workers

            auto.stand_down()
            launch = Launch.read()
            launch.replies.reached("front-end")
            if launch.repeat and launch.folder:
                silence_loggers(launch.folder)
            if launch.flags.get("stop_after_window"):
                follow_spawned_workers()
            return [LauncherCallback()]
    return []
