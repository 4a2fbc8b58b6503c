"""The thread that opens and closes a process's windows of calls, and delivers their results."""

from __future__ import annotations

import os
import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import NamedTuple

from stepsight.capture import device, ranges
from stepsight.capture.choose import advise_on_tool, choose_backend
from stepsight.capture.external import FORKED_UNDER_NSYS
from stepsight.capture.torch import cupti
from stepsight.config.launch import Launch
from stepsight.config.settings import DEFAULT_OUT_DIR, Settings
from stepsight.live.monitor import Monitor
from stepsight.report.summary import Summary
from stepsight.session.calls.call import NEVER, Board
from stepsight.session.calls.window import CallWindow
from stepsight.session.ending import end_server
from stepsight.session.results import ANALYSIS_TIMEOUT_S, HURRIED_WAIT_S, Results
from stepsight.session.schedule import Schedule
from stepsight.session.sigterm.server import ServerSigtermGuard
from stepsight.session.triggers import Triggers
from stepsight.session.window import Recording
from stepsight.system.generators import running_loop
from stepsight.system.messages import Warner, say
from stepsight.trackers import Trackers
from stepsight.trackers.wandb.own_run import OwnRun

LONE_CALL_WAIT_S = 0.1
KEPT_SUMMARIES = 20
_PACE_BLOCK = 20
_BASELINE_CALLS = 200
_TICK_S, _RECORDING_TICK_S = 0.2, 0.01
_STOP_WAIT_S = 120


class _Order(NamedTuple):
    """To close the open window. With patience, to wait for the results too."""

    why: str
    patience_s: float | None
    done: threading.Event


