"""Telling a loader's pass for validation from one for training, by whether its batches are trained on."""

from __future__ import annotations

import sys
from collections import Counter
from typing import Any

_PREFETCHED = 2  # accelerate, and most prefetchers, fetch so many batches before the first is used.

_Source = tuple[int, bool]  # A dataset's id, and whether gradients were enabled as it was fetched from.


def _source(dataset: Any) -> _Source:
    return id(dataset), sys.modules["torch"].is_grad_enabled()


class LoaderPasses:
    """Learns which datasets a loop trains on. One that it doesn't know yet is, if gradients are enabled.

    Attributes:
        validating: Whether the latest fetch is taken for a validation's.
        reads_ahead: The most batches that the loop has fetched before it trained on them.
    """

    def __init__(self) -> None:
        self.validating = False
        self.reads_ahead = 1
        self._trains: dict[_Source, bool] = {}
        self._unused: Counter[_Source] = Counter()  # The batches fetched since the loop last trained.
        self._latest: _Source | None = None

    def begin_epoch(self, dataset: Any) -> None:
        self._latest = source = _source(dataset)
        del self._unused[source]
        self.validating = not self._is_for_training(source)

    def begin_fetch(self, dataset: Any) -> None:
        self._latest = source = _source(dataset)
        self._unused[source] += 1
        is_overdue = self._unused[source] > max(self.reads_ahead, _PREFETCHED)
        self.validating = is_overdue or not self._is_for_training(source)
        if self.validating:
            self._trains.setdefault(source, False)

    def end_epoch(self) -> None:
        """The latest fetch found no batch."""
        source, self._latest = self._latest, None
        if source is not None and self._unused.pop(source, 0) > 1 and not self._trains.setdefault(source, False):
            self.validating = True

    def train(self) -> None:
        """A backward pass or an update has begun, on the latest batch and on any single ones before it."""
        for source, batches in self._unused.items():
            _, had_gradients = source
            if batches <= _PREFETCHED or (source == self._latest and had_gradients):
                self._trains[source] = True
                self.reads_ahead = max(self.reads_ahead, batches)
        self._unused.clear()
        self.validating = False

    def _is_for_training(self, source: _Source) -> bool:
        _, has_gradients = source
        return self._trains.get(source, has_gradients)
