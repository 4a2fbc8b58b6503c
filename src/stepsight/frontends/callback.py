"""What the callbacks for Lightning and for transformers have in common."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

from stepsight.config.ranks import RanksOption
from stepsight.config.settings import DEFAULTS, front_end_settings
from stepsight.report.summary import Summary
from stepsight.session.steps import Engine
from stepsight.system.messages import Warner

ONLY_THE_FIRST = "only a Trainer's first StepsightCallback is used. For more windows, set every."


class BaseCallback:
    def __init__(
        self,
        skip: int | None = 20,
        count: int = 5,
        *,
        every: int | None = None,
        out_dir: str | os.PathLike[str] | None = None,
        trackers: Iterable[Any] | None = None,
        tool: str | None = None,
        upload_raw: bool = False,
        launch_skip: int | None = None,
        launch_count: int | None = None,
        kernel: str | None = None,
        slow_factor: float | None = None,
        cooldown_s: float = DEFAULTS.cooldown_s,
        max_disk_gb: float | None = DEFAULTS.max_disk_gb,
        live_interval_s: float | None = DEFAULTS.live_interval_s,
        dcgm_url: str | None = None,
        prometheus: bool | int | str | None = None,
        ranks: RanksOption = None,
    ) -> None:
        self._settings = front_end_settings(locals())
        self.summaries: list[Summary] = []
        self._warner = Warner()
        self._armed = False
        self._engine: Engine | None = None
        self._steps: Any = None  # What follows the Trainer's loop, while it runs.

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_engine": None, "_steps": None}

    def arm(self) -> None:
        """Start a window at the next step. It can be called from any thread."""
        if (engine := self._engine) is None:
            self._armed = True
        else:
            engine.triggers.arm()

    def _attach(self, engine: Engine, steps: Any) -> None:
        engine.results.summaries = self.summaries
        self._engine, self._steps = engine, steps
        if self._armed:
            self._armed = False
            self.arm()
