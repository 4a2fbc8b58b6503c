"""Hearing of a loop's fetches, backward passes and optimizer steps from torch itself.

The hooks stay for the life of the process, since torch.compile would compile again if they came and went. They add
no graph break: the compiler doesn't trace a fetch, a backward pass or a gradient scaler's step anyway, and where it
traces an optimizer's step, the hook only leaves a note.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from threading import get_ident
from typing import Any, Protocol

from stepsight.system.forks import in_forked_children

NO_BATCH = object()  # What a fetch gave that found the end of its loader, or raised.

_Event = Callable[..., None]


class Listener(Protocol):
    """Gets the events of a loop. An *update* is an optimizer's step, or one that a gradient scaler skipped.

    Of events of one kind that nest, it gets only the outermost.

    Attributes:
        thread: The only one whose events it gets.
        takes_any_thread: If it does, a thread that begins an update becomes its `thread`.
        wants_phases: If it doesn't, it gets `add_backward_passes` later in place of each pass's edges, and no
            `begin_update`. That spares each step some calls.
    """

    thread: int
    takes_any_thread: bool
    wants_phases: bool

    def fail(self, error: Exception) -> None: ...
    def begin_epoch(self, loader: Any) -> None: ...
    def begin_fetch(self, iterator: Any) -> None: ...
    def end_fetch(self, batch: object) -> None: ...
    def begin_backward(self) -> None: ...
    def end_backward(self) -> None: ...
    def add_backward_passes(self, count: int) -> None: ...
    def begin_update(self) -> None: ...
    def end_update(self, optimizer: Any) -> None: ...


def _ignore(*args: Any, **kwargs: Any) -> None:
    pass


class Hooks:
    """Passes torch's events on to `listener`. The process has one, `hooks`.

    Attributes:
        compiled_update: The optimizer whose step has run inside compiled code, until the listener is told of it.
    """

    def __init__(self) -> None:
        self.listener: Listener | None = None
        self.compiled_update: Any = None
        self._are_installed = False
        self._untold_passes = 0
        self._updating: int | None = None  # The outermost optimizer's id, during its step.
        self._inside: set[Callable[..., Any]] = set()  # The wrapped functions that the loop's thread is in.

    def install(self) -> None:
        """It loads torch's compiler, as making an optimizer does."""
        if self._are_installed:
            return
        self._are_installed = True
        import torch
        from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
        from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter

        self.wrap(torch.autograd, "backward", _begin_backward, _end_backward, is_backward=True)
        self.wrap(DataLoader, "__iter__", _begin_epoch)
        self.wrap(_BaseDataLoaderIter, "__next__", _begin_fetch, _end_fetch)
        self.wrap(torch.amp.GradScaler, "step", self._begin_scaled_update, self._end_scaled_update)
        is_traced, tell = torch.compiler.is_dynamo_compiling, torch.compiler.disable(self._tell)

        def before_update(optimizer: Any, args: object, kwargs: object) -> None:
            if is_traced() or self._updating is not None or (listener := self.listener) is None:
                return
            if listener.takes_any_thread:
                listener.thread = get_ident()
            if listener.wants_phases:
                tell(self._begin_update, optimizer)
            elif listener.thread == get_ident():
                self._updating = id(optimizer)

        def after_update(optimizer: Any, args: object, kwargs: object) -> None:
            if is_traced():
                self.compiled_update = optimizer  # The compiled code repeats this assignment at each run.
            else:
                tell(self._end_update, optimizer)

        register_optimizer_step_pre_hook(before_update)
        register_optimizer_step_post_hook(after_update)

    def listen(self, listener: Listener | None) -> None:
        self.listener = listener
        self.compiled_update = self._updating = None
        self._untold_passes = 0
        self._inside.clear()

    def forget_failed_update(self) -> None:
        """torch calls no hook after an optimizer's step that raised."""
        self._updating = None

    def catch_up(self) -> None:
        """Tell the listener of what has only been noted. That is done before any other event."""
        self._tell(_ignore)

    def wrap(
        self, owner: Any, name: str, before: _Event = _ignore, after: _Event = _ignore, *, is_backward: bool = False
    ) -> None:
        """`before` gets the listener and the call's arguments, and `after` gets the call's result between those."""
        from torch._dynamo.decorators import skip

        function, tell = getattr(owner, name), sys.modules["torch"].compiler.disable(self._tell)

        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            listener = self.listener
            if listener is None or listener.thread != get_ident() or function in self._inside:
                return function(*args, **kwargs)
            is_told = listener.wants_phases or not is_backward
            if is_told:
                tell(before, *args, **kwargs)
            else:
                self._untold_passes += 1
            result = NO_BATCH
            try:
                self._inside.add(function)
                result = function(*args, **kwargs)
                return result
            finally:
                self._inside.discard(function)
                if is_told:
                    tell(after, result, *args, **kwargs)

        # `torch.compiler.disable(recursive=False)` would raise in the job while any thread is in `torch.export`.
        setattr(owner, name, skip(wrapper))

    def _tell(self, event: _Event, /, *args: Any, **kwargs: Any) -> None:
        if (listener := self.listener) is None or listener.thread != get_ident():
            return
        try:
            if self._untold_passes:
                passes, self._untold_passes = self._untold_passes, 0
                listener.add_backward_passes(passes)
            if (optimizer := self.compiled_update) is not None:
                self.compiled_update = None
                self._begin_update(listener, optimizer)
                self._end_update(listener, optimizer)
            event(listener, *args, **kwargs)
        except Exception as error:
            listener.fail(error)

    def _begin_update(self, listener: Listener, optimizer: Any) -> None:
        if self._updating is None:
            self._updating = id(optimizer)
            listener.begin_update()

    def _end_update(self, listener: Listener, optimizer: Any) -> None:
        if self._updating == id(optimizer):
            self._updating = None
            listener.end_update(optimizer)

    def _begin_scaled_update(self, listener: Listener, scaler: Any, /, optimizer: Any, *_: Any, **__: Any) -> None:
        self._begin_update(listener, optimizer)

    def _end_scaled_update(
        self, listener: Listener, result: object, scaler: Any, /, optimizer: Any, *_: Any, **__: Any
    ) -> None:
        self._end_update(listener, optimizer)


def _begin_backward(listener: Listener, /, *args: Any, **kwargs: Any) -> None:
    listener.begin_backward()


def _end_backward(listener: Listener, /, *args: Any, **kwargs: Any) -> None:
    listener.end_backward()


def _begin_epoch(listener: Listener, loader: Any) -> None:
    listener.begin_epoch(loader)


def _begin_fetch(listener: Listener, iterator: Any) -> None:
    listener.begin_fetch(iterator)


def _end_fetch(listener: Listener, batch: object, iterator: Any) -> None:
    listener.end_fetch(batch)


hooks = Hooks()
in_forked_children(functools.partial(hooks.listen, None))
