"""The one step and window state machine. Front ends only tell it where steps and phases begin and end."""

from __future__ import annotations

import atexit
import functools
import os
import sys
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Concatenate, ParamSpec

from stepsight import markers
from stepsight.capture import device, ranges
from stepsight.capture.choose import advise_on_tool, choose_backend
from stepsight.capture.external import FORKED_UNDER_NSYS
from stepsight.capture.torch import cupti
from stepsight.config.launch import Launch
from stepsight.config.settings import DEFAULT_OUT_DIR, DEFAULTS, Settings
from stepsight.live.monitor import Monitor
from stepsight.session.baseline import Baseline
from stepsight.session.ending import end_job
from stepsight.session.ranks import Onlooker, Team, TeamWindow, join_team
from stepsight.session.results import ANALYSIS_TIMEOUT_S, HURRIED_WAIT_S, Results
from stepsight.session.schedule import Schedule
from stepsight.session.sigterm.guard import SigtermGuard
from stepsight.session.triggers import Triggers
from stepsight.session.window import ANOTHER_WINDOW, Recording
from stepsight.system.forks import in_forked_children
from stepsight.system.messages import Warner, attempt_quietly, say
from stepsight.trackers import Trackers

MAX_PAUSE_S = 30
_PACE_BLOCK = 5
_UNMARKED: ranges.Range = (None, None)
_COASTED: ranges.Range = (None, lambda: None)

_P = ParamSpec("_P")
_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


def _harmless(method: Callable[Concatenate[Engine, _P], None]) -> Callable[Concatenate[Engine, _P], None]:
    """A fault in profiling becomes a warning, and a SIGTERM waits until the call is over."""

    @functools.wraps(method)
    def guarded(self: Engine, /, *args: _P.args, **kwargs: _P.kwargs) -> None:
        sigterm = self._sigterm
        nested, sigterm.busy = sigterm.busy, True
        try:
            method(self, *args, **kwargs)
        except Exception as error:
            self.fail("profile a step", error)
        finally:
            sigterm.busy = nested
            if sigterm.received and not nested:
                sigterm.finish()

    return guarded


