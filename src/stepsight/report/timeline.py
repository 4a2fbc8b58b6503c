"""The timeline for the page: a still picture, and the data from which timeline.js redraws it."""

from __future__ import annotations

import json
from collections import defaultdict
from typing import NamedTuple

import msgspec

from stepsight.report.view import KINDS
from stepsight.summary import Summary
from stepsight.summary.formats import as_ms, clip
from stepsight.summary.timeline import Lane, Timeline

_WORTH_NAMING_PCT = 6


class Name(NamedTuple):
    """A label on a span that is wide enough for one."""

    text: str
    left_pct: float
    width_pct: float
    row: int
    is_range: bool


class Track(NamedTuple):
    """One lane, as SVG paths and labels."""

    group: str
    name: str
    rows: int
    paths: dict[str, str]  # By class: lines in a box that is 100 wide and `rows` high.
    names: list[Name]


class Picture(NamedTuple):
    """What timeline.html.j2 draws."""

    heading: str
    notes: list[str]
    length: str
    legend: dict[str, str]  # By class.
    tracks: list[Track]
    data: str


def picture(summary: Summary, longest_name: int) -> Picture | None:
    timeline = summary.timeline
    if timeline is None:
        return None
    labels = [msgspec.structs.replace(each, name=clip(each.name, longest_name)) for each in timeline.labels]
    timeline = msgspec.structs.replace(timeline, labels=labels)
    legend = {kind: name for kind, name in KINDS.items() if any(each.kind == kind for each in labels)}
    if any(each.foreign for each in labels):
        legend["other foreign"] = f"faded: of another {timeline.of}"
    data = json.dumps(msgspec.to_builtins(timeline), ensure_ascii=False, separators=(",", ":"))
    tracks = [_track(timeline, lane) for lane in timeline.lanes]
    heading, length = _heading(summary, timeline), as_ms(timeline.length_ms)
    return Picture(heading=heading, notes=_notes(timeline), length=length, legend=legend, tracks=tracks, data=data)


def _heading(summary: Summary, timeline: Timeline) -> str:
    if timeline.of == "capture":
        return "Timeline of the whole capture"
    which = f"one {timeline.of}" if timeline.number is None else f"{timeline.of} {timeline.number}"
    count = summary.steps.count or 1
    return f"Timeline of {which}, the median of {count}" if count > 1 else f"Timeline of {which}"


def _notes(timeline: Timeline) -> list[str]:
    shifted = (
        f"The CPU runs {as_ms(timeline.host_shift_ms)} ahead of the GPU. Its lanes are moved by that much, "
        "to stand above the work that they launched."
    )
    return [shifted, *timeline.notes] if timeline.host_shift_ms else timeline.notes


def _track(timeline: Timeline, lane: Lane) -> Track:
    scale = 100 / max(timeline.length_ms * 1e6, 1)
    lines, names = defaultdict(list), []
    for start, length, row, index in zip(lane.start_ns, lane.length_ns, lane.row, lane.label, strict=True):
        label, left, width = timeline.labels[index], start * scale, length * scale
        if width >= _WORTH_NAMING_PCT:
            names.append(Name(label.name, left_pct=left, width_pct=width, row=row, is_range=label.kind == "range"))
        drawn = width - 0.1 if width > 1 else width  # A hairline parts long neighbours.
        style = f"{label.kind} foreign" if label.foreign else label.kind
        lines[style].append(f"M{left:.2f} {row}.5h{drawn:.3g}")
    paths = {style: "".join(own) for style, own in lines.items()}
    return Track(lane.group, lane.name, rows=max(lane.row, default=0) + 1, paths=paths, names=names)
