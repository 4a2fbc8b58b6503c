"""One window of calls. They count from the moment that recording has started, and no call waits for its edges."""

from __future__ import annotations

import os
import threading
import time
from collections import deque
from contextlib import suppress
from pathlib import Path

from stepsight import markers
from stepsight.capture import device, ranges
from stepsight.capture.backend import Backend, Recorded
from stepsight.capture.model.setup import model_facts
from stepsight.capture.model.usage import ModelUsage
from stepsight.session.calls.call import CallRegistry
from stepsight.session.window import Window
from stepsight.system.messages import attempt_quietly


class CallWindow(Window):
    """A window whose steps are calls. Only the driver's thread uses it; the calls mark themselves in the capture."""

    def __init__(
        self, backend: Backend, wanted: range, out_dir: Path, calls: CallRegistry, baseline: dict[str, object]
    ) -> None:
        """The window holds as many calls as `wanted`, from the first that finds recording on.

        `baseline` holds the facts on the unprofiled calls before it, which go into the capture.
        """
        self._calls = calls
        self._ended: deque[int] = deque()
        self._usage = ModelUsage()
        device.drain()
        super().__init__(backend, wanted, out_dir, {"stage": markers.SERVING})
        self.job_facts["framework"] = "serving"
        with self._stopping_on_failure():
            self._sample_lines(calls.busy_threads)
            self._begin_calls(len(wanted), baseline)
        self.opened_at = time.monotonic()

    def _begin_calls(self, count: int, baseline: dict[str, object]) -> None:
        calls = self._calls
        calls.ended_in_window = self._ended
        for number in list(calls.open):
            ranges.mark(markers.EARLIER, number)
        for thread in threading.enumerate():
            if thread.ident in calls.busy_threads:
                ranges.mark(markers.BUSY_THREAD, thread.native_id)
        first = calls.next_number()
        with suppress(KeyError):
            calls.waiting.remove(first - 1)
            first -= 1
        self.steps = range(first, first + count)
        ranges.mark(markers.facts_mark(markers.CALLS, first=first, count=count, pid=os.getpid(), **baseline))

    def look_for_model(self) -> None:
        with attempt_quietly("see how the model is called"):
            self._usage.look_at_threads()

    def is_complete(self) -> bool:
        while self._ended:
            if self._ended.popleft() in self.steps:
                self.whole_steps += 1
        return self.whole_steps >= len(self.steps)

    def close(self, why: str) -> Recorded | None:
        self._calls.ended_in_window = None
        with attempt_quietly("count the window's calls"):
            if not self.is_complete():
                begun = range(self.steps.start, min(self._calls.next_number(), self.steps.stop))
                self.cut_steps = len(begun) - self.whole_steps
                self.notes.append(f"{self.whole_steps} of {len(self.steps)} calls had ended when {why}.")
        recorded = self._stop()
        if recorded is not None and recorded.steps is not None:
            recorded.steps |= {"first": self.steps.start, "count": None}
            recorded.notes.append("ncu measures launches of any call, and stalls them all, so latency is not given.")
        return recorded

    def _stop(self) -> Recorded | None:
        self._calls.ended_in_window = None
        return super()._stop()

    def _mark_job(self) -> None:
        with attempt_quietly("describe the model"):
            models = self._usage.called
            self.job_facts |= self._usage.facts(models) | model_facts(models)
        super()._mark_job()

    def _name(self) -> str:
        return f"pid{os.getpid()}"

    def _wait_for_gpu(self) -> None:
        device.drain()
