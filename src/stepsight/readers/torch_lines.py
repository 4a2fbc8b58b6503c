"""The samples of the job's line of Python that stepsight adds to a torch trace."""

from __future__ import annotations

import pandas as pd
from msgspec import Struct

from stepsight import markers
from stepsight.readers.tables import RANGES, UNKNOWN, table


class Sites(Struct):
    """Samples of the job's current Python line. `capture/torch/backend.py` writes them."""

    lines: list[str]
    times: list[int]  # Nanoseconds after the clock mark.
    at: list[int]  # For each time, an index of `lines`.
    late: list[int] | None = None  # For each time, the nanoseconds for which the sampler had waited for the GIL.

    def added_to(self, ranges: pd.DataFrame) -> pd.DataFrame:
        """With a mark for each sample, as nsys has them."""
        clock = ranges.loc[ranges["name"] == markers.CLOCK, "end"]
        late = self.late or [0] * len(self.times)
        if clock.empty or not self.times or not len(self.times) == len(self.at) == len(late):
            return ranges
        names = {index: f"{markers.LINE} {line}" for index, line in enumerate(self.lines)}
        times = (int(clock.iloc[0]) + time for time in self.times)
        rows = (
            (time, time, 0, names[index], late_ns, True, UNKNOWN)
            for time, index, late_ns in zip(times, self.at, late, strict=True)
            if index in names
        )
        return pd.concat([ranges, table(rows, RANGES)], ignore_index=True)
