"""The summary: one model for every source, stored as summary.json. docs/figures.md defines each field."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import Struct, field

from stepsight.errors import StepsightError
from stepsight.report.html import render_html
from stepsight.report.terminal import render_text

if TYPE_CHECKING:
    import pandas as pd

SCHEMA_VERSION = 1
SUMMARY_FILE = "summary.json"
PAGE_FILE = "report.html"


class Source(Struct):
    tool: str
    file: str


class Steps(Struct):
    first: int | None = None
    count: int | None = None
    mean_ms: float | None = None
    baseline_ms: float | None = None
    slowdown_pct: float | None = None
    paused_ms: float | None = None
    stage: str | None = None
    global_step: int | None = None


class Phase(Struct):
    host_ms: float
    gpu_ms: float | None
    copy_ms: float | None


class Gpu(Struct):
    kernel_count: int | None = None
    kernel_ms: float | None = None
    graph_ms: float | None = None
    busy_pct: float | None = None
    devices: list[str] = []


class Tensor(Struct):
    kernel_time_pct: float | None = None
    unknown_time_pct: float | None = None
    active_pct: float | None = None
    evidence: str | None = None


class Transfers(Struct):
    count: int | None = None
    bytes: int | None = None
    ms: float | None = None
    pageable_bytes: int | None = None
    gb_per_s: float | None = None


class Copies(Struct):
    h2d: Transfers = field(default_factory=Transfers)
    d2h: Transfers = field(default_factory=Transfers)
    d2d: Transfers = field(default_factory=Transfers)
    exposed_ms: float | None = None
    overhead_pct: float | None = None


class Ncu(Struct):
    file: str
    launch_count: int
    coverage_pct: float | None
    tensor_ms: float | None


class Stall(Struct):
    reason: str
    pct: float


class Advice(Struct):
    rule: str
    title: str | None
    message: str
    speedup_pct: float | None
    speedup_scope: str | None


class SourceLine(Struct):
    file: str
    line: int
    text: str | None
    samples_pct: float


class Kernel(Struct):
    name: str
    short_name: str
    count: int
    ms: float | None
    tensor_core: bool | None
    tensor_active_pct: float | None
    grid: list[int] | None
    block: list[int] | None
    theoretical_occupancy_pct: float | None
    # Only Nsight Compute measures the rest.
    ncu_launches: int | None = None
    verdict: str | None = None
    compute_pct: float | None = None
    memory_pct: float | None = None
    achieved_occupancy_pct: float | None = None
    occupancy_limit: str | None = None
    tensor_ops: int | None = None
    dram_gb_per_s: float | None = None
    l1_hit_pct: float | None = None
    l2_hit_pct: float | None = None
    issue_active_pct: float | None = None
    active_warps: float | None = None
    eligible_warps: float | None = None
    stalls: list[Stall] | None = None
    excessive_sectors: int | None = None
    excessive_sectors_pct: float | None = None
    advice: list[Advice] | None = None
    source_lines: list[SourceLine] | None = None


class Percentiles(Struct):
    p50_ms: float | None = None
    p95_ms: float | None = None
    p99_ms: float | None = None


class Handler(Struct):
    calls: int
    failed: int
    cancelled: int
    latency: Percentiles
    first_chunk: Percentiles


class Serving(Handler):
    pid: int | None
    unfinished: int
    unprofiled_p50_ms: float | None
    calls_per_s: float
    concurrency: float
    phases: dict[str, Phase]  # Per call.
    handlers: dict[str, Handler]
    gpu_ms_per_call: float | None = None
    h2d_bytes_per_call: float | None = None
    d2h_bytes_per_call: float | None = None
    shared_gpu_ms: float | None = None
    own_share_pct: float | None = None


class Summary(Struct, kw_only=True):
    """Times and counts are totals over the window. None means not measured, and `notes` says why."""

    schema_version: int = SCHEMA_VERSION
    source: Source
    window_ms: float | None
    steps: Steps
    phases: dict[str, Phase]
    gpu: Gpu = field(default_factory=Gpu)
    tensor: Tensor = field(default_factory=Tensor)
    copies: Copies = field(default_factory=Copies)
    ncu: Ncu | None = None
    serving: Serving | None = None
    kernel_rows: list[Kernel] = field(default_factory=list, name="kernels")
    notes: list[str] = []

    @classmethod
    def load(cls, path: str | Path) -> Summary:
        """Open a stored summary.json."""
        try:
            stored = msgspec.json.decode(Path(path).read_text("utf-8-sig"), type=dict)
            if stored.get("schema_version") != SCHEMA_VERSION:
                raise StepsightError(
                    f"its schema_version is {stored.get('schema_version')!r}, and this stepsight reads "
                    f"{SCHEMA_VERSION}. Upgrade stepsight."
                )
            return msgspec.convert(stored, cls)
        except (msgspec.DecodeError, UnicodeError) as error:
            raise StepsightError(f"the summary is damaged ({error}). Summarize the capture again.") from None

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
        return None if total is None else total / ((self.unit and self.steps.count) or 1)

    def to_dict(self) -> dict[str, Any]:
        return dict(msgspec.to_builtins(self))

    def to_json(self) -> str:
        return msgspec.json.format(msgspec.json.encode(self)).decode() + "\n"

    def to_html(self) -> str:
        return render_html(self, standalone=True)

    def save(self, folder: Path) -> list[Path]:
        """Write the page, then summary.json, whose presence marks a window as finished. Each appears whole."""
        for name, text in ((PAGE_FILE, self.to_html()), (SUMMARY_FILE, self.to_json())):
            partial = folder / f"{name}.partial"
            partial.write_text(text, "utf-8")
            partial.replace(folder / name)
        return [folder / SUMMARY_FILE, folder / PAGE_FILE]

    def __repr__(self) -> str:
        return render_text(self)

    def _repr_html_(self) -> str:
        return render_html(self, standalone=False)


def window_files(summary: Summary, folder: Path, upload_raw: bool) -> list[Path]:
    """What a tracker may upload. The cap on disk use can have taken the raw capture."""
    raw = folder / summary.source.file
    return [folder / SUMMARY_FILE, folder / PAGE_FILE] + [raw] * (upload_raw and raw.exists())
