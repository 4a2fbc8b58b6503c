"""From a capture's tables to its summary."""

from __future__ import annotations

import re

import numpy as np

from stepsight.analysis.breakdown import breakdown_of, cut_window
from stepsight.analysis.call_phases import call_phase_figures
from stepsight.analysis.copies import copy_figures
from stepsight.analysis.findings import QUIET_BELOW_PCT, add_findings
from stepsight.analysis.findings.losses import find_losses
from stepsight.analysis.findings.pauses import find_pauses
from stepsight.analysis.findings.rule import Facts
from stepsight.analysis.intervals import covering, length, overlap
from stepsight.analysis.job import job_of
from stepsight.analysis.kernels import kernel_rows
from stepsight.analysis.model import add_model_figures
from stepsight.analysis.phases import phase_figures, phase_totals, without_compiler_ranges
from stepsight.analysis.serving import serving_figures
from stepsight.analysis.spread import spread_of
from stepsight.analysis.step_figures import add_unprofiled
from stepsight.analysis.steps import Scope, find_scope, launched_in
from stepsight.analysis.tensor import tensor_figures
from stepsight.analysis.timeline import timeline_of
from stepsight.analysis.units import duration, ms, pct
from stepsight.errors import StepsightError
from stepsight.readers.tables import Capture
from stepsight.summary import Summary
from stepsight.summary.figures import Gpu, Source


def analyse_with_scope(
    capture: Capture, file: str, whole: bool = False, step_range: re.Pattern[str] | None = None
) -> tuple[Summary, Scope]:
    if len(capture.launches) and capture.kernels.empty and capture.graphs.empty:
        raise StepsightError(
            f"the CPU made {len(capture.launches)} launches, but no kernel was recorded. This happens when the driver "
            "is newer than the profiler, under WSL, or when the profiler collects counters instead of a timeline. "
            "Record again with a current profiler and no other attached. " + " ".join(capture.diagnostics[:4])
        )
    notes = list(capture.notes)
    scope = find_scope(capture, whole, step_range, notes)
    scope.counted = without_compiler_ranges(scope.counted)
    has_gpu = any(len(rows) for rows in capture.work)
    summary = Summary(
        source=Source(capture.tool, file), window_ms=ms(length(scope.window)), steps=scope.steps, phases={}, notes=notes
    )
    if scope.calls is None:
        summary.phases = phase_figures(scope, has_gpu, notes)
        summary.phase_totals = phase_totals(scope, list(summary.phases), has_gpu)
    else:
        summary.phases, per_call, totals = call_phase_figures(scope, scope.calls, has_gpu, notes)
        summary.serving = serving_figures(scope, scope.calls, per_call, has_gpu, notes)
        summary.serving.phase_totals = totals
    if not has_gpu:
        notes.append("The capture holds no CUDA activity, so only CPU times are shown.")
        return summary, scope
    if lost := _lost_launches(capture, scope):
        notes.append(
            f"{lost} launches have no kernel in the capture. Unless they went into a CUDA graph that was being "
            "captured, they were lost or had not run when recording stopped, and the GPU figures are too low."
        )
    devices = _devices(scope.counted) or _devices(capture)
    summary.gpu = _gpu_figures(capture, scope, devices)
    summary.kernel_rows = kernel_rows(capture, scope.counted.kernels, notes)
    summary.tensor = tensor_figures(capture, scope, devices, summary.kernel_rows, notes)
    summary.copies = copy_figures(capture, scope, devices, notes)
    return summary, scope


def conclude(capture: Capture, scope: Scope, summary: Summary) -> None:
    """Add what follows from the figures. Call it last: ncu's counters can change what is known of a kernel."""
    add_unprofiled(summary)
    own = capture.ranges[capture.ranges["own"] & capture.ranges["process"].isin(scope.host)]
    marks = list(own.sort_values("start", kind="stable")["name"].unique())
    job = job_of(capture, scope, marks)
    work = add_model_figures(summary, capture, scope, marks, job.recorded)
    devices = _devices(scope.counted) or _devices(capture)
    parts = {device: cut_window(capture, scope.window, device, summary.kernel_rows) for device in devices}
    pauses = find_pauses(capture, scope)
    if parts:
        summary.breakdown = breakdown_of(list(parts.values()))
        losses = find_losses(capture, scope, summary, parts, pauses)
        add_findings(Facts(summary, job, capture, scope, losses, pauses, work))
        if losses.unseen_ms > losses.unprofiled_ms * QUIET_BELOW_PCT / 100:
            summary.notes.append(
                f"For {losses.unseen_ms:.1f} ms the GPU shows no work, though the CPU or a launched kernel waits for "
                "it. That time went to another process, another GPU or work that was not recorded, so no finding "
                "counts it."
            )
    else:
        add_findings(Facts(summary, job, capture, scope, pauses=pauses))
    summary.spread = spread_of(scope, summary)
    summary.timeline = timeline_of(capture, scope, summary)


def _lost_launches(capture: Capture, scope: Scope) -> int:
    launches = scope.counted.launches.assign(launched=scope.counted.launches["start"])
    if scope.steps.count:
        launches = launches[launched_in(launches, scope.host)]
    lost = 0
    for process in launches["process"].unique():
        ids = launches["correlation"].to_numpy()[launches["process"] == process]
        ran = np.concatenate([rows["correlation"].to_numpy()[rows["process"] == process] for rows in capture.work])
        ran.sort(kind="stable")  # Quick for ids that are nearly in order.
        lost += int((ran.take(np.searchsorted(ran, ids), mode="clip") != ids).sum()) if len(ran) else len(ids)
    return lost


def _devices(capture: Capture) -> list[int]:
    return sorted({int(device) for rows in capture.work for device in rows["device"].unique()})


def _gpu_figures(capture: Capture, scope: Scope, devices: list[int]) -> Gpu:
    # Work that was launched before the steps doesn't count as theirs, but the device isn't idle while it runs.
    busy = sum(
        overlap(covering(*(rows[rows["device"] == device] for rows in capture.work)), scope.window)
        for device in devices
    )
    capabilities = (capture.devices[each].compute_capability for each in devices if each in capture.devices)
    return Gpu(
        kernel_count=len(scope.counted.kernels),
        kernel_ms=ms(duration(scope.counted.kernels)),
        graph_ms=ms(duration(scope.counted.graphs)),
        busy_pct=pct(busy, length(scope.window) * len(devices)),
        devices=[capture.devices[each].name if each in capture.devices else f"GPU {each}" for each in devices],
        compute_capability=min(filter(None, capabilities), default=None),
    )
