"""Builds the summary's timeline: lanes of spans for one typical step."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from stepsight.analysis.breakdown import kernel_kinds
from stepsight.analysis.intervals import covering
from stepsight.analysis.short_names import short_names
from stepsight.analysis.steps import Scope
from stepsight.analysis.timeline_focus import Focus, find_focus
from stepsight.analysis.timeline_layout import MIXED, merge_short, stack
from stepsight.analysis.units import ms
from stepsight.readers.tables import UNKNOWN, Capture
from stepsight.summary import Summary
from stepsight.summary.formats import DIRECTIONS, as_time, clip
from stepsight.summary.timeline import TENSOR_CORE_KINDS, Label, Lane, Timeline

MAX_SPANS = 6000
MAX_GROUPS = 8  # Of processes, and of GPUs.
MAX_NAME = 100
_RANGE_ROWS, _WORK_ROWS = 5, 4
_SLACK_NS = 2000  # One stream's kernels can overlap by this much, through rounding or an early launch.
_MEMORY = {1: ", pageable", 0: ", pinned"}
_COLUMNS = ["start", "end", "name", "kind", "foreign", "bytes"]
_TEXTS = ("name", "kind")

_Lanes = Iterator[tuple[tuple[str, str], pd.DataFrame]]  # Each group and name, with its spans.


def timeline_of(capture: Capture, scope: Scope, summary: Summary) -> Timeline | None:
    if not len(scope.window):
        return None
    focus = find_focus(scope)
    notes: list[str] = []
    length = focus.end - focus.start
    titles: list[tuple[str, str]] = []
    tables = []
    for title, spans in (*_host_lanes(focus, notes), *_gpu_lanes(capture, scope, summary, focus, notes)):
        times = {edge: (spans[edge] - focus.start).clip(0, length) for edge in ("start", "end")}
        spans = spans.assign(**times)[_COLUMNS].assign(lane=len(titles))
        if len(spans := spans[spans["end"] > spans["start"]]):
            titles.append(title)
            tables.append(spans)
    if not tables:
        return None
    every = _with_categories(tables)
    spans, slot = merge_short(every, length, MAX_SPANS)
    if slot:
        notes.append(
            f"Neighbours under {as_time(slot / 1e6)} are merged: {len(every):,} spans are drawn as {len(spans):,}."
        )
    spans = spans.astype(dict.fromkeys(_TEXTS, object))
    labels: dict[tuple[Any, ...], int] = {}
    lanes = [_lane(*title, spans[spans["lane"] == index], labels, notes) for index, title in enumerate(titles)]
    named = [Label(name, kind, foreign, None if size == UNKNOWN else size) for name, kind, foreign, size in labels]
    return Timeline(
        of=focus.of,
        number=focus.number,
        length_ms=ms(length),
        host_shift_ms=ms(focus.shift),
        notes=list(dict.fromkeys(notes)),
        labels=named,
        lanes=lanes,
    )


def _host_lanes(focus: Focus, notes: list[str]) -> _Lanes:
    processes = sorted({int(each) for ranges in focus.host.values() for each in ranges["process"].unique()})
    for place, process in enumerate(_first_groups(processes, "processes", notes), 1):
        for name, ranges in focus.host.items():
            own = ranges[ranges["process"] == process]
            spans = own.assign(start=own["start"] + focus.shift, end=own["end"] + focus.shift)
            group = "CPU" if len(processes) == 1 else f"Process {place}"
            yield (group, name), spans.assign(kind="range", foreign=name == "other calls", bytes=UNKNOWN)


def _gpu_lanes(capture: Capture, scope: Scope, summary: Summary, focus: Focus, notes: list[str]) -> _Lanes:
    work = _work_in_view(capture, summary, focus)
    # A GPU that sat out this step still gets its lane, all idle.
    devices = {int(each) for rows in (*scope.counted.work, work) for each in rows["device"].unique()}
    for device in _first_groups(sorted(devices), "GPUs", notes):
        own, group = work[work["device"] == device], f"GPU {device}"
        if focus.of != "call":
            yield (group, "phases"), _plain(_phases_on_gpu(focus, own[~own["foreign"]]), "range")
        yield (group, "kernels"), own[own["kind"].isin(TENSOR_CORE_KINDS.values())]
        yield (group, "communication"), own[own["kind"] == "communication"]
        yield (group, "copies"), own[own["kind"] == "copy"]
        gaps = np.concatenate([[focus.start], covering(own).ravel(), [focus.end]]).reshape(-1, 2)
        yield (group, "idle"), _plain(pd.DataFrame(gaps, columns=["start", "end"]).assign(name="idle"), "idle")


def _work_in_view(capture: Capture, summary: Summary, focus: Focus) -> pd.DataFrame:
    kernels, copies, memsets, graphs = (
        rows[(rows["end"] > focus.start) & (rows["start"] < focus.end)] for rows in capture.work
    )
    codes, names = pd.factorize(kernels["name"])
    kinds = list(kernel_kinds(names, summary.kernel_rows).values())
    short = short_names(capture.kernels["name"].unique())
    labels = pd.Categorical([short[name] for name in names])
    crossing = copies["direction"].isin(["h2d", "d2h"])
    ways = zip(copies["direction"], copies["pageable"].where(crossing, UNKNOWN), strict=True)
    whole = (copies["start"] >= focus.start) & (copies["end"] <= focus.end)  # Else its bandwidth would come out wrong.
    tables = [
        kernels.assign(name=labels.take(codes), kind=pd.Categorical(kinds).take(codes), bytes=UNKNOWN),
        graphs.assign(name="CUDA graph, traced as one block", kind="unknown", bytes=UNKNOWN),
        memsets.assign(name="memset", kind="copy", bytes=UNKNOWN),
        copies.assign(
            name=[DIRECTIONS.get(way, "copy") + _MEMORY.get(pageable, "") for way, pageable in ways],
            kind="copy",
            bytes=copies["bytes"].where(whole, UNKNOWN),
        ),
    ]
    columns = [*_COLUMNS, "device", "process", "launched"]
    return _with_categories([rows.assign(foreign=~focus.owns(rows))[columns] for rows in tables])


def _phases_on_gpu(focus: Focus, work: pd.DataFrame) -> pd.DataFrame:
    """Each outermost range, from the start of the first work that it launched to the end of the last."""
    found = [work[["start", "end", "name"]].iloc[:0]]
    for process, ranges in focus.host["phases"].groupby("process"):
        ranges = ranges[ranges["end"] > ranges["start"]].sort_values(["start", "end"], ascending=[True, False])
        own = work[work["process"] == process]
        # One that spans everything, such as an epoch, would hide the phases inside it.
        inner = ranges[(ranges["start"] > ranges["start"].min()) | (ranges["end"] < ranges["end"].max())]
        ranges = inner if len(inner) else ranges
        ranges = ranges[ranges["end"] > ranges["end"].cummax().shift(fill_value=np.iinfo("int64").min)]
        if len(ranges) and len(own):
            index = np.searchsorted(ranges["start"], own["launched"], side="right") - 1
            inside = (index >= 0) & (own["launched"].to_numpy() < ranges["end"].to_numpy()[index])
            spans = own[inside].groupby(index[inside]).agg({"start": "min", "end": "max"})
            found.append(spans.assign(name=ranges["name"].to_numpy()[spans.index]))
    return _joined(found)


def _joined(tables: list[pd.DataFrame]) -> pd.DataFrame:
    """Empty tables are left out, since their columns' types are arbitrary."""
    return pd.concat([rows for rows in tables if len(rows)] or tables[:1], ignore_index=True)


