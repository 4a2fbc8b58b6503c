"""Switching the recording of torch's operators on and off, under a profiler that is running."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from stepsight.capture.budget import SPENT, StepBudget
from stepsight.system import main_thread


class OperatorSwitch:
    """Decides whether the running profiler sees this thread's operators.

    torch keeps the switch for each thread, and autograd hands it on to the threads that run a backward pass.
    """

    def __init__(self, budget: StepBudget) -> None:
        import torch

        self._autograd, self._budget = torch.autograd, budget
        self._on_main_thread = threading.current_thread() is threading.main_thread()
        self._is_on = False

    def why_unsafe(self) -> str | None:
        """The reason why a step's operators could take the window past its budget, if there is one."""
        if not self._budget.has_room_for_a_step():
            return SPENT
        if not self._on_main_thread and not self._budget.has_room_for_all_operators():
            return (
                "they might exceed the window's memory limit, max_memory_gb, and only the main thread can be "
                "interrupted"
            )
        return None

    def turn_on(self) -> None:
        self._budget.count_operators(True)
        self._is_on = True
        self._set(True)

    def turn_off(self) -> None:
        self._set(False)
        if self._is_on:
            self._is_on = False
            self._budget.count_operators(False)

    def hold_on(self, on: bool) -> None:
        """Let the profiler see operators in the timed steps too."""
        self._budget.timed_steps_have_operators = on
        self._settle()

    @contextmanager
    def briefly_on(self) -> Iterator[None]:
        self._autograd._enable_record_function(True)
        try:
            yield
        finally:
            self._settle()

    def interrupt(self) -> None:
        """Turn it off from another thread, in the middle of a step."""
        if self._on_main_thread:
            # Not a Python function, which torch.compile could take for a part of the model.
            main_thread.call_soon(partial(self._autograd._enable_record_function, False))

    def restore(self) -> None:
        """Leave the switch as torch has it by default, so that the job's own profilers see operators."""
        try:
            self.turn_off()
        finally:
            main_thread.cancel()
            self._autograd._enable_record_function(True)

    def _settle(self) -> None:
        is_wanted = self._budget.timed_steps_have_operators or self._is_on
        self._autograd._enable_record_function(is_wanted and not self._budget.is_spent)

    def _set(self, on: bool) -> None:
        self._autograd._enable_record_function(on)
        self._autograd.profiler._is_profiler_enabled = on  # Compiled code labels its kernels only if this is set.


def has_used_transforms() -> bool:
    """Whether the job has called `vmap` or `jvp`. torch loads decompositions for each at its first use."""
    homes = (sys.modules.get(f"torch._functorch.{name}") for name in ("vmap", "predispatch"))
    has_used_vmap = any(getattr(home, "DECOMPOSITIONS_LOADED", False) for home in homes)
    return has_used_vmap or "torch._decomp.decompositions_for_jvp" in sys.modules
