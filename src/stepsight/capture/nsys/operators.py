"""A window's detail under nsys: torch's operators, written as NVTX ranges."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack

from stepsight.capture import device
from stepsight.capture.budget import StepBudget
from stepsight.capture.torch.operators import OperatorSwitch
from stepsight.capture.torch.state import before_other_profilers, force_stop, mute_inherited, torch_profiler_in_use
from stepsight.system import main_thread


class NvtxOperators:
    """Runs torch's `emit_nvtx`, which needs no CUPTI, from `start` to `stop`. Make it as the window opens.

    nsys keeps its records outside the job, so only operators count against the budget, for the time that they cost.
    """

    def __init__(self, max_memory_gb: float | None) -> None:
        self.budget = StepBudget(max_memory_gb)
        self._switch: OperatorSwitch | None = None  # While it runs.
        self._running = ExitStack()
        self._unhook: Callable[[], None] = lambda: None

    def start(self) -> str | None:
        """Start with operators switched off, or return the reason why it can't."""
        if not device.in_use():
            return "under nsys, that needs a job that uses a GPU through torch"
        if torch_profiler_in_use():
            return "the job runs a torch profiler of its own"
        switch = OperatorSwitch(self.budget)
        if reason := switch.why_unsafe():
            return reason
        import torch

        with ExitStack() as undo:
            undo.callback(switch.restore)
            undo.callback(force_stop)
            with device.on_job_gpu():
                torch.autograd.profiler.emit_nvtx(record_shapes=True).__enter__()
            switch.turn_off()
            self._unhook = before_other_profilers(self.stop)
            undo.callback(self._unhook)
            self.budget.watch(switch.interrupt)
            undo.callback(self.budget.stop)
            self._switch, self._running = switch, undo.pop_all()
        return None

    def set(self, on: bool) -> None:
        if self._switch is None:
            return
        if on:
            self._switch.turn_on()
        else:
            self._switch.turn_off()

    def leave_to_parent(self) -> None:
        if self._switch is not None:
            self._unhook()
            main_thread.cancel()
            mute_inherited(traces_gpu=False)

    def stop(self) -> None:
        self._switch = None
        self._running.close()
