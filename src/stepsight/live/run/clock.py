"""`RunClock`: keeps the books of a whole run, and its file, on two threads of its own."""

from __future__ import annotations

import gc
import sys
import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from time import perf_counter

from stepsight.capture import device
from stepsight.capture.line_names import Caller, find_caller, job_line
from stepsight.live.alerts import Alerts
from stepsight.live.run.annotations import listeners
from stepsight.live.run.books import Books
from stepsight.live.run.collector import collector_callback
from stepsight.live.run.file import RunFile
from stepsight.live.run.laps import CHECKPOINT, Moment
from stepsight.live.run.looks import use_of
from stepsight.live.run.memory import read_memory
from stepsight.summary.run import Run
from stepsight.system.messages import Warner
from stepsight.system.stacks import innermost_frames
from stepsight.system.wakeups import StopEvent

LOOK_S = 0.047  # Not a round number, so that the looks don't keep time with the job.
_FIRST_SAVE_S, _LATER_SAVE_S = 0.25, 3.0
_STOP_WAIT_S = 5  # For a disk that hangs.
_MOST_EVENTS = 200_000  # Only reached if the watching thread has failed.


class RunClock:
    """The job's thread only notes moments. One thread books them and looks at the job's stack, and one saves the file.

    The wall clock runs from when this is made until `stop`. A later run's begins at `start`.

    Attributes:
        note: Takes a `Moment`.
    """

    def __init__(
        self, stage: str | None, position: Callable[[], tuple[int, int]], on_saving: Callable[[], None]
    ) -> None:
        """`position` gives the running step's number, and its place on the tracker's axis.

        The watching thread calls `on_saving` whenever it sees the job write a checkpoint.
        """
        self._stage, self._position, self._on_saving = stage, position, on_saving
        self._events: deque[Moment] = deque(maxlen=_MOST_EVENTS)
        self.note = self._events.append
        self._on_collection = collector_callback(self.note)
        self._books = Books(perf_counter(), stage)
        self._lock = threading.Lock()  # For the books.
        self._stopped = StopEvent()
        self._threads: list[threading.Thread] = []
        self._file: RunFile | None = None
        self._final: Run | None = None
        self._alerts: Alerts | None = None

    @property
    def where_saved(self) -> str:
        """A sentence, for after `stop`."""
        return self._file.outcome if self._file else ""

    def start(self, out_dir: Path, warner: Warner, alerts: Alerts | None = None) -> None:
        """Call from the thread that runs the steps, as the first begins."""
        if self._stopped.is_set():
            self._events.clear()
            self._books, self._stopped, self._final = Books(perf_counter(), self._stage), StopEvent(), None
        self._file, self._alerts = RunFile(out_dir), alerts
        self._books.on_lap = alerts.add_lap if alerts else None
        thread = listeners[self.note] = threading.get_ident()
        gc.callbacks.append(self._on_collection)
        self._start_thread("stepsight-run", partial(self._watch, thread, find_caller(sys._getframe())), warner)
        self._start_thread("stepsight-run-file", partial(self._keep_file, self._file), warner)

    def stand_down(self) -> None:
        """Instead of `start`, in a process that reports no run."""
        self.note = deque[Moment](maxlen=0).append

    def stop(self, error: str | None) -> Run | None:
        """End the run and save its file. `error` is the type of the exception that ended it.

        Gives None if no step was completed.
        """
        if self._threads:
            with self._lock:
                self._catch_up().ledger.book(perf_counter())
                self._final = self._books.report(self._position()[1], finished=True, error=error)
        self.release()
        return self._final

    def discard(self) -> None:
        """End the run with no report and no file."""
        self.release()
        if self._file is not None:
            self._file.remove()

    def release(self) -> None:
        """Leave nothing running, even if the run's end was interrupted before `stop`."""
        self.unhook()
        self._stopped.set()
        while self._threads:
            self._threads.pop().join(_STOP_WAIT_S)

    def unhook(self) -> None:
        """All that a forked child has to do, since it has none of the threads."""
        listeners.pop(self.note, None)
        if self._on_collection in gc.callbacks:
            gc.callbacks.remove(self._on_collection)

    def _start_thread(self, name: str, work: Callable[[threading.Event], None], warner: Warner) -> None:
        guarded = warner.attempt("follow the whole run")(work)
        thread = threading.Thread(target=guarded, args=(self._stopped,), name=name, daemon=True)
        thread.start()
        self._threads.append(thread)

    def _catch_up(self) -> Books:
        events, add = self._events, self._books.ledger.add
        for _ in range(len(events)):
            add(*events.popleft())
        return self._books

    def _watch(self, thread: int, caller: Caller, stopped: threading.Event) -> None:
        while not stopped.wait(LOOK_S):
            with self._lock:
                self._look(thread, caller)
            if self._alerts:
                self._alerts.send_due()

    def _look(self, thread: int, caller: Caller) -> None:
        with innermost_frames() as frames:
            now, use, line = perf_counter(), use_of(frames, thread), job_line(frames.get(thread), caller)
        books = self._catch_up()
        is_long = now - books.ledger.open_laps[-1].began >= LOOK_S
        books.line = line if is_long else None
        books.on_gpu = device.cuda() is not None
        if use == CHECKPOINT:
            self._on_saving()
        books.ledger.add_look(now, use, books.line)
        if self._alerts:
            self._alerts.add_look(now, books.ledger, books.line)

    def _keep_file(self, file: RunFile, stopped: threading.Event) -> None:
        """Often at first, so that a short run has enough readings of memory."""
        wait_s = _FIRST_SAVE_S
        while not stopped.wait(wait_s):
            memory = read_memory()
            with self._lock:
                self._catch_up().add_memory(memory)
                run = self._books.report(self._position()[1])
            file.save(run)
            wait_s = min(wait_s * 1.05, _LATER_SAVE_S)
        file.save(self._final)
