"""ncu's CSV layouts: a row for each launch (raw), for each metric (details, summaries), or the GUI's transposed one."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TextIO

from stepsight.errors import StepsightError
from stepsight.readers.ncu import log, metrics
from stepsight.readers.ncu.cells import Numbers
from stepsight.readers.ncu.csv_rows import NAME_COLUMNS, Row, Rows, realigned, untransposed
from stepsight.readers.ncu.launches import Counters, Launch
from stepsight.summary.figures import Advice

MAX_LINE_CHARACTERS = 2**24

_AGAIN = "Export it again: LC_ALL=C ncu --import REPORT --csv --page raw --print-units base"
_NOT_FIGURES = ("cc", "host name", "time", "kernel time", "block size", "grid size")  # They ignore the locale.
_LAUNCH_KEY = ("id", "process id", "device", *NAME_COLUMNS, "grid size", "block size")


def read_csv(path: Path) -> Counters | None:
    """None if the file is not ncu's."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return parse_csv(_lines(file))


def _lines(file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_LINE_CHARACTERS:
            raise StepsightError(
                f"line {number} is too long for ncu's CSV, at over {MAX_LINE_CHARACTERS >> 20} Mi characters. If it is "
                "the program's output, delete it, or have ncu write a file of its own with --log-file."
            )
        yield line


def parse_csv(lines: Iterable[str]) -> Counters | None:
    rows, reader = Rows(lines), _Reader()
    for row in realigned(untransposed(rows)):
        reader.take(row)
    failure = log.explain("\n".join(rows.messages))
    if not reader.columns and not rows.messages:
        return None
    if not reader.launches:
        no_table = "it holds ncu's messages, but no table. Give the .ncu-rep, or run ncu with --csv."
        raise StepsightError(failure or (log.NO_LAUNCHES if reader.columns else no_table))
    notes = [f"ncu did not finish: {failure}"] if failure else []
    if rows.cut_short or reader.cut_short:
        notes.append("The file is cut short, so an unfinished row is left out and later launches are missing.")
    return Counters(reader.finish(), notes=notes)


class _Reader:
    """Builds launches from rows. Numbers are parsed in `finish`, once the whole file has shown its locale."""

    def __init__(self) -> None:
        self.launches: list[Launch] = []
        self.cut_short = False
        self._numbers = Numbers()
        self.columns: list[str] = []
        self._units: dict[str, str] = {}
        self._earlier_units: dict[str, str] = {}  # For a header that is repeated without its row of units.
        self._metrics: dict[str, str] = {}  # In the raw layout, the used metric of each column that has one.
        self._open: dict[tuple[str, ...], tuple[Launch, tuple[str, ...]]] = {}  # Each with what its first row gave.
        self._after_header: set[tuple[str, ...]] = set()
        self._values: list[tuple[int, Launch, str, str, str]] = []
        self._speedups: list[tuple[int, Advice, str]] = []

    def take(self, row: Row) -> None:
        if row.is_header:
            self._take_header(row.cells)
            return
        cells = dict(zip(self.columns, row.cells, strict=False))
        number = cells.get("id", cells.get("invocations", ""))
        name = next((cells[column] for column in NAME_COLUMNS if cells.get(column)), "")
        row_per_metric = "metric name" in self.columns
        if name.startswith("device__attribute_") or name.isdecimal():
            raise StepsightError(
                f"line {row.line} doesn't fit the header, as with `--print-summary per-gpu --page raw`. {_AGAIN}"
            )
        if not (number or name or row_per_metric):
            if len(row.cells) >= len(self.columns) // 2:
                self._take_units({column: unit for column, unit in cells.items() if unit.strip("-")} | self._units)
        elif number.isdecimal() and not name and any(cells.get(column) == "" for column in NAME_COLUMNS):
            raise StepsightError(f"line {row.line} has no kernel name. {_AGAIN}")
        elif name and re.fullmatch(r"\d[\d.,\s]*", number):  # Anything else is the program's output.
            if row_per_metric:
                self._take_metric(row.line, name, cells)
            else:
                self._take_launch(row.line, name, cells)

    def finish(self) -> list[Launch]:
        line = 0
        try:
            for line, launch, metric, text, unit in self._values:  # noqa: B007
                if (value := self._numbers.read(text, unit, metric == metrics.DURATION)) is not None:
                    launch.metrics.setdefault(metric, value)
            for line, advice, text in self._speedups:  # noqa: B007
                advice.speedup_pct = self._numbers.read(text, "%")
        except StepsightError as error:
            raise StepsightError(f"line {line}: {error} {_AGAIN}") from None
        return self.launches

    def _take_header(self, cells: list[str]) -> None:
        parts = [re.fullmatch(r"(?s)(.*?)(?: \[([^\[\]]*)\])?", cell.lower()) for cell in cells]
        columns = [part[1] for part in parts if part]
        self._after_header = set(self._open)
        units = {part[1]: part[2] for part in parts if part and part[2]}
        self._earlier_units = self._units if columns == self.columns else {}
        self.columns = columns
        self._take_units(units)

    def _take_units(self, units: dict[str, str]) -> None:
        self._units = units
        found = {column: metrics.metric_named(column, units.get(column, "")) for column in self.columns}
        self._metrics = {column: metric for column, metric in found.items() if metric}

    def _take_launch(self, line: int, name: str, cells: dict[str, str]) -> None:
        if any(column not in cells for column in self._metrics):
            self.cut_short = True
            return
        launch = self._new_launch(name, cells)
        for column, text in cells.items():
            if column not in _NOT_FIGURES:
                self._numbers.see(text)
            _describe(launch, column, text)
        units = self._units or self._earlier_units
        self._values += [(line, launch, m, cells[column], units.get(column, "")) for column, m in self._metrics.items()]

    def _take_metric(self, line: int, name: str, cells: dict[str, str]) -> None:
        text = cells.get("metric value", cells.get("average"))
        label, unit, chart = (cells.get(column, "") for column in ("metric name", "metric unit", "body item label"))
        key = tuple(cells.get(column, "") for column in _LAUNCH_KEY)
        what = (cells.get("section name", ""), chart, label)
        # Exports that were joined into one file use the same IDs again.
        if key not in self._open or (key in self._after_header and self._open[key][1] == what):
            self._open[key] = (self._new_launch(name, cells), what)
        self._after_header.discard(key)
        launch = self._open[key][0]
        if rule := cells.get("rule name"):
            message, scope = cells.get("rule description", ""), cells.get("estimated speedup type") or None
            advice = Advice(rule, title=None, message=message, speedup_pct=None, speedup_scope=scope)
            self._speedups.append((line, advice, cells.get("estimated speedup", "")))
            launch.add_rule(advice, actionable=cells.get("rule type", "").upper() in ("OPT", "WRN"))
        elif text:
            self._numbers.see(text)
            _describe(launch, label.lower(), text)
            if metric := metrics.metric_named(label, unit.lower(), chart):
                self._values.append((line, launch, metric, text, unit))

    def _new_launch(self, name: str, cells: dict[str, str]) -> Launch:
        count = int(re.sub(r"[.,]0{1,2}$|\D", "", cells.get("invocations", ""))[:12] or 1)
        launch = Launch(name, count, _sizes(cells.get("grid size", "")), _sizes(cells.get("block size", "")))
        if found := re.fullmatch(r"(\d{1,2})(?:[.,](\d)0*)?", cells.get("cc", "")):
            launch.capability = (int(found[1]), int(found[2] or 0))
        self.launches.append(launch)
        return launch


def _sizes(text: str) -> list[int] | None:
    found = re.fullmatch(r"\(?\s*(\d{1,10}),\s+(\d{1,10}),\s+(\d{1,10})\s*\)?", text)
    return [int(size) for size in found.groups()] if found else None


def _describe(launch: Launch, column: str, text: str) -> None:
    """Take a cell that says which GPU ran the launch."""
    if column in ("device name", "device__attribute_display_name"):
        launch.device = text or None
    elif column.startswith("device__attribute_compute_capability_m") and re.fullmatch(r"\d{1,2}", text):
        major, minor = launch.capability or (0, 0)
        launch.capability = (int(text), minor) if column.endswith("major") else (major, int(text))
