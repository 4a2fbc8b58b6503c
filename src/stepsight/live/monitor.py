"""The thread that samples the counters for a whole run. The job only picks up what it leaves in `readings`."""

from __future__ import annotations

import functools
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from stepsight.config.launch import Launch
from stepsight.config.settings import Settings
from stepsight.live.gpus import Gpu, job_gpus
from stepsight.live.history import History
from stepsight.live.reading import Reading
from stepsight.live.sources import Source, Sources
from stepsight.live.spans import SHORTEST_S, Moment, Spans
from stepsight.system.messages import Warner

if TYPE_CHECKING:
    from stepsight.live.endpoint import Endpoint
    from stepsight.summary import Summary

TICK_S = 0.21  # Not a round number, so that the clock's polls don't keep time with the job.
STOP_WAIT_S = 1


class Monitor:
    """Samples the counters on a thread, from `start` to `stop`. It can be started again.

    The thread that runs the windows calls the public methods, and none waits for a source for more than a second.
    """

    def __init__(
        self, settings: Settings, launch: Launch, out_dir: Path, warner: Warner, position: Callable[[], tuple[int, int]]
    ) -> None:
        """`position` gives the running step's number, and its place on the tracker's axis."""
        self.readings: deque[Reading] = deque()
        self._settings, self._out_dir, self._warner, self._position = settings, out_dir, warner, position
        self._launch = launch
        self._thread: threading.Thread | None = None
        self._stopping = threading.Event()
        self._endpoint: Endpoint | None = None
        self._history: History | None = None  # Only where the readings are logged.

    def start(self, rank: int) -> None:
        """Only rank zero logs. The others sample only for their endpoints."""
        launch, settings = self._launch, self._settings
        if launch.repeat or (rank and not settings.prometheus):
            return
        with self._warner.attempt("start live counters"):
            sources, open_endpoint = None, None
            if settings.live_interval_s is not None and not launch.ncu_socket:  # ncu's replays aren't the job's work.
                sources = Sources(settings.dcgm_url, self._warner, quiet=bool(rank))
                if not sources.possible:
                    sources.explain("this machine has no NVIDIA driver")
                    sources = None
            if settings.prometheus:
                from stepsight.live.endpoint import Endpoint

                open_endpoint = functools.partial(Endpoint.shared, *settings.prometheus, rank)
            if sources or open_endpoint:
                if not rank and self._history is None:
                    self._history = History(self._out_dir)
                self._stopping = threading.Event()
                arguments = (sources, open_endpoint, self._stopping)
                thread = threading.Thread(target=self._run, args=arguments, name="stepsight-live", daemon=True)
                thread.start()
                self._thread = thread

    def stop(self) -> None:
        """The last span is in `readings` afterwards, unless the source hangs."""
        thread, self._thread = self._thread, None
        if thread is not None:
            self._stopping.set()
            thread.join(STOP_WAIT_S)

    def take(self) -> list[Reading]:
        """The readings since the last call."""
        return [self.readings.popleft() for _ in range(len(self.readings))]

    def publish_summary(self, summary: Summary) -> None:
        """Put a window's figures on the Prometheus endpoint, if there is one."""
        if self._endpoint is not None:
            self._endpoint.summary = summary

    def _run(
        self, sources: Sources | None, open_endpoint: Callable[[], Endpoint] | None, stopping: threading.Event
    ) -> None:
        if open_endpoint is not None:  # Here, since binding looks up the host's name.
            with self._warner.attempt("serve Prometheus metrics"):
                self._endpoint = open_endpoint()
        if sources is not None:
            self._sample(sources, stopping)
        while self._endpoint is not None and self._tick(stopping):
            pass

    def _sample(self, sources: Sources, stopping: threading.Event) -> None:
        """Follow the job from GPU to GPU, and try a failed source again."""
        gpus: list[Gpu] = []
        while True:
            try:
                if gpus := job_gpus():
                    if (source := sources.open(gpus)) is None:
                        return
                    with closing(source):
                        self._sample_source(source, gpus, stopping)
                    if not stopping.is_set():
                        continue
            except Exception as error:
                self._warner.failed("read live counters", error)
                stopping.wait(self._settings.live_interval_s)
            if not self._tick(stopping):
                break
        if not gpus:
            sources.explain("the job used no GPU")

    def _sample_source(self, source: Source, gpus: list[Gpu], stopping: threading.Event) -> None:
        """Until the monitor stops, or the job moves to other GPUs."""
        spans = Spans(source.take, self._publish, self._settings.live_interval_s or SHORTEST_S, self._now())
        while self._tick(stopping):
            source.poll()
            if spans.advance(self._now()) and job_gpus() != gpus:
                break
        spans.finish(self._now())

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
            with self._warner.attempt("save live counters"):
                self._history.add(reading)
