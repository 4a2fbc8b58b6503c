"""A summary as the Markdown that TensorBoard's Text tab shows."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

from stepsight.live.alerts.alert import Alert
from stepsight.report import findings, view
from stepsight.summary import Summary
from stepsight.summary.figures import Finding
from stepsight.summary.fixes import split_fix
from stepsight.summary.formats import NOT_MEASURED, clip
from stepsight.trackers.tables import Chart, Table, charts, tables

_MOST_ROWS = 50
_MAX_CELL = 200
_BAR_WIDTH = 30
# An underscore between letters or digits is no markup.
_MARKUP = re.compile(r"[\\`*\[\]<>&|#]|(?<![^\W_])_|_(?![^\W_])")


def texts(summary: Summary, where_the_page_is: str, *, had_findings: bool = False) -> dict[str, str]:
    """`had_findings` says that an earlier window's findings have to be replaced."""
    verdict = f"**Verdict:** {_prose(view.verdict(summary))}"
    headlines = view.headlines(summary)
    report = [
        verdict,
        f"**Window:** {_plain(view.title(summary))}",
        markdown_table(("figure", "value", "detail"), headlines) if headlines else "",
        *map(_bars, charts(summary).values()),
        *(f"**Note:** {_prose(note)}" for note in summary.notes),
        _plain(where_the_page_is),
    ]
    made = {"verdict": verdict, "report": "\n\n".join(report)}
    if summary.findings or had_findings:
        made["findings"] = "\n\n".join(_finding(summary, each) for each in summary.findings or ()) or verdict
    found = tables(summary, _MOST_ROWS)
    if kernels := found.get("kernels"):  # Without the last column, the full name, which can fill a screen.
        found["kernels"] = Table(kernels.columns[:-1], [row[:-1] for row in kernels.data])
    for name in ("operators", "modules", "kernels"):
        if table := found.get(name):
            made[name] = markdown_table(*table)
            if len(table.data) == _MOST_ROWS:
                made[name] += f"\n\nThese are the {_MOST_ROWS} longest. summary.json has them all."
    if ranks := found.get("ranks"):
        made["ranks"] = markdown_table(*ranks)
    return made


def alert_text(alert: Alert) -> str:
    return f"**{alert.title}.** {_plain(alert.text)}"


def _finding(summary: Summary, finding: Finding) -> str:
    label = [_plain(finding.id), findings.gain(summary, finding), findings.share(summary, finding)]
    prose, code = split_fix(finding.fix)
    lines = [
        f"### {_prose(findings.title(finding))}",
        f"**{', '.join(filter(None, label))}:** {_prose(finding.message)}",
        f"**Fix:** {_prose(prose)}",
    ]
    if code:
        lines.append(textwrap.indent(code, "    "))  # Unlike a fence, nothing in the code can end such a block.
    return "\n\n".join(lines)


def _bars(chart: Chart) -> str:
    longest = max(ms for _, ms in chart.bars)
    rows = [(label, ms, "█" * round(_BAR_WIDTH * ms / longest)) for label, ms in chart.bars]
    return markdown_table((chart.title, "ms", ""), rows)


def markdown_table(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = [map(_cell, columns), ["---"] * len(columns), *(map(_cell, row) for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.{2 if value >= 1 else 4}f}".rstrip("0").rstrip(".")
    return NOT_MEASURED if value is None else _plain(clip(str(value), _MAX_CELL))


def _prose(text: str) -> str:
    return "".join(f"<code>{_plain(piece)}</code>" if code else _plain(piece) for piece, code in findings.pieces(text))


def _plain(text: str) -> str:
    """For use after the start of a line. Backslashes would not do: they are shown before `<` and `&`."""
    one_line = "".join(each if each.isprintable() else " " for each in text)
    return _MARKUP.sub(lambda found: f"&#{ord(found[0])};", one_line)
