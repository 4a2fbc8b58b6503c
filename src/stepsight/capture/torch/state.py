"""torch's profiler as the process sees it. Only one can run at a time, and a forked child inherits it."""

from __future__ import annotations

import functools
import gc
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, ClassVar

from stepsight.capture.native_exit import skip_native_exit_handlers
from stepsight.errors import StepsightError
from stepsight.system.forks import in_forked_children

FORKED_IN_WINDOW = "This process was forked inside a window, so torch's profiler can't start in it."


class Inherited:
    """What a child that was forked inside a window has of its parent's profiler."""

    is_unstoppable: ClassVar[bool] = False
    discard: ClassVar[Callable[[], None] | None] = None  # Stops it, to make room for the child's own.


def torch_profiler_in_use() -> bool:
    import torch

    if torch.autograd._profiler_enabled() or getattr(torch.autograd.profiler, "_is_profiler_enabled", False):
        return True
    # One that is warming up holds CUPTI already, and sets no flag. Finding it takes a walk of the whole heap.
    if "ProfilerStep" not in getattr(torch.autograd.profiler.KinetoStepTracker, "_step_dict", ["ProfilerStep"]):
        return False
    kind, warming = torch.profiler.profile, torch.profiler.ProfilerAction.WARMUP
    return any(
        type(each) is kind and getattr(each, "current_action", None) == warming for each in gc.get_referrers(kind)
    )


def before_other_profilers(give_way: Callable[[], None]) -> Callable[[], None]:
    """Starting a second torch profiler raises in the job, so ours stops first. Returns what undoes this."""
    import torch

    def patch(owner: type, name: str) -> None:
        begin = getattr(owner, name)

        def give_way_first(profiler: Any, *args: Any, **kwargs: Any) -> Any:
            if profiler.enabled:
                give_way()
            return begin(profiler, *args, **kwargs)

        setattr(owner, name, give_way_first)
        undo.callback(setattr, owner, name, begin)

    undo, profilers = ExitStack(), torch.autograd.profiler
    patch(profilers.profile, "_prepare_trace")  # torch.profiler's pass through here too.
    patch(profilers.emit_nvtx, "__enter__")
    patch(profilers.emit_itt, "__enter__")
    return undo.close


def force_stop() -> None:
    """Stop this thread's profiler if it is still on. torch's own stop gives up at its first error, as after a fault."""
    import torch

    try:
        if torch.autograd._profiler_enabled():
            torch.autograd._disable_profiler()
    finally:
        clear_running_flag()


def clear_running_flag() -> None:
    """Compiled code and other profilers go by this flag."""
    import torch

    torch.autograd.profiler._is_profiler_enabled = False


@functools.cache
def let_forked_children_exit() -> None:
    """Call before torch's profiler starts. From then on, its exit handler waits for a thread that no child has."""
    in_forked_children(skip_native_exit_handlers)


def mute_inherited(traces_gpu: bool, before_stop: Callable[[], None] = lambda: None) -> None:
    """Call in a child that was forked inside a window, so that it records nothing.

    Stopping the profiler would have each of a loader's workers process all the parent's events. So that waits until
    the child wants a profiler of its own. One that traces the GPU can't be stopped at all: it waits for CUPTI's
    threads, which a child doesn't have. Nor can one that another thread started.
    """
    import torch

    def refuse() -> None:
        raise StepsightError(f"{FORKED_IN_WINDOW} Start the process with spawn, or outside stepsight's window.")

    def discard() -> None:
        if torch.autograd._profiler_enabled():
            Inherited.discard = None
            unhook()
            before_stop()
            force_stop()
            torch.autograd._enable_record_function(True)

    clear_running_flag()
    records_this_thread = torch.autograd._profiler_enabled()
    if records_this_thread:
        torch.autograd._enable_record_function(False)
    if traces_gpu or not records_this_thread:
        Inherited.is_unstoppable = True
    if traces_gpu:
        before_other_profilers(refuse)
    elif records_this_thread:
        Inherited.discard = discard
        unhook = before_other_profilers(discard)
