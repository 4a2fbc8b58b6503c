"""The window's work as one table, whose rows are kernels or, with no GPU, the calls of operators.

Its columns:
    time: In nanoseconds.
    kernel: The kernel's name. It is empty on the CPU.
    operator, layer: Indexes of `OperatorCalls.operators` and `.layer_names`, or NONE.
    category: One of CATEGORIES.
    is_backward, is_recomputed: Whether it is in the backward pass, and whether it repeats forward work there.
    launches: 1, unless the detail was scaled to the timed steps.
    calls, flops, recomputed, elements: Those of its operator's call, which one of that call's rows has for all.
    is_matrix, lacks_flops: Whether it is matrix work, and whether it is such work with no count of its FLOPs.
"""

from __future__ import annotations

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stepsight import markers
from stepsight.analysis.detail import twins
from stepsight.analysis.intervals import covering
from stepsight.analysis.model.calls import OperatorCalls
from stepsight.analysis.model.categories import MATRIX, category_of_kernel, category_on_cpu
from stepsight.analysis.model.flops import matrix_work
from stepsight.analysis.steps import Scope, launched_in
from stepsight.readers.nesting import NONE, Positions, is_true_at, look_up
from stepsight.readers.tables import Capture
from stepsight.summary.figures import Kernel
from stepsight.summary.model import CATEGORIES

_AMOUNTS = ["time", "launches", "calls", "flops", "recomputed", "elements"]
_ALIKE = 0.9  # Steps are alike if this share of their launches are.

SCALED = (
    "The steps differ in their shapes, so the passes' categories, operators, layers and FLOPs come from the one step "
    "whose operators were recorded, scaled to the timed steps' kernel time."
)


def gpu_work(
    calls: OperatorCalls, capture: Capture, scope: Scope, rows: list[Kernel], notes: list[str]
) -> pd.DataFrame:
    """Kernels that were launched with operators switched off take their labels from the detail's."""
    on_tensor_cores = {row.name for row in rows if row.tensor_core}
    kernels = scope.counted.kernels
    work = _kernel_work(calls, kernels, on_tensor_cores)
    in_detail = capture.kernels[_in_detail(capture.kernels, scope)]
    if in_detail.empty or scope.step_ranges is None or (work["operator"] != NONE).any():
        return work
    detail = _kernel_work(calls, in_detail, on_tensor_cores)
    twin = twins(kernels, in_detail, scope.step_ranges)
    labelled = detail.loc[twin].set_axis(twin.index).assign(time=work["time"].loc[twin.index])
    work = pd.concat([labelled, work.drop(twin.index)])
    passes, detail_passes = in_passes(work), detail[in_passes(detail)]
    is_alike = in_passes(labelled).sum() >= _ALIKE * passes.sum()
    has_whole_step = (detail_passes["operator"] != NONE).sum() >= _ALIKE * passes.sum() / (scope.steps.count or 1)
    if is_alike or not has_whole_step:
        return work
    notes.append(SCALED)
    factor = work.loc[passes, "time"].sum() / max(detail_passes["time"].sum(), 1)
    return pd.concat([_scaled(detail_passes, factor), work[~passes]])


def cpu_work(calls: OperatorCalls, scope: Scope) -> pd.DataFrame:
    """The detail stands for each timed step, and its optimizer step for each of theirs."""
    rows = calls.rows.assign(launched=calls.rows["start"], time=calls.own_times(), kernel="")
    rows["operator"] = calls.operators_at(np.arange(len(rows)))
    categories = pd.Categorical([category_on_cpu(each.name) for each in calls.operators], CATEGORIES)
    rows["category"] = categories.take(calls.rows["operator"].to_numpy())
    in_detail = _in_detail(rows, scope)  # Over gloo the timed steps have operators too, but only this has layers.
    recorded = in_detail if in_detail.any() else launched_in(rows, scope.host)
    work = _with_labels(calls, rows[recorded], np.flatnonzero(recorded))
    work["lacks_flops"] &= ~calls.hands_work_on()[recorded]
    if not in_detail.any():
        return work
    phases = scope.counted.ranges.assign(launched=scope.counted.ranges["start"])
    updates = (launched_in(phases, scope.host) & (phases["name"] == markers.OPTIMIZER)).sum()
    steps = scope.steps.count or 1
    return _scaled(work, np.where(work["category"] == "optimizer", updates or steps, steps))