def _with_categories(tables: list[pd.DataFrame]) -> pd.DataFrame:
    """Join tables so that each text is held once. pandas would copy and hash a million long names at every turn."""
    joined = _joined([rows.drop(columns=list(_TEXTS)) for rows in tables])
    for column in _TEXTS:
        parts = [pd.factorize(rows[column]) for rows in tables]
        texts = pd.Index(sorted({MIXED}.union(*(own for _, own in parts))), dtype=object)
        codes = np.concatenate([texts.get_indexer(pd.Index(list(own), dtype=object))[keys] for keys, own in parts])
        joined[column] = pd.Categorical.from_codes(codes, texts)
    return joined


def _plain(spans: pd.DataFrame, kind: str) -> pd.DataFrame:
    return spans.assign(kind=kind, foreign=False, bytes=UNKNOWN)


def _first_groups(numbers: list[int], what: str, notes: list[str]) -> list[int]:
    if len(numbers) > MAX_GROUPS:
        notes.append(f"Only {MAX_GROUPS} of {len(numbers)} {what} are drawn.")
    return numbers[:MAX_GROUPS]


def _lane(group: str, name: str, spans: pd.DataFrame, labels: dict[tuple[Any, ...], int], notes: list[str]) -> Lane:
    spans = spans.sort_values(["start", "end"], ascending=[True, False])
    is_range = spans["kind"].iloc[0] == "range"
    slack, most = (0, _RANGE_ROWS) if is_range else (_SLACK_NS, _WORK_ROWS)
    spans = spans.assign(row=stack(spans["start"].tolist(), spans["end"].tolist(), slack, most))
    if (spans["row"] == most).any() and is_range:
        notes.append(f"Where over {most} ranges or calls are open at once, the latest are left out.")
        spans = spans[spans["row"] < most]
    elif (spans["row"] == most).any():
        notes.append(f"Where over {most} kernels or copies run at once, some are drawn over each other.")
    names = {each: clip(each, MAX_NAME) for each in spans["name"].unique()}
    keys = zip(spans["name"].map(names), spans["kind"], spans["foreign"].tolist(), spans["bytes"].tolist(), strict=True)
    return Lane(
        group,
        name,
        start_ns=spans["start"].tolist(),
        length_ns=(spans["end"] - spans["start"]).tolist(),
        row=spans["row"].clip(None, most - 1).tolist(),
        label=[labels.setdefault(key, len(labels)) for key in keys],
        count=spans["count"].tolist(),
    )
