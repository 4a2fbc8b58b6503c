"""Real captures give their right values."""

import csv
import functools
import io
import json

import pytest
from support import DATA, PUBLIC, needs_public_files, run, unpack

from stepsight import StepsightError, summarize

EXPECTED = json.loads((DATA / "expected.json").read_text())
OTHERS = json.loads((PUBLIC / "expected.json").read_text()) if PUBLIC.is_dir() else {}


def check(summary, values):
    for path, expected in values.items():
        found = functools.reduce(lambda part, key: part[key], path.split("."), summary.to_dict())
        if expected is None or path.endswith(("count", "bytes")):
            assert found == expected, path
        else:
            assert found == pytest.approx(expected, **{"abs": 1.5} if path.endswith("pct") else {"rel": 0.02}), path


def stored(folder, name):
    return folder / (name if name.endswith((".gz", ".csv")) else f"{name}.xz")


@pytest.mark.parametrize("name", EXPECTED)
def test_own_capture(name):
    check(summary := summarize(stored(DATA, name)), EXPECTED[name])
    assert not any("lost" in note for note in summary.notes)


@pytest.mark.parametrize("name", [name for name in OTHERS if name.startswith(("nsys/", "kineto/", "ncu"))])
def test_other_peoples_capture(name):
    values = OTHERS[name]["values"]
    if values.get("error"):
        with pytest.raises(
            StepsightError, match="ERR_NVGPUCTRPERM.*SYS_ADMIN" if "ncu" in name else "no kernel was recorded"
        ):
            summarize(stored(PUBLIC, name), whole=True)
    else:
        check(summarize(stored(PUBLIC, name), whole=True), values)


@needs_public_files
@pytest.mark.parametrize(
    "file", [file for file in sorted(PUBLIC.glob("*/*")) if file.parent.name != "dcgm"], ids=lambda file: file.name
)
def test_every_public_capture_is_sound_by_its_steps_or_refused_for_cause(file):
    if file.name.startswith("failed") or "no-kernels" in file.name:
        with pytest.raises(StepsightError, match=r"ERR_NVGPUCTRPERM|no kernel was recorded"):
            summarize(file)
        return
    summary = summarize(file)
    rows, gpu, tensor = summary.kernel_rows, summary.gpu, summary.tensor
    assert sum(row.count for row in rows) == gpu.kernel_count > 0
    assert gpu.kernel_ms is None or sum(row.ms or 0 for row in rows) == pytest.approx(gpu.kernel_ms, rel=1e-3)
    shares = (gpu.busy_pct, tensor.kernel_time_pct, tensor.active_pct, summary.copies.overhead_pct)
    assert all(0 <= share <= 100 for share in shares if share is not None)
    if summary.window_ms is not None:
        assert sum(summary.to_dict()["breakdown"].values()) == pytest.approx(summary.window_ms, rel=1e-3)
        assert all(finding.lost_ms <= summary.window_ms for finding in summary.findings)
        assert summary.attainable_step_ms is None or 0 < summary.attainable_step_ms <= summary.window_ms
    assert len(summary.to_html().encode()) < 2e6


def test_backward_gets_the_kernels_of_autograds_thread():
    assert round(summarize(DATA / "gpt-bf16.sqlite.xz").phases["backward"].gpu_ms, 1) == 40.5


def test_names_alone_sort_the_zoo():
    truth = json.loads((DATA / "kernel-zoo.truth.json").read_text())
    summary = summarize(DATA / "kernel-zoo.sqlite.xz")
    called = {kernel.name: kernel.tensor_core for kernel in summary.kernel_rows}
    assert [name for name in truth if called[name] not in (None, truth[name])] == []
    assert summary.tensor.evidence == "names"
    assert summary.tensor.unknown_time_pct < 5


def test_opaque_graphs_are_busy_and_unknown():
    summary = summarize(DATA / "gpt-graph-opaque.sqlite.xz")
    assert summary.tensor.unknown_time_pct > 90
    assert summary.phases["backward"].gpu_ms > 30
    assert any("--cuda-graph-trace=node" in note for note in summary.notes)


def test_samples_tell_kernels_apart():
    kernels = [k for k in summarize(DATA / "gpt-fp32.sqlite.xz").kernel_rows if k.tensor_active_pct is not None]
    assert {kernel.tensor_core for kernel in kernels} == {True, False}
    assert all((kernel.tensor_active_pct > 15) == kernel.tensor_core for kernel in kernels)


@pytest.mark.parametrize("name", ["gpt-bf16.sqlite.xz", "gpt-bf16.pt.trace.json.gz"])
def test_occupancy_agrees_with_nsight_compute(name, ncu):
    metric = "sm__maximum_warps_per_active_cycle_pct"
    report = unpack("gpt-bf16-sections.ncu-rep")
    rows = list(csv.DictReader(io.StringIO(run(ncu, "-i", report, "--page", "raw", "--csv").stdout)))[1:]
    ours = {kernel.short_name: kernel.theoretical_occupancy_pct for kernel in summarize(DATA / name).kernel_rows}
    pairs = [(ours[short], float(row[metric])) for row in rows for short in ours if short in row["Kernel Name"]]
    assert len({theirs for _, theirs in pairs}) >= 2
    assert all(mine == theirs for mine, theirs in pairs)