def in_passes(work: pd.DataFrame) -> pd.Series[bool]:
    """Which rows are of the forward and backward passes."""
    return ~work["category"].isin(("optimizer", "communication"))


def _in_detail(rows: pd.DataFrame, scope: Scope) -> NDArray[np.bool_]:
    if scope.detail is None:
        return np.zeros(len(rows), dtype=bool)
    ranges = scope.detail
    return launched_in(rows, {process: covering(ranges[ranges["process"] == process]) for process in scope.host})


def _kernel_work(calls: OperatorCalls, kernels: pd.DataFrame, on_tensor_cores: set[str]) -> pd.DataFrame:
    launching = calls.launching(kernels)
    rows = kernels[["process", "launched"]].assign(
        thread=np.where(launching == NONE, kernels["thread"], look_up(calls.rows["thread"].to_numpy(), launching)),
        time=kernels["end"] - kernels["start"],
        kernel=kernels["name"],
        operator=calls.operators_at(launching),
    )
    names = [*(each.name for each in calls.operators), ""]
    pairs = rows.groupby(["kernel", "operator"], observed=True, sort=False)
    categories = [
        category_of_kernel(kernel, names[operator], uses_tensor_cores=kernel in on_tensor_cores)
        for kernel, operator in pairs.size().index
    ]
    rows["category"] = pd.Categorical(categories, CATEGORIES).take(pairs.ngroup().to_numpy(np.int64))
    return _with_labels(calls, rows, launching)


def _with_labels(calls: OperatorCalls, rows: pd.DataFrame, positions: Positions) -> pd.DataFrame:
    """Complete the table from the calls in which its rows were launched."""
    in_optimizer = launched_in(rows, calls.optimizer_times()) & (rows["category"] != "communication")
    work = rows[["time", "kernel", "operator"]].assign(
        category=rows["category"].mask(in_optimizer, "optimizer"),
        layer=calls.layers_at(rows, positions),
        is_backward=is_true_at(calls.is_backward, positions),
        is_recomputed=is_true_at(calls.is_recomputed, positions),
        launches=1,
        calls=(positions != NONE) & ~pd.Series(positions).duplicated().to_numpy(),
    )
    # A matrix operator's work goes to the longest of its matrix kernels, wherever in its tree that was launched.
    is_matrix = rows["category"].isin(MATRIX).to_numpy()
    owners = np.where(is_matrix, look_up(calls.owners, positions), NONE)
    longest_first = np.argsort(-rows["time"].to_numpy(), kind="stable")
    is_main = np.zeros(len(rows), dtype=bool)
    is_main[longest_first[np.unique(owners[longest_first], return_index=True)[1]]] = True
    known = [matrix_work(each) or (np.nan, np.nan) for each in calls.operators]
    amounts = np.array([*known, (np.nan, np.nan)], dtype=float)[look_up(calls.rows["operator"].to_numpy(), owners)]
    work["is_matrix"], work["lacks_flops"] = is_matrix, is_matrix & np.isnan(amounts[:, 0])
    work["flops"], work["elements"] = np.nan_to_num(np.where(is_main[:, None], amounts, 0)).T
    work["recomputed"] = work["flops"].where(work["is_recomputed"], 0)
    return work.astype(dict.fromkeys(_AMOUNTS, float))


def _scaled(work: pd.DataFrame, factors: float | NDArray[np.float64]) -> pd.DataFrame:
    return work.assign(**{name: work[name] * factors for name in _AMOUNTS})
