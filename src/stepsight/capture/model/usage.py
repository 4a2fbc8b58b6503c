"""How the job calls its model: from `generate` or not, compiled or not, and in which precision."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any
from urllib.parse import quote
from weakref import WeakKeyDictionary

from stepsight.capture.model.calls import Call
from stepsight.capture.model.names import has_parameters, unwrapped
from stepsight.system.stacks import innermost_frames


class ModelUsage:
    """Learns from a loop's calls of modules, or from looks at a server's threads. Only one thread may ask for facts."""

    def __init__(self) -> None:
        self._called: WeakKeyDictionary[Any, None] = WeakKeyDictionary()  # An ordered set, of outermost modules.
        self._facts: dict[str, object] = {}

    @property
    def called(self) -> list[Any]:
        """The modules with parameters that the job's own code called."""
        return [module for module in dict.fromkeys(map(unwrapped, list(self._called))) if has_parameters(module)]

    def add_call(self, call: Call, *, is_outermost: bool) -> None:
        """Call on the thread that is calling the module."""
        self._facts["compiled"] = self._facts.get("compiled") or call.is_compiled
        if not is_outermost:
            return
        self._called[call.module] = None
        self._look_for_generate(list(_stack(sys._getframe())))
        torch, parameter = sys.modules["torch"], next(call.module.parameters(), None)
        if parameter is not None and torch.is_autocast_enabled(kind := parameter.device.type):
            self._facts["precision"] = "bf16-mixed" if torch.get_autocast_dtype(kind) == torch.bfloat16 else "16-mixed"

    def look_at_threads(self) -> None:
        """A server's modules are not followed, so this finds those that are running now. It stops no thread."""
        if (torch := sys.modules.get("torch")) is None or not hasattr(torch, "nn"):  # It may be half imported.
            return
        with innermost_frames() as frames:
            stacks = [list(_stack(frames[thread])) for thread in frames if thread != threading.get_ident()]
        for stack in stacks:
            self._look_for_generate(stack)
            if any(frame.f_code.co_name == "compile_wrapper" for frame in stack):
                self._facts["compiled"] = True
            calls = [frame for frame in stack if frame.f_code is torch.nn.Module.__call__.__code__]
            if calls and (module := calls[-1].f_locals.get("self")) is not None:  # The call may have ended by now.
                self._called[module] = None

    def facts(self, models: list[Any]) -> dict[str, object]:
        if not (called := self.called):
            return self._facts
        paths = {module: path for model in models for path, module in unwrapped(model).named_modules()}
        if len(called) > 1 or called[0] not in paths:
            return self._facts | {"entry": "parts"}
        kind = type(called[0])
        entry = "builtin" if kind.forward.__module__.startswith("torch.") else "model"  # `Module.compile` skips those.
        names = {"entry_class": quote(kind.__name__), "entry_path": quote(paths[called[0]]) or None}
        return self._facts | {"entry": entry} | names

    def _look_for_generate(self, stack: list[FrameType]) -> None:
        """A stream's body is often called `generate` too, so the job's own counts only if it takes a model."""
        for frame in stack:
            if frame.f_code.co_name != "generate":
                continue
            if frame.f_globals.get("__name__", "").startswith("transformers."):
                self._facts["generator"] = "transformers"
            elif {"self", "model"} & set(frame.f_code.co_varnames[: frame.f_code.co_argcount]):
                self._facts.setdefault("generator", "own")


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back
