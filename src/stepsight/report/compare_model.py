"""A comparison's tables in the terms of the user's model: categories, operators and layers."""

from __future__ import annotations

from stepsight.report.compare_units import from_to
from stepsight.report.compare_view import JUDGED_HEADER, Row, Table, judged_row, per
from stepsight.summary.comparison import Comparison, OperatorChange, ShapeChange
from stepsight.summary.formats import as_number, as_shapes

_QUIET = "within noise, or tiny"


def categories(comparison: Comparison) -> Table:
    rows = [judged_row(comparison, row.name, row.time, row.status) for row in comparison.categories]
    return Table(f"categories{per(comparison)}", JUDGED_HEADER, rows, _QUIET)


def operators(comparison: Comparison) -> Table:
    rows = [_operator(comparison, row.name, row) for row in comparison.operators]
    return Table(_title(comparison, "operators"), JUDGED_HEADER, rows, _QUIET)


def shapes(comparison: Comparison) -> Table:
    """Only of the operators that both sides have. The others are wholly new or gone."""
    rows = [
        _operator(comparison, f"{operator.name} {as_shapes(row.shapes)} {_dtypes(row)}".strip(), row)
        for operator in comparison.operators
        if operator.status == "both"
        for row in operator.by_shape
    ]
    return Table(_title(comparison, "shared operators by shape"), JUDGED_HEADER, rows, _QUIET)


def layers(comparison: Comparison) -> Table:
    rows = []
    for layer in comparison.modules:
        parts = {"Forward": layer.forward, "Backward": layer.backward, "Without its children": layer.own}
        detail = [f"{name}: {from_to(part.before_ms, part.after_ms)}" for name, part in parts.items()]
        kind = layer.type if layer.count == 1 else f"{layer.count} x {layer.type}"
        name = f"{layer.name} ({kind})" if layer.name else kind
        rows.append(judged_row(comparison, name, layer.time, layer.status)._replace(detail="\n".join(detail)))
    return Table(_title(comparison, "layers with their children"), JUDGED_HEADER, rows, _QUIET)


def layers_alone(comparison: Comparison) -> Table:
    """For a few rows. With their children, the outermost layers would always lead."""
    rows = [judged_row(comparison, layer.name or layer.type, layer.own, layer.status) for layer in comparison.modules]
    return Table(_title(comparison, "layers alone"), JUDGED_HEADER, rows, _QUIET)


def _title(comparison: Comparison, what: str) -> str:
    return f"{what}, {'CPU time' if comparison.clock == 'cpu' else 'GPU time'}{per(comparison)}"


def _operator(comparison: Comparison, name: str, row: OperatorChange | ShapeChange) -> Row:
    counts = dict.fromkeys(as_number(count) for count in (row.before_count, row.after_count))
    return judged_row(comparison, name, row.time, row.status)._replace(detail=f"Calls: {' to '.join(counts)}")


def _dtypes(row: ShapeChange) -> str:
    return " to ".join(dict.fromkeys(", ".join(side) for side in (row.before_dtypes, row.after_dtypes) if side))
