"""torch's operators in an nsys capture. `emit_nvtx` names a range for each, with its inputs' shapes but not types."""

from __future__ import annotations

import re

import pandas as pd

from stepsight.readers.tables import LaunchId, Operator
from stepsight.readers.torch_context import MATRIX_OPERATORS

OPERATOR_RANGE = re.compile(r", (op_id|seq) = \d")
_SIZES = re.compile(r", sizes = \[((?:\[[\d, ]*\](?:, )?)*)\]")
_SHAPE = re.compile(r"\[(\d{1,18}(?:, \d{1,18})*)\]")


def is_matrix_operator(name: str) -> bool:
    return name.partition(",")[0] in MATRIX_OPERATORS


def matrix_operators(ranges: pd.DataFrame, kernels: pd.DataFrame) -> dict[LaunchId, Operator]:
    """`ranges` are those of matrix operators. A kernel belongs to the last that its thread entered, if that is open."""
    if ranges.empty or kernels.empty:
        return {}
    launches = kernels[["launched", "process", "thread", "correlation"]].sort_values("launched")
    found = pd.merge_asof(
        launches, ranges.sort_values("start"), left_on="launched", right_on="start", by=["process", "thread"]
    )
    found = found[found["launched"] <= found["end"]]
    operators = {name: _operator(name) for name in found["name"].unique()}
    return {
        (process, correlation): operator
        for process, correlation, name in zip(found["process"], found["correlation"], found["name"], strict=True)
        if (operator := operators[name]).shapes
    }


def _operator(name: str) -> Operator:
    sizes = _SIZES.search(name)
    shapes = tuple(tuple(map(int, shape.split(", "))) for shape in _SHAPE.findall(sizes[1] if sizes else ""))
    return Operator(name.partition(",")[0], shapes, dtype=None)
