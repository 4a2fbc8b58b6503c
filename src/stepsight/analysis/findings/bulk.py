"""Large copies between the host and the GPU, and whether a job makes them once or all along."""

from __future__ import annotations

import numpy as np
import pandas as pd

from stepsight.readers.tables import Capture

BULK_BYTES = 2**18  # A smaller copy costs its latency, not its bandwidth: it is a synchronization.
_FEW = 0.1


def bulk_copies(copies: pd.DataFrame) -> pd.DataFrame:
    """The copies between host and GPU that are large, or of unknown size."""
    large = (copies["bytes"] >= BULK_BYTES) | (copies["bytes"] < 0)
    return copies[large & copies["direction"].isin(["h2d", "d2h"])]


def in_one_burst(copies: pd.DataFrame, counted: Capture) -> bool:
    """Whether little compute is launched amid most of these copies. Batches alternate with it, and weights don't."""
    copies = copies.sort_values("launched")
    spent = (copies["end"] - copies["start"]).to_numpy().cumsum()
    first, last = copies["launched"].to_numpy()[np.searchsorted(spent, [_FEW * spent[-1], (1 - _FEW) * spent[-1]])]
    compute = pd.concat([rows[["launched", "start", "end"]] for rows in (counted.kernels, counted.graphs)])
    times = compute["end"] - compute["start"]
    return bool(times[compute["launched"].between(first, last, inclusive="left")].sum() <= _FEW * times.sum())
