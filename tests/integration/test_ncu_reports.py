"""Real Nsight Compute reports, and the exports that ncu makes of them."""

import csv
import io
import json
import re
from pathlib import Path

import pytest
from exports import HEADER, SECTIONS, details, read_text
from support import DATA, PUBLIC, STEPSIGHT, needs_public_files, run, unpack

from stepsight import StepsightError, Summary, summarize
from stepsight.readers.ncu import metrics
from stepsight.readers.ncu import report as report_reader
from stepsight.system import progress

FIGURES = (
    *("ms", "compute_pct", "memory_pct", "theoretical_occupancy_pct", "achieved_occupancy_pct", "dram_gb_per_s"),
    *("l1_hit_pct", "l2_hit_pct", "issue_active_pct", "active_warps", "eligible_warps"),
)


def export(ncu, *options, report=SECTIONS):
    return run(ncu, "--import", unpack(report), "--csv", *options, env={"LC_ALL": "C"}).stdout


def assert_alike(found, expected, fields=FIGURES):
    assert len(found.kernel_rows) == len(expected.kernel_rows)
    for mine, theirs in zip(found.kernel_rows, expected.kernel_rows, strict=True):
        for field in ("count", "grid", "block", "verdict", "occupancy_limit"):
            assert getattr(mine, field) == getattr(theirs, field), field
        for field in fields:
            assert getattr(mine, field) == pytest.approx(getattr(theirs, field), rel=0.01, abs=0.011), field


def test_the_zoos_counters_give_the_truth():
    summary = summarize(DATA / "kernel-zoo.ncu-rep.xz")
    truth = json.loads((DATA / "kernel-zoo.truth.json").read_text())
    assert {row.name: row.tensor_core for row in summary.kernel_rows} == truth
    assert all(bool(row.tensor_ops) == row.tensor_core for row in summary.kernel_rows)
    assert (summary.tensor.evidence, summary.tensor.unknown_time_pct) == ("counters", 0)


def test_a_kernels_figures_are_those_that_ncu_prints():
    summary = summarize(DATA / f"{SECTIONS}.xz")
    add = summary.kernel_rows[1]
    assert (add.grid, add.block, add.verdict, add.occupancy_limit) == (
        [98304, 1, 1],
        [128, 1, 1],
        "compute-bound",
        "nothing",
    )
    found = (add.compute_pct, add.l1_hit_pct, add.l2_hit_pct, add.issue_active_pct, add.achieved_occupancy_pct)
    assert found == pytest.approx((63.21, 60.55, 50.18, 64.19, 92.57), abs=0.006)
    assert add.tensor_active_pct > 4
    assert add.tensor_core is False
    assert add.stalls[0].reason == "long_scoreboard"
    assert summary.kernel_rows[0].occupancy_limit == "registers, shared memory"
    assert summary.kernel_rows[3].verdict == "latency-bound"
    assert not any("@section" in each.message for row in summary.kernel_rows for each in row.advice)
    Path("out").mkdir()
    assert Summary.load(summary.save(Path("out"))[0]) == summary


def test_what_was_not_collected_is_null_with_its_flag():
    summary = summarize(DATA / "duration-only.ncu-rep.xz")
    assert summary.tensor.active_pct is summary.window_ms is summary.gpu.busy_pct is None
    assert {(row.compute_pct, row.verdict, row.tensor_ops, row.advice) for row in summary.kernel_rows} == {(None,) * 4}
    for flag in ("--section SpeedOfLight", "--section Occupancy", "--metrics sm__pipe_tensor_cycles_active"):
        assert flag in " ".join(summary.notes)


