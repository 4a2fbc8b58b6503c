"""Following every call of an `nn.Module`, with no change to any module, and unseen by torch.compile.

Hooks won't do. A module's own are copied and pickled with it, and turn fast paths off. Global ones make a compiled
module warn. The compiler traces both kinds into its graphs.

Each call of a module first looks for its `_compiled_call_impl`, which is None on the class. `ModuleCalls` takes the
place of that None, and puts it back for as long as compiled code runs.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

from stepsight.capture.ranges import Closer
from stepsight.system import versions
from stepsight.system.forks import in_forked_children
from stepsight.system.messages import attempt_quietly, log_failure
from stepsight.system.stacks import innermost_frames

TESTED_COMPILERS = ([2, 11], [2, 12], [2, 13], [2, 14], [2, 16])
_ATTRIBUTE = "_compiled_call_impl"
_COMPILER = "torch._dynamo"

_calls: ModuleCalls | None = None  # The latest.


class Call(NamedTuple):
    """A call of a module. If it `is_compiled`, no call inside it will be seen."""

    module: Any
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    is_compiled: bool = False


def why_calls_are_hidden() -> str | None:
    """The reason why this job's modules can't be followed, if there is one."""
    import torch

    if not hasattr(getattr(torch, "compiler", None), "is_compiling") or _ATTRIBUTE not in vars(torch.nn.Module):
        return f"torch {torch.__version__} has no hooks for recording layers"
    if _COMPILER in sys.modules and not compiler_is_tested() and sys.modules[_COMPILER].utils.counters.get("stats"):
        return (
            f"the job uses torch.compile, and with torch {torch.__version__} recording layers might make it recompile"
        )
    return None


def compiler_is_tested() -> bool:
    return versions.numbers(sys.modules["torch"].__version__)[:2] in TESTED_COMPILERS


class Follower(NamedTuple):
    """Is given calls on their own threads. What it returns is called at the call's end.

    Attributes:
        on_call: Gets each call of a module.
        is_listening: Is asked before each. A call that no follower listens to costs a tenth as much.
        on_compiled_function: Is told when a compiled function begins that belongs to no module.
    """

    on_call: Callable[[Call], Closer | None]
    is_listening: Callable[[], bool] = lambda: True
    on_compiled_function: Callable[[], Closer | None] = lambda: None


def follow_calls(follower: Follower) -> Closer:
    """Returns what stops the following. Ask `why_calls_are_hidden` first."""
    global _calls
    if _calls is None or not _calls.followers:
        _calls = ModuleCalls()
    _calls.add(follower)
    return partial(_calls.remove, follower)


class ModuleCalls:
    """Stands in `nn.Module` from when it gets its first follower until it loses its last."""

    def __init__(self) -> None:
        import torch

        self._torch = torch
        self.followers: tuple[Follower, ...] = ()
        self._is_on = False
        self._compiled: dict[int, FrameType] = {}  # For each thread in compiled code, the frame that entered it.
        self._closers: dict[int, list[Closer | None]] = {}  # What ends those calls.
        self._undo = ExitStack()

    def add(self, follower: Follower) -> None:
        if not self.followers:
            try:
                self._start()
            except BaseException:
                self._stop()
                raise
        self.followers += (follower,)

    def remove(self, follower: Follower) -> None:
        had_followers = bool(self.followers)
        self.followers = tuple(each for each in self.followers if each is not follower)
        if had_followers and not self.followers:
            self._stop()

    def _start(self) -> None:
        self._is_on = True
        if _COMPILER not in sys.modules:
            sys.meta_path.insert(0, self)
            self._undo.callback(sys.meta_path.remove, self)
        elif compiler_is_tested():
            self._follow_compiled_code(sys.modules[_COMPILER].eval_frame)
        elif (callbacks := getattr(sys.modules[_COMPILER], "callback_handler", None)) is not None:
            self._give_up_at_compilation(callbacks)
        self._settle()

    def _stop(self) -> None:
        self._is_on = False
        self._settle()
        self._undo.close()

    def find_spec(self, name: str, *_: object) -> None:
        """Python calls this at each import. A job that only now loads the compiler is followed no further."""
        if name == _COMPILER:
            self._give_up()

    def _give_up(self, *_: object) -> None:
        self._is_on = False
        self._settle()

    def _give_up_at_compilation(self, callbacks: Any) -> None:
        """Some of the untested compilers fail on this stand-in."""

        def unregister() -> None:
            with suppress(ValueError):  # Resetting the compiler forgets its callbacks.
                callbacks.remove_start_callback(self._give_up)

        callbacks.register_start_callback(self._give_up)
        self._undo.callback(unregister)

    def __get__(self, module: Any, kind: type | None = None) -> Any:
        if module is None:
            return None
        compiled = module.__dict__.get(_ATTRIBUTE)  # `module.compile()` sets it. Older compilers can't trace `vars`.
        if self._torch.compiler.is_compiling() or not self._listeners():
            return compiled
        if self._torch.jit.is_tracing():  # A range would end up in the graph.
            return compiled
        return partial(self._call, module, compiled or module._call_impl)

    def __set__(self, module: Any, compiled: Any) -> None:
        vars(module)[_ATTRIBUTE] = compiled

    def _call(self, module: Any, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        closers = []
        with attempt_quietly("begin a layer"):
            for follower in self._listeners():
                closers.append(follower.on_call(Call(module, args, kwargs)))
        try:
            return run(*args, **kwargs)
        finally:
            _end(closers)

    def _listeners(self) -> list[Follower]:
        try:
            return [each for each in self.followers if each.is_listening()]
        except Exception as error:  # `attempt_quietly` would slow each layer.
            log_failure("follow a layer", error)
            return []

    def _settle(self) -> None:
        setattr(self._torch.nn.Module, _ATTRIBUTE, self if self._is_on and not self._compiled else None)

    def _follow_compiled_code(self, eval_frame: Any) -> None:
        """A compiled function's wrapper sets the compiler's callback as it begins, and sets it back as it ends."""
        set_callback = eval_frame._maybe_set_eval_frame

        def follow(callback: Any) -> Any:
            with attempt_quietly("follow compiled code"):
                thread, frame = threading.get_ident(), sys._getframe(1)
                if self._compiled.get(thread) is frame:
                    self._leave_compiled_code(thread)
                elif callback is not None and thread not in self._compiled:
                    self._enter_compiled_code(thread, frame)
            return set_callback(callback)

        eval_frame._maybe_set_eval_frame = follow
        self._undo.callback(setattr, eval_frame, "_maybe_set_eval_frame", set_callback)
        self._compiled.update(_threads_in_compiled_code())

    def _enter_compiled_code(self, thread: int, wrapper: FrameType) -> None:
        self._compiled[thread] = wrapper
        self._settle()
        names = wrapper.f_locals
        function = names.get("fn")
        module = getattr(function, "__self__", None)  # Such as a LightningModule, whose `training_step` is compiled.
        if module is None:
            module = getattr(function, "__wrapped__", None)  # One of torch's own modules.
        closers = self._closers[thread] = []
        for follower in self._listeners():
            if isinstance(module, self._torch.nn.Module):
                closers.append(follower.on_call(Call(module, names["args"], names["kwargs"], is_compiled=True)))
            else:
                closers.append(follower.on_compiled_function())

    def _leave_compiled_code(self, thread: int) -> None:
        del self._compiled[thread]
        self._settle()
        _end(self._closers.pop(thread, []))


def _end(closers: list[Closer | None]) -> None:
    for close in filter(None, reversed(closers)):
        with attempt_quietly("end a layer"):
            close()


def _threads_in_compiled_code() -> dict[int, FrameType]:
    """Each with the outermost frame of a compiled function's wrapper."""
    found = {}
    frame: FrameType | None
    with innermost_frames() as frames:
        for thread, frame in frames.items():
            while frame is not None:
                if frame.f_code.co_name == "compile_wrapper":
                    found[thread] = frame
                frame = frame.f_back
    return found


def _leave_to_parent() -> None:
    if _calls is not None:
        for follower in _calls.followers:
            _calls.remove(follower)


in_forked_children(_leave_to_parent)
