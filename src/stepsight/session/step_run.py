"""What is started at a loop's first step, and finished when the loop ends."""

from __future__ import annotations

from collections.abc import Callable

from stepsight.capture import device, ranges
from stepsight.live.run.clock import RunClock
from stepsight.session.ranks import find_ranks
from stepsight.session.results import ANALYSIS_TIMEOUT_S, HURRIED_WAIT_S
from stepsight.session.session import Session
from stepsight.session.step_windows import StepWindows


class StepRun:
    """Starts and stops the triggers, the live readings and the whole run's clock for a `StepDriver`, on its thread.

    It can begin again after it has ended.

    Attributes:
        rank: This process's. It is None until a run begins, unless the front end knew it.
        tool_listens: Whether a tool records the ranges of every step, and not only a window's.
    """

    def __init__(self, session: Session, windows: StepWindows, clock: RunClock, rank: int | None) -> None:
        self._session, self._windows, self._clock = session, windows, clock
        self.rank = rank
        self.tool_listens = False

    def begin(self, number: int, world_size: int | None, *, has_trainer: bool, close: Callable[[], None]) -> None:
        """`number` is the first step's. `close` is called if the job finishes a tracker's run before its loop."""
        session, windows = self._session, self._windows
        if windows.first_number is None:
            windows.first_number = number
            session.schedule = session.schedule.for_run_from(number)
        ranks = find_ranks(session.launch, session.settings.ranks, self.rank, world_size, session.warner)
        windows.ranks, self.rank = ranks, ranks.rank
        if ranks.is_first:
            session.advise_on_tool()
            session.triggers.listen(session.warner)
            if not has_trainer:
                session.trackers.find_owners()
            session.trackers.expect_run(close)
        with session.warner.attempt("follow the whole run"):
            is_trial = session.launch.repeat or session.launch.ncu_socket or session.settings.stop_after_window
            if ranks.rank or is_trial:  # A trial's time is mostly the profiler's.
                self._clock.stand_down()
            else:
                self._clock.start(session.out_dir, session.warner, session.new_alerts())
        session.live.start(ranks.rank, has_steps=True)
        # The launcher's nsys records only in windows, but another rank may have opened one.
        only_in_windows = session.launch.nsys is not None and ranks.world_size == 1
        self.tool_listens = ranges.attached_domain() is not None and not only_in_windows

    def finish(self, steps_run: int, error: BaseException | None, timeout_s: float) -> None:
        """Call once the live readings have stopped and no window is open. It waits for the results and logs them."""
        session = self._session
        session.triggers.stop_listening()
        if not self.rank:
            self._windows.warn_if_no_window(steps_run, advise=error is None)
        if error is not None or timeout_s < ANALYSIS_TIMEOUT_S:
            session.results.hurry()
        if isinstance(error, KeyboardInterrupt | SystemExit):
            timeout_s = min(timeout_s, HURRIED_WAIT_S)
        self._windows.deliver(timeout_s)
        with session.warner.attempt("report the whole run"):
            if run := self._clock.stop(None if error is None else type(error).__name__):
                session.publish_run(run, self._clock.where_saved)
        session.flush_trackers(process_ends=False)  # A spawned worker may end without running its exit handlers.
        session.mention_unfinished_analysis()

    def warn_if_no_step(self, steps_run: int) -> None:
        """For a driver that is closed outside a run."""
        if self._windows.first_number is None and not (self.rank or device.global_rank()):
            self._windows.warn_if_no_window(steps_run, advise=True)

    def is_past_window(self, next_number: int) -> bool:
        """Whether the first window is over, with the step after its timed ones, which is its detail."""
        steps = self._session.schedule.upcoming(self._windows.first_number or 0)
        return steps is None or next_number > steps.stop
