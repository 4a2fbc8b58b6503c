"""torch's profiler, for work on many threads.

It runs on a thread of its own. Its CUDA tracing covers the whole process, but its operators and ranges cover that
thread alone, so the job's operators run untouched. stepsight's ranges go into the trace as a log, on Python's clock.
"""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

import msgspec

from stepsight import markers
from stepsight.capture import device, ranges
from stepsight.capture.backend import Backend, Recorded
from stepsight.capture.budget import ServerBudget
from stepsight.capture.torch import cupti, kineto
from stepsight.capture.torch.backend import LATE_CUDA, TRACE_FILE, check_written, new_profile
from stepsight.capture.torch.state import (
    before_other_profilers,
    clear_running_flag,
    force_stop,
    let_forked_children_exit,
    mute_inherited,
)
from stepsight.errors import StepsightError
from stepsight.system.memory import release_freed_memory
from stepsight.system.messages import attempt_quietly

HELD_THE_GIL = "This version or build of torch held the GIL while it wrote the trace."
_CLOCK_READINGS = 5


class ThreadedTorchBackend(Backend):
    """Records a server's window. One thread calls `start` and `stop`, and any thread may open ranges in between.

    `give_way` is called when the job starts a torch profiler of its own, and must close the window at once.
    """

    _thrown: ClassVar[bool] = False  # Whether torch has thrown a C++ exception, after which its state is unknown.
    add_line = staticmethod(ranges.mark_line)
    why_cupti_stays = "a server's threads can call CUDA at any time"

    def __init__(self, give_way: Callable[[], None], max_memory_gb: float | None) -> None:
        import torch

        self._torch, self._give_way, self._max_memory_gb = torch, give_way, max_memory_gb
        self._has_gpu = bool(device.in_use())
        self._stop = threading.Event()
        self._answers: queue.SimpleQueue[Exception | list[str]] = queue.SimpleQueue()
        self._lines: list[str] = []  # The garbage collector ignores strings, so a long log doesn't set it off.
        self._threads: dict[int, int] = {}
        self._unhook: Callable[[], None] = lambda: None

    @property
    def full(self) -> bool:
        return self._budget.is_spent(ranges=len(self._lines))

    def start(self, folder: Path) -> None:
        if ThreadedTorchBackend._thrown:
            raise StepsightError("torch's profiler failed in an earlier window, and is not started again.")
        let_forked_children_exit()
        self._file = folder / TRACE_FILE
        self._profile = new_profile(on_gpu=self._has_gpu, record_shapes=False)
        self._prepare = self._profile._prepare_trace
        self._unhook = before_other_profilers(self._give_way)
        try:
            threading.Thread(target=self._record, name="stepsight-torch", daemon=True).start()
            self._answer()
            self._budget = ServerBudget(self._max_memory_gb)
        except BaseException:
            self._stop.set()
            self._unhook()
            raise
        self._threads = {each.native_id: each.ident for each in threading.enumerate() if each.native_id and each.ident}
        ranges.recorder = self._begin

    def stop(self) -> Recorded:
        ranges.recorder = None
        try:
            with cupti.finishing_teardown():
                self._stop.set()
                notes = self._answer()
        finally:
            self._stop.set()
            self._unhook()
        check_written(self._file)
        if not self._has_gpu and device.in_use():
            notes.append(LATE_CUDA)
        return Recorded(self._file, notes)

    def leave_to_parent(self) -> None:
        self._unhook()
        mute_inherited(traces_gpu=self._has_gpu)

    def _answer(self) -> list[str]:
        """Wait for the profiler's thread to start or stop. Return its notes, or raise its exception."""
        if isinstance(answer := self._answers.get(), Exception):
            raise answer
        return answer

    def _record(self) -> None:
        try:
            device.spare_graph_captures()
            with device.on_job_gpu():
                self._prepare()
                self._profile._start_trace()
                clock = self._read_clock()
                self._answers.put([])
                self._stop.wait()
                log = {"clock": clock + self._read_clock(), "threads": dict(self._threads), "ranges": self._lines}
                self._torch.autograd._add_metadata_json(markers.LOG_KEY, msgspec.json.encode(log).decode())
                self._lines = []
                clear_running_flag()
                released = kineto.stop_and_save(self._torch, self._file, self._on_throw)
            release_freed_memory()
            self._answers.put([] if released else [HELD_THE_GIL])
        except Exception as error:
            with attempt_quietly("stop torch's profiler"):
                force_stop()
            self._answers.put(error)

    def _on_throw(self) -> None:
        ThreadedTorchBackend._thrown = True
        self._answers.put(StepsightError("torch's profiler failed as it stopped. `stepsight run` uses nsys instead."))

    def _read_clock(self) -> list[tuple[int, int]]:
        """Ranges that both clocks time. The reader goes by the briefest."""
        readings = []
        for _ in range(_CLOCK_READINGS):
            before = time.perf_counter_ns()
            with self._torch.autograd.profiler.record_function(markers.CLOCK):
                pass
            readings.append((before, time.perf_counter_ns()))
        return readings

    def _begin(self, label: str) -> Any:
        thread = threading.get_native_id()
        self._threads[thread] = threading.get_ident()
        start = time.perf_counter_ns()
        return lambda: self._lines.append(f"{start} {time.perf_counter_ns()} {thread} {label}")
