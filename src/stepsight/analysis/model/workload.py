"""The window's kernels in the order in which they ran, with what is known of each one's work."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from math import nan

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stepsight.analysis.model.calls import OperatorCalls
from stepsight.analysis.model.categories import MATRIX, category_of_kernel
from stepsight.analysis.step_times import step_of
from stepsight.analysis.steps import Scope
from stepsight.readers.nesting import NONE
from stepsight.readers.operators import Operator
from stepsight.readers.tables import UNKNOWN, Capture
from stepsight.summary.figures import Kernel


@dataclass
class Workload:
    """What the rules about wasteful work read.

    Attributes:
        rows: One for each kernel, with the columns of `analysis/model/work.py` but these. `ms` is its time, and
            `launches` how many kernels it stands for. `flops` and `elements` are its share of its operator's, or NaN.
            `step` is the same for the kernels that one step or call launched on one GPU.
        kernels: By name, what the summary knows of each.
        is_ordered: False from Nsight Compute alone, where a row is all the launches of one kernel.
    """

    rows: pd.DataFrame
    kernels: dict[str, Kernel]
    operators: list[Operator] = field(default_factory=list)
    layer_names: list[str] = field(default_factory=list)
    is_ordered: bool = True

    @property
    def ms(self) -> pd.Series[float]:
        return self.rows["ms"]

    def in_category(self, *categories: str) -> pd.Series[bool]:
        return self.rows["category"].isin(categories)

    def kernel_is(self, test: Callable[[Kernel], object]) -> pd.Series[bool]:
        return self.rows["kernel"].isin([name for name, kernel in self.kernels.items() if test(kernel)])

    def kernel_matches(self, pattern: str) -> pd.Series[bool]:
        return self.kernel_is(lambda kernel: re.search(pattern, kernel.name))

    def operator_is(self, test: Callable[[Operator], object]) -> pd.Series[bool]:
        return self.of_operator(lambda operator: bool(test(operator))) == 1

    def operator_matches(self, pattern: str) -> pd.Series[bool]:
        return self.operator_is(lambda operator: re.search(pattern, operator.name))

    def of_operator(self, figure: Callable[[Operator], float | None]) -> pd.Series[float]:
        """A figure of each row's operator. It is NaN where it is None, or the row has no operator."""
        codes, indexes = self._operators_used
        figures = np.array([None if index == NONE else figure(self.operators[index]) for index in indexes], dtype=float)
        return pd.Series(figures[codes], self.rows.index)

    @cached_property
    def _operators_used(self) -> tuple[NDArray[np.intp], pd.Index[int]]:
        """Each row's position among the distinct operators, and those."""
        return pd.factorize(self.rows["operator"])

    def longest_operator(self, times: pd.Series[float]) -> Operator | None:
        """The operator whose rows have the most of some times."""
        by_operator = times.groupby(self.rows["operator"]).sum().drop(NONE, errors="ignore")
        return self.operators[by_operator.index[int(by_operator.argmax())]] if len(by_operator) else None

    def longest_kernel(self, times: pd.Series[float]) -> Kernel:
        return self.kernels[str(times.groupby(self.rows["kernel"], observed=True).sum().idxmax())]

    def main_layers(self, times: pd.Series[float], most: int = 3) -> list[str]:
        """The layers that have a tenth or more of some times. Repeated blocks count as one, as `blocks.*.mlp`."""
        by_layer = times.groupby(self.rows["layer"]).sum().drop(NONE, errors="ignore")
        alike: dict[str, dict[str, float]] = defaultdict(dict)
        for index, ms in zip(by_layer.index, by_layer, strict=True):
            if name := self.layer_names[index]:
                alike[re.sub(r"\d+", "*", name)][name] = ms
        main = Counter({like if len(own) > 1 else next(iter(own)): sum(own.values()) for like, own in alike.items()})
        return [name for name, ms in main.most_common(most) if ms >= times.sum() / 10]


def workload_of(
    work: pd.DataFrame, calls: OperatorCalls, capture: Capture, scope: Scope, kernels: list[Kernel]
) -> Workload:
    """`work` is from `gpu_work`, which gives all of a call's FLOPs to one of its kernels."""
    ran = capture.kernels[["start", "device", "process", "launched"]].loc[work.index]
    rows = work.assign(step=_step_numbers(ran, scope))
    rows = rows.iloc[np.lexsort((ran["start"], ran["device"]))].reset_index(drop=True)
    rows["ms"] = rows.pop("time") / 1e6
    matrix_ms = rows["ms"].where(rows["category"].isin(MATRIX))
    totals = rows[["flops", "elements"]].assign(ms=matrix_ms).groupby(rows["operator"]).transform("sum")
    for amount in ("flops", "elements"):
        rows[amount] = totals[amount].where(totals[amount] > 0) * matrix_ms / totals["ms"]
    return Workload(rows, {kernel.name: kernel for kernel in kernels}, calls.operators, calls.layer_names)


def _step_numbers(kernels: pd.DataFrame, scope: Scope) -> pd.Series[int]:
    """Work that calls share, such as a batching thread's, starts a new step whenever a call ends."""
    keys = kernels[["process", "device"]]
    if scope.calls is not None:
        call = scope.counted.kernels["call"].loc[kernels.index]
        calls_ended = np.searchsorted(np.sort(scope.calls.every["end"]), kernels["launched"])
        keys = keys.assign(call=call, batch=np.where(call == UNKNOWN, calls_ended, 0))
    elif scope.step_ranges is not None:
        keys = keys.assign(step=step_of(kernels, scope.step_ranges, "launched"))
    return keys.groupby(list(keys.columns)).ngroup()


def workload_by_name(kernels: list[Kernel]) -> Workload:
    """For Nsight Compute's kernels, which come with no order and no operators."""
    timed = [kernel for kernel in kernels if kernel.ms]
    rows = pd.DataFrame(
        {
            "kernel": pd.Series([kernel.name for kernel in timed], dtype=object),
            "ms": pd.Series([kernel.ms for kernel in timed], dtype=float),
            "launches": pd.Series([kernel.count for kernel in timed], dtype=float),
            "category": [category_of_kernel(each.name, "", uses_tensor_cores=bool(each.tensor_core)) for each in timed],
        }
    ).assign(
        step=0, operator=NONE, layer=NONE, calls=0.0, flops=nan, elements=nan, is_backward=False, is_recomputed=False
    )
    return Workload(rows, {kernel.name: kernel for kernel in timed}, is_ordered=False)
