"""Fitting any number of spans into a timeline: merging the short ones, and stacking those that overlap."""

from __future__ import annotations

import numpy as np
import pandas as pd

MIXED = ""  # The name of merged spans whose own names differ.
_ALIKE = ["lane", "kind", "foreign"]


def merge_short(spans: pd.DataFrame, length: int, most: int) -> tuple[pd.DataFrame, int]:
    """At most `most` spans, each with a `count`, and the length under which spans were merged (0 if none was).

    Time is cut into slots. A slot's short spans of one kind become one, as long as their sum, and the kinds are laid
    end to end. So each kind keeps its share of the time, and nothing moves by more than a slot.
    """
    if len(spans) <= most:
        return spans.assign(count=1), 0
    start, time = spans["start"].to_numpy(), (spans["end"] - spans["start"]).to_numpy()
    sort = spans.groupby(_ALIKE, observed=True).ngroup().to_numpy()
    slot = max(length // (4 * most), 1)
    while True:
        short = time < slot
        key = start[short] // slot * (sort.max() + 1) + sort[short]
        if (~short).sum() + len(pd.unique(key)) <= most or slot > length:
            break
        slot += slot // 2 + 1

    small = spans[short].assign(time=time[short], code=pd.factorize(spans["name"][short])[0])
    groups = small.groupby(key)
    merged = groups[[*_ALIKE, "name", "bytes"]].first().assign(start=groups["start"].min(), count=groups.size())
    merged["name"] = merged["name"].where(groups["code"].min() == groups["code"].max(), MIXED)
    merged["bytes"] = merged["bytes"].where(merged["count"] == 1, -1)
    merged["time"] = np.minimum(groups["time"].sum(), groups["end"].max() - merged["start"])
    merged = merged.sort_values("start", kind="stable")
    slots = merged.groupby([merged["lane"], merged["start"] // slot])
    packed = slots["start"].transform("min") + slots["time"].cumsum() - merged["time"]
    merged["start"] = np.minimum(packed, length - merged["time"])
    merged["end"] = merged["start"] + merged.pop("time")
    return pd.concat([spans[~short].assign(count=1), merged], ignore_index=True), slot


def stack(starts: list[int], ends: list[int], slack: int, most: int) -> list[int]:
    """Each span's row: the first that is free, or else `most`. Spans may overlap by `slack` and still share a row."""
    busy_until, rows = [0] * most, []
    for start, end in zip(starts, ends, strict=True):
        row = next((row for row, until in enumerate(busy_until) if until <= start + slack), most)
        if row < most:
            busy_until[row] = max(busy_until[row], end)
        rows.append(row)
    return rows
