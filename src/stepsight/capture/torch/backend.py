"""torch.profiler, inside the job."""

from __future__ import annotations

import json
import os
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from stepsight import markers
from stepsight.capture import device, ranges
from stepsight.capture.backend import Backend, Recorded
from stepsight.capture.budget import StepBudget
from stepsight.capture.torch import cupti
from stepsight.capture.torch.operators import OperatorSwitch, has_used_transforms
from stepsight.capture.torch.other_threads import naming_profiler_threads
from stepsight.capture.torch.state import before_other_profilers, force_stop, let_forked_children_exit, mute_inherited
from stepsight.errors import StepsightError
from stepsight.system import main_thread, versions
from stepsight.system.memory import release_freed_memory
from stepsight.system.messages import attempt_quietly

TRACE_FILE = "capture.pt.trace.json"
_MARK_LABELS = markers.LABEL_PREFIX + markers.MARK_PREFIX
_LAYER_LABELS = markers.to_label(markers.LAYER)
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


def new_profile(*, on_gpu: bool, record_shapes: bool) -> Any:
    """The profiler that `torch.profiler.profile` wraps. That one would import torch's compiler, which takes seconds."""
    import torch

    gpu_option: dict[str, Any] = {}
    if on_gpu:
        gpu_option = {"use_cuda": True} if versions.numbers(torch.__version__) < [2, 4] else {"use_device": "cuda"}
    return torch.autograd.profiler.profile(use_kineto=True, record_shapes=record_shapes, **gpu_option)


@contextmanager
def _without_warnings() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


