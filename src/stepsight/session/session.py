"""`Session`: what a window needs in the job's process, whether its steps are a loop's or a server's calls."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeVar

from stepsight.capture.backend import Backend
from stepsight.capture.choose import advise_on_tool, choose_backend
from stepsight.capture.external import FORKED_UNDER_NSYS
from stepsight.capture.torch import cupti
from stepsight.config.launch import Launch
from stepsight.config.settings import DEFAULT_OUT_DIR, Settings
from stepsight.live.alerts import Alerts
from stepsight.live.alerts.alert import Alert
from stepsight.live.monitor import Monitor
from stepsight.report.run import closing_text
from stepsight.report.summary import Summary
from stepsight.session.results import Results, show
from stepsight.session.schedule import Schedule
from stepsight.session.sigterm.guard import SigtermGuard
from stepsight.session.sigterm.server import ServerSigtermGuard
from stepsight.session.triggers import Triggers
from stepsight.session.window import Window
from stepsight.summary import window_files
from stepsight.summary.run import Run
from stepsight.system.memory import release_freed_memory
from stepsight.system.messages import Warner, say
from stepsight.system.versions import too_old
from stepsight.trackers import Trackers
from stepsight.trackers.wandb.own_run import OwnRun

_W = TypeVar("_W", bound=Window)

_STEPS_PER_BLOCK, _CALLS_PER_BLOCK = 5, 20  # For `slow_factor`, which compares the medians of such blocks.


class Driver(Protocol):
    """Decides when a session's windows open and close. `StepDriver` does so for a loop, and `CallDriver` for calls."""

    def position(self) -> tuple[int, int]:
        """The latest step's number, and its place on the tracker's axis."""

    def interrupt(self, why: str) -> None:
        """Close the open window at once."""

    def close(self) -> None:
        """Close the open window, and wait until its results are logged."""

    def close_at_sigterm(self) -> None:
        """The same, with a short wait, in a process that is about to end."""


