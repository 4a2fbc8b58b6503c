"""The summary as a self-contained page."""

from __future__ import annotations

from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from stepsight.report import counters, findings, tables, view
from stepsight.report.timeline import picture
from stepsight.report.view import TENSOR_CORE_WORDS
from stepsight.summary import Summary, formats
from stepsight.summary.figures import Kernel
from stepsight.summary.formats import as_count, as_ms, as_pct, as_time
from stepsight.summary.timeline import TENSOR_CORE_KINDS

if TYPE_CHECKING:
    import jinja2

MAX_BYTES = 1_900_000
_FOLDER = Path(__file__).parent


class _Limits(NamedTuple):
    """How much of a summary a page shows."""

    kernels: int
    rows: int  # Of any other list.
    text: int  # Characters of a name or a sentence.
    label: int  # Characters of a name in the timeline. At 0 there is no timeline.


# The first that keeps the page under MAX_BYTES is used. The last does so whatever the summary holds.
_LIMITS = (
    _Limits(kernels=1000, rows=200, text=4000, label=100),
    _Limits(kernels=400, rows=100, text=1000, label=100),
    _Limits(kernels=100, rows=30, text=600, label=40),
    _Limits(kernels=30, rows=12, text=400, label=10),
    _Limits(kernels=30, rows=8, text=200, label=0),
)
_IN_NOTEBOOK = _Limits(kernels=100, rows=30, text=2000, label=100)


def render_html(summary: Summary, standalone: bool) -> str:
    """A whole document, or a fragment for a notebook."""
    for limits in _LIMITS if standalone else (_IN_NOTEBOOK, *_LIMITS[2:]):
        page = _render(summary, standalone, limits)
        if len(page.encode(errors="replace")) <= MAX_BYTES:
            break
    return page


def _render(summary: Summary, standalone: bool, limits: _Limits) -> str:
    return template("page.html.j2").render(
        standalone=standalone,
        summary=summary,
        limits=limits,
        shortened=standalone and limits != _LIMITS[0],
        timeline=picture(summary, limits.label) if limits.label else None,
        kernels=_kernel_table(summary, limits.kernels),
    )


@cache
def template(file: str) -> jinja2.Template:
    import jinja2
    from markupsafe import Markup

    @jinja2.pass_context
    def shorten(context: Any, value: object) -> object:
        """Every value that a page shows passes through here. Only a summary's page has limits."""
        plain = isinstance(value, str) and not isinstance(value, Markup)
        return formats.clip(str(value), context["limits"].text) if plain and "limits" in context else value

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_FOLDER),
        autoescape=True,
        finalize=shorten,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(counters=counters, findings=findings, formats=formats, tables=tables, view=view)
    environment.globals["asset"] = lambda name: Markup((_FOLDER / name).read_text("utf-8"))
    return environment.get_template(file)


class _Cell(NamedTuple):
    text: str
    order: float | None  # What it sorts by.


class _KernelRow(NamedTuple):
    kernel: Kernel
    kind: str
    bar_pct: float
    cells: dict[str, _Cell]


class _KernelTable(NamedTuple):
    """What kernels.html.j2 draws: a table that can be sorted and searched."""

    columns: list[str]  # Those in which something was measured.
    rows: list[_KernelRow]
    left_out: str


def _kernel_table(summary: Summary, most: int) -> _KernelTable:
    every = summary.kernel_rows
    total, longest = sum(each.ms or 0 for each in every), max((each.ms or 0 for each in every), default=0) or 1
    labels = summary.timeline.labels if summary.timeline else []
    exchanges = {label.name for label in labels if label.kind == "communication"}  # To match the timeline's colours.
    rows = []
    for each in every[:most]:
        kind = "communication" if each.short_name in exchanges else TENSOR_CORE_KINDS[each.tensor_core]
        rows.append(_KernelRow(each, kind, 100 * (each.ms or 0) / longest, _cells(summary, each, total)))
    columns = [name for name in (rows[0].cells if rows else ()) if any(r.cells[name].order is not None for r in rows)]
    left_out = ""
    if rest := every[most:]:
        share = f", with {as_pct(100 * sum(each.ms or 0 for each in rest) / total)} of kernel time," if total else ""
        left_out = f"{len(rest):,} shorter kernels{share} are left out. summary.json lists them all."
    return _KernelTable(columns, rows, left_out)


def _cells(summary: Summary, kernel: Kernel, total: float) -> dict[str, _Cell]:
    share = None if kernel.ms is None or not total else 100 * kernel.ms / total
    each = None if kernel.ms is None or not kernel.count else kernel.ms / kernel.count
    return {
        "time": _Cell(as_ms(summary.per_step(kernel.ms)), kernel.ms),
        "share": _Cell(as_pct(share), share),
        "launches": _Cell(as_count(summary, kernel.count), kernel.count),
        "per launch": _Cell(as_time(each), each),
        "tensor cores": _Cell(TENSOR_CORE_WORDS[kernel.tensor_core], [False, None, True].index(kernel.tensor_core)),
        "tensor activity": _Cell(as_pct(kernel.tensor_active_pct), kernel.tensor_active_pct),
        "max. occupancy": _Cell(as_pct(kernel.theoretical_occupancy_pct), kernel.theoretical_occupancy_pct),
    }
