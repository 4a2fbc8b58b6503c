"""What changed between two summaries. docs/formats.md defines each field."""

from __future__ import annotations

from typing import Any, Literal

import msgspec
from msgspec import Struct

Basis = Literal["step", "unprofiled_step", "latency", "unprofiled_latency", "duration", "kernel_time"]
Unit = Literal["step", "call", "capture", "launch"]
Status = Literal["new", "gone", "both"]


class Side(Struct):
    """One of the two runs: where it came from, and what it counts."""

    path: str
    tool: str
    devices: list[str]
    unit: Unit
    count: int | None  # Of steps, calls or launches.
    step_ms: list[float]  # Single steps or calls, of the kind that the headline compares.


class Change(Struct):
    """One time before and after, and whether the difference is more than noise."""

    before_ms: float
    after_ms: float
    change_ms: float
    change_pct: float | None
    noise_ms: float  # A smaller change, either way, is "same".
    spread_known: bool  # If not, the noise is too low: it lacks the scatter of one side's steps, or both.
    verdict: Literal["slower", "faster", "same"]


class Figure(Struct):
    """A figure before and after. `name` is its path in the summary. Times, counts and bytes are per unit."""

    name: str
    before: float | None
    after: float | None


class PhaseChange(Struct):
    name: str
    status: Status
    host: Change
    gpu: Change | None
    copy: Change | None


class KernelChange(Struct):
    name: str
    short_name: str
    status: Status
    before_count: float
    after_count: float
    time: Change


class CategoryChange(Struct):
    name: str
    status: Status
    time: Change


class ShapeChange(Struct):
    """An operator's calls with one set of input shapes. Their dtype can differ between the sides."""

    shapes: list[list[int]]
    status: Status
    before_dtypes: list[str]
    after_dtypes: list[str]
    before_count: float
    after_count: float
    time: Change


class OperatorChange(Struct):
    """All the calls of an operator, which still compare when its shapes have changed."""

    name: str
    status: Status
    before_count: float
    after_count: float
    time: Change
    by_shape: list[ShapeChange]


class LayerChange(Struct):
    """A layer or, with `*` in its name, the `count` layers that have one place in repeated blocks."""

    name: str
    type: str
    count: int
    depth: int
    status: Status
    time: Change  # Both passes, with its children.
    forward: Change
    backward: Change
    own: Change  # Both passes, without the children that are listed.


class FindingChange(Struct):
    id: str
    status: Literal["fixed", "new", "remaining", "unclear"]
    title: str
    fix: str
    before_ms: float | None  # What a fix could win back, per unit.
    after_ms: float | None


class Gate(Struct):
    """The result of `--fail-if-slower`."""

    limit_pct: float
    passed: bool | None  # None where there is no step time to judge.
    message: str


class Comparison(Struct, kw_only=True):
    """The data of a comparison. Users get its subclass in `report/comparison.py`, which can also show itself.

    Times are per `unit`. Tables have the largest real change first, except that `modules` has the model's order.
    """

    schema_version: int = 1
    before: Side
    after: Side
    unit: Unit
    basis: Basis | None  # What the headline measures.
    headline: Change | None
    gate: Gate | None = None
    cautions: list[str]  # How the two are not like for like.
    findings: list[FindingChange] | None
    figures: list[Figure]
    breakdown: list[Figure]
    phases: list[PhaseChange]
    outside_phases: Change | None  # The host's time in no phase.
    categories: list[CategoryChange] = []
    clock: str | None = None  # Whether operators' and layers' times are of the "gpu" or the "cpu".
    operators: list[OperatorChange] = []
    modules: list[LayerChange] = []
    kernels: list[KernelChange]
    notes: list[str]

    def to_dict(self) -> dict[str, Any]:
        return dict(msgspec.to_builtins(self))

    def to_json(self) -> str:
        return msgspec.json.format(msgspec.json.encode(self)).decode() + "\n"
