"""`StepDriver`: follows steps that come one after another, as a training loop's do."""

from __future__ import annotations

import atexit
import functools
import os
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Concatenate, ParamSpec

from stepsight import markers
from stepsight.capture import device
from stepsight.config.settings import Settings
from stepsight.live.run.clock import RunClock
from stepsight.live.run.laps import Event
from stepsight.report.summary import Summary
from stepsight.session.ending import end_job
from stepsight.session.results import ANALYSIS_TIMEOUT_S, HURRIED_WAIT_S
from stepsight.session.session import Session
from stepsight.session.step_ranges import StepRanges
from stepsight.session.step_run import StepRun
from stepsight.session.step_windows import StepWindows
from stepsight.session.window import Window
from stepsight.system.forks import in_forked_children
from stepsight.system.messages import Warner, attempt_quietly, log_failure

MAX_PAUSE_S = 30

_P = ParamSpec("_P")
_drivers: weakref.WeakSet[StepDriver] = weakref.WeakSet()
_inherited: list[object] = []  # Never freed: a forked child can't destroy its parent's CUDA events.


def _guarded(method: Callable[Concatenate[StepDriver, _P], None]) -> Callable[Concatenate[StepDriver, _P], None]:
    """A failure in the method becomes a warning, and a SIGTERM waits until the method is over."""

    @functools.wraps(method)
    def guarded(self: StepDriver, /, *args: _P.args, **kwargs: _P.kwargs) -> None:
        sigterm = self.session.sigterm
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


