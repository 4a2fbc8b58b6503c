"""The summary: one model for every source, stored as summary.json. docs/formats.md defines each field."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec
from msgspec import Struct, field

from stepsight.errors import StepsightError
from stepsight.summary.figures import (
    Breakdown,
    Copies,
    Finding,
    Gpu,
    Kernel,
    Ncu,
    Phase,
    PhaseTotals,
    Serving,
    Source,
    Steps,
    Tensor,
)
from stepsight.summary.model import Attribution, Category, Compute, Layer, Memory, OperatorRow, Throughput
from stepsight.summary.ranks import Ranks
from stepsight.summary.spread import Spread
from stepsight.summary.timeline import Timeline
from stepsight.summary.unprofiled import Unprofiled, unprofiled_of

if TYPE_CHECKING:
    import pandas as pd

SCHEMA_VERSION = 1
SUMMARY_FILE = "summary.json"
PAGE_FILE = "report.html"

_S = TypeVar("_S", bound="Summary")


class Summary(Struct, kw_only=True):
    """The data in summary.json. Users get its subclass in `report/summary.py`, which can also show itself.

    Times and counts are totals over the window. None means not measured, and `notes` says why.
    """

    schema_version: int = SCHEMA_VERSION
    source: Source
    window_ms: float | None
    steps: Steps
    unprofiled: Unprofiled = field(default_factory=Unprofiled)
    compute: Compute = field(default_factory=Compute)
    throughput: Throughput = field(default_factory=Throughput)
    memory: Memory = field(default_factory=Memory)
    findings: list[Finding] | None = None  # None where none were looked for.
    attainable_step_ms: float | None = None  # An estimate of the step with all the fixes, with no time won twice.
    quiet_findings: dict[str, float] = {}  # By id, the cost in ms of each that was looked for and is not listed.
    phases: dict[str, Phase]
    phase_totals: PhaseTotals | None = None
    breakdown: Breakdown | None = None
    gpu: Gpu = field(default_factory=Gpu)
    tensor: Tensor = field(default_factory=Tensor)
    copies: Copies = field(default_factory=Copies)
    ncu: Ncu | None = None
    serving: Serving | None = None
    ranks: Ranks | None = None
    categories: dict[str, Category] = {}  # Every one of CATEGORIES, wherever kernels were traced.
    attribution: Attribution | None = None  # None where no operator was recorded.
    modules: list[Layer] = []  # In the model's order.
    operators: list[OperatorRow] = []  # Longest first.
    kernel_rows: list[Kernel] = field(default_factory=list, name="kernels")
    notes: list[str] = []
    spread: Spread | None = None
    timeline: Timeline | None = None

    @classmethod
    def load(cls: type[_S], path: str | Path) -> _S:
        """Open a stored summary.json."""
        try:
            stored = msgspec.json.decode(Path(path).read_text("utf-8-sig"), type=dict)
            if stored.get("schema_version") != SCHEMA_VERSION:
                raise StepsightError(
                    f"its schema_version is {stored.get('schema_version')!r}, and this stepsight reads "
                    f"{SCHEMA_VERSION}. Upgrade stepsight."
                )
            summary = msgspec.convert(stored, cls)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise StepsightError(f"the summary is damaged ({error}). Summarize the capture again.") from None
        if "unprofiled" not in stored:
            summary.unprofiled = unprofiled_of(summary)
        return summary

    @property
    def kernels(self) -> pd.DataFrame:
        """One row per kernel name, longest first."""
        import pandas as pd

        return pd.DataFrame(msgspec.to_builtins(self.kernel_rows), columns=list(Kernel.__struct_fields__))

    @property
    def unit(self) -> str | None:
        """What totals are shown per. None with no steps, or where calls outside the window shared its work."""
        if self.serving is None:
            return "step" if self.steps.count else None
        return "call" if self.serving.own_share_pct in (None, 100) else None

    def per_step(self, total: float | None) -> float | None:
        """A total as it is shown: per `unit`, or whole where there is none."""
        if total is None:
            return None
        return total / self.steps.count if self.unit and self.steps.count else float(total)

    def to_dict(self) -> dict[str, Any]:
        return dict(msgspec.to_builtins(self))

    def to_json(self) -> str:
        """Indented, except for the timeline's thousands of numbers, which share one line."""
        text = msgspec.json.format(msgspec.json.encode(msgspec.structs.replace(self, timeline=None)))
        key = b'\n  "timeline": '
        return text.replace(key + b"null", key + msgspec.json.encode(self.timeline)).decode() + "\n"


def window_files(summary: Summary, folder: Path, upload_raw: bool) -> list[Path]:
    """What a tracker may upload. The cap on disk use can have taken the raw capture."""
    files, raw = [folder / SUMMARY_FILE, folder / PAGE_FILE], folder / summary.source.file
    return [*files, raw] if upload_raw and raw.exists() else files