class Session:
    """Owns one process's schedule, triggers, trackers, live counters, results and SIGTERM guard.

    A window goes through `open_window`, `close_window` and `deliver`. One thread calls these: the job's own in
    training, and stepsight's in a server. A forked child makes a session of its own.

    Attributes:
        window: The open window, if there is one.
        window_is_owed: Whether a window is scheduled, and the user has had neither one nor a reason why not.
    """

    def __init__(
        self,
        settings: Settings,
        driver: Driver,
        *,
        summaries: list[Summary],
        warner: Warner,
        loggers: Sequence[Any] = (),
        key_prefix: str = "stepsight",
        server_run: OwnRun | None = None,
    ) -> None:
        """Only a server has a `server_run`, which is the W&B run that it starts where none is active."""
        self.settings, self.warner, self._driver, self._server_run = settings, warner, driver, server_run
        self._serves = server_run is not None
        self.launch = Launch.read()
        self.out_dir = settings.out_dir or Path(DEFAULT_OUT_DIR).absolute()
        self.schedule = Schedule(settings.skip, settings.count, settings.every)
        self.triggers = Triggers(settings, block_size=_CALLS_PER_BLOCK if self._serves else _STEPS_PER_BLOCK)
        self.trackers = Trackers(
            settings.trackers,
            loggers=loggers,
            prefix=key_prefix,
            out_dir=self.out_dir,
            launch=self.launch,
            warner=warner,
            profiles_calls=self._serves,
        )
        self.live = Monitor(settings, self.launch, self.out_dir, warner, driver.position)
        self.results = Results(settings, warner, on_summary=self._publish)
        self.summaries = summaries
        if self._serves:
            self.sigterm: SigtermGuard = ServerSigtermGuard(driver.close_at_sigterm)
        else:
            self.sigterm = SigtermGuard(driver.close_at_sigterm)
        self.window: Window | None = None
        self.window_is_owed = settings.skip is not None

    def advise_on_tool(self) -> None:
        advise_on_tool(self.launch, self.settings.tool, self.warner)
        if old := too_old("torch", getattr(sys.modules.get("torch"), "__version__", "")):
            self.warner.warn(f"{old} Layers, operators or whole windows may be missed.")
        if self._serves and self.launch.ncu_attaches:
            self.warner.warn(
                "each launch that ncu measures stalls a server. To measure fewer, add --server to `stepsight run`."
            )

    def choose_backend(self, *, torch_reserved: bool = False, many_ranks: bool = False) -> Backend:
        return choose_backend(
            self.launch,
            self.settings,
            self.warner,
            give_way=partial(self._driver.interrupt, "the job started a torch profiler of its own"),
            torch_reserved=torch_reserved,
            threads=self._serves,
            many_ranks=many_ranks,
        )

    def prepare_trackers(self) -> None:
        """Call before a window opens, in a process that will log it."""
        self.trackers.before_run_finishes(self._driver.close)
        self.trackers.hand_over(self.settings.upload_raw)

    def open_window(self, start: Callable[[], _W], *, trigger: str | None, new_baseline: bool) -> _W:
        """`start` makes the window, which starts its tool. `trigger` is a sentence on what asked for the window."""
        baseline_is_slowed = new_baseline and cupti.Cupti.attached
        with self.warner.attempt("guard the window from SIGTERM"):
            self.sigterm.set_wanted(True)
        self.window = window = start()
        window.job_facts["peak_tflops"] = self.settings.peak_tflops
        if self.launch.forked_under_nsys:
            window.notes.append(FORKED_UNDER_NSYS)
        if trigger:
            window.notes.append(trigger)
        if baseline_is_slowed:
            window.notes.append(cupti.LINGERS)
        return window

    def close_window(self, why: str) -> Window:
        """Stop the tool and start the analysis. `why` goes into the notes if the window is incomplete."""
        window, self.window = self.window, None
        assert window is not None
        with self.warner.attempt("record a window"):
            if recorded := window.close(why):
                analysis_pid = self.results.submit(recorded, is_part=window.shared_folder is not None)
                if self._server_run and self.trackers.wants_own_run():
                    self._server_run.log_when_summarized(recorded.file.parent, analysis_pid, self.settings.upload_raw)
        if window.has_steps:
            self.window_is_owed = False
        return window

    def deliver(self, timeout_s: float = 0) -> bool:
        """Log the live readings and the finished windows, and say whether there were any windows."""
        if readings := self.live.take():
            if self._server_run and self.trackers.wants_own_run():
                self._server_run.log_live(readings)
            self.trackers.log_live(readings, self._driver.close)
        delivered = self.results.deliver(timeout_s)
        if delivered:
            release_freed_memory()  # Since the window, the job's small allocations have spread over what it freed.
        return delivered

    def publish_run(self, run: Run, where_saved: str) -> None:
        """Called once at a run's end, on rank zero, after its last window and before the trackers are flushed."""
        say(f"{closing_text(run)}\n  {where_saved}")
        self.trackers.log_run(run)

    def new_alerts(self) -> Alerts | None:
        """For one run, if the user has asked for them."""
        if (after_s := self.settings.alert_after_s) is None:
            return None
        return Alerts(self.settings, after_s, send=self._alert, is_analysing=lambda: bool(self.results.pending))

    def release_sigterm_if_idle(self) -> None:
        if self.window is None and not self.results.pending:
            self.sigterm.set_wanted(False)

    def flush_trackers(self, *, process_ends: bool) -> None:
        """Wait for what the trackers are sending. Until the process ends, W&B rows may go on waiting for the job's."""
        if not (self.summaries or self.trackers.has_live):
            return
        if process_ends:
            self.trackers.flush()
        else:
            self.trackers.wait()

    def mention_unfinished_analysis(self) -> None:
        if self.results.pending:
            say(f"the analysis is still running, and will leave its summary under {self.out_dir}.")

    def _alert(self, alert: Alert) -> None:
        """In training, the thread that watches the job calls this, since the job's own may hang."""
        with self.warner.attempt("send an alert"):
            if self._serves:
                self.trackers.find_for_alerts()
            if self._server_run and self.trackers.wants_own_run():
                self._server_run.log_alert(alert)
            self.trackers.log_alert(alert, self._driver.position()[1])
            say(f"{alert.title}. {alert.text}")

    def _publish(self, summary: Summary, folder: Path) -> None:
        if not self.launch.launcher_reports:
            show(summary, folder)
        self.summaries.append(summary)
        self.live.publish_summary(summary)
        files = window_files(summary, folder, self.settings.upload_raw)
        for tracker in self.trackers.for_logging():
            with self.warner.attempt(f"log a window to {tracker}"):
                tracker.log(summary, files)