class Engine:
    def __init__(
        self,
        settings: Settings,
        *,
        stage: str | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        loggers: Sequence[Any] = (),
        key_prefix: str = "stepsight",
        torch_reserved: bool = False,
    ) -> None:
        """`torch_reserved` says that the job has a torch profiler of its own, running or not."""
        self.warner = Warner()
        self._settings = settings
        self._out_dir = settings.out_dir or Path(DEFAULT_OUT_DIR).absolute()
        # Every rank has to know where the job ends, and only rank zero sees a trigger.
        skip = DEFAULTS.skip if settings.stop_after_window and settings.skip is None else settings.skip
        self._schedule = Schedule(skip, settings.count, settings.every)
        self.triggers = Triggers(settings, _PACE_BLOCK)
        self._stage, self._rank, self._torch_reserved = stage, rank, torch_reserved
        self._world_size = world_size
        self._team = Team(0, 1, [0])  # Until the first step: the job may not have met its other ranks yet.
        self._loggers, self._key_prefix = loggers, key_prefix
        self._position = (0, 0)  # The latest step's number, and its place on the tracker's axis.
        self._made_in = os.getpid()
        self.next_number = 0
        self._first_number: int | None = None
        self._tried: range | None = None  # The latest window, recorded or not.
        self._owes_explanation = skip is not None
        self._reset_process_state()
        _engines.add(self)

    def _reset_process_state(self) -> None:
        """Set up what belongs to one process. A forked child starts with none of its parent's."""
        self._launch = Launch.read()
        self._trackers = Trackers(
            self._settings.trackers,
            loggers=self._loggers,
            prefix=self._key_prefix,
            out_dir=self._out_dir,
            launch=self._launch,
            warner=self.warner,
            starts_run=False,
        )
        self._live = Monitor(self._settings, self._launch, self._out_dir, self.warner, lambda: self._position)
        self.results = Results(
            self._trackers.for_logging, self._settings, self.warner, self._live.show, not self._launch.launcher_reports
        )
        self._sigterm = SigtermGuard(lambda: self._close_for_good(HURRIED_WAIT_S))
        self._baseline = Baseline()
        self._baseline_ms: float | None = None
        self.marking = False  # Whether anything records this step's ranges. If not, its phases can go unsaid.
        self._tool_listens = False
        self.phase: str | None = None
        self._step: ranges.Range | None = None
        self._phase: ranges.Range | None = None
        self._pid: int | None = None  # Set from the first step until `close`.
        self._recording: Recording | None = None
        self._calm = range(0)  # Steps in which the schedule asks for nothing.
        self._coasting = range(0)  # The same, while nothing else needs a look at each step.

    def leave_to_parent(self) -> None:
        """In a forked child. If it goes on to mark steps, it begins a run of its own."""
        if self._first_number is not None:
            self._inherited = dict(vars(self))  # Never freed: a child can't destroy its parent's CUDA events.
            summaries = self.results.summaries
            self._reset_process_state()
            self.results.summaries, self._owes_explanation = summaries, False
            self.triggers.take()

    def fail(self, action: str, error: Exception) -> None:
        """Warn of a fault, and close the open window: the same fault could keep it from ever reaching its end."""
        self.warner.failed(action, error)
        if self._recording is not None:
            with attempt_quietly("end a step"):
                if self._step is not None:
                    self._abandon_step(ran=True)
            with attempt_quietly("close a window"):
                self._stop_recording("stepsight failed")
        if not self.results.pending:
            with attempt_quietly("restore the SIGTERM handler"):
                self._sigterm.remove()

    @contextmanager
    def attempt(self, action: str) -> Iterator[None]:
        """Keep a failure of the block away from the job."""
        try:
            yield
        except Exception as error:
            self.fail(action, error)

    @property
    def in_step(self) -> bool:
        return self._step is not None

    @property
    def _has_logged(self) -> bool:
        return bool(self.results.summaries) or self._trackers.has_live

    def coast_into(self, number: int, global_step: int) -> bool:
        """A cheaper `begin_step`, for a step in which nothing can happen. Says whether this is one."""
        quiet = number in self._coasting and self._step is None and Recording.active is None
        if quiet and self.triggers.reason is None and time.monotonic() < self.triggers.look_at:
            self.next_number, self._position, self._step = number, (number, global_step), _COASTED
            return True
        return False

    @_harmless
    def begin_step(self, number: int | None = None, global_step: int | None = None) -> None:
        """`global_step` is the step's place on the tracker's axis, where that is not its number."""
        if self._step is not None or device.capturing_graph():  # A step that is being captured doesn't run.
            return
        if number is not None:
            self.next_number = number
        number = self.next_number
        self._position = (number, number if global_step is None else global_step)
        if self._pid is None:
            self._begin_run(number)
        if self._settings.stop_after_window:
            self._end_job_if_done()
        if not self._rank or self._team.records:
            self._follow_schedule(*self._position)
        else:
            self._calm = range(sys.maxsize)
            self.triggers.look()
        self.marking = self._tool_listens or Recording.active is not None
        self._step = ranges.begin(markers.STEP, number) if self.marking else _UNMARKED
        busy = self.marking or self.results.pending or self._settings.stop_after_window or self._settings.slow_factor
        self._coasting = range(0) if busy else self._calm

    @_harmless
    def set_phase(self, name: str | None) -> None:
        """The built-in phases never overlap: each ends the one before."""
        if self._step is not None and name != self.phase:
            previous, self._phase, self.phase = self._phase, None, name
            ranges.end(previous)
            if name is not None and self.marking:
                self._phase = ranges.begin(name)

    def end_step(self) -> None:
        if self._step is _COASTED:
            self._step = self.phase = None
            self.next_number += 1
            self._baseline.end_step()
            self._baseline.lap()
        else:
            self._end_step()

    @_harmless
    def _end_step(self) -> None:
        if self._step is None:
            return
        self.next_number += 1
        recording = self._recording
        last = recording is not None and self.next_number >= recording.steps.stop
        if recording is None:
            self._baseline.end_step()
            if (seconds := self._baseline.lap()) is not None:
                self.triggers.timed("steps", seconds)
        else:
            recording.whole_steps += 1
            if last and not recording.backend.sees_gpu:
                device.synchronize()  # Inside the step, or the host's clock would miss the GPU's end.
        self._end_ranges()
        if last:
            self._stop_recording()
        if self._settings.stop_after_window:
            self._end_job_if_done()

    @_harmless
    def drop_step(self, ran: bool) -> None:
        """End a step without counting it: one that was cut short (`ran`), or a fetch that found no more batches."""
        if self._step is not None:
            self._abandon_step(ran)
            self.pause()

    @_harmless
    def pause(self) -> None:
        """The time until the next step belongs to no step."""
        self._baseline.pause()
        if self._recording is None or self._step is not None:
            return
        if self.next_number >= self._recording.steps.stop:
            self._stop_recording()
        else:
            self._recording.pause()

    @_harmless
    def idle(self) -> None:
        """Called now and then during a pause."""
        recording = self._recording
        if recording is None:
            self._deliver()
        elif recording.paused_at is not None and time.monotonic() - recording.paused_at > MAX_PAUSE_S:
            self._stop_recording(f"the job paused for over {MAX_PAUSE_S} s")

    @_harmless
    def close(self, error: BaseException | None = None, patience_s: float = ANALYSIS_TIMEOUT_S) -> None:
        """Close an open window, and wait for the results. Steps may follow."""
        if self._pid != os.getpid():
            if self._first_number is None and self._made_in == os.getpid() and not (self._rank or device.global_rank()):
                self._explain_no_window()
            return
        self._pid, self._coasting = None, range(0)
        atexit.unregister(self._close_for_good)
        try:
            self._end_run(error, patience_s)
        finally:
            self._sigterm.remove()

    def _end_run(self, error: BaseException | None, patience_s: float) -> None:
        self._interrupt("the run ended" if error is None else f"the run ended with {type(error).__name__}")
        self.triggers.stop_listening()
        self._live.stop()
        if not self._rank:
            self._explain_no_window(advise=error is None)
        told_to_stop = isinstance(error, KeyboardInterrupt | SystemExit)
        if error is not None or patience_s < ANALYSIS_TIMEOUT_S:
            self.results.hurry()
        self._deliver(min(patience_s, HURRIED_WAIT_S) if told_to_stop else patience_s)
        if self._has_logged:
            self._trackers.settle()  # A spawned worker may end without running its exit handlers.
        if self.results.pending:
            say(f"the analysis is still running, and will leave its summary under {self._out_dir}.")

    def _begin_run(self, number: int) -> None:
        self._pid = os.getpid()
        atexit.register(self._close_for_good)
        if self._first_number is None:
            self._first_number = number
        self._team = join_team(self._launch, self._settings.ranks, self._rank, self._world_size, self.warner)
        self._rank = self._team.rank
        if not self._rank:
            advise_on_tool(self._launch, self._settings.tool, self.warner)
            self.triggers.listen(self.warner)
        self._live.start(self._rank)
        # The launcher's nsys records only in windows, but another rank may have opened one.
        only_in_windows = self._launch.nsys is not None and self._team.world_size == 1
        self._tool_listens = ranges.attached_domain() is not None and not only_in_windows

    def _end_job_if_done(self) -> None:
        """Every rank ends at the same step, so that none waits in a collective."""
        window = self._schedule.upcoming(self._first_number or 0)
        if window is None or self.next_number >= window.stop:
            with self.warner.attempt("finish the window"):
                device.synchronize()
            self.close()
            end_job(self._launch, self._rank or 0)

    def _close_for_good(self, patience_s: float = ANALYSIS_TIMEOUT_S) -> None:
        if self._pid == os.getpid():
            self.close(patience_s=patience_s)
            with self.warner.attempt("log the last results"):
                if self._has_logged:
                    self._trackers.flush()

    def _follow_schedule(self, number: int, global_step: int) -> None:
        if self._recording is not None and number not in self._recording.steps:
            self._stop_recording()
        if self._recording is not None:
            self._recording.resume()
            return
        if self.results.pending or self._live.readings:
            self._deliver()
        self.triggers.look()
        if number in self._calm and self.triggers.reason is None:
            return
        window, self._calm = self._schedule.upcoming(number), self._schedule.calm(number)
        asked = range(number, number + self._settings.count)
        if reason := self._take_trigger(asked, window):
            self._tried = self._schedule.upcoming(asked.stop - 1)  # It takes the place of one that it overlaps.
            if self._tried is not None and self._tried.start >= asked.stop:
                self._tried = None
            with self.attempt("record a window"):
                self._start_recording(asked, number, global_step, reason)
            return
        if window is None or window == self._tried:
            return
        if number in window:
            self._tried = window
            with self.attempt("record a window"):
                self._start_recording(window, number, global_step)
        elif not self.results.pending and number in self._schedule.baseline(window, self._first_number or 0):
            self._baseline.begin_step()  # While the last window is being stopped and analysed, no step is unprofiled.

    def _take_trigger(self, asked: range, scheduled: range | None) -> str | None:
        """The other ranks can't be told of it, so it gives way to a window that they are about to record."""
        reason = self.triggers.take()
        overlaps = self._team.merges and scheduled is not None and scheduled.start < asked.stop
        return None if overlaps or self._rank or self._settings.stop_after_window else reason

    def _start_recording(self, window: range, number: int, global_step: int, reason: str | None = None) -> None:
        owed, self._owes_explanation = self._owes_explanation, False
        if Recording.active is not None:
            self.warner.warn(ANOTHER_WINDOW)
            return
        if not self._rank:
            self._trackers.before_run_finishes(self.close)
            self._trackers.hand_over(self._settings.upload_raw)
        give_way = functools.partial(self._interrupt, "the job started a torch profiler of its own")
        team, selection = self._team, self._settings.selection
        backend = (
            choose_backend(self._launch, selection, self._torch_reserved, give_way, self.warner, many_ranks=team.merges)
            if team.records or reason
            else Onlooker(self._launch)
        )
        device.synchronize()
        by_host = self._baseline.recent_ms(_PACE_BLOCK if self.triggers.pace_changed else None) if reason else None
        fresh = self._baseline.take_ms()
        fresh = by_host or fresh
        self._baseline_ms = fresh or self._baseline_ms
        facts = {"stage": self._stage, "global_step": global_step, "baseline_ms": self._baseline_ms}
        slowed = fresh and cupti.Cupti.attached
        with self.warner.attempt("guard the window from SIGTERM"):
            self._sigterm.install()
        record = functools.partial(TeamWindow, team, window.start) if team.merges and not reason else Recording
        self._recording = record(backend, range(number, window.stop), self._out_dir, **facts, **team.facts)
        self._owes_explanation = owed
        if self._launch.forked_under_nsys:
            self._recording.notes.append(FORKED_UNDER_NSYS)
        if reason:
            self._recording.notes.append(reason + " Its baseline is from the host's clock." * bool(by_host))
        if slowed:
            self._recording.notes.append(cupti.LINGERS)
        if self._baseline_ms and not fresh:
            self._recording.notes.append("The windows are close together, so the baseline is an earlier window's.")
        if number > window.start:
            self._recording.notes.append(f"The run resumed inside the window, so step {number} includes its warm-up.")

    @_harmless
    def _interrupt(self, why: str) -> None:
        if self._step is not None:
            self._abandon_step(ran=True)
        self._baseline.pause()
        if self._recording is not None:
            self._stop_recording(why)

    def _abandon_step(self, ran: bool) -> None:
        self.next_number += ran
        if self._recording is not None:
            self._recording.cut_steps += ran
        try:
            ranges.mark(markers.CUT if ran else markers.VOID)
        finally:
            self._end_ranges()

    def _end_ranges(self) -> None:
        phase, step = self._phase, self._step
        self._phase = self._step = self.phase = None
        if step is not _UNMARKED:
            ranges.end(phase)
            ranges.end(step)

    def _stop_recording(self, why: str = "a step was cut short") -> None:
        recording, self._recording = self._recording, None
        assert recording is not None
        if recording.whole_steps < len(recording.steps):
            recording.notes.append(f"{recording.whole_steps} of {len(recording.steps)} {markers.CUT_SHORT}: {why}.")
        shared = recording.shared if isinstance(recording, TeamWindow) else None
        with self.warner.attempt("record a window"):
            if recorded := recording.stop():
                self.results.submit(recorded, is_part=shared is not None)
        if recording.has_steps:
            self._owes_explanation = False
        if shared is not None and recording.has_steps and not self._rank:
            with self.warner.attempt("merge the ranks' windows"):
                self.results.gather(shared, self._team.chosen)
        self._deliver()

    def _deliver(self, patience_s: float = 0) -> None:
        self._trackers.log_live(self._live.take(), self.close)
        if self.results.deliver(patience_s):
            self._baseline.pause()
        if not self.results.pending:
            self._sigterm.remove()

    def _explain_no_window(self, advise: bool = True) -> None:
        if not self._owes_explanation:
            return
        self._owes_explanation = False
        first, what = self._first_number or 0, self._stage or "the run"
        if window := self._schedule.upcoming(first):
            cause = f"ended after {self.next_number} steps, before its window at step {window.start}"
            cause += ". Lower skip" * advise
        else:
            cause = f"began at step {first}, after its window at step {self._schedule.skip}. Raise skip, or set every"
        self.warner.warn(f"nothing was recorded: {what} {cause}.")


def _leave_to_parent() -> None:
    for engine in list(_engines):
        engine.leave_to_parent()


in_forked_children(_leave_to_parent)
