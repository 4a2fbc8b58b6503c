"""Lightning's `callbacks_factory` entry point. Every Trainer calls it, so outside `stepsight run` it does nothing."""

from __future__ import annotations

import os
from typing import Any

from stepsight.messages import Warner
from stepsight.settings import LAUNCH_VARIABLE, disabled


def callbacks() -> list[Any]:
    if LAUNCH_VARIABLE in os.environ and not disabled():
        with Warner().attempt("add the Lightning callback"):
            from stepsight.lightning import LauncherCallback

            return [LauncherCallback()]
    return []
