"""Live readings that wait for a row of the user's to ride with."""

from __future__ import annotations

from stepsight.live.reading import Reading, merge

MOST_IN_A_RIDE = 12
MOST_KEPT = 2000


class Backlog:
    """Each ride takes the latest readings, as one. Older ones are written when the run ends, so none is lost."""

    def __init__(self) -> None:
        self._fresh: list[Reading] = []
        self._missed: list[Reading] = []

    def add(self, reading: Reading) -> None:
        self._fresh.append(reading)
        if len(self._fresh) > MOST_IN_A_RIDE:
            self._missed.append(self._fresh.pop(0))
        if len(self._missed) > MOST_KEPT:
            self._join_shortest()

    def for_a_ride(self) -> Reading | None:
        fresh, self._fresh = self._fresh, []
        return merge(fresh) if fresh else None

    def rest(self) -> list[Reading]:
        rest, self._missed, self._fresh = self._missed + self._fresh, [], []
        return rest

    def _join_shortest(self) -> None:
        """Only neighbours in time: a reading that rode may lie between two that didn't."""
        missed = self._missed
        pairs = [at for at in range(len(missed) - 1) if missed[at].last_step == missed[at + 1].first_step]
        if pairs:
            at = min(pairs, key=lambda at: missed[at].seconds + missed[at + 1].seconds)
            missed[at : at + 2] = [merge(missed[at : at + 2])]
