"""The option `ranks`: which of a job's ranks are recorded."""

from __future__ import annotations

import operator
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from stepsight.errors import SettingsError

_EVERY = range(sys.maxsize)
_RUN = re.compile(r"\s*(\d{1,9})\s*(?:-\s*(\d{1,9})\s*)?")


@dataclass(frozen=True)
class RankChoice:
    """A set of ranks, kept as ranges because "all" is chosen before the job's size is known."""

    runs: tuple[range, ...]

    def __contains__(self, rank: int) -> bool:
        return any(rank in run for run in self.runs)

    def among(self, world_size: int) -> list[int]:
        return sorted({rank for run in self.runs for rank in range(world_size)[run.start : run.stop]})

    def exceeds(self, world_size: int) -> bool:
        return any(run != _EVERY and run.stop > world_size for run in self.runs)


def check_ranks(name: str, given: Any) -> RankChoice:
    try:
        if isinstance(given, str):
            runs = [_EVERY] if given.strip().lower() == "all" else list(map(_from_text, given.split(",")))
        else:
            runs = list(map(_from_number, given if isinstance(given, Iterable) else [given]))
    except (TypeError, ValueError):
        runs = []
    if not (runs and all(runs)):
        raise SettingsError(f'{name} is {given!r}; it must be "all", a rank, a list of ranks, or text such as "0,4-7".')
    return RankChoice(tuple(runs))


def _from_text(text: str) -> range:
    found = _RUN.fullmatch(text)
    return range(int(found[1]), int(found[2] or found[1]) + 1) if found else range(0)


def _from_number(given: Any) -> range:
    rank = operator.index(given)
    return range(0) if isinstance(given, bool) or rank < 0 else range(rank, rank + 1)
