"""From kernels to the user's model: categories, operators, layers, MFU, throughput and memory."""

from __future__ import annotations

import pandas as pd

from stepsight import markers
from stepsight.analysis.model.calls import OperatorCalls
from stepsight.analysis.model.efficiency import compute_figures, gpu_peaks, memory_figures, throughput_figures
from stepsight.analysis.model.layers import layer_rows
from stepsight.analysis.model.operators import MOST_ROWS, operator_rows
from stepsight.analysis.model.work import cpu_work, gpu_work, in_passes
from stepsight.analysis.model.workload import Workload, workload_of
from stepsight.analysis.steps import Scope
from stepsight.analysis.units import ms, pct
from stepsight.readers.nesting import NONE
from stepsight.readers.tables import Capture
from stepsight.summary import Summary
from stepsight.summary.model import CATEGORIES, Attribution, Category
from stepsight.system.gpu_peaks import Peaks

_MOSTLY_PCT = 95


def add_model_figures(
    summary: Summary, capture: Capture, scope: Scope, marks: list[str], facts: dict[str, str]
) -> Workload | None:
    """Call it once the summary has its kernels and its unprofiled step. The findings read what it returns."""
    calls, peaks, notes = OperatorCalls(capture), gpu_peaks(summary, facts), list[str]()
    if summary.gpu.kernel_ms is None:
        work = cpu_work(calls, scope)
    else:
        work = gpu_work(calls, capture, scope, summary.kernel_rows, notes)
        times = work.groupby("category", observed=True)["time"].sum()
        summary.categories = {name: Category(ms(times.get(name, 0))) for name in CATEGORIES}
    if (work["operator"] != NONE).any():
        _add_tables(summary, work, calls, marks, peaks, notes)
    elif summary.categories:
        notes.append("No operators were recorded, so there are no layers or MFU, and categories go by kernel names.")
    summary.compute = compute_figures(summary, work, peaks, notes)
    if markers.DETAIL_CUT in marks and not summary.categories:
        _drop_flops(summary, notes)
    summary.throughput = throughput_figures(summary, facts, notes)
    summary.memory = memory_figures(facts)
    if summary.categories and not facts:
        notes.append("The capture does not record the job's layers, batch size or memory.")
    summary.notes += [note for note in notes if note not in summary.notes]  # --deep concludes twice.
    return workload_of(work, calls, capture, scope, summary.kernel_rows) if summary.categories else None


def _drop_flops(summary: Summary, notes: list[str]) -> None:
    """On a GPU, kernels show what a detail that was cut has missed. On the CPU nothing does."""
    summary.compute.flops = summary.compute.recomputed_flops = None
    for layer in summary.modules:
        layer.flops = None
    notes.append("The operators and layers are of only a part of a step, so there is no total of FLOPs.")


def _add_tables(
    summary: Summary, work: pd.DataFrame, calls: OperatorCalls, marks: list[str], peaks: Peaks, notes: list[str]
) -> None:
    summary.operators, rows = operator_rows(work, calls.operators, summary.kernel_rows, peaks)
    summary.attribution = attribution = Attribution(
        clock="gpu" if summary.categories else "cpu",
        operator_pct=pct(work.loc[work["operator"] != NONE, "time"].sum(), work["time"].sum()),
    )
    if attribution.clock == "cpu":
        notes.append("With no GPU, the operators' and layers' times are CPU times, and include profiler overhead.")
    elif (attribution.operator_pct or 0) < _MOSTLY_PCT:
        notes.append(
            f"Only {attribution.operator_pct or 0:.0f}% of kernel time is in an operator. The rest is in CUDA graphs, "
            "in kernels that were launched directly, or in work that did not run in the step whose operators were "
            "recorded."
        )
    if len(summary.operators) == MOST_ROWS:
        notes.append(f"Only the {MOST_ROWS} longest operators are listed.")
    if not calls.layer_names:
        if markers.DETAIL in marks:
            notes.append(
                "No layer was recorded. Layers inside a compiled function can't be seen: compile the module instead."
            )
        return
    passes = work[in_passes(work)]
    summary.modules = layer_rows(passes, calls.layer_names, marks, rows)
    outside = passes.loc[passes["layer"] == NONE, "time"].sum()
    attribution.outside_layers_ms = ms(outside)
    attribution.layer_pct = pct(passes["time"].sum() - outside, passes["time"].sum())
    if attribution.layer_pct is not None and attribution.layer_pct < _MOSTLY_PCT:
        notes.append(
            f"{100 - attribution.layer_pct:.0f}% of the forward and backward passes is in no layer: it ran outside "
            "any nn.Module, as a loss function can, or in a compiled function or a CUDA graph."
        )
    if calls.ran_compiled_code:
        notes.append("torch.compile fuses layers, so a compiled module has the time of all the layers inside it.")
