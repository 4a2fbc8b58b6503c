"""The thread that takes the readings of a whole run. The job only picks up what it leaves in `readings`."""

from __future__ import annotations

import functools
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from stepsight.capture import gpu_memory
from stepsight.config.launch import Launch
from stepsight.config.settings import Settings
from stepsight.live.counters import Counters
from stepsight.live.figures import step_figures
from stepsight.live.history import History
from stepsight.live.meter import StepMeter
from stepsight.live.reading import Reading, StepFigures
from stepsight.live.sources import Sources
from stepsight.live.spans import TICK_S, Moment, Spans
from stepsight.system.messages import Warner
from stepsight.system.wakeups import StopEvent

if TYPE_CHECKING:
    from stepsight.live.endpoint import Endpoint
    from stepsight.summary import Summary

STOP_WAIT_S = 1


class Monitor:
    """Takes readings on a thread, from `start` to `stop`. It can be started again.

    The thread that runs the windows calls the public methods, and none waits for a source for more than a second.

    Attributes:
        meter: A loop's driver tells it of each step.
    """

    def __init__(
        self, settings: Settings, launch: Launch, out_dir: Path, warner: Warner, position: Callable[[], tuple[int, int]]
    ) -> None:
        """`position` gives the running step's number, and its place on the tracker's axis."""
        self.readings: deque[Reading] = deque()
        self.meter = StepMeter(settings.batch_size, warner)
        self._settings, self._out_dir, self._warner, self._position = settings, out_dir, warner, position
        self._launch = launch
        self._has_steps = False
        self._thread: threading.Thread | None = None
        self._stopping = StopEvent()
        self._endpoint: Endpoint | None = None
        self._history: History | None = None  # Only where the readings are logged.
        self._summary: Summary | None = None  # The latest window's.

    def start(self, rank: int, *, has_steps: bool = False) -> None:
        """Only rank zero logs. The others take readings only for their endpoints. A server has calls, not steps."""
        launch, settings, self._has_steps = self._launch, self._settings, has_steps
        if launch.repeat or (rank and not settings.prometheus):
            return
        with self._warner.attempt("start live readings"):
            every_s = None if launch.ncu_socket else settings.live_interval_s  # ncu's replays aren't the job's work.
            counters, open_endpoint = None, None
            if every_s and (sources := Sources(settings.dcgm_url, self._warner, quiet=bool(rank))).possible:
                counters = Counters(sources, self._warner, retry_s=every_s)
            if not (counters or has_steps):
                every_s = None
            if settings.prometheus:
                from stepsight.live.endpoint import Endpoint

                open_endpoint = functools.partial(Endpoint.shared, *settings.prometheus, rank)
            if every_s or open_endpoint:
                if not rank and self._history is None:
                    self._history = History(self._out_dir)
                self._stopping = StopEvent()
                arguments = (every_s, counters, open_endpoint, self._stopping)
                run = self._warner.attempt("take live readings")(self._run)
                thread = threading.Thread(target=run, args=arguments, name="stepsight-live", daemon=True)
                thread.start()
                self._thread = thread
            if every_s and has_steps:
                self.meter.start()

    def stop(self) -> None:
        """The last span is in `readings` afterwards."""
        with self._warner.attempt("time the steps"):
            self.meter.stop()
        thread, self._thread = self._thread, None
        if thread is not None:
            self._stopping.set()
            thread.join(STOP_WAIT_S)

    def take(self) -> list[Reading]:
        """The readings since the last call."""
        return [self.readings.popleft() for _ in range(len(self.readings))]

    def publish_summary(self, summary: Summary) -> None:
        """Take a window's FLOPs for the readings' MFU, and put its figures on the endpoint, if there is one."""
        if self._summary is None or summary.compute.mfu_pct or not self._summary.compute.mfu_pct:
            self._summary = summary  # But a window that was cut before its detail doesn't end the MFU.
        if self._endpoint is not None:
            self._endpoint.summary = summary

    def _run(
        self,
        every_s: float | None,
        counters: Counters | None,
        open_endpoint: Callable[[], Endpoint] | None,
        stopping: threading.Event,
    ) -> None:
        if open_endpoint is not None:  # Here, since binding looks up the host's name.
            with self._warner.attempt("serve Prometheus metrics"):
                self._endpoint = open_endpoint()
        if every_s:
            self._take_readings(every_s, counters, stopping)
        while self._endpoint is not None and self._tick(stopping):
            pass

    def _take_readings(self, every_s: float, counters: Counters | None, stopping: threading.Event) -> None:
        with counters or nullcontext():
            spans = Spans(counters.take if counters else dict, self._publish, every_s, self._now(), self._take_steps)
            while self._tick(stopping):
                spans.advance(self._now())
            spans.finish(self._now())

    def _take_steps(self) -> StepFigures:
        figures = step_figures(self.meter.take(), self._summary, self._settings.batch_size)
        return figures._replace(memory_peak_gb=gpu_memory.peak_bytes(self.meter.gpus) / 1e9 or None)

    def _tick(self, stopping: threading.Event) -> bool:
        """Sleep for one tick, and say whether to go on."""
        stopped = stopping.wait(TICK_S)
        if self._endpoint is not None:
            self._endpoint.step = self._position()[0]
        return not stopped

    def _now(self) -> Moment:
        return Moment(time.monotonic(), time.time(), *self._position())

    def _publish(self, reading: Reading) -> None:
        if self._endpoint is not None:
            self._endpoint.reading = reading
            self._endpoint.reading_expires = time.monotonic() + 3 * reading.seconds
        if self._history is not None:
            self.readings.append(reading)
            # A loop's closing message says if its folder can't be written to.
            with self._warner.attempt("save live readings"), suppress(OSError) if self._has_steps else nullcontext():
                self._history.add(reading)
