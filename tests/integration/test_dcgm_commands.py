"""The `stepsight dcgm` commands, what `doctor` says of a running DCGM, and other people's pages and counters files."""

import csv
import json
import shutil
import subprocess
from pathlib import Path

import pytest
from exporters import FIRST_UUID, OWN_PAGE, PUBLIC, SM, TENSOR, exporter, faults
from support import ROOT, STEPSIGHT, needs_public_files, run, wait_for

from stepsight.cli.doctor import checks as doctor
from stepsight.live.dcgm import holder as dcgm_holder
from stepsight.live.dcgm.counters_file import check, check_file, counters
from stepsight.live.dcgm.page import read_page

DCGM = (*STEPSIGHT, "dcgm")


def test_read_gives_each_gpu_from_a_url_as_from_a_file():
    with exporter() as address:
        page = json.loads(run(*DCGM, "read", address, "--json").stdout)
        assert read_page(f"http://{address}/") == read_page(str(OWN_PAGE))
    first, second = page["gpus"]
    expected = {"uuid": FIRST_UUID, "tensor_active_pct": 41.2345, "sm_active_pct": 87.5, "dram_active_pct": 33.01}
    expected |= {
        "pcie_rx_bytes_per_s": 24.5e9,
        "pcie_tx_bytes_per_s": 31e7,
        "utilization_pct": 98,
        "sm_clock_mhz": 1410,
    }
    assert first == first | expected
    assert (second["index"], second["tensor_active_pct"], page["notes"]) == (1, 3.1, [])


def test_read_keeps_a_label_from_driving_the_terminal():
    Path("page").write_text(TENSOR + '{gpu="0",modelName="a\x1b]0;b\x07 \\"}, c\\nd"} 0.25\n')
    shown = run(*DCGM, "read", "page").stdout
    assert shown.splitlines()[0] == 'GPU 0, a?]0;b? "}, c?d'
    assert ["tensor", "activity", "25.0%"] in [line.split() for line in shown.splitlines()]


@needs_public_files
@pytest.mark.parametrize(
    ("name", "figures"),
    [
        ("t4-busy-no-help", (91, 0.5822, 9.2781, 6935930, 4791810, 660)),
        ("l40s-idle", (0, 0, 0.0131, 19831, 175084, 210)),
        ("a100-vgpu-no-prof-fields", (0, None, None, None, None, 1410)),
    ],
)
def test_public_pages(name, figures):
    page = read_page(str(PUBLIC / f"metrics-{name}.txt"))
    (gpu,), notes = page.gpus, " ".join(page.notes)
    activity = (gpu.utilization_pct, gpu.tensor_active_pct, gpu.dram_active_pct)
    assert (*activity, gpu.pcie_rx_bytes_per_s, gpu.pcie_tx_bytes_per_s, gpu.sm_clock_mhz) == figures
    assert (gpu.sm_active_pct, SM in notes, "counters file" in notes) == (None, True, True)
    assert ("SYS_ADMIN" in notes) == ("vGPU" in notes) == ("vgpu" in name)


@pytest.mark.parametrize(
    ("command", "content", "cause"),
    [
        ("check", OWN_PAGE.read_bytes(), "Use `stepsight dcgm read`"),
        ("read", counters().encode(), "Use `stepsight dcgm check`"),
        ("check", counters().encode("utf-16"), "UTF-16"),
        ("check", b"name,age\n", "no DCGM field"),
        ("check", counters().encode() * 1000, "over the limit"),
        ("check", None, "No such file"),
    ],
    ids=["page", "csv", "utf-16", "other", "long", "absent"],
)
def test_the_wrong_file_is_refused(command, content, cause):
    if content:
        Path("given").write_bytes(content)
    done = run(*DCGM, command, "given", "--json", status=2)
    assert (done.stdout, done.stderr.startswith("stepsight: given: "), cause in done.stderr) == ("", True, True)


def test_our_counters_file_is_the_shipped_one_and_suits_old_and_new_exporters():
    shipped = ROOT / "integrations" / "dcgm" / "counters.csv"
    text = run(*DCGM, "counters").stdout
    assert text == shipped.read_text()
    assert {(line.count(","), '"' in line) for line in text.splitlines()} == {(2, False)}
    report = json.loads(run(*DCGM, "check", shipped, "--json").stdout)
    assert (report["ok"], report["problems"], report["missing"]) == (True, [], [])


def test_check_turns_on_what_is_missing_and_replaces_the_file_only_when_asked():
    text = f"DCGM_FI_DEV_FB_USED, gauge, Used\n# {SM}, gauge, Mine\nDCGM_FI_PROF_DRAM_UTIL_RATIO, gauge, New name\n"
    Path("mine.csv").write_text(text)
    assert f"line 2: {SM} is commented out" in run(*DCGM, "check", "mine.csv", status=1).stdout
    report = json.loads(run(*DCGM, "check", "mine.csv", "--json", "--fix", "out.csv", status=1).stdout)
    assert report["missing"][:3] == [TENSOR, SM, "DCGM_FI_PROF_PCIE_RX_BYTES"]
    assert Path("mine.csv").read_text() == text
    assert Path("out.csv").read_text().startswith(text.replace("# ", ""))
    assert check_file("out.csv").problems == []
    assert "can be written" in run(*DCGM, "check", "mine.csv", "--fix", "absent/out.csv", status=2).stderr
    run(*DCGM, "check", "mine.csv", "--fix", "mine.csv", status=1)
    assert Path("mine.csv").read_text() == Path("out.csv").read_text()


@needs_public_files
@pytest.mark.parametrize(("name", "lines"), [("dcp-2021", [70]), ("default-2026", [65, 90])])
def test_public_counters_files(name, lines):
    """Both have SM activity commented out. Line 65 has an unquoted comma in its help text."""
    report = check_file(str(PUBLIC / f"counters-{name}.csv"))
    assert [number for number, _ in faults(report)] == lines
    assert (check(report.mended).ok, check(report.mended).missing) == (True, [])
    assert {len(row) for row in csv.reader(report.mended.splitlines()) if row} == {3}


@pytest.mark.parametrize(
    ("program", "advice"), [("nv-hostengine", "--resume"), ("dcgm-exporter", "stop its container")]
)
def test_doctor_notices_dcgm_and_leaves_it_running(program, advice):
    with subprocess.Popen([shutil.copy(shutil.which("cat"), f"./{program}")], stdin=subprocess.PIPE) as process:
        wait_for(lambda: process.pid in [holder.pid for holder in dcgm_holder.find_holders()])
        blocked, free = doctor.dcgm_check(sampled=False), doctor.dcgm_check(sampled=True)
        assert process.poll() is None
    assert (blocked.status, free.status) == ("warn", "ok")
    assert f"{program} (process {process.pid})" in blocked.found
    assert "dcgmi profile --pause" in blocked.remedy and advice in blocked.remedy
    assert f"process {process.pid}" not in doctor.dcgm_check(sampled=False).found
