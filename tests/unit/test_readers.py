"""Files as they really arrive: other layouts, other names, damage."""

import bz2
import gzip
import json
import lzma
import re
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import pytest
from support import DATA, PYTHON, STEPSIGHT, query, run, unpack

from stepsight import StepsightError, Summary, readers, summarize
from stepsight.readers import database, packed, torch_trace

KERNELS, CALLS = "CUPTI_ACTIVITY_KIND_KERNEL", "CUPTI_ACTIVITY_KIND_RUNTIME"
EPOCH = 1_790_000_000 * 10**9  # `nsys export --ts-normalize` gives times since 1970.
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


@pytest.mark.parametrize("content", [TRACE, EXPORT], ids=["trace", "export"])
def test_the_content_decides_and_the_input_is_untouched(content):
    folder = Path("résultats 100% #1?")
    folder.mkdir()
    (plain := folder / "a.txt").write_bytes(content)
    (zipped := folder / "b.sqlite").write_bytes(gzip.compress(content, 1))
    assert figures(plain) == figures(zipped)
    assert sorted(folder.iterdir()) == [plain, zipped]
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
    "deep-json": (b'{"a":' + b"[" * 10**5, "nests hundreds of levels"),
    "deep-summary": (b'{"schema_version":' + b"[" * 10**5, "summary is damaged"),
    "zip": (b"PK\3\4" + bytes(99), "an archive"),
    "tar.gz": (gzip.compress(tarfile.TarInfo("trace.json").tobuf() + TRACE[:999]), "an archive"),
    "bzip2": (bz2.compress(TRACE[:999]), "Unpack it first"),
    "gz.gz": (gzip.compress(gzip.compress(TRACE[:999])), "compressed twice"),
    "lfs": (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "git lfs pull"),
    "page": (b"\n<!DOCTYPE html><html>", "a web page"),
    "unfinished-export": (bytes(4096) + EXPORT[4096:50_000], "still writing"),
    "endless-kernel": (b'[{"ph": "X", "cat": "kernel", "ts": 0, "dur": 1e308}]', "over a century"),
    "far-call": (b'[{"ph": "X", "cat": "runtime", "ts": 1e17}, {"ph": "X", "cat": "kernel"}]', "over a century"),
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
    monkeypatch.setattr(packed, "MAX_UNPACKED_BYTES", 2**20)
    with pytest.raises(StepsightError, match="unpacks to over"):
        summarize(DATA / "gpt-bf16.pt.trace.json.gz")


def test_a_summary_has_a_limit(monkeypatch):
    monkeypatch.setattr(readers, "_MAX_SUMMARY_BYTES", 1000)
    with pytest.raises(StepsightError, match="no summary is over"):
        summarize(DATA / "summary-v1.json")


def test_a_file_that_expands_too_far_is_refused_early():
    Path("bomb.gz").write_bytes(gzip.compress(b" " * 2**24) * 1000)  # 16 GB.
    with pytest.raises(StepsightError, match="over 500 times its size"):
        summarize("bomb.gz")


def test_no_room_to_unpack_is_not_blamed_on_the_file():
    limited = ("sh", "-c", 'ulimit -f 64; exec "$@"', "sh")
    assert "Set TMPDIR" in run(*limited, *STEPSIGHT, "summarize", DATA / "gpt-bf16.sqlite.xz", status=2).stderr


def test_batches_join_to_the_same_result_and_show_their_progress(monkeypatch, capsys):
    files = DATA / "gpt-bf16.sqlite.xz", DATA / "gpt-bf16.pt.trace.json.gz"
    expected = list(map(figures, files))
    monkeypatch.setattr(database, "BATCH_BYTES", 2**14)
    monkeypatch.setattr(database, "BATCH_ROWS", 269)
    monkeypatch.setattr(torch_trace, "BATCH_EVENTS", 99)
    monkeypatch.setattr("stepsight.system.progress._QUIET_S", 0)
    assert list(map(figures, files)) == expected
    said = capsys.readouterr().err
    ends = (r"kernel rows .#+. (\d)/\1", r"metrics rows .#+. (\d+)/\1", r"reading .#+. (\d)/\1 MiB", r"(\d+)/\1 events")
    assert all(re.search(shown, said) for shown in ("unpacking", *ends))


@pytest.mark.parametrize(
    "statements",
    [
        f"update {KERNELS} set rowid = rowid * 1000000000000",
        f"create table k as select * from {KERNELS} order by gridX; drop table {KERNELS};"
        f"alter table k rename to {KERNELS}",
        f"create table c as select start, end, globalTid, nameId, correlationId * 1.0 correlationId from {CALLS}"
        f" order by nameId; drop table {CALLS}; alter table c rename to {CALLS}",
        ";".join(
            f"update {name} set start = start + {EPOCH}, end = end + {EPOCH}"
            for name in (KERNELS, CALLS, "CUPTI_ACTIVITY_KIND_MEMCPY", "CUPTI_ACTIVITY_KIND_MEMSET", "NVTX_EVENTS")
        )
        + f"; update GPU_METRICS set timestamp = timestamp + {EPOCH}",
    ],
    ids=["sparse", "reordered", "through-pandas", "ts-normalize"],
)
def test_a_reworked_export_gives_the_same_result(statements):
    assert figures(changed(statements)) == figures(DATA / "gpt-bf16.sqlite.xz")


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


def test_a_file_that_grows_while_it_is_read(monkeypatch):
    def then_grow(path, read=readers._read_plain):
        with path.open("ab") as file:
            content = read(path)
            file.write(b" ")
        return content

    monkeypatch.setattr(readers, "_read_plain", then_grow)
    with pytest.raises(StepsightError, match="changed while it was read"):
        summarize(unpack("gpt-bf16.sqlite"))
    assert any("still growing" in note for note in summarize(unpack("duration-only.ncu-rep")).notes)


@pytest.mark.parametrize("name", ["gpt-graph-opaque.sqlite", "calls-batch.pt.trace.json", "duration-only.ncu-rep"])
def test_a_file_cut_anywhere_is_refused_or_says_so(name):
    whole = (file := unpack(name)).read_bytes()
    for part in range(1, 8):
        file.write_bytes(whole[: len(whole) * part // 8])
        try:
            said = " ".join(summarize(file).notes)
        except StepsightError as error:
            said = str(error)
        assert "cut short" in said, part


def test_a_read_only_folder_with_an_awkward_name(nsys):
    (folder := Path("Ünï 100% #1?").absolute()).mkdir()
    job = "import nvtx, time\nwith nvtx.annotate('step'): time.sleep(0.01)"
    run(nsys, "profile", "--trace=nvtx", "--sample=none", "--cpuctxsw=none", "-o", "a", PYTHON, "-c", job)
    Path("a.nsys-rep").rename(folder / "é %p.nsys-rep")
    for name in ("gpt-bf16.sqlite", "duration-only.ncu-rep", "calls-batch.pt.trace.json"):
        unpack(name, folder / f"é %p {name}")
    before = {file: file.read_bytes() for file in folder.iterdir()}
    folder.chmod(0o555)
    changed_at = folder.stat().st_mtime_ns  # Permissions don't hold root back, but any file made here would move it.
    counts = [summarize(file).gpu.kernel_count for file in sorted(before)]
    assert [bool(count) for count in counts] == [True, True, True, False]
    assert ({file: file.read_bytes() for file in folder.iterdir()}, folder.stat().st_mtime_ns) == (before, changed_at)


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
