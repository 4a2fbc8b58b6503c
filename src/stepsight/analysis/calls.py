"""A server's window: which calls it holds, and whose work each launch is.

Calls overlap, so time alone can't say. A launch is a call's if its thread was running that call. Any other is shared,
and is divided evenly among the calls that were open.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from stepsight import markers
from stepsight.errors import StepsightError
from stepsight.readers.tables import BEFORE_CAPTURE, UNKNOWN

_EARLIER_CALL = -2  # One that a thread was already running when recording began.
_OUTCOMES = (markers.DONE, markers.FAILED, markers.CANCELLED)


@dataclass
class Calls:
    """The calls in a server's capture, and which of them each thread was running when."""

    process: int
    facts: dict[str, str]
    every: pd.DataFrame  # By number: `start`, `end` and whether both were seen (`whole`), of each recorded call.
    counted: pd.DataFrame  # The window's own, with `handler`, `first_chunk` and `outcome` too.
    unfinished: int
    slices: pd.DataFrame  # From `start` on, `thread` runs the call `number`.

    def running(self, threads: ArrayLike, times: ArrayLike) -> NDArray[np.int64]:
        """The call that each thread ran at each time, or UNKNOWN."""
        asked = pd.DataFrame({"thread": np.asarray(threads, "int64"), "start": np.asarray(times, "int64")})
        ordered = asked.sort_values("start")
        found = pd.merge_asof(ordered, self.slices, on="start", by="thread").set_index(ordered.index).sort_index()
        numbers = found["number"].fillna(UNKNOWN).to_numpy("int64")
        over = self.every["end"].reindex(numbers).to_numpy() < asked["start"].to_numpy()  # It left a task behind.
        return np.where(over, UNKNOWN, numbers)

    def owners(self, ranges: pd.DataFrame) -> NDArray[np.int64]:
        """The call that each range belongs to, or UNKNOWN."""
        numbered = ranges["own"] & (ranges["number"] != UNKNOWN)
        return np.where(numbered, ranges["number"], self.running(ranges["thread"], ranges["start"]))

    def own_share(self, times: ArrayLike) -> NDArray[np.float64]:
        """The share of the open calls that are the window's."""
        return np.asarray(open_at(self.counted, times) / np.maximum(open_at(self.every, times), 1), "float64")

    def counted_work(self, work: pd.DataFrame) -> pd.DataFrame:
        """The rows that the window's calls launched or shared, with their `call` and the calls' `share` of each."""
        work = work[work["process"] == self.process]
        call = self.running(work["thread"], work["launched"])
        share = np.where(call == UNKNOWN, self.own_share(work["launched"]), np.isin(call, self.counted.index))
        return work.assign(call=call, share=share)[share > 0]


def open_at(spans: pd.DataFrame, times: ArrayLike) -> NDArray[np.int64]:
    begun, ended = (np.searchsorted(np.sort(spans[edge]), np.asarray(times), side="right") for edge in ("start", "end"))
    return np.asarray(begun - ended, "int64")


def find_calls(marks: pd.DataFrame, notes: list[str]) -> Calls | None:
    """`marks` are stepsight's own, in order of time."""
    kinds = {name: markers.kind_of(name) for name in marks["name"].unique()}
    marks = marks.assign(kind=marks["name"].map(kinds))
    windows = marks[marks["kind"] == markers.CALLS]
    if windows.empty:
        return None
    if len(windows) > 1:
        notes.append(f"The capture holds {len(windows)} windows of calls, and this is the first.")
    process, opened = int(windows["process"].iloc[0]), windows["start"].iloc[0]
    facts = markers.window_facts(windows["name"].iloc[0])
    marks = marks[marks["process"] == process]
    ends = marks.loc[(marks["kind"] == markers.WINDOW_END) & (marks["start"] >= opened), "start"]
    closed = ends.iloc[0] if len(ends) else marks["start"].iloc[-1]
    marks = marks[marks["start"] <= closed]

    def numbered(*kinds: str) -> pd.DataFrame:
        found: pd.DataFrame = marks[marks["kind"].isin(kinds)]
        return found.drop_duplicates("number").set_index("number")

    begun, ended = numbered(markers.CALL), numbered(*_OUTCOMES)
    numbers = begun.index.union(numbered(markers.EARLIER).index)
    every = pd.DataFrame(
        {
            "start": begun["start"].reindex(numbers, fill_value=BEFORE_CAPTURE),
            "end": ended["start"].reindex(numbers, fill_value=closed),
        }
    )
    first, count = (markers.fact(facts, key, int) or 0 for key in ("first", "count"))
    asked = begun.index[(begun.index >= first) & (begun.index < first + count)].sort_values()
    if asked.empty:
        raise StepsightError("no call began in its window. Record again while the server has traffic.")
    whole = asked[asked.isin(ended.index)]
    if whole.empty:
        notes.append("No call ran to its end, so latency is unknown and the figures per call are too low.")
    counted = every.loc[asked if whole.empty else whole].assign(
        handler=begun["name"].str.partition(" ")[2],
        first_chunk=numbered(markers.FIRST_CHUNK)["start"],
        outcome=ended["kind"],
    )
    busy = marks[marks["kind"] == markers.BUSY_THREAD]
    slices = pd.concat(
        [
            busy.assign(start=BEFORE_CAPTURE, thread=busy["number"], number=_EARLIER_CALL),
            marks[marks["kind"] == markers.RUNS],
        ]
    )[["start", "thread", "number"]]
    every["whole"] = every.index.isin(ended.index) & every.index.isin(begun.index)
    return Calls(process, facts, every, counted, unfinished=len(asked) - len(whole), slices=slices.astype("int64"))
