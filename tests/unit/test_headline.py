"""Every report leads with the unprofiled job, and the numbers that it shows together add up."""

import re

import pytest
from summaries import recorded
from support import DATA
from traces import GEMM, NCCL, analyse, copy, kernel, own, span, steps

from stepsight.report.phases import phase_table
from stepsight.report.view import headlines, verdict
from stepsight.summary.headline import breakdown_with_overhead
from stepsight.trackers.scalars import chart_scalars, scalars
from stepsight.trackers.tables import charts

TIMELINES = [
    file.stem for pattern in ("gpt-*.sqlite.xz", "calls-*", "*.pt.trace.json.*") for file in sorted(DATA.glob(pattern))
]


def launch_bound(baseline_ms):
    """Steps of 20 ms, with 1 ms of copying and 8 ms of kernels."""
    return steps(
        20, lambda at: [copy(at, at, at + 1, bytes=8), kernel(at, at + 1, at + 9, GEMM)], baseline_ms=baseline_ms
    )


def phase_rows(summary, most=200):
    table = phase_table(summary, most)
    return {name: [float(cell.split()[0]) for cell in cells] for name, *cells in [*table.rows, *table.footer]}


@pytest.mark.parametrize(
    ("baseline_ms", "which", "expected"), [(10, "unprofiled", (10, 90, 10)), (None, "profiled", (20, 45, 5))]
)
def test_each_report_says_which_figures_it_shows(baseline_ms, which, expected):
    summary = launch_bound(baseline_ms)
    summary.findings = []
    step_ms, busy_pct, copy_pct = expected
    rows = {row.label: row for row in headlines(summary)}
    shown = [rows[label] for label in ("step time", "GPU busy", "copy overhead")]
    assert [row.value for row in shown] == [f"{step_ms}.00 ms", f"{busy_pct}.0%", f"{copy_pct}.0%"]
    assert all(re.search(rf"\b{which}\b", row.detail) for row in shown)
    assert f"{busy_pct}% of the {which} step" in verdict(summary)
    assert ("busy only" not in verdict(summary)) == (which == "unprofiled")
    logged, keys = scalars(summary, "s"), ("step_ms", "gpu_busy_pct", "copy_overhead_pct")
    assert tuple(logged[f"s/{key}"] for key in keys) == expected
    assert tuple(logged[f"s/profiled/{key}"] for key in keys) == (20, 45, 5)
    assert logged["s/is_unprofiled"] == (which == "unprofiled")


def test_a_server_leads_with_the_unprofiled_latency_of_like_calls():
    summary = recorded("calls-batch.sqlite")
    assert headlines(summary)[0][:2] == ("profiled latency", "69.59 ms")
    summary.serving.baseline_is_alike = True
    assert [row[:2] for row in headlines(summary)[:2]] == [("latency", "51.71 ms"), ("profiled latency", "69.59 ms")]
    assert scalars(summary, "s")["s/gpu_busy_pct"] == summary.gpu.busy_pct


def test_the_profilers_overhead_is_a_slice_of_its_own():
    summary = launch_bound(10)
    assert "10% idle, and 100% on top as profiler overhead" in " ".join(repr(summary).split())
    assert "profiler overhead <b>10.00 ms</b> +100.0%" in summary.to_html()
    assert charts(summary)["time"].bars == [
        ("tensor-core kernels", 8),
        ("copies", 1),
        ("idle", 1),
        ("profiler overhead", 10),
    ]
    assert "profiler overhead <b>" not in launch_bound(None).to_html()


@pytest.mark.parametrize(
    ("baseline_ms", "expected"),
    [
        (15, {"tensor": 8, "communication": 4, "idle": 3, "profiler": 5}),
        (10, {"tensor": 8, "communication": 2, "profiler": 10}),
        (6, {"tensor": 6, "profiler": 14}),
        (25, {"tensor": 8, "communication": 4, "idle": 13}),
    ],
)
def test_the_overhead_comes_out_of_idle_time_and_then_out_of_waiting(baseline_ms, expected):
    summary = steps(
        20, lambda at: [kernel(at, at, at + 8, GEMM), kernel(at, at + 8, at + 12, NCCL)], baseline_ms=baseline_ms
    )
    assert {kind: time / 4 for kind, time in breakdown_with_overhead(summary).items() if time} == expected


