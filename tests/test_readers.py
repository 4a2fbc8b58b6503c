"""Files as they really arrive: other layouts, other names, damage."""

import gzip
import json
import lzma
import re
from pathlib import Path

import pytest
from support import DATA, query, unpack

from stepsight import StepsightError, Summary, readers, summarize

KERNELS, CALLS = "CUPTI_ACTIVITY_KIND_KERNEL", "CUPTI_ACTIVITY_KIND_RUNTIME"
TRACE = gzip.decompress((DATA / "gpt-bf16.pt.trace.json.gz").read_bytes())
EXPORT = lzma.decompress((DATA / "gpt-bf16.sqlite.xz").read_bytes())


def changed(statements, name="gpt-bf16.sqlite"):
    export = unpack(name)
    query(export, statements)
    return export


def figures(path):
    return {key: value for key, value in summarize(path).to_dict().items() if key != "source"}


def test_any_table_can_be_missing():
    for (name,) in query(unpack("gpt-bf16.sqlite"), "select name from sqlite_master where type = 'table'"):
        if name.startswith(("CUPTI", "NVTX", "TARGET_INFO_GPU", "GPU_", "StringIds")) and name != KERNELS:
            assert summarize(changed(f"drop table {name}")).gpu.kernel_count > 1000, name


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


@pytest.mark.parametrize("content", [TRACE, EXPORT], ids=["trace", "export"])
def test_the_content_decides_and_the_input_is_untouched(content):
    folder = Path("résultats 100% #1?")
    folder.mkdir()
    (plain := folder / "a.txt").write_bytes(content)
    (packed := folder / "b.sqlite").write_bytes(gzip.compress(content, 1))
    assert figures(plain) == figures(packed)
    assert sorted(folder.iterdir()) == [plain, packed]
    assert plain.read_bytes() == content


@pytest.mark.parametrize(
    "resave",
    [
        lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n"),
        lambda data: json.dumps(json.loads(data), indent=2, sort_keys=True).encode(),
        lambda data: data.replace(b"aten::linear", b"aten::lin\xe9ar"),
    ],
    ids=["windows", "reformatted", "stray-byte"],
)
def test_a_resaved_trace_gives_the_same_result(resave):
    Path("trace.json").write_bytes(resave(TRACE))
    assert figures("trace.json") == figures(DATA / "gpt-bf16.pt.trace.json.gz")


BAD = {
    "empty": (b"", "empty"),
    "text": (b"hello", "not a capture"),
    "utf16": (TRACE[:999].decode().encode("utf-16"), "UTF-8"),
    "other-json": (b'{"a": 1}', "not a torch.profiler trace"),
    "deep-json": (b'{"a":' + b"[" * 10**5, "cut short or damaged"),
    "cut-json": (TRACE[:50_000], "cut short"),
    "cut-gzip": (gzip.compress(TRACE, 1)[:50_000], "cut short"),
    "cut-export": (EXPORT[:500_000], "cut short"),
    "ncu": (b"NVR\0\2\0", "cut short"),
    "newer-summary": (b'{"schema_version": 2}', "Upgrade"),
}


@pytest.mark.parametrize("kind", BAD)
def test_bad_files_are_refused_by_name_and_cause(kind):
    content, cause = BAD[kind]
    Path("input.bin").write_bytes(content)
    with pytest.raises(StepsightError, match=rf"^input\.bin: .*{re.escape(cause)}"):
        summarize("input.bin")


def test_other_wrong_paths():
    query("other.db", "create table t (a)")
    for path, cause in {"absent": "No such file", ".": "neither", "other.db": "not an nsys export"}.items():
        with pytest.raises(StepsightError, match=cause):
            summarize(path)


def test_a_damaged_report_is_refused(nsys):
    Path("bad.nsys-rep").write_bytes(b"NVIDIA Tegra Profiler Report 1.\n" + bytes(100))
    with pytest.raises(StepsightError, match="nsys could not export it"):
        summarize("bad.nsys-rep")


def test_unpacking_has_a_limit(monkeypatch):
    monkeypatch.setattr(readers, "MAX_UNPACKED_BYTES", 2**20)
    with pytest.raises(StepsightError, match="unpacks to over"):
        summarize(DATA / "gpt-bf16.pt.trace.json.gz")


def test_a_stored_summary_opens_whole():
    stored = DATA / "summary-v1.json"
    opened, written = Summary.load(stored).to_dict(), json.loads(stored.read_text())
    assert opened == summarize(stored).to_dict()
    unmeasured = dict.fromkeys(opened["kernels"][0])
    assert opened == dict.fromkeys(
        ("ncu", "serving", "findings", "breakdown", "ranks", "spread", "timeline")
    ) | written | {"kernels": [unmeasured | kernel for kernel in written["kernels"]]}
    Path("reordered.json").write_text(json.dumps(dict(reversed(json.loads(stored.read_text()).items()))))
    assert summarize("reordered.json") == Summary.load(stored)
