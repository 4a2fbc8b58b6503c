"""`CallDriver`: opens and closes windows of a server's calls, which overlap, from a thread of its own."""

from __future__ import annotations

import os
import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from statistics import median, mode
from typing import NamedTuple
from urllib.parse import quote

from stepsight.capture import device, ranges
from stepsight.capture.budget import SPENT
from stepsight.config.settings import Settings
from stepsight.report.summary import Summary
from stepsight.session.baseline import baseline_facts
from stepsight.session.calls.call import CallRegistry
from stepsight.session.calls.window import CallWindow
from stepsight.session.ending import end_server
from stepsight.session.results import ANALYSIS_TIMEOUT_S, HURRIED_WAIT_S
from stepsight.session.session import Session
from stepsight.session.sigterm.guard import on_main_thread
from stepsight.session.window import Window
from stepsight.system.generators import running_loop
from stepsight.system.messages import Warner
from stepsight.system.polling import wait_until
from stepsight.system.wakeups import run_urgent_tasks
from stepsight.trackers.wandb.own_run import OwnRun

LONE_CALL_WAIT_S = 0.1
KEPT_SUMMARIES = 20
_NEVER = 2**62  # A call's number that is never reached.
_BASELINE_CALLS = 200
_TICK_S, _RECORDING_TICK_S = 0.2, 0.01
_STOP_WAIT_S = 120


class _CloseRequest(NamedTuple):
    """Asks the driver's thread to close the open window and, with a timeout, to wait for the results too."""

    why: str
    timeout_s: float | None
    done: threading.Event


class _Retry(NamedTuple):
    """The second try of a window in which no call came."""

    first_call: int
    trigger: str | None