def test_time_outside_phases_that_nest_and_overlap():
    def body(at):
        phases = [span("forward", at, at + 4), span("attention", at + 1, at + 2), span("loss", at + 3, at + 6)]
        return [
            *phases,
            kernel(at + 1.5, at + 2, at + 5),
            kernel(at + 7, at + 7, at + 9),
            copy(at + 9, at + 9, at + 10),
        ]

    assert phase_rows(steps(10, body)) == {
        "forward": [4, 3, 0],
        "loss": [3, 0, 0],
        "attention": [1, 3, 0],
        "outside any phase": [4, 2, 1],
        "less the phases' overlap": [-2, -3, 0],
        "total, as profiled": [10, 5, 1],
    }


def test_gaps_between_steps_are_outside_and_the_gpus_lag_is_not():
    groups = [own("step", at, at + 4, at // 6) + span("forward", at, at + 4) for at in (0, 6)]
    rows = phase_rows(analyse(*groups, kernel(1, 1, 30)))
    assert {name: times[0] for name, times in rows.items()} == {
        "forward": 4,
        "outside any phase": 1,
        "waiting for the GPU": 10,
        "total, as profiled": 15,
    }


@pytest.mark.parametrize("name", dict.fromkeys(TIMELINES))
def test_the_numbers_of_a_real_capture_add_up(name):
    summary = recorded(name)
    logged = scalars(summary, "s") | chart_scalars(summary, "s")
    text = " ".join(repr(summary).split())

    split = re.search(r"of the (?:step|window) (\d+% .*?idle)", text)[1]
    assert sum(map(int, re.findall(r"(\d+)%", split))) == 100
    parts = {key: time for key, time in logged.items() if key.startswith("s/time/")}
    overhead_ms = parts.pop("s/time/profiler_ms", 0)
    whole_ms = sum(parts.values())
    assert 100 * parts["s/time/idle_ms"] / whole_ms + logged["s/gpu_busy_pct"] == pytest.approx(100, abs=0.01)
    if summary.unit == "step":
        assert whole_ms == pytest.approx(logged["s/step_ms"], abs=0.001)
        assert whole_ms + overhead_ms == pytest.approx(max(summary.steps.mean_ms, whole_ms), abs=0.001)
        for finding in summary.findings:
            assert finding.lost_pct == pytest.approx(100 * summary.per_step(finding.lost_ms) / whole_ms, abs=0.01)

    for most in (200, 2) if summary.phases else ():
        *rows, total = phase_rows(summary, most).values()
        assert [sum(column) for column in zip(*rows, strict=True)] == pytest.approx(total, abs=0.005 * (len(rows) + 1))
        if summary.serving:
            assert total[1] == pytest.approx(summary.serving.gpu_ms_per_call, abs=0.005)
        else:
            totals = (summary.window_ms, summary.gpu.kernel_ms + summary.gpu.graph_ms)
            assert total[:2] == pytest.approx([summary.per_step(each) for each in totals], abs=0.005)


@pytest.mark.parametrize(("kind", "explained"), [("DtoD (Device -> Device)", True), ("HtoD (Pinned -> Device)", False)])
def test_copy_overhead_says_when_it_leaves_out_the_steps_copies(kind, explained):
    summary = steps(20, lambda at: [copy(at, at, at + 2, kind), kernel(at, at + 2, at + 20, GEMM)])
    (row,) = (row for row in headlines(summary) if row.label == "copy overhead")
    assert row.value == ("0.0%" if explained else "10.0%")
    assert row.detail.endswith("GPU-to-GPU copies don't count") == explained
