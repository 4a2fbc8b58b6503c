"""A small page with what a teammate reads first. W&B has no panel for text, and makes an artifact of every table."""

from __future__ import annotations

from collections.abc import Iterable
from html import escape

from msgspec.structs import asdict

from stepsight.report import findings, view
from stepsight.summary import Summary
from stepsight.summary.figures import Finding
from stepsight.summary.fixes import split_fix
from stepsight.summary.formats import NOT_MEASURED, as_duration, as_pct
from stepsight.summary.run import Run

_STYLE = """
body { margin: 12px; font: 14px/1.4 system-ui, sans-serif; color: #1c2024; background: #fff; overflow-wrap: anywhere }
h1 { margin: 0; font-size: 16px } h2 { margin: 14px 0 4px; font-size: 14px }
p, pre { margin: 4px 16px } summary { cursor: pointer } pre { white-space: pre-wrap } small { color: #5a626a }
td { padding: 1px 12px 1px 0; vertical-align: top } td:nth-child(-n+2) { white-space: nowrap }
"""


def window_glance(summary: Summary) -> str:
    """The verdict, the findings, which open to show their fixes, and the headline figures."""
    parts = [f"<h1>{_prose(view.verdict(summary))}</h1><small>{escape(view.title(summary))}</small>"]
    if summary.findings:
        items = "".join(_finding(summary, each) for each in summary.findings)
        parts.append(f"<h2>What to fix</h2>{items}")
    if rows := [row for row in view.headlines(summary) if row.value != NOT_MEASURED]:
        parts.append(f"<h2>Headline figures</h2>{_table(rows)}")
    return _page(parts)


def run_glance(run: Run) -> str:
    """Where the wall clock went, and the notes."""
    times = sorted(asdict(run.time).items(), key=lambda each: -each[1])
    rows = [(part, as_duration(seconds), as_pct(100 * seconds / run.wall_s)) for part, seconds in times if seconds > 0]
    heading = f"<h1>Where the run's {as_duration(run.wall_s)} went</h1>"
    return _page([heading, _table(rows), *(f"<p>{_prose(note)}</p>" for note in run.notes)])


def _finding(summary: Summary, finding: Finding) -> str:
    prose, code = split_fix(finding.fix)
    gain = escape(findings.gain_and_share(summary, finding))
    block = f"<pre>{escape(code)}</pre>" if code else ""
    heading = f"<summary><b>{_prose(findings.title(finding))}</b> <small>{gain}</small></summary>"
    return f"<details>{heading}<p>{_prose(finding.message)}</p><p><b>Fix:</b> {_prose(prose)}</p>{block}</details>"


def _table(rows: Iterable[tuple[str, str, str]]) -> str:
    lines = (
        f"<tr><td>{escape(name)}</td><td><b>{escape(value)}</b></td><td><small>{escape(detail)}</small></td></tr>"
        for name, value, detail in rows
    )
    return f"<table>{''.join(lines)}</table>"


def _prose(text: str) -> str:
    return "".join(f"<code>{escape(piece)}</code>" if code else escape(piece) for piece, code in findings.pieces(text))


def _page(parts: list[str]) -> str:
    return f'<!doctype html><html lang="en"><meta charset="utf-8"><style>{_STYLE}</style><body>{"".join(parts)}</html>'