class CallDriver:
    """Drives a `Session` for the calls in a `CallRegistry`, so that no call waits for a tool or a tracker.

    Its thread starts at the first call, and runs until the driver is retired. Any thread may call the public methods,
    which pass requests to that one.
    """

    def __init__(
        self, settings: Settings, summaries: list[Summary], server_run: OwnRun, on_start: Callable[[], None]
    ) -> None:
        """`on_start` is called when the thread starts: at the first call, or at `arm`."""
        self.calls = CallRegistry(self._on_call)
        self._warner = Warner()
        with self._warner.attempt("mark calls"):
            self.calls.nvtx = ranges.attached_domain()
        self._session = Session(settings, self, summaries=summaries, warner=self._warner, server_run=server_run)
        self._alerts = self._session.new_alerts()
        self._settings, self._server_run, self._on_start, self._pid = settings, server_run, on_start, os.getpid()

        # None only wakes the thread. A SimpleQueue is safe in a signal handler.
        self._requests: queue.SimpleQueue[_CloseRequest | None] = queue.SimpleQueue()
        self._start_lock = threading.Lock()  # Held for good by whoever starts the thread.
        self._thread: threading.Thread | None = None
        self._window_opened = threading.Event()  # Replaced for each window.
        self._thread_woken = self._a_call_waited = False  # Each happens once for a window.
        self._retired = False

        self._reached = -1  # The next call's number, when a call last found that a window was wanted.
        self._next_scheduled = self._scheduled_from(0)
        self._retry: _Retry | None = None
        self._retry_if_empty: _Retry | None = None  # For the open window, unless it is a second try itself.
        self._live_starts_after: int | None = 0  # A number of calls, while the live counters are stopped.
        self._durations: list[tuple[str, float]] = []  # The handlers and seconds of the latest unprofiled calls.

    # These run on the job's threads.

    def listen(self) -> None:
        self._session.triggers.listen(self._warner)

    def arm(self) -> None:
        with self._warner.attempt("ask for a window"):
            self._session.triggers.arm()
            self.calls.notify_from = 0
            self._on_call(self.calls.next_number() - 1, False)

    def position(self) -> tuple[int, int]:
        latest = max(self.calls.next_number() - 1, 0)
        return latest, latest

    def interrupt(self, why: str) -> None:
        self._request_close(why, timeout_s=None)

    def close(self, timeout_s: float = ANALYSIS_TIMEOUT_S, *, process_ends: bool = False) -> None:
        """Close an open window, and wait for the results. Calls may follow."""
        if self._pid != os.getpid():
            return
        session = self._session
        if process_ends:
            self._retired = True
        with self._warner.attempt("finish the last window"):
            self._request_close("the process ended" if process_ends else "close() was called", timeout_s)
            session.flush_trackers(process_ends=process_ends)
            session.mention_unfinished_analysis()
        with self._warner.attempt("restore the SIGTERM handler"):
            session.sigterm.set_wanted(False)
        if process_ends and session.window_is_owed and (calls := self.calls.next_number()):
            self._warner.warn(
                f"nothing was recorded: the process ended after call {calls - 1}. Calls count from skip="
                f"{self._settings.skip} on, once recording has started. For a loop, use stepsight.Profiler."
            )

    def close_at_sigterm(self) -> None:
        """The analysis outlives the process. So a server's own handler waits for it only if we must log its result."""
        with self._warner.attempt("finish the last window"):
            can_skip_analysis = self._session.sigterm.job_has_handler and not self._session.trackers.find()
            self.close(0 if can_skip_analysis else HURRIED_WAIT_S, process_ends=True)

    def retire(self) -> None:
        """Record no more, and wait for nothing."""
        self._retired, self._session.window_is_owed = True, False
        self._session.triggers.stop_listening()
        self._requests.put(_CloseRequest("the options changed", None, threading.Event()))

    def leave_to_parent(self) -> None:
        """Called in a forked child, where the thread and its window stay with the parent."""
        self._retired = True
        self.calls.ended_in_window = None

    @property
    def finished(self) -> bool:
        return self._retired and not (self._thread and self._thread.is_alive())

    def _request_close(self, why: str, timeout_s: float | None) -> None:
        thread = self._thread
        if thread is None or not thread.is_alive() or thread is threading.current_thread():
            return
        self._requests.put(request := _CloseRequest(why, timeout_s, threading.Event()))
        # Each look waits on the event, and so ends the moment that the request is done.
        limit_s = _STOP_WAIT_S + (timeout_s or 0)
        wait_until(lambda: request.done.wait(_TICK_S) or not thread.is_alive(), limit_s, interval_s=0)

    def _on_call(self, number: int, begins: bool) -> None:
        """Called as a call begins and as it ends, when a window may be near."""
        try:
            if self._retired or self._pid != os.getpid():
                return
            next_call = number if begins else number + 1
            opened, wanted = self._window_opened, self._wants_window(next_call)
            self._start_thread()
            in_loop = running_loop() is not None
            self._session.trackers.in_server = in_loop or not on_main_thread()
            if not wanted:
                return
            # A lone call holds up no other by waiting, and a script's calls would outrun the window.
            waits = begins and not (self._a_call_waited or in_loop or self.calls.open)
            if waits:
                self._a_call_waited = True
                self.calls.waiting.add(number)
            self._reached = max(self._reached, next_call)
            if not self._thread_woken:
                self._thread_woken = True
                self._requests.put(None)
            if waits:
                opened.wait(LONE_CALL_WAIT_S)
                self.calls.waiting.discard(number)
        except Exception as error:
            self._warner.failed("profile calls", error)

    def _start_thread(self) -> None:
        if self._thread is None and self._start_lock.acquire(blocking=False):
            self._on_start()
            self._session.launch.replies.reached("step")
            self.listen()
            self._thread = threading.Thread(target=self._run, name="stepsight", daemon=True)
            self._thread.start()

    def _wants_window(self, next_call: int) -> bool:
        window = self._session.window
        if self._retired or (window is not None and next_call < window.steps.stop):
            return False
        return self._session.triggers.reason is not None or next_call >= self._next_due()

    def _next_due(self) -> int:
        retry = self._retry
        return self._next_scheduled if retry is None else min(self._next_scheduled, retry.first_call)

    def _scheduled_from(self, number: int) -> int:
        steps = self._session.schedule.starting_from(number)
        return _NEVER if steps is None else steps.start

    # These run on the driver's thread.

    def _run(self) -> None:
        session = self._session
        with self._warner.attempt("profile calls"):
            session.advise_on_tool()
            self._choose_calls_to_notify()
            self._start_live()
        while not self._retired or not self._requests.empty() or session.window or session.results.pending:
            request = None
            with suppress(queue.Empty):
                request = self._requests.get(timeout=_RECORDING_TICK_S if session.window else _TICK_S)
            run_urgent_tasks()
            with self._warner.attempt("profile calls"):
                self._handle(request)
            if request is not None:
                request.done.set()
            with self._warner.attempt("profile calls"):
                session.sigterm.set_wanted(bool(session.window or session.results.pending) and not self._retired)
                self._choose_calls_to_notify()
        with self._warner.attempt("stop live counters"):
            session.live.stop()

    def _handle(self, request: _CloseRequest | None) -> None:
        try:
            if request is None:
                self._tick()
            else:
                self._close_on_request(request)
        except Exception:
            if self._session.window is not None:  # The same failure could keep it from ever closing.
                self._close_window("stepsight failed")
            raise

    def _choose_calls_to_notify(self) -> None:
        busy = self._session.window or self._session.triggers.reason
        self.calls.notify_from = 0 if busy else self._next_due() - 1

    def _start_live(self) -> None:
        after = self._live_starts_after
        if after is not None and self.calls.next_number() > after and not self._retired:
            self._live_starts_after = None
            self._session.live.start(device.global_rank())

    def _tick(self) -> None:
        session = self._session
        self._take_durations()
        self._start_live()
        session.triggers.poll()
        if isinstance(window := session.window, CallWindow):
            window.look_for_model()
            limit_s = self._settings.time_limit_s + window.backend.stall_s
            if window.is_complete() or window.backend.full:
                self._close_window(SPENT)
            elif time.monotonic() - window.opened_at > limit_s:
                self._close_at_time_limit(f"the time limit of {limit_s:g} s passed")
        if session.window is None and self._wants_window(self._reached):
            self._open_window()
        if session.window is None:
            session.deliver()
        del session.summaries[:-KEPT_SUMMARIES]

    def _close_on_request(self, request: _CloseRequest) -> None:
        if self._session.window is not None:
            self._close_window(request.why)
        if request.timeout_s is not None:
            self._session.live.stop()
            self._live_starts_after = self.calls.next_number()
            self._session.deliver(request.timeout_s)

    def _take_durations(self) -> None:
        for _ in range(len(self.calls.durations)):
            handler, seconds = self.calls.durations.popleft()
            self._durations.append((handler, seconds))
            self._session.triggers.add_step_time(f"calls of {handler}", seconds)
            if self._alerts:
                self._alerts.add_call(handler, self.position()[0], seconds)
                self._alerts.send_due()
        del self._durations[:-_BASELINE_CALLS]

    def _open_window(self) -> None:
        session, settings = self._session, self._settings
        if Window.active is not None:
            return
        if settings.ranks is not None and device.global_rank() not in settings.ranks:
            session.triggers.take()
            self._next_scheduled, session.window_is_owed, self._thread_woken = _NEVER, False, False
            self._window_opened.set()
            return
        first, backend = self.calls.next_number(), None
        try:
            device.spare_graph_captures()
            backend = session.choose_backend()
            if not backend.take_turn():
                return
            trigger = session.triggers.take() or (self._retry.trigger if self._retry else None)
            self._retry_if_empty = None if self._retry else _Retry(first, trigger)
            session.prepare_trackers()
            baseline = self._baseline_facts(first, trigger)
            start = partial(CallWindow, backend, range(first, first + settings.count), session.out_dir, self.calls)
            window = session.open_window(partial(start, baseline), trigger=trigger, new_baseline=bool(baseline))
            first = window.steps.start
        except Exception as error:
            if backend is not None:
                backend.end_turn()
            session.triggers.take()
            session.window_is_owed = False
            self._warner.failed("record a window", error)
        self._retry, self._next_scheduled = None, self._scheduled_from(first + settings.count)
        opened, self._window_opened = self._window_opened, threading.Event()
        self._thread_woken = self._a_call_waited = False
        opened.set()

    def _baseline_facts(self, calls_so_far: int, trigger: str | None) -> dict[str, object]:
        most = calls_so_far // 2  # The first half of the calls warm up.
        if trigger:
            most = self._session.triggers.baseline_limit or most
        if not (most and self._durations):
            return {}
        handlers, seconds = zip(*self._durations[-most:], strict=True)
        return {**baseline_facts([each * 1e3 for each in seconds], median), "baseline_handler": quote(mode(handlers))}

    def _close_window(self, why: str) -> Window:
        session = self._session
        window = session.close_window(why)
        if window.has_steps and self._settings.stop_after_window and not self._retired:
            self._retired = True
            session.deliver(ANALYSIS_TIMEOUT_S)
            session.flush_trackers(process_ends=True)
            self._server_run.finish()
            end_server(session.launch)
        return window

    def _close_at_time_limit(self, why: str) -> None:
        if self._close_window(why).has_steps:
            return
        if self._retry_if_empty is not None:
            self._retry = self._retry_if_empty._replace(first_call=self.calls.next_number() + 1)
        else:
            self._session.window_is_owed = False
            self._warner.warn(f"nothing was recorded: no call came before {why}. Raise time_limit_s.")
