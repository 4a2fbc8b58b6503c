"""Lightning's `callbacks_factory` entry point. Every Trainer calls it, so outside `stepsight run` it does nothing."""

from __future__ import annotations

import os
from typing import Any

from stepsight.config.launch import LAUNCH_VARIABLE, Launch
from stepsight.system.messages import Warner
from stepsight.system.switches import disabled


def callbacks() -> list[Any]:
    if LAUNCH_VARIABLE in os.environ and not disabled():
        with Warner().attempt("add the Lightning callback"):
            from stepsight.frontends.lightning.trial import silence_loggers
            from stepsight.lightning import LauncherCallback
            from stepsight.session.ending import follow_spawned_workers

            launch = Launch.read()
            if launch.repeat and launch.folder:
                silence_loggers(launch.folder)
            if launch.flags.get("stop_after_window"):
                follow_spawned_workers()
            return [LauncherCallback()]
    return []