class StepDriver:
    """Is told by a front end where steps and phases begin and end, and drives a `Session` from that.

    A run lasts from the first step until `close`, and another run may follow. Only the thread that runs the steps may
    call it, except for `arm`. No failure of stepsight's gets past it.

    Attributes:
        marking: Whether a tool records this step's ranges. If none does, a front end need report only `data`.
        run_clock: Keeps the books of the whole run.
    """

    def __init__(
        self,
        settings: Settings,
        summaries: list[Summary],
        *,
        setup: Mapping[str, object] | None = None,
        stage: str | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        loggers: Sequence[Any] = (),
        key_prefix: str = "stepsight",
        torch_reserved: bool = False,
        model: Any = None,
    ) -> None:
        """`torch_reserved` says that the job has a torch profiler of its own, running or not.

        `setup` is what the front end knows of the job, such as its framework, for each window's `markers.JOB` mark.
        Without `model`, the job's `nn.Module`, each window looks for one.
        """
        if settings.stop_after_window and settings.skip is None:
            # Every rank has to know where the job ends, and only rank zero sees a trigger.
            settings = replace(settings, skip=Settings.skip)
        self._settings, self._world_size, self._stage = settings, world_size, stage
        self._windows = StepWindows(stage, torch_reserved, model, setup or {}, self.attempt)
        self._new_session = functools.partial(
            Session, settings, self, summaries=summaries, warner=Warner(), loggers=loggers, key_prefix=key_prefix
        )
        self._made_in = os.getpid()
        self._position = (0, 0)
        self._next_number = 0
        self._reset_process_state(rank)
        _drivers.add(self)

    def _reset_process_state(self, rank: int | None) -> None:
        self.session = self._new_session()
        self._meter = self.session.live.meter
        self.run_clock = RunClock(self._stage, self.position, self._meter.spoil_step)
        self._windows.use(self.session)
        self._run = StepRun(self.session, self._windows, self.run_clock, rank)
        self.ranges = StepRanges()
        self.marking = False
        self._running_in: int | None = None  # The process's id, during a run.
        self._idle_steps = range(0)  # Unscheduled steps, while nothing else needs a look at each one.
        self._in_idle_step = False
        self._launcher_awaits_step = True

    def leave_to_parent(self) -> None:
        """Called in a forked child. If the child goes on to mark steps, it begins a run of its own."""
        _inherited.append((self.session, self._windows.baseline, self.ranges))
        self.run_clock.unhook()
        was_armed = self.session.triggers.reason is not None
        self._reset_process_state(self._run.rank)
        if self._windows.first_number is not None:
            self.session.window_is_owed = False
        elif was_armed:  # The parent has run no step, so the request is for the child's.
            self.arm()

    def fail(self, action: str, error: Exception) -> None:
        """Warn of a failure, and close the open window, which the same failure could keep from ever ending."""
        self.session.warner.failed(action, error)
        if self.session.window is not None:
            with attempt_quietly("end a step"):
                self._abandon_step(ran=True)
            with attempt_quietly("close a window"):
                self._windows.close("stepsight failed")
        with attempt_quietly("restore the SIGTERM handler"):
            self.session.release_sigterm_if_idle()

    @contextmanager
    def attempt(self, action: str) -> Iterator[None]:
        """Keep a failure of the block away from the job."""
        try:
            yield
        except Exception as error:
            self.fail(action, error)

    def position(self) -> tuple[int, int]:
        return self._position

    def arm(self) -> None:
        self.session.triggers.arm()

    def begin_next_step(self) -> None:
        """For a front end whose steps have no numbers of their own."""
        if device.capturing_graph() or not self.begin_idle_step(self._next_number, self._next_number):
            self.begin_step()

    def begin_idle_step(self, number: int, global_step: int) -> bool:
        """A cheaper `begin_step`, for a step in which nothing can happen. Says whether this is such a step."""
        triggers = self.session.triggers
        if number not in self._idle_steps or self.ranges.in_step or Window.active is not None:
            return False
        if triggers.reason is not None or time.monotonic() >= triggers.next_poll_at:
            return False
        self._next_number, self._position = number, (number, global_step)
        self.ranges.in_step = self._in_idle_step = True
        self.run_clock.note((time.perf_counter(), Event.STEP, number))
        self._meter.begin_step()
        return True

    @_guarded
    def begin_step(self, number: int | None = None, global_step: int | None = None) -> None:
        """`global_step` is the step's place on the tracker's axis, where that is not its number."""
        if self.ranges.in_step or device.capturing_graph():  # A step that is being captured doesn't run.
            return
        self._next_number = number = self._next_number if number is None else number
        self._position = (number, number if global_step is None else global_step)
        if self._running_in is None:
            self._begin_run(number)
        self._end_job_if_done()
        self._windows.follow_schedule(*self._position)
        self.marking = self._run.tool_listens or Window.active is not None
        self.run_clock.note((time.perf_counter(), Event.STEP if Window.active is None else Event.PROFILED_STEP, number))
        if Window.active is None:
            self._meter.begin_step()
        else:  # It may be another driver's.
            self._meter.pause("window")
        self.ranges.begin_step(number, marked=self.marking)
        watches_each_step = self._settings.stop_after_window or self._settings.slow_factor
        busy = self.marking or self.session.results.pending or watches_each_step or self._launcher_awaits_step
        self._idle_steps = range(0) if busy else self._windows.unscheduled

    @_guarded
    def set_phase(self, name: str | None) -> None:
        """Report `data` in every step, and the other phases at least while `marking`."""
        step = self.ranges
        if step.in_step and (name == "data") != (step.phase == "data"):
            self.run_clock.note((time.perf_counter(), Event.FETCH if name == "data" else Event.FETCHED, 0))
            self._meter.set_fetching(name == "data")
        if self._in_idle_step:
            step.phase = name
            return
        step.set_phase(name)
        if self._windows.baseline.is_timing:
            self._windows.baseline.set_phase(name)

    @_guarded
    def begin_validation(self) -> None:
        """This and the next three don't affect windows. They may be repeated or unmatched, in a step or not."""
        self.run_clock.note((time.perf_counter(), Event.VALIDATION, 0))
        self._meter.pause("validation")

    @_guarded
    def end_validation(self) -> None:
        """The next step's start ends a validation too."""
        self.run_clock.note((time.perf_counter(), Event.VALIDATED, 0))
        self._meter.resume("validation")

    @_guarded
    def begin_checkpoint(self) -> None:
        self.run_clock.note((time.perf_counter(), Event.CHECKPOINT, 0))
        self._meter.pause("checkpoint")

    @_guarded
    def end_checkpoint(self) -> None:
        self.run_clock.note((time.perf_counter(), Event.CHECKPOINTED, 0))
        self._meter.resume("checkpoint")

    @_guarded
    def use_loader(self, batches: object) -> None:
        """Say what the coming steps are fetched from."""
        self._windows.loaders.use(batches)

    @_guarded
    def count_batch(self, batch: object) -> None:
        """Note the size of one of this step's batches. Front ends call it in every step, marked or not."""
        try:
            if self.session.window is None:
                self._meter.add_batch(batch)
            elif self.ranges.in_step and (window := self._windows.window) is not None:
                window.model.batches.add_batch(batch)
        except Exception as error:  # An odd batch must not cost the window. `attempt_quietly` would be slower.
            log_failure("count a batch", error)

    def end_step(self) -> None:
        if not self._in_idle_step:
            self._end_step()
            return
        self.run_clock.note((time.perf_counter(), Event.STEP_DONE, 0))
        self.ranges.in_step = self._in_idle_step = False
        self.ranges.phase = None
        self._next_number += 1
        self._meter.end_step()
        self._windows.baseline.end_step()

    @_guarded
    def _end_step(self) -> None:
        if not self.ranges.in_step:
            return
        self._meter.end_step()
        if self._launcher_awaits_step:
            self._launcher_awaits_step = False
            self.session.launch.replies.reached("step")
        window, number = self._windows.window, self._next_number
        if window is None:
            self._next_number += 1
            self.run_clock.note((time.perf_counter(), Event.STEP_DONE, 0))
            if (seconds := self._windows.baseline.end_step()) is not None:
                self.session.triggers.add_step_time("steps", seconds)
            self.ranges.end_step()
        elif window.lost_its_step:
            self.run_clock.note((time.perf_counter(), Event.STEP_DONE, 0))
            self._abandon_step(ran=True)
        else:
            self._next_number += 1
            self.run_clock.note((time.perf_counter(), Event.STEP_DONE, 0))
            if number == window.steps[-1] and not window.backend.sees_gpu:
                device.synchronize()  # Inside the step, or the CPU's clock would miss the end of the GPU's work.
            self.ranges.end_step()
            window.end_step(number)
        if window is not None and window.why_over:
            self._windows.close(window.why_over)
        self._end_job_if_done()

    @_guarded
    def end_step_late(self, seconds: float) -> None:
        """End a step that has been over for so long. Its range is too long by now, so a window leaves it out."""
        self.run_clock.note((time.perf_counter(), Event.WAS_OVER, round(seconds * 1e3)))
        self._meter.spoil_step()
        if self.session.window is None:
            self.end_step()
        else:
            self.drop_step(ran=True)

    @_guarded
    def drop_step(self, ran: bool) -> None:
        """End a step without counting it: one that was cut short (`ran`), or a fetch that found no more batches."""
        if self.ranges.in_step:
            self._abandon_step(ran)
            self.pause()

    @_guarded
    def pause(self) -> None:
        """The time until the next step belongs to no step."""
        self.run_clock.note((time.perf_counter(), Event.PAUSE, 0))
        self._meter.pause("pause")
        self._windows.baseline.pause()
        window = self._windows.window
        if window is None or self.ranges.in_step:
            return
        if window.why_over:
            self._windows.close(window.why_over)
        elif self._next_number >= window.steps.stop and not window.awaits_detail:
            self._windows.close()
        else:
            window.pause()

    @_guarded
    def check_pause(self) -> None:
        """Called now and then during a long pause, such as a validation."""
        window = self.session.window
        if window is None:
            self._windows.deliver()
        elif window.paused_at is not None and time.monotonic() - window.paused_at > MAX_PAUSE_S:
            self._windows.close_for_pause(f"the job paused for over {MAX_PAUSE_S} s")

    @_guarded
    def interrupt(self, why: str) -> None:
        self._abandon_step(ran=True)
        self._windows.baseline.pause()
        if self.session.window is not None:
            self._windows.close(why)

    @_guarded
    def close(self, error: BaseException | None = None, timeout_s: float = ANALYSIS_TIMEOUT_S) -> None:
        """End the run: close an open window, and wait for the results. `error` is what ended the job's loop."""
        if self._running_in != os.getpid():
            if self._made_in == os.getpid():
                self._run.warn_if_no_step(self._next_number)
            return
        self._running_in, self._idle_steps = None, range(0)
        atexit.unregister(self._close_at_exit)
        try:
            self.session.live.stop()  # First, since a tracker's run that has ended takes only one more delivery.
            self.interrupt("the run ended" if error is None else f"the run ended with {type(error).__name__}")
            self._run.finish(self._next_number, error, timeout_s)
        finally:
            self.session.sigterm.set_wanted(False)
            self.run_clock.release()

    def close_at_sigterm(self) -> None:
        self._close_at_exit(HURRIED_WAIT_S)

    def _close_at_exit(self, timeout_s: float = ANALYSIS_TIMEOUT_S) -> None:
        if self._running_in == os.getpid():
            self.close(timeout_s=timeout_s)
            with self.session.warner.attempt("log the last results"):
                self.session.flush_trackers(process_ends=True)

    def _begin_run(self, number: int) -> None:
        self._running_in = os.getpid()
        atexit.register(self._close_at_exit)
        self._run.begin(number, self._world_size, has_trainer=self._stage is not None, close=self.close)

    def _end_job_if_done(self) -> None:
        """Under `--stop-after-window`, every rank ends at the same step, so that none waits in a collective."""
        if self._settings.stop_after_window and self._run.is_past_window(self._next_number):
            with self.session.warner.attempt("finish the window"):
                device.synchronize()
            self.close()
            end_job(self.session.launch, self._windows.ranks.rank)

    def _abandon_step(self, ran: bool) -> None:
        if not self.ranges.in_step:
            return
        self._in_idle_step = False
        self.run_clock.note((time.perf_counter(), Event.STEP_CUT if ran else Event.NO_STEP, 0))
        self._meter.drop_step()
        if ran:
            self._next_number += 1
        if (window := self._windows.window) is not None:
            window.abandon_step(ran=ran)
        self.ranges.abandon_step(markers.CUT if ran else markers.VOID)


def _leave_to_parent() -> None:
    for driver in list(_drivers):
        driver.leave_to_parent()


in_forked_children(_leave_to_parent)
