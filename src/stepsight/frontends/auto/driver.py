"""The drivers of a plain loop, which find what the script doesn't mark."""

from __future__ import annotations

import sys
from contextlib import suppress
from threading import get_ident

from stepsight.config.options import Options
from stepsight.config.settings import Settings, make_settings
from stepsight.frontends.auto.hooks import hooks
from stepsight.frontends.auto.phases import PhaseMarker
from stepsight.frontends.auto.steps import StepFinder
from stepsight.report.summary import Summary
from stepsight.session.ending import WindowDone
from stepsight.session.results import ANALYSIS_TIMEOUT_S
from stepsight.session.steps import StepDriver
from stepsight.system.forks import at_worker_exit

_SETUP = {"framework": "loop"}


class LoopDriver(StepDriver):
    """Is told of steps by `Profiler`, and finds their phases."""

    def __init__(self, settings: Settings, summaries: list[Summary]) -> None:
        super().__init__(settings, summaries, setup=_SETUP)
        self._phases = PhaseMarker(self)

    def begin_next_step(self) -> None:
        try:
            super().begin_next_step()
            if hooks.listener is not self._phases and "torch._dynamo" in sys.modules:  # Any optimizer loads it.
                hooks.listen(self._phases)
                hooks.install()
            self._phases.thread = get_ident()
            self._phases.follow_step()
        except Exception as error:
            self._phases.fail(error)

    def close(self, /, error: BaseException | None = None, timeout_s: float = ANALYSIS_TIMEOUT_S) -> None:
        with self.attempt("stop following the loop"):
            self._phases.stop_following_model()
            if hooks.listener is self._phases:
                hooks.listen(None)
        super().close(error, timeout_s)


class ScriptDriver(StepDriver):
    """Finds its own steps, with the options that `stepsight run` was given. It closes as W&B's run or the job ends."""

    def __init__(self) -> None:
        super().__init__(make_settings(Options()), [], setup=_SETUP)
        self._finder = StepFinder(self)
        self.session.launch.replies.reached("optimizer")
        hooks.install()
        at_worker_exit(self._close_at_exit)
        self._finder.await_first_step()
        hooks.listen(self._finder)

    def close(self, /, error: BaseException | None = None, timeout_s: float = ANALYSIS_TIMEOUT_S) -> None:
        with self.attempt("end the last step"), suppress(WindowDone):
            self._finder.finish()
        if not self._finder.steps_done:  # The launcher says why, once for the whole job.
            self.session.window_is_owed = False
        super().close(error or getattr(sys, "last_value", None), timeout_s)

    def stand_down(self) -> None:
        """Steps that came to no window were only a warm-up for the script's own front end, and leave nothing."""
        hooks.listen(None)
        if self.session.window_is_owed and self.session.window is None:
            self.run_clock.discard()
        self.session.window_is_owed = False
        self.close()
