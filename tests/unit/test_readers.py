"""Exports with other layouts, missing parts or damage, and stored summaries."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from exports import CALLS, KERNELS, TRACE, changed, figures
from support import DATA, query, unpack

from stepsight import StepsightError, Summary, readers, summarize
from stepsight.readers import packed


def test_an_old_layout_gives_the_same_times():
    export = changed(
        "update NVTX_EVENTS set text = (select value from StringIds where id = textId);"
        "alter table NVTX_EVENTS drop column textId; alter table TARGET_INFO_GPU drop column id;"
        "drop table META_DATA_EXPORT; drop table TARGET_INFO_CUDA_DEVICE"
    )
    found, clean = figures(export), figures(DATA / "gpt-bf16.sqlite.xz")
    assert [found[key] for key in ("steps", "phases", "copies")] == [
        clean[key] for key in ("steps", "phases", "copies")
    ]


def test_a_step_that_never_ended_is_left_out():
    summary = summarize(changed("update NVTX_EVENTS set end = null where int64Value = 13"))
    assert (summary.steps.count, summary.gpu.kernel_count) == (3, 3 * 269)
    assert any("still open" in note for note in summary.notes)


def test_correlation_ids_repeat_across_processes():
    other = 5 << 24
    export = changed(
        f"create temp table k as select * from {KERNELS}; update k set globalPid = globalPid + {other}, deviceId = 1;"
        f"create temp table c as select * from {CALLS}; update c set globalTid = globalTid + {other}, start = 0;"
        f"insert into {KERNELS} select * from k; insert into {CALLS} select * from c"
    )
    found, clean = figures(export), figures(DATA / "gpt-bf16.sqlite.xz")
    assert (found["gpu"], found["phases"]) == (clean["gpu"], clean["phases"])
    assert summarize(export, whole=True).gpu.kernel_count == 2 * 1076


def test_calls_that_share_an_id_launch_at_the_earliest():
    export = changed(
        f"create temp table c as select * from {CALLS}; update c set start = start - 5, nameId = -1;"
        f"insert into {CALLS} select * from c; update c set start = start + 9; insert into {CALLS} select * from c"
    )
    found, clean = (readers.read(file).kernels["launched"] for file in (export, DATA / "gpt-bf16.sqlite.xz"))
    assert set(clean - found) == {5}


def test_counters_follow_the_gpu_that_cuda_visible_devices_renumbered():
    export = changed(
        "insert into GPU_METRICS select rawTimestamp, timestamp, typeId + 3, metricId, value from GPU_METRICS;"
        "update GPU_METRICS set value = 99 where typeId & 255 = 0;"
        "insert into TARGET_INFO_GPU_METRICS select typeId + 3, 0, '', 5, 'Tensor Active' from GPU_METRICS "
        "where typeId & 255 = 0 limit 1;"
        "update TARGET_INFO_CUDA_DEVICE set gpuId = 3"
    )
    assert summarize(export).tensor.active_pct == pytest.approx(23.25, abs=0.1)


def test_counters_that_stop_early_give_no_figure():
    tensor = summarize(changed("delete from GPU_METRICS where timestamp > 50e6")).tensor
    assert (tensor.active_pct, tensor.evidence) == (None, "names")


def test_high_measured_activity_settles_an_unknown_name_and_low_does_not():
    export = changed(
        "update StringIds set value = 'triton_attention' || id where value like 'fmha%';"
        "update StringIds set value = 'triton_plain' || id where value like '%ffma%'",
        "gpt-fp32.sqlite",
    )
    kernels = summarize(export).kernel_rows
    assert {kernel.tensor_core for kernel in kernels if "triton_attention" in kernel.name} == {True}
    assert {kernel.tensor_core for kernel in kernels if "triton_plain" in kernel.name} == {None}


def test_an_empty_capture_quotes_the_tools_warnings():
    with pytest.raises(StepsightError, match=r"no kernel was recorded.*Not all CUDA events"):
        summarize(changed(f"delete from {KERNELS}"))


def test_other_wrong_paths():
    query("other.db", "create table t (a)")
    for path, cause in {"absent": "No such file", ".": "neither", "other.db": "not an nsys export"}.items():
        with pytest.raises(StepsightError, match=cause):
            summarize(path)


def test_unpacking_has_a_limit(monkeypatch):
    monkeypatch.setattr(packed, "MAX_UNPACKED_BYTES", 2**20)
    with pytest.raises(StepsightError, match="unpacks to over"):
        summarize(DATA / "gpt-bf16.pt.trace.json.gz")


def test_a_summary_has_a_limit(monkeypatch):
    monkeypatch.setattr(readers, "_MAX_SUMMARY_BYTES", 1000)
    with pytest.raises(StepsightError, match="too large for a summary"):
        summarize(DATA / "summary-v1.json")


@pytest.mark.parametrize("table", [KERNELS, CALLS, "NVTX_EVENTS"])
def test_impossible_times_in_an_export_are_refused(table):
    with pytest.raises(StepsightError, match="over a century"):
        summarize(changed(f"update {table} set end = {2**63 - 1}"))


def test_a_newer_schema_is_read_with_a_note_or_refused():
    newer = "update META_DATA_EXPORT set value = '4' where name = 'EXPORT_SCHEMA_VERSION_MAJOR'"
    Path("trace.json").write_text(json.dumps(json.loads(TRACE) | {"schemaVersion": 4}))
    for file in (changed(f"{newer}; alter table {KERNELS} add column novel"), "trace.json"):
        summary = summarize(file)
        assert (summary.gpu.kernel_count, summary.notes[0][:30]) == (1076, "The file's schema is version 4")
    with pytest.raises(StepsightError, match=r"unknown layout .*demangledName.*upgrade stepsight"):
        summarize(changed(f"{newer}; alter table {KERNELS} rename column demangledName to nameId"))


def test_an_export_with_changes_in_its_log_is_refused_until_it_is_closed():
    with closing(sqlite3.connect(export := unpack("gpt-bf16.sqlite"))) as db:
        db.executescript(f"pragma journal_mode = wal; delete from {KERNELS} where rowid > 1000")
        with pytest.raises(StepsightError, match="a program is writing to it"):
            summarize(export)
    assert summarize(export).gpu.kernel_count == 1000


def test_a_stored_summary_opens_whole():
    stored = DATA / "summary-v1.json"
    opened, written = Summary.load(stored).to_dict(), json.loads(stored.read_text())
    assert opened == summarize(stored).to_dict()
    unmeasured = dict.fromkeys(opened["kernels"][0])
    assert opened.pop("attainable_step_ms") is None
    assert opened["gpu"].pop("compute_capability") is None
    assert (opened.pop("quiet_findings"), opened["steps"].pop("baseline_blocks_ms")) == ({}, None)
    assert set(opened.pop("unprofiled").values()) == {None}
    assert [opened.pop(name) for name in ("categories", "operators", "modules", "attribution")] == [{}, [], [], None]
    assert {value for name in ("compute", "throughput", "memory") for value in opened.pop(name).values()} == {None}
    assert opened == dict.fromkeys(
        ("ncu", "serving", "findings", "breakdown", "ranks", "spread", "timeline", "phase_totals")
    ) | written | {"kernels": [unmeasured | kernel for kernel in written["kernels"]]}
    Path("reordered.json").write_text(json.dumps(dict(reversed(json.loads(stored.read_text()).items()))))
    assert summarize("reordered.json") == Summary.load(stored)
