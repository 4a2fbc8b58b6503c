"""What the callbacks for Lightning and for transformers have in common."""

from __future__ import annotations

from typing import Any

from stepsight.config.options import Options
from stepsight.config.settings import make_settings
from stepsight.config.signatures import takes_options
from stepsight.frontends import auto
from stepsight.report.summary import Summary
from stepsight.session.steps import StepDriver
from stepsight.system.messages import Warner

ONLY_THE_FIRST = "only a Trainer's first StepsightCallback is used. For more windows, set every."


class BaseCallback:
    """Keeps the options and the summaries. It has a driver only while a Trainer's loop runs."""

    @takes_options(Options)
    def __init__(self, options: Options) -> None:
        """Profiles a window of the Trainer's steps, and logs its summary."""
        self._settings = make_settings(options)
        self.summaries: list[Summary] = []
        self._warner = Warner()
        self._armed = False
        self._driver: StepDriver | None = None
        self._steps: Any = None  # What follows the Trainer's loop, and reports to the driver.
        self._announce()

    def _announce(self) -> None:
        """Called once the callback has been made. An `__init__` in a subclass would hide the options."""

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_driver": None, "_steps": None}

    def arm(self) -> None:
        """Start a window at the next step. It can be called from any thread."""
        if (driver := self._driver) is None:
            self._armed = True
        else:
            driver.arm()

    def _attach(self, driver: StepDriver, steps: Any) -> None:
        auto.stand_down()
        self._driver, self._steps = driver, steps
        if self._armed:
            self._armed = False
            self.arm()
