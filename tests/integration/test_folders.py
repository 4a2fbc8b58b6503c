"""`summarize` takes an out_dir, and a folder of ranks' traces."""

import gzip
import os
import shutil
from pathlib import Path

import pytest
from support import DATA, STEPSIGHT, run, unpack
from traces import even, ranks_in_lock_step

from stepsight import StepsightError, compare, summarize


def window(folder, first):
    (trace,) = ranks_in_lock_step(1, even, first=first)
    summarize(trace).save(folder)


def test_saving_makes_the_folder():
    window("not/there/yet", 20)
    assert sorted(os.listdir("not/there/yet")) == ["report.html", "summary.json"]


def test_an_out_dir_stands_for_its_latest_window(capsys):
    window("out/20260102-090000-step000020", 20)
    Path("out/live-1.csv").write_text("time\n")
    assert summarize("out").steps.first == 20
    assert not capsys.readouterr().err
    window("out/20260101-090000-step000050", 50)
    Path("out/20260103-090000-step000090").mkdir()  # It is still being recorded.
    assert summarize("out").steps.first == 20
    said = run(*STEPSIGHT, "summarize", "out").stderr
    assert said.count("out holds 2 windows, and this is the latest: out/20260102-090000-step000020") == 1


def test_an_out_dir_whose_window_has_only_its_ranks_summaries():
    for rank, trace in enumerate(ranks_in_lock_step(2, even)):
        summarize(trace).save(f"out/window/rank{rank}")
    assert [row.rank for row in summarize("out").ranks.rows] == [0, 1]
    assert compare("out", "out/window").headline.change_ms == 0


def test_a_folder_of_ranks_traces_among_other_files():
    files = ranks_in_lock_step(3, even)
    (folder := Path("traces")).mkdir()
    for file in files[:2]:
        shutil.copy(file, folder)
    for file in files[1:]:
        (folder / f"{file.name}.gz").write_bytes(gzip.compress(file.read_bytes()))
    (folder / "config.json").write_text('{"lr": 1}')
    (folder / "mlflow.db").write_bytes(b"SQLite format 3\0")
    (folder / "checkpoints").mkdir()
    found = summarize(folder)
    assert [row.rank for row in found.ranks.rows] == [0, 1, 2]
    assert found.steps == summarize(*files).steps


def test_a_folder_for_each_ranks_trace():
    for rank, trace in enumerate(ranks_in_lock_step(2, even)):
        os.renames(trace, f"traces/rank{rank}/trace.json")
    assert [row.rank for row in summarize("traces").ranks.rows] == [0, 1]


def test_a_report_and_its_export_are_one_capture():
    (folder := Path("run")).mkdir()
    (folder / "a.nsys-rep").write_bytes(b"NVIDIA Tegra Profiler Report")
    os.utime(folder / "a.nsys-rep", (0, 0))
    unpack("gpt-bf16.sqlite", folder / "a.sqlite")
    assert summarize(folder).source.file == "a.sqlite"


def test_folders_that_hold_no_one_job_are_refused():
    (folder := Path("runs")).mkdir()
    with pytest.raises(StepsightError, match=r"^runs: this folder holds neither a summarized window nor a capture"):
        summarize(folder)
    for name in ("before.json.gz", "after.json.gz"):
        shutil.copy(DATA / "gpt-bf16.pt.trace.json.gz", folder / name)
    with pytest.raises(StepsightError, match="For two runs, use `stepsight compare`"):
        summarize(folder)
