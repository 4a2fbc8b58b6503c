"""The scoreboard as Markdown."""

from __future__ import annotations

from statistics import median

from benchmarks.models.score import LARGE_GAIN, Outcome


def render(device: str, outcomes: list[Outcome]) -> str:
    gains = [row for outcome in outcomes for row in _gain_rows(outcome)]
    attainable = [
        [each.model, _ms(each.step_ms), _ms(each.attainable_ms), _ms(each.all_fixes_ms)]
        for each in outcomes
        if not each.tuned
    ]
    parts = [
        f"Measured on: {device}. Times are ms per step, and each model's findings are in stepsight's order.",
        _table(["model", "step", "finding", "predicted gain", "measured gain", "error"], gains),
        _table(["model", "step", "attainable, predicted", "with all fixes, measured"], attainable),
        "\n".join(f"- {line}" for line in _scores(outcomes)),
        "\n".join(f"- Failed: {each.model}, {failure}" for each in outcomes for failure in each.failures),
    ]
    return "\n\n".join(filter(None, parts))


def _gain_rows(outcome: Outcome) -> list[list[str]]:
    predicted, measured = outcome.predicted or {}, outcome.measured
    unnamed = sorted(measured.keys() - predicted.keys(), key=measured.__getitem__, reverse=True)
    rows = []
    for finding in [*predicted, *unnamed]:
        said, won = predicted.get(finding), measured.get(finding)
        if won is None:
            error = "no fix measured"
        elif said is None:
            error = "missed" if won >= LARGE_GAIN * outcome.step_ms else "not named"
        else:
            error = f"{(said - won) / won:+.0%}" if won > 0 else "won nothing"
        rows.append([f"`{finding}`", _ms(said), _ms(won), error])
    first, *others = rows or [["no summary" if outcome.predicted is None else "none", "", "", ""]]
    return [[outcome.model, _ms(outcome.step_ms), *first], *(["", "", *row] for row in others)]


def _scores(outcomes: list[Outcome]) -> list[str]:
    lines = []
    if untuned := [each for each in outcomes if not each.tuned]:
        wrong = [each.model for each in untuned if not each.top_finding_holds]
        line = f"The top finding wins at least half of the best fix's gain for {len(untuned) - len(wrong)} of "
        lines.append(f"{line}{len(untuned)} models." + (f" Not for: {', '.join(wrong)}." if wrong else ""))
    if errors := [error for each in outcomes for error in each.errors_of_large_gains().values()]:
        lines.append(
            f"The median error of the {len(errors)} gains of {LARGE_GAIN:.0%} of the step or more is "
            f"{median(errors):.0%}. A missed one counts as 100%."
        )
    for each in outcomes:
        if each.tuned and each.predicted is not None:
            largest = max(each.predicted.values(), default=0) / each.step_ms
            lines.append(f"The largest finding for {each.model} is {largest:.1%} of its step.")
    return lines


def _table(header: list[str], rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def _ms(value: float | None) -> str:
    return "-" if value is None else f"{value:.1f}"
