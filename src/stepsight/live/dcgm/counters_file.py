"""dcgm-exporter's counters file: ours, and the checking and mending of the user's."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from stepsight.errors import StepsightError
from stepsight.live.dcgm import counters_names
from stepsight.live.dcgm.counters_lines import Line, Problem, read_lines
from stepsight.live.dcgm.fields import BY_NAME, FIELDS, Field
from stepsight.live.dcgm.page import is_page
from stepsight.live.dcgm.source import as_text, is_url, read_file, shown

MAX_MIB, MAX_LINES, MAX_LINE_CHARS = 1, 5000, 4000


@dataclass(frozen=True)
class Report:
    """What `check` found in a counters file, and the file's text with that mended."""

    problems: list[Problem]
    missing: list[str]  # The fields that stepsight reads and the file doesn't turn on.
    mended: str

    @property
    def ok(self) -> bool:
        return all(problem.severity != "fault" for problem in self.problems)


def counters() -> str:
    heading = ("# Counters for dcgm-exporter from stepsight.", "# Old exporters need two commas in every comment.")
    return _text([*(Line(None, [text]) for text in heading), *map(_row, FIELDS)])


def check_file(path: str) -> Report:
    if is_url(path):
        raise StepsightError(f"{shown(path)}: `check` takes a counters file. Use `stepsight dcgm read` on an exporter.")
    text = as_text(read_file(path, MAX_MIB), path)
    if is_page(text):
        raise StepsightError(f"{path}: it is an exporter's page, not a counters file. Use `stepsight dcgm read` on it.")
    lines = text.splitlines()
    if len(lines) > MAX_LINES or any(len(line) > MAX_LINE_CHARS for line in lines):
        limits = f"{MAX_LINES} lines, or {MAX_LINE_CHARS} characters a line"
        raise StepsightError(f"{path}: it is over the limit of {limits}. Check that it is the counters file.")
    if "dcgm" not in text.lower():
        raise StepsightError(
            f"{path}: {'it names no DCGM field' if text.strip() else 'it is empty'}. Give the CSV that dcgm-exporter "
            "gets with -f, or start from `stepsight dcgm counters`."
        )
    if re.search(r"^kind: *ConfigMap", text, re.M):
        raise StepsightError(f"{path}: it is a Kubernetes manifest. Save the CSV inside it as a file, and check that.")
    return check(text)


def check(text: str) -> Report:
    problems: list[Problem] = []
    lines: list[Line] = []
    rows: dict[str, Line] = {}
    for line in read_lines(text, problems):
        if not line.is_comment:
            problems += _mend_name(line)
        if not line.is_comment:  # Mending the name can comment the line out.
            problems += _mend_type(line)
            if (first := rows.setdefault(line.name, line)) is not line:
                problems.append(Problem(line.number, "fault", f"{line.name} is on line {first.number} already."))
                continue
        lines.append(line)
    missing = [field for field in FIELDS if not field.names.keys() & rows.keys()]
    added = [row for field in missing if (row := _turn_on(field, lines, problems))]
    if added:
        lines += [Line(None, ["# Added by stepsight"]), *added]
    problems.sort(key=lambda problem: (problem.line is None, problem.line))
    return Report(problems, [field.name for field in missing], _text(lines))


def _row(field: Field) -> Line:
    return Line(None, [field.name, "gauge", field.help])


def _text(lines: list[Line]) -> str:
    """With an empty line before each heading, whatever a spreadsheet did to the empty lines."""
    text, after_field = [], False
    for line in lines:
        is_field = line.name.lower().startswith("dcgm_")
        text.append(f"\n{line}\n" if after_field and not is_field else f"{line}\n")
        after_field = is_field
    return "".join(text)


def _mend_name(row: Line) -> Iterator[Problem]:
    name = row.name
    if counters_names.is_listed(name):
        return
    verdict = counters_names.judge(name[:200])
    if verdict.meant:
        row.cells[0] = verdict.meant
        yield Problem(row.number, "fault", f"{name} is not a DCGM field. Did you mean {verdict.meant}?")
    elif verdict.mistake:
        row.cells[0] = f"# {name}"
        message = f"{name} is not a DCGM field that stepsight knows. Unless your DCGM has it, the exporter won't start."
        yield Problem(row.number, "fault", message)
    else:
        message = f"stepsight can't tell whether your DCGM has {name}. If it doesn't, the exporter won't start."
        yield Problem(row.number, "warning", message)


def _mend_type(row: Line) -> Iterator[Problem]:
    row.cells += [""] * (2 - len(row.cells))
    given = kind = row.cells[1]
    if kind not in ("gauge", "counter", "label", "untyped"):
        kind = next((each for each in ("counter", "label") if each[:3] == given[:3].lower()), "gauge")
        what = "Newer exporters refuse the type" if given in ("histogram", "summary") else "There is no type"
        yield Problem(row.number, "fault", f"{what} '{given}'. Use gauge, counter or label, in lower case.")
    if row.name in BY_NAME and kind == "label":
        yield Problem(row.number, "fault", f"As a label, {row.name} has no series of its own. Make it a gauge.")
    elif row.name in BY_NAME and kind == "counter":
        yield Problem(row.number, "warning", f"{row.name} goes up and down, so it should be a gauge, not a counter.")
    elif kind in ("label", "untyped"):
        yield Problem(row.number, "warning", f"Old exporters refuse the type {kind}. Remove the line for those.")
    row.cells[1] = "gauge" if row.name in BY_NAME else kind


def _turn_on(field: Field, lines: list[Line], problems: list[Problem]) -> Line | None:
    """Take the # from the field's line. If it has none, give a new one."""
    off = next((line for line in reversed(lines) if line.name in field.names), None)
    state = "is commented out" if off else "is missing"
    message = f"{off.name if off else field.name} {state}, so the exporter gives no {field.title}."
    problems.append(Problem(off.number if off else None, "fault" if field.profiling else "warning", message))
    if off is None:
        return _row(field)
    off.cells = [off.name, "gauge", *(off.cells[2:] or [field.help])]
    return None
