"""No command overwrites an input, a capture or a summary."""

import shutil
from pathlib import Path

import pytest
from support import DATA, STEPSIGHT, run, unpack

TRACE = DATA / "gpt-bf16.pt.trace.json.gz"


@pytest.fixture
def files():
    """Checks afterwards that none of them has changed."""
    Path("window").mkdir()
    for source, name in [(TRACE, "a.json.gz"), (TRACE, "b.json.gz"), (DATA / "summary-v1.json", "window/summary.json")]:
        shutil.copyfile(source, name)
    unpack("gpt-bf16.sqlite", "window/capture.sqlite")
    Path("link.html").symlink_to("a.json.gz")
    Path("train.py").write_text("print('mine')")
    Path("counters.csv").write_text("DCGM_FI_DEV_FB_USED, gauge, Used\n")

    def contents():
        return {file: file.read_bytes() for file in Path().rglob("*") if file.is_file()}

    before = contents()
    yield
    assert contents() == before


@pytest.mark.parametrize(
    "command",
    [
        "summarize --html a.json.gz b.json.gz",
        "summarize window --html window/summary.json",
        "summarize window --html window/capture.sqlite",
        "summarize window --html link.html",
        "summarize window --html train.py",
        "summarize window --html other-window/summary.json",
        "compare --html a.json.gz window window",
        "compare b.json.gz b.json.gz --html window/summary.json",
        "dcgm check counters.csv --fix window/summary.json",
        "dcgm check counters.csv --fix a.json.gz",
    ],
)
def test_an_output_path_that_holds_something_else_is_refused(files, command):
    done = run(*STEPSIGHT, *command.split(), status=2)
    assert (done.stdout, "another name" in done.stderr) == ("", True)


@pytest.mark.parametrize("earlier", ["", "<!doctype html><p>old", "\ufeff\r\n<html>"])
def test_a_page_replaces_an_earlier_page_or_an_empty_file(earlier):
    Path("page").write_text(earlier, "utf-8")
    run(*STEPSIGHT, "summarize", DATA / "summary-v1.json", "--html", "page")
    assert "Kernels" in Path("page").read_text("utf-8")


def test_a_mended_counters_file_replaces_an_earlier_one():
    Path("counters.csv").write_text("DCGM_FI_DEV_FB_USED, gauge, Used\n")
    for _ in range(2):
        run(*STEPSIGHT, "dcgm", "check", "counters.csv", "--fix", "mended.csv", status=1)
    assert "TENSOR" in Path("mended.csv").read_text()
