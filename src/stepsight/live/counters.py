"""`Counters`: reads the GPUs' counters on a thread of their own, so that a source that hangs costs nothing else."""

from __future__ import annotations

import math
import threading
import time
from contextlib import closing, suppress
from queue import Empty, Queue

from stepsight.live.gpus import Gpu, job_gpus
from stepsight.live.reading import Activity
from stepsight.live.sources import Source, Sources
from stepsight.live.spans import SHORTEST_S, TICK_S
from stepsight.system.messages import Warner
from stepsight.system.wakeups import StopEvent, run_urgent_tasks

_ANSWER_WAIT_S = 0.5

_Answer = Queue[dict[str, Activity]]


class Counters:
    """Follows the job from GPU to GPU, inside a `with` block. One other thread may call it."""

    def __init__(self, sources: Sources, warner: Warner, retry_s: float) -> None:
        """A source that fails is tried again after `retry_s`."""
        self._sources, self._warner, self._retry_s = sources, warner, retry_s
        self._requests: Queue[_Answer | None] = Queue()  # None only wakes the thread.
        self._ready_at = math.inf  # From when the source has something to give.
        self._stopping = StopEvent()
        self._thread = threading.Thread(target=self._run, name="stepsight-counters", daemon=True)

    def __enter__(self) -> None:
        self._thread.start()

    def __exit__(self, *error: object) -> None:
        self._stopping.set()
        self._requests.put(None)
        self._thread.join(_ANSWER_WAIT_S)

    def take(self) -> dict[str, Activity]:
        """Each GPU's means since the last call, or nothing if the source doesn't answer soon."""
        if time.monotonic() >= self._ready_at and self._requests.empty():
            answer: _Answer = Queue()
            self._requests.put(answer)
            with suppress(Empty):
                return answer.get(timeout=_ANSWER_WAIT_S)
        return {}

    def _run(self) -> None:
        gpus: list[Gpu] = []
        wait_s = 0.0
        while not self._stopping.wait(wait_s):
            try:
                if gpus := job_gpus():
                    if (source := self._sources.open(gpus)) is None:
                        return
                    with closing(source):
                        self._serve(source, gpus)
                wait_s = 0 if gpus else TICK_S
            except Exception as error:
                self._warner.failed("read live counters", error)
                wait_s = self._retry_s
            self._ready_at = math.inf
        if wait_s and not gpus:
            self._sources.explain_no_gpu()

    def _serve(self, source: Source, gpus: list[Gpu]) -> None:
        """Until the block ends, or the job moves to other GPUs."""
        self._ready_at = time.monotonic() + SHORTEST_S / 2
        while not self._stopping.is_set():
            try:
                answer = self._requests.get(timeout=TICK_S)
            except Empty:
                answer = None
            run_urgent_tasks()
            source.poll()
            if answer is not None:
                answer.put(source.take())
                if job_gpus() != gpus:
                    return
