"""Whole real captures as they arrive: reworked, resaved, cut short, growing or in awkward places."""

import bz2
import gzip
import json
import lzma
import re
import tarfile
from pathlib import Path

import pytest
from exports import CALLS, KERNELS, TRACE, changed, figures
from support import DATA, PYTHON, STEPSIGHT, query, run, unpack

from stepsight import StepsightError, readers, summarize
from stepsight.readers import database, torch_trace

EPOCH = 1_790_000_000 * 10**9  # `nsys export --ts-normalize` gives times since 1970.
EXPORT = lzma.decompress((DATA / "gpt-bf16.sqlite.xz").read_bytes())


def test_any_table_can_be_missing():
    for (name,) in query(unpack("gpt-bf16.sqlite"), "select name from sqlite_master where type = 'table'"):
        if name.startswith(("CUPTI", "NVTX", "TARGET_INFO_GPU", "GPU_", "StringIds")) and name != KERNELS:
            assert summarize(changed(f"drop table {name}")).gpu.kernel_count > 1000, name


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
    "far-call": (b'[{"ph": "X", "cat": "runtime", "ts": 1e17}, {"ph": "X", "cat": "kernel", "ts": 1}]', "a century"),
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


def test_a_damaged_report_is_refused(nsys):
    Path("bad.nsys-rep").write_bytes(b"NVIDIA Tegra Profiler Report 1.\n" + bytes(100))
    with pytest.raises(StepsightError, match="nsys could not export it"):
        summarize("bad.nsys-rep")


@pytest.mark.parametrize(
    ("year", "cause"), [(2099, r"nsys 2099\.1\.2 recorded it.*older nsys 20"), (2021, "cut short")]
)
def test_a_reports_version_is_blamed_only_if_it_is_newer(nsys, year, cause):
    Path("other.nsys-rep").write_bytes(b"NVIDIA Tegra Profiler Report %d@1@2@63-1v0.\n" % year + bytes(100))
    with pytest.raises(StepsightError, match=cause):
        summarize("other.nsys-rep")


def test_turings_sampled_activity_is_an_upper_bound_that_settles_no_kernel():
    unnamed = "update StringIds set value = 'mine_' || id where value like 'nvjet%';"
    turing = "update TARGET_INFO_GPU_METRICS set metricName = replace(metricName, 'Tensor Active', '{}')"
    usual = summarize(changed(unnamed))
    shared = summarize(changed(unnamed + turing.format("Tensor Active / FP16 Active")))
    verdicts = [{row.tensor_core for row in each.kernel_rows if "mine_" in row.name} for each in (usual, shared)]
    assert True in verdicts[0]
    assert verdicts[1] == {None}
    assert shared.tensor.active_pct == usual.tensor.active_pct
    assert ["upper bound" in " ".join(each.notes) for each in (usual, shared)] == [False, True]


@pytest.mark.parametrize("name", ["gpt-bf16.sqlite.xz", "gpt-bf16.pt.trace.json.gz", "kernel-zoo.ncu-rep.xz"])
def test_every_tool_gives_the_compute_capability(name):
    assert summarize(DATA / name).gpu.compute_capability == 9.0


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
