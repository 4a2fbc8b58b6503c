"""torch.profiler, inside the job."""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from stepsight import markers
from stepsight.capture import device, ranges
from stepsight.capture.backend import Backend, Recorded
from stepsight.capture.torch import cupti
from stepsight.capture.torch.call_sites import CallSites
from stepsight.capture.torch.other_threads import naming_profiler_threads
from stepsight.capture.torch.state import before_other_profilers, force_stop, let_forked_children_exit, mute_inherited
from stepsight.errors import StepsightError
from stepsight.system.messages import attempt_quietly

TRACE_FILE = "capture.pt.trace.json"
SITES_KEY = "stepsightSites"
LATE_CUDA = "CUDA started inside the window, too late to be traced: raise skip."


def check_written(trace: Path) -> None:
    """torch raises nothing when it can't write a trace, or the end of one."""
    with suppress(FileNotFoundError):
        with trace.open("rb") as file:
            file.seek(max(os.fstat(file.fileno()).st_size - 256, 0))
            if file.read().rstrip().endswith(b"}"):
                return
        trace.unlink()
    raise StepsightError(f"torch could not write {trace}. Is the disk full?")


@contextmanager
def _without_warnings() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


class TorchBackend(Backend):
    """Records the thread that starts it, which must also be the one to stop it.

    `give_way` is called when the job starts a torch profiler of its own, and must close the window at once.
    """

    def __init__(self, give_way: Callable[[], None]) -> None:
        import torch

        self._torch = torch
        self._give_way = give_way
        self._gpu = next(iter(device.in_use()), None)
        kinds = torch.profiler.ProfilerActivity
        self._activities = [kinds.CPU] if self._gpu is None else [kinds.CPU, kinds.CUDA]
        self._open: dict[int, Any] = {}
        self._paused = False
        self._unhook: Callable[[], None] = lambda: None

    def start(self, folder: Path) -> None:
        self._file = folder / TRACE_FILE
        on_gpu = self._gpu is not None
        let_forked_children_exit()
        with ExitStack() as undo:
            undo.callback(force_stop)
            with _without_warnings(), device.on_job_gpu(), naming_profiler_threads():
                self._profile = self._torch.profiler.profile(activities=self._activities, record_shapes=on_gpu)
                self._profile.start()
            undo.callback(self._stop_profiler)
            undo.callback(self._end_open_ranges)
            undo.callback(self.set_paused, False)
            self._warm_up()
            ranges.recorder = self._begin
            undo.callback(setattr, ranges, "recorder", None)
            self._unhook = before_other_profilers(self._give_way)
            undo.callback(self._unhook)
            if on_gpu:
                with suppress(RuntimeError):  # No thread can be started.
                    undo.callback(self._add_call_sites, CallSites(lambda: ranges.mark(markers.CLOCK)))
            self._running = undo.pop_all()

    def set_paused(self, paused: bool) -> None:
        if paused != self._paused and hasattr(self._profile, "toggle_collection_dynamic"):
            self._profile.toggle_collection_dynamic(not paused, self._activities)
            self._paused = paused
            if not paused:
                self._warm_up()

    def stop(self) -> Recorded:
        try:
            self._running.close()
            with _without_warnings():
                self._profile.export_chrome_trace(str(self._file))
        finally:
            # The profile refers to itself, so its events would wait for the garbage collector and then stall some step.
            self._profile.profiler = None
        check_written(self._file)
        if self._gpu is None:
            return Recorded(self._file, [LATE_CUDA] if device.in_use() else [])
        self.why_cupti_stays = "detaching it failed"
        with attempt_quietly("detach CUPTI"):  # It must not cost the window.
            self.why_cupti_stays = cupti.detach(self._torch.version.cuda or "", self._file)
        return Recorded(self._file)

    def leave_to_parent(self) -> None:
        self._unhook()
        mute_inherited(traces_gpu=self._gpu is not None, before_stop=self._end_open_ranges)

    def _stop_profiler(self) -> None:
        with _without_warnings(), device.on_job_gpu(), cupti.finishing_teardown():
            self._profile.stop()

    def _add_call_sites(self, sites: CallSites) -> None:
        self._profile.add_metadata_json(SITES_KEY, json.dumps(sites.stop()))

    def _end_open_ranges(self) -> None:
        """A range that outlived this profiler would write into freed memory if it closed under the next one."""
        for key in reversed(list(self._open)):
            self._end(key)

    def _warm_up(self) -> None:
        """The first traced CUDA call spends milliseconds on CUPTI's buffers. It must not be a step's."""
        with suppress(RuntimeError):
            device.synchronize()

    def _begin(self, label: str) -> ranges.Closer:
        function = self._torch.profiler.record_function(label)
        function.__enter__()
        self._open[id(function)] = function
        return lambda: self._end(id(function))

    def _end(self, key: int) -> None:
        if (function := self._open.pop(key, None)) is not None:
            function.__exit__(None, None, None)