LAYOUTS = {
    "raw": ("--page", "raw"),
    "raw-base": ("--page", "raw", "--print-units", "base", "--print-fp"),
    "details": (),
    "details-all": ("--print-details", "all"),
    "details-names": ("--print-metric-name", "name"),
    "details-both": ("--print-metric-name", "label-name"),
    "instances": ("--page", "raw", "--print-metric-instances", "values"),
    "per-kernel": ("--print-summary", "per-kernel", "--print-units", "base"),
    "per-gpu": ("--print-summary", "per-gpu", "--print-units", "base"),
    "per-kernel-raw": ("--print-summary", "per-kernel", "--page", "raw", "--print-units", "base"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_export_gives_what_its_report_gives(ncu, layout):
    found, expected = read_text(export(ncu, *LAYOUTS[layout])), summarize(SECTIONS)
    if layout.startswith("per-"):  # Summaries hold plain means, which are exact for a single launch.
        assert_alike(found, expected, ["ms"])
        for summary in (found, expected):
            summary.kernel_rows = [row for row in summary.kernel_rows if row.count == 1]
        assert len(found.kernel_rows) >= 3
    assert_alike(found, expected)
    if layout in ("raw", "details-all", "instances"):
        assert found.tensor.active_pct == pytest.approx(expected.tensor.active_pct, abs=0.01)


def test_the_export_that_ncu_garbles_beyond_repair_is_refused(ncu):
    with pytest.raises(StepsightError, match="doesn't fit the header"):
        read_text(export(ncu, "--print-summary", "per-gpu", "--page", "raw"))


def test_the_importer_gives_what_the_library_gives(ncu, monkeypatch):
    samples = sorted(Path(ncu).resolve().parent.parent.glob("**/samples/uncoalesced*/addConstDouble3.ncu-rep"))
    for file in (unpack(SECTIONS), *samples):
        expected = summarize(file)
        with monkeypatch.context() as patch:
            patch.setattr(report_reader, "find_spec", lambda name: None)
            found = summarize(file)
        assert_alike(found, expected, (*FIGURES, "tensor_active_pct", "excessive_sectors"))
        for mine, theirs in zip(found.kernel_rows, expected.kernel_rows, strict=True):
            assert (mine.name, mine.source_lines) == (theirs.name, theirs.source_lines)
            assert sorted(each.rule for each in mine.advice) == sorted(each.rule for each in theirs.advice)
            assert [each.speedup_pct for each in mine.advice[:1]] == pytest.approx(
                [each.speedup_pct for each in theirs.advice[:1]], abs=0.06
            )
        if file in samples:
            assert (found.kernel_rows[0].source_lines[0].line, found.kernel_rows[0].source_lines[0].text) == (
                56,
                "a.x += k;",
            )


def test_reading_in_many_processes_changes_nothing_and_shows_progress(monkeypatch, capsys):
    expected = summarize(unpack("duration-only.ncu-rep"))
    monkeypatch.setattr(report_reader, "MAX_PROCESS_BYTES", 0)
    monkeypatch.setattr(progress, "_QUIET_S", 0)
    assert summarize("duration-only.ncu-rep") == expected
    assert re.search(r"\[#{24}\] 6/6 launches", capsys.readouterr().err)


def test_a_cut_report_gives_its_whole_launches():
    Path("cut.ncu-rep").write_bytes(unpack(SECTIONS).read_bytes()[:2_500_000])
    summary = summarize("cut.ncu-rep")
    assert 3 < summary.gpu.kernel_count < 12
    assert "interrupted" in summary.notes[0]


def resave(text, delimiter=",", decimal=".", transposed=False):
    rows = [
        [c.replace(".", decimal) if re.fullmatch(r"[\d.]+", c) else c for c in row]
        for row in csv.reader(io.StringIO(text))
    ]
    if transposed:
        rows = zip([f"{n} [{u}]" if u else n for n, u in zip(*rows[:2], strict=True)], *rows[2:], strict=True)
    csv.writer(saved := io.StringIO(), delimiter=delimiter).writerows(rows)
    return saved.getvalue()


SAVED = {
    "windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "german-spreadsheet": lambda text: resave(text, ";", ","),
    "tabs": lambda text: resave(text, "\t"),
    "transposed": lambda text: resave(text, transposed=True),
    "log-above": lambda text: '[INFO] loading\n{"loss": 1}\nan open " quote\n' + text + "done, 1, 2\n",
    "json-log-above": lambda text: '{"loss": 1}\n' * 1000 + "==PROF== Disconnected\n" + text,
    "log-inside": lambda text: text.replace('\n"3",', '\n"stray\n\n==PROF== Disconnected\n"3",'),
}


@pytest.mark.parametrize("how", SAVED)
def test_an_export_as_people_save_it(ncu, how):
    text = export(ncu, "--page", "raw")
    assert read_text(SAVED[how](text)) == read_text(text)


@pytest.mark.parametrize("page", ["raw", "details"])
def test_joined_exports_add_up_and_a_cut_one_says_so(ncu, page):
    text = export(ncu, "--page", page, report="duration-only.ncu-rep")
    assert read_text(text * 2).gpu.kernel_ms == pytest.approx(2 * read_text(text).gpu.kernel_ms)
    cut = read_text(text[:-3])
    assert cut.gpu.kernel_count == 5
    assert "cut short" in cut.notes[0]


@needs_public_files
@pytest.mark.parametrize(
    ("name", "launches", "ms", "verdict"),
    [
        ("details-sm100-fp8-gemm-banner-and-stdout", 1, 0.40624, "latency-bound"),
        ("gui-export-transposed-h800", 1, 0.74186, "memory-bound"),
        ("metrics-sm86-nsecond-thousands", 9, 14.690304, None),
        ("metrics-a100-thousands-print-fp", 3, None, None),
        ("metrics-a100-interrupted-with-errors", 3, None, None),
    ],
)
def test_other_peoples_exports(name, launches, ms, verdict):
    summary = summarize(PUBLIC / "ncu-csv" / f"{name}.csv")
    assert (summary.gpu.kernel_count, summary.gpu.kernel_ms, summary.kernel_rows[0].verdict) == (launches, ms, verdict)
    assert ("interrupted" in summary.notes[0]) == ("interrupted" in name)


@pytest.mark.parametrize("timeline", ["gpt-bf16.sqlite.xz", "gpt-bf16.pt.trace.json.gz"])
@pytest.mark.parametrize("kind", ["report", "export"])
def test_merging_keeps_the_timelines_times(ncu, timeline, kind):
    counters = unpack("gpt-bf16-step.ncu-rep")
    if kind == "export":  # With ncu's simplified names.
        (counters := Path("step.csv")).write_text(export(ncu, report="gpt-bf16-step.ncu-rep"))
    alone, merged = summarize(DATA / timeline), summarize(counters, DATA / timeline)
    assert (merged.gpu, merged.steps, merged.copies) == (alone.gpu, alone.steps, alone.copies)
    assert (merged.ncu.launch_count, merged.ncu.coverage_pct, merged.tensor.evidence) == (269, 100, "counters")
    assert all(row.tensor_active_pct is not None for row in merged.kernel_rows)
    sampled = summarize(DATA / "gpt-bf16.sqlite.xz")
    assert merged.ncu.tensor_ms == pytest.approx(sampled.tensor.active_pct / 100 * sampled.window_ms, rel=0.03)


def test_a_row_keeps_what_each_report_knew():
    timeline, survey, sections = (
        DATA / f"{name}.xz" for name in ("gpt-bf16.sqlite", "gpt-bf16-step.ncu-rep", SECTIONS)
    )
    alone, both = summarize(timeline, sections), summarize(timeline, survey, sections)
    assert both.ncu.coverage_pct == 100 > alone.ncu.coverage_pct
    assert all(row.tensor_active_pct is not None for row in both.kernel_rows)
    for field in ("compute_pct", "verdict", "l2_hit_pct", "stalls", "excessive_sectors", "advice"):
        known = [getattr(row, field) for row in alone.kernel_rows]
        assert any(value is not None for value in known)
        assert [getattr(row, field) for row in both.kernel_rows] == known
    count = sum(row.verdict is not None for row in both.kernel_rows)
    assert any(f"in {count} of " in note and "stall reasons" in note for note in both.notes)


@pytest.mark.parametrize(("active_pct", "verdict"), [(40, True), (4, None), (0, None)])
def test_a_surveys_tensor_activity_settles_only_clear_use(active_pct, verdict):
    read_text(HEADER + details(("Duration", "us", 1), (metrics.TENSOR, "%", active_pct)))
    assert summarize("export.csv").kernel_rows[0].tensor_core is verdict


def test_the_command_merges_and_refuses_what_does_not_belong_together():
    timeline = DATA / "gpt-bf16.sqlite.xz"
    merged = json.loads(run(*STEPSIGHT, "summarize", "--json", timeline, DATA / f"{SECTIONS}.xz").stdout)
    assert merged["ncu"]["launch_count"] == 12
    assert {row["compute_pct"] is None for row in merged["kernels"]} == {True, False}
    read_text(HEADER + details(("Duration", "us", 1)))
    for other, cause in {"export.csv": "same job", DATA / "gpt-sync.sqlite.xz": "a timeline too"}.items():
        assert cause in run(*STEPSIGHT, "summarize", timeline, other, status=2).stderr
