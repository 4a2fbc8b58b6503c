"""One typical step, span by span. docs/formats.md defines each field."""

from __future__ import annotations

from msgspec import Struct

TENSOR_CORE_KINDS = {True: "tensor", False: "other", None: "unknown"}  # `Label.kind` by `Kernel.tensor_core`.


class Label(Struct, omit_defaults=True):
    """What a span is. Spans that are alike share one label."""

    name: str  # Empty for merged spans whose names differ.
    kind: str  # range, tensor, unknown, other, communication, copy or idle.
    foreign: bool = False  # It belongs to another step or call.
    bytes: int | None = None


class Lane(Struct):
    """One row of the picture. The lists are columns, with one entry a span, in order of time."""

    group: str
    name: str
    start_ns: list[int]
    length_ns: list[int]
    row: list[int]  # Spans that overlap are stacked.
    label: list[int]  # An index into `Timeline.labels`.
    count: list[int]  # Above 1, short neighbours were merged.


class Timeline(Struct):
    """The host's and the GPUs' lanes for the median step or call, or else for the whole capture."""

    of: str  # step, call or capture.
    number: int | None
    length_ms: float
    host_shift_ms: float  # How much later than it happened the host's part is drawn.
    notes: list[str]
    labels: list[Label]
    lanes: list[Lane]

    def __post_init__(self) -> None:
        for lane in self.lanes:
            sizes = set(map(len, (lane.start_ns, lane.length_ns, lane.row, lane.label, lane.count)))
            if len(sizes) > 1 or not all(0 <= index < len(self.labels) for index in lane.label):
                raise ValueError("a lane's columns don't match")
