"""A loop that has captured its whole step in a CUDA graph. Its replays run none of the step's Python."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from stepsight.frontends.auto.hooks import Listener, hooks


class GraphReplays:
    """Remembers which updates each graph holds, and passes their optimizers to `on_update` after each replay."""

    def __init__(self, owner: Listener, on_update: Callable[[int], None]) -> None:
        self._owner, self._on_update = owner, on_update
        self._captured: list[int] = []  # The optimizers' ids, in the graph that is being captured.
        self._updates: WeakKeyDictionary[Any, list[int]] = WeakKeyDictionary()
        graph = sys.modules["torch"].cuda.CUDAGraph
        hooks.wrap(graph, "capture_end", after=self._end_capture)
        hooks.wrap(graph, "replay", after=self._end_replay)

    def add_update(self, optimizer_id: int) -> None:
        """Call during a capture."""
        self._captured.append(optimizer_id)

    def _end_capture(self, listener: Listener, result: object, graph: Any) -> None:
        self._updates[graph], self._captured = self._captured, []

    def _end_replay(self, listener: Listener, result: object, graph: Any) -> None:
        if listener is self._owner:
            for optimizer_id in self._updates.get(graph, ()):
                self._on_update(optimizer_id)