class Controller:
    def __init__(
        self, settings: Settings, summaries: list[Summary], own_run: OwnRun, on_launch: Callable[[], None]
    ) -> None:
        """`on_launch` is called when the thread starts: at the first call, or at `arm`."""
        self.board = Board(self._attend)
        self.warner = Warner()
        self._on_launch = on_launch
        with self.warner.attempt("mark calls"):
            self.board.nvtx = ranges.attached_domain()
        self._settings, self._own_run, self._pid = settings, own_run, os.getpid()
        self._out_dir = settings.out_dir or Path(DEFAULT_OUT_DIR).absolute()
        self._schedule = Schedule(settings.skip, settings.count, settings.every)
        self.triggers = Triggers(settings, _PACE_BLOCK)
        self._how = launch = Launch.read()
        self._trackers = Trackers(
            settings.trackers,
            loggers=(),
            prefix="stepsight",
            out_dir=self._out_dir,
            launch=launch,
            warner=self.warner,
            starts_run=True,
        )
        self._live = Monitor(settings, launch, self._out_dir, self.warner, self._position)
        self._live_from: int | None = 0  # The call with which live counters start, while they are stopped.
        self._results = Results(
            self._trackers.for_logging, settings, self.warner, self._live.show, not launch.launcher_reports
        )
        self._results.summaries = summaries
        self._sigterm = ServerSigtermGuard(lambda: self.close(HURRIED_WAIT_S, for_good=True), self._close_quickly)

        self._orders: queue.SimpleQueue[_Order | None] = queue.SimpleQueue()  # Safe in a signal handler.
        self._launched = threading.Lock()  # Held for good by whoever starts the thread.
        self._thread: threading.Thread | None = None
        self._opened = threading.Event()  # Replaced for each window.
        self._woken = self._waited = self._retired = False

        self._reached = -1  # The next call, when one last found that a window was wanted.
        self._due = self._scheduled(0)
        self._postponed: tuple[int, str | None] | None = None  # An empty window's second try, and its reason.
        self._window: CallWindow | None = None
        self._reason: str | None = None
        self._second_try = False
        self._baseline: list[float] = []
        self._owes_explanation = settings.skip is not None

    # These run on the job's threads.

    def arm(self) -> None:
        with self.warner.attempt("ask for a window"):
            self.triggers.arm()
            self.board.quiet_until = self.board.attend_from = 0
            self._attend(self.board.next_number() - 1, False)

    def close(self, patience_s: float = ANALYSIS_TIMEOUT_S, for_good: bool = False) -> None:
        """Close an open window, and wait for the results. Calls may follow."""
        if self._pid != os.getpid():
            return
        self._retired |= for_good
        with self.warner.attempt("finish the last window"):
            self._order("the process ended" if for_good else "close() was called", patience_s)
            if self._results.pending:
                say(f"the analysis is still running, and will leave its summary under {self._out_dir}.")
            elif self._results.summaries or self._trackers.has_live:
                (self._trackers.flush if for_good else self._trackers.settle)()
        with self.warner.attempt("restore the SIGTERM handler"):
            self._sigterm.set_wanted(False)
        if for_good and self._owes_explanation and (calls := self.board.next_number()):
            self.warner.warn(
                f"nothing was recorded: the process ended after call {calls - 1}. Calls count from skip="
                f"{self._settings.skip} on, once recording has started. For a loop, use stepsight.Profiler."
            )

    def _close_quickly(self) -> None:
        """The analysis outlives the server, so it is waited for only if this process has to log its result."""
        with self.warner.attempt("finish the last window"):
            self.close(HURRIED_WAIT_S if self._trackers.find() else 0, for_good=True)

    def retire(self) -> None:
        """Record no more, and wait for nothing."""
        self._retired, self._owes_explanation = True, False
        self.triggers.stop_listening()
        self._orders.put(_Order("the options changed", None, threading.Event()))

    def stand_aside(self) -> None:
        """In a forked child, where the thread and its window stay with the parent."""
        self._retired = True
        self.board.ended = None

    @property
    def finished(self) -> bool:
        return self._retired and not (self._thread and self._thread.is_alive())

    def _order(self, why: str, patience_s: float | None) -> None:
        if self._thread is not None and self._thread.is_alive() and threading.current_thread() is not self._thread:
            self._orders.put(order := _Order(why, patience_s, threading.Event()))
            deadline = time.monotonic() + _STOP_WAIT_S + (patience_s or 0)
            while not order.done.wait(_TICK_S) and self._thread.is_alive() and time.monotonic() < deadline:
                pass

    def _attend(self, number: int, begins: bool) -> None:
        try:
            if self._retired or self._pid != os.getpid():
                return
            opened, wanted = self._opened, self._wanted(number + (not begins))
            self._launch()
            in_loop = running_loop() is not None
            self._trackers.in_server = in_loop or threading.current_thread() is not threading.main_thread()
            if not wanted:
                return
            waits = begins and not (self._waited or in_loop or self.board.open)
            if waits:  # It holds up no other call, and a script's calls would outrun the window.
                self._waited = True
                self.board.waiting.add(number)
            self._reached = max(self._reached, number + (not begins))
            if not self._woken:
                self._woken = True
                self._orders.put(None)
            if waits:
                opened.wait(LONE_CALL_WAIT_S)
                self.board.waiting.discard(number)
        except Exception as error:
            self.warner.failed("profile calls", error)

    def _launch(self) -> None:
        if self._thread is None and self._launched.acquire(blocking=False):
            self._on_launch()
            self.triggers.listen(self.warner)
            self._thread = threading.Thread(target=self._run, name="stepsight", daemon=True)
            self._thread.start()

    def _wanted(self, next_call: int) -> bool:
        window = self._window
        if self._retired or (window is not None and next_call < window.steps.stop):
            return False
        return self.triggers.reason is not None or next_call >= self._next_due()

    def _next_due(self) -> int:
        postponed = self._postponed
        return self._due if postponed is None else min(self._due, postponed[0])

    # These run on the controller's thread.

    def _run(self) -> None:
        with self.warner.attempt("profile calls"):
            advise_on_tool(self._how, self._settings.tool, self.warner)
            if self._how.ncu_attaches:
                self.warner.warn("each launch that ncu measures stalls a server. To measure fewer, give it --server.")
            self._choose_quiet_calls()
            self._start_live()
        while not (self._retired and self._orders.empty() and not self._window and not self._results.pending):
            order = None
            with suppress(queue.Empty):
                order = self._orders.get(timeout=_RECORDING_TICK_S if self._window else _TICK_S)
            with self.warner.attempt("profile calls"):
                self._take_turn(order)
            if order is not None:
                order.done.set()
            with self.warner.attempt("profile calls"):
                self._sigterm.set_wanted(bool(self._window or self._results.pending) and not self._retired)
                self._choose_quiet_calls()
        with self.warner.attempt("stop live counters"):
            self._live.stop()

    def _take_turn(self, order: _Order | None) -> None:
        try:
            if order is None:
                self._tick()
            else:
                self._obey(order)
        except Exception:
            if self._window is not None:  # The same failure could keep it from ever closing.
                self._close_window("stepsight failed")
            raise

    def _position(self) -> tuple[int, int]:
        latest = max(self.board.next_number() - 1, 0)
        return latest, latest

    def _start_live(self) -> None:
        if self._live_from is not None and self.board.next_number() > self._live_from and not self._retired:
            self._live_from = None
            self._live.start(device.global_rank())

    def _log_live(self) -> None:
        if readings := self._live.take():
            if self._trackers.wants_own_run():
                self._own_run.log_live(readings)
            self._trackers.log_live(readings, self.close)

    def _choose_quiet_calls(self) -> None:
        busy = self._window or self.triggers.reason
        self.board.attend_from = 0 if busy else self._next_due() - 1
        self.board.quiet_until = self.board.attend_from if self.board.nvtx is None else 0

    def _tick(self) -> None:
        self._take_durations()
        self._start_live()
        self.triggers.look()
        if (window := self._window) is not None:
            limit_s = self._settings.time_limit_s + window.backend.stall_s
            if window.is_complete() or window.backend.full:
                self._close_window("the capture was full")
            elif time.monotonic() - window.opened_at > limit_s:
                self._close_window(f"the time limit of {limit_s:g} s passed", may_try_again=True)
        if self._window is None and self._wanted(self._reached):
            self._open_window()
        if self._window is None:
            self._log_live()
            self._results.deliver()
        del self._results.summaries[:-KEPT_SUMMARIES]

    def _obey(self, order: _Order) -> None:
        if self._window is not None:
            self._close_window(order.why)
        if order.patience_s is not None:
            self._live.stop()
            self._live_from = self.board.next_number()
            self._log_live()
            self._results.deliver(order.patience_s)

    def _take_durations(self) -> None:
        durations = self.board.durations
        for _ in range(len(durations)):
            handler, seconds = durations.popleft()
            self._baseline.append(seconds)
            self.triggers.timed(f"calls of {handler}", seconds)
        del self._baseline[:-_BASELINE_CALLS]

    def _open_window(self) -> None:
        if Recording.active is not None:
            return
        if self._settings.ranks is not None and device.global_rank() not in self._settings.ranks:
            self.triggers.take()
            self._due, self._owes_explanation, self._woken = NEVER, False, False
            self._opened.set()
            return
        settings, first, backend = self._settings, self.board.next_number(), None
        try:
            device.spare_graph_captures()
            backend = choose_backend(self._how, settings.selection, False, self._give_way, self.warner, threads=True)
            if not backend.take_turn():
                return
            self._second_try = self._postponed is not None
            self._reason = self.triggers.take() or (self._postponed and self._postponed[1]) or None
            self._trackers.before_run_finishes(self.close)
            self._trackers.hand_over(settings.upload_raw)
            # The first half of the calls warm up.
            most = _PACE_BLOCK if self._reason and self.triggers.pace_changed else first // 2
            baseline_ms = round(median(self._baseline[-most:]) * 1e3, 4) if most and self._baseline else None
            wanted, slowed = range(first, first + settings.count), baseline_ms and cupti.Cupti.attached
            self._sigterm.set_wanted(True)
            self._window = CallWindow(backend, wanted, self._out_dir, self.board, baseline_ms=baseline_ms)
            if self._how.forked_under_nsys:
                self._window.notes.append(FORKED_UNDER_NSYS)
            self._window.notes += [self._reason] if self._reason else []
            if slowed:
                self._window.notes.append(cupti.LINGERS)
            first = self._window.steps.start
        except Exception as error:
            if backend is not None:
                backend.end_turn()
            self.triggers.take()
            self._owes_explanation = False
            self.warner.failed("record a window", error)
        self._postponed, self._due = None, self._scheduled(first + settings.count)
        opened, self._opened = self._opened, threading.Event()
        self._woken = self._waited = False
        opened.set()

    def _scheduled(self, number: int) -> int:
        return next(iter(self._schedule.starting_from(number) or ()), NEVER)

    def _give_way(self) -> None:
        self._order("the job started a torch profiler of its own", None)

    def _close_window(self, why: str, may_try_again: bool = False) -> None:
        window, self._window = self._window, None
        assert window is not None
        with self.warner.attempt("record a window"):
            if recorded := window.close(why):
                self._results.submit(recorded)
                if self._trackers.wants_own_run():
                    analysis = self._results.pending[-1].worker.pid
                    self._own_run.expect(recorded.file.parent, analysis, self._settings.upload_raw)
        if window.has_steps:
            self._owes_explanation = False
            if self._settings.stop_after_window and not self._retired:
                self._retired = True
                self._results.deliver(ANALYSIS_TIMEOUT_S)
                self._trackers.flush()
                self._own_run.finish()
                end_server(self._how)
        elif may_try_again and not self._second_try:
            self._postponed = (self.board.next_number() + 1, self._reason)
        elif may_try_again:
            self._owes_explanation = False
            self.warner.warn(f"nothing was recorded: no call came before {why}. Raise time_limit_s.")