class TorchBackend(Backend):
    """Records the thread that starts it, which must also be the one to stop it.

    One profiler runs for the whole window. Outside the detail its operators are switched off, which leaves CUDA's
    activity and stepsight's ranges. The exception is a job on gloo or MPI, whose collectives torch takes for operators.

    `give_way` is called when the job starts a torch profiler of its own, and must close the window at once.
    """

    has_detail = True

    def __init__(self, give_way: Callable[[], None], max_memory_gb: float | None) -> None:
        import torch

        self._torch = torch
        self._give_way = give_way
        self._thread = threading.current_thread()
        self._budget = StepBudget(max_memory_gb)
        self._gpu = next(iter(device.in_use()), None)
        self._open: dict[int, Any] = {}
        self._paused = self._was_cut = False
        # With operators recorded, torch would keep the tensors of vmap and jvp alive through all the timed steps.
        self._is_light = not device.collectives_run_on_cpu() or has_used_transforms()
        self._in_timed_steps = True
        self._samples: list[tuple[int, str, int]] = []
        self._switch = OperatorSwitch(self._budget)
        self._unhook: Callable[[], None] = lambda: None

    @property
    def full(self) -> bool:
        return self._budget.is_spent

    def start(self, folder: Path) -> None:
        self._file = folder / TRACE_FILE
        let_forked_children_exit()
        with ExitStack() as undo:
            undo.callback(self._switch.restore)
            undo.callback(force_stop)
            with _without_warnings(), device.on_job_gpu(), naming_profiler_threads():
                self._profile = new_profile(on_gpu=self._gpu is not None, record_shapes=True)
                self._profile.__enter__()
            undo.callback(self._stop_profiler)
            undo.callback(self._end_open_ranges)
            undo.callback(self.set_paused, False)
            self._switch.turn_off()
            self._switch.hold_on(not self._is_light)
            self._warm_up()
            ranges.recorder = self._begin
            undo.callback(setattr, ranges, "recorder", None)
            ranges.mark(markers.CLOCK)
            self._clock_origin = time.perf_counter_ns()
            undo.callback(self._add_metadata)
            self._unhook = before_other_profilers(self._give_way)
            undo.callback(self._unhook)
            self._budget.count_kernels(True)
            self._budget.watch(self._cut)
            undo.callback(self._budget.stop)
            self._running = undo.pop_all()

    def set_paused(self, paused: bool) -> None:
        if paused == self._paused:
            return
        self._paused = paused
        if self._gpu is not None and hasattr(self._profile, "toggle_collection_dynamic"):
            kinds = self._torch.profiler.ProfilerActivity
            self._profile.toggle_collection_dynamic(not paused, [kinds.CPU, kinds.CUDA])
            if not paused:
                self._warm_up()
        self._budget.count_kernels(not paused)
        self._switch.hold_on(self._in_timed_steps and not self._is_light and not paused)

    def end_timed_step(self) -> bool:
        self._budget.end_timed_step()
        return self._budget.has_room_for_a_step()

    def prepare_detail(self) -> str | None:
        self._in_timed_steps = False
        self._switch.hold_on(False)
        if self._gpu is not None and has_used_transforms() and not self._budget.has_room_for_all_tensors():
            return "torch would keep the tensors of vmap and jvp alive, and the GPU may have no room for them"
        return self._switch.why_unsafe()

    def set_detail(self, on: bool) -> None:
        if on:
            self._switch.turn_on()
        else:
            self._switch.turn_off()

    def add_line(self, line: str, late_ns: int) -> None:
        """The profiler doesn't follow the sampler's thread, so the samples go into the trace's metadata."""
        if not self._paused:
            self._samples.append((time.perf_counter_ns(), sys.intern(line), late_ns))

    def stop(self) -> Recorded:
        try:
            self._running.close()
            with _without_warnings():
                self._profile.export_chrome_trace(str(self._file))
        finally:
            del self._profile  # Or its events could wait for the garbage collector, and then stall some step.
            release_freed_memory()
        check_written(self._file)
        if self._gpu is None:
            return Recorded(self._file, [LATE_CUDA] if device.in_use() else [])
        self.why_cupti_stays = "detaching it failed"
        with attempt_quietly("detach CUPTI"):  # It must not cost the window.
            self.why_cupti_stays = cupti.detach(self._torch.version.cuda or "", self._file)
        return Recorded(self._file)

    def leave_to_parent(self) -> None:
        self._unhook()
        main_thread.cancel()
        mute_inherited(traces_gpu=self._gpu is not None, before_stop=self._end_open_ranges)

    def _cut(self) -> None:
        """Called on the budget's thread."""
        self._switch.interrupt()
        if self._gpu is not None and not self._was_cut:
            self._was_cut = True
            cupti.stop_tracing(self._torch.version.cuda or "")

    def _stop_profiler(self) -> None:
        with _without_warnings(), device.on_job_gpu(), cupti.finishing_teardown():
            self._profile.__exit__(None, None, None)

    def _add_metadata(self) -> None:
        """The lines go in as `readers.torch_lines.Sites`."""
        numbers = {line: number for number, line in enumerate(dict.fromkeys(line for _, line, _ in self._samples))}
        sites = {
            "lines": list(numbers),
            "times": [at - self._clock_origin for at, _, _ in self._samples],
            "at": [numbers[line] for _, line, _ in self._samples],
            "late": [late_ns for _, _, late_ns in self._samples],
        }
        metadata: dict[str, object] = {markers.SITES_KEY: sites, markers.LIGHT_KEY: self._is_light}
        if device.world_size() > 1:  # Other tools look for the rank here.
            metadata["distributedInfo"] = {"rank": device.global_rank(), "world_size": device.world_size()}
        for key, value in metadata.items():
            self._torch.autograd._add_metadata_json(key, json.dumps(value))

    def _end_open_ranges(self) -> None:
        """A range that outlived this profiler would write into freed memory if it closed under the next one."""
        for key in reversed(list(self._open)):
            self._end(key)

    def _warm_up(self) -> None:
        """The first traced CUDA call spends milliseconds on CUPTI's buffers. It must not be a step's."""
        with suppress(RuntimeError):
            device.synchronize()

    def _begin(self, label: str) -> ranges.Closer:
        """torch takes a range for an operator, so operators are switched on while it opens.

        A layer's range can also come from autograd's thread, which the profiler follows.
        """
        is_wanted = not (self._paused or self.full) or label.startswith(_MARK_LABELS)
        is_recorded = label.startswith(_LAYER_LABELS) or threading.current_thread() is self._thread
        if not (is_wanted and is_recorded):
            return lambda: None
        self._budget.count_range()
        with self._switch.briefly_on():
            # `record_function` is itself an operator, which selective checkpointing would take for the model's.
            function = self._torch.autograd._record_function_with_args_enter(label)
        self._open[id(function)] = function
        return lambda: self._end(id(function))

    def _end(self, key: int) -> None:
        if (function := self._open.pop(key, None)) is not None:
            self._torch.autograd._record_function_with_args_exit(function)
