"""The groups of figures in a summary."""

from __future__ import annotations

from msgspec import Struct, field

Evidence = dict[str, float | int | str]


class Source(Struct, omit_defaults=True):
    """The tool that recorded the window, and the capture's file name."""

    tool: str
    file: str
    max_disk_gb: float | None = None  # The cap that the job set. Without one, the capture is never removed.


class Steps(Struct):
    """Which steps the window holds, and how long one takes with and without the profiler."""

    first: int | None = None
    count: int | None = None
    mean_ms: float | None = None
    baseline_ms: float | None = None
    slowdown_pct: float | None = None
    paused_ms: float | None = None
    stage: str | None = None
    global_step: int | None = None
    baseline_blocks_ms: list[float] | None = None  # The baseline's steps or, past 20, the means of blocks of them.


class Phase(Struct):
    """The host's time in a named range, and the GPU's time for the kernels and copies launched in it."""

    host_ms: float
    gpu_ms: float | None
    copy_ms: float | None


class PhaseTotals(Struct):
    """What the phases leave out of the whole. Phases can nest and overlap, so their sum doesn't tell."""

    outside: Phase  # In no phase.
    waiting_ms: float  # The host's: for the GPU after the last step or, in a server, for other calls' share of a batch.
    total: Phase


class Gpu(Struct):
    """The window's kernels, and how busy they kept the GPUs."""

    kernel_count: int | None = None
    kernel_ms: float | None = None
    graph_ms: float | None = None
    busy_pct: float | None = None
    devices: list[str] = []
    compute_capability: float | None = None  # The lowest, if the GPUs differ.


class Tensor(Struct):
    """Tensor-core use: the share of kernel time, and the activity that counters measured."""

    kernel_time_pct: float | None = None
    unknown_time_pct: float | None = None
    active_pct: float | None = None
    evidence: str | None = None


class Transfers(Struct):
    """The copies in one direction."""

    count: int | None = None
    bytes: int | None = None
    ms: float | None = None
    pageable_bytes: int | None = None
    gb_per_s: float | None = None


class Copies(Struct):
    """Copies by direction, and the part of their time that no kernel hides."""

    h2d: Transfers = field(default_factory=Transfers)
    d2h: Transfers = field(default_factory=Transfers)
    d2d: Transfers = field(default_factory=Transfers)
    exposed_ms: float | None = None
    overhead_pct: float | None = None


class Breakdown(Struct):
    """The window, cut into parts that don't overlap. Where two apply, the earlier field has the time."""

    tensor_ms: float
    unknown_ms: float
    other_ms: float
    communication_ms: float
    copy_ms: float
    idle_ms: float


class Finding(Struct):
    """Something to fix: the evidence, the fix and its gain. docs/findings.md lists the kinds."""

    id: str
    lost_ms: float  # What the fix could win back, over the window and with the profiler off.
    message: str
    fix: str
    title: str = ""
    lost_pct: float | None = None
    evidence: Evidence = {}


class Ncu(Struct):
    """How much of the window Nsight Compute measured."""

    file: str
    launch_count: int
    coverage_pct: float | None
    tensor_ms: float | None


class Stall(Struct):
    """A reason for which a kernel's warps stalled, and its share of their cycles."""

    reason: str
    pct: float


class Advice(Struct):
    """The result of one of Nsight Compute's own rules."""

    rule: str
    title: str | None
    message: str
    speedup_pct: float | None
    speedup_scope: str | None


class SourceLine(Struct):
    """A line of a kernel's source, and its share of the warp samples."""

    file: str
    line: int
    text: str | None
    samples_pct: float


class Kernel(Struct):
    """One row of the kernel table: all the launches of one name."""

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
    """The calls of one profiled function in a server."""

    calls: int
    failed: int
    cancelled: int
    latency: Percentiles
    first_chunk: Percentiles


class Serving(Handler):
    """A server's window: all of its calls, their throughput and what each costs the GPU."""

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
    phase_totals: PhaseTotals | None = None  # Per call.
    baseline_is_alike: bool | None = None  # The commonest handler was the same before the window as in it.
