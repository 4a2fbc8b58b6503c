"""The commands' output and exit status."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from support import DATA, STEPSIGHT, executable, run

import stepsight
from stepsight.live.dcgm.counters_file import counters

CAPTURE = DATA / "gpt-bf16.sqlite.xz"


def with_no_reader(*words):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb") as closed:
        done = subprocess.run([*STEPSIGHT, *words], stdout=closed, stderr=subprocess.PIPE, text=True)
    assert "Broken pipe" not in done.stderr
    return done.returncode


@pytest.mark.parametrize("words", [("summarize", CAPTURE, "--json"), ("compare", CAPTURE, CAPTURE)])
def test_a_reader_that_has_gone_does_not_cost_the_page(words):
    assert with_no_reader(*words, "--html", "page.html") == 0
    assert Path("page.html").exists()


@pytest.mark.parametrize(
    ("words", "status"),
    [
        (("--version",), 0),
        (("doctor",), 0),
        (("run", "--dry-run", "--tool", "torch", "--", "true"), 0),
        (("dcgm", "counters"), 0),
        (("dcgm", "read", DATA / "dcgm-two-gpus.txt"), 0),
        (("dcgm", "check", "sound.csv"), 0),
        (("dcgm", "check", "faulty.csv", "--json"), 1),
    ],
)
def test_a_reader_that_has_gone_does_not_change_the_status(words, status):
    Path("sound.csv").write_text(counters())
    Path("faulty.csv").write_text("DCGM_FI_DEV_SM_CLOCK, gauge, No profiling fields.\n")
    assert with_no_reader(*words) == status


def test_summarize_prints_text_or_only_json_and_writes_a_page():
    assert "25.11 ms" in run(*STEPSIGHT, "summarize", CAPTURE).stdout
    done = run(*STEPSIGHT, "summarize", CAPTURE, "--json", "--html", "new/page.html")
    assert json.loads(done.stdout) == stepsight.summarize(CAPTURE).to_dict()
    assert "25.11 ms" in Path("new/page.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["summarize", "absent.sqlite"], "absent.sqlite: No such file"),
        (["summarize", CAPTURE, "--step-range", "("], "not a regular expression"),
        (["summarize", CAPTURE, "--html", CAPTURE], "would overwrite"),
        (["summarize", CAPTURE, "--wandb", "only/two"], "ENTITY/PROJECT/RUN"),
        (["run", "--", "train.py"], "python train.py"),
        (["run", "--count", "0", "--", "true"], "--count"),
        (["run", "--count", "5", "--every", "2", "--", "true"], "overlap"),
        (["run"], "COMMAND"),
    ],
)
def test_bad_usage_is_status_2_with_no_traceback(arguments, cause):
    said = run(*STEPSIGHT, *arguments, status=2).stderr
    assert cause in said
    assert "Traceback" not in said


def test_a_dry_run_starts_nothing(nsys):
    assert "--cuda-graph-trace=node" in run(*STEPSIGHT, "run", "--dry-run", "--", "touch", "ran").stdout
    assert not Path("ran").exists()


def test_run_when_disabled_is_the_bare_command():
    done = run(*STEPSIGHT, "run", "--", "env", env={"STEPSIGHT_DISABLE": "1"})
    assert ("NSYS_PROFILING" in done.stdout, done.stderr) == (False, "")


def checks(output):
    """Each check's status and text, by name."""
    lines = output.replace("\n" + " " * 20, " ").splitlines()
    found = {line[6:20].strip(): (line[:6].strip(), line[20:]) for line in lines}
    assert all("Remedy: " in text for status, text in found.values() if status != "ok")
    return found


def test_doctor_makes_a_real_report_and_shows_no_key(nsys, ncu):
    done = run(*STEPSIGHT, "doctor", env={"WANDB_MODE": "online", "WANDB_API_KEY": "k" * 40})
    found = checks(done.stdout)
    assert {found[name][0] for name in ("torch", "nsys", "nsys report", "ncu", "W&B")} == {"ok"}
    assert {"GPU", "GPU counters"} <= set(found)
    assert "k" * 40 not in done.stdout + done.stderr


@pytest.mark.parametrize(("importer", "cause"), [("echo no libdw.so.1", "install libdw1"), ("true", "out of order")])
def test_doctor_notices_an_nsys_that_cannot_make_a_report(importer, cause):
    nsys = 'test "$1" = --version && echo version 2025.1.1 || { echo out of order; exit 1; }'
    executable("kit/target/nsys", nsys)
    executable("kit/host/QdstrmImporter", importer)
    found = checks(run(*STEPSIGHT, "doctor", env={"STEPSIGHT_NSYS": "kit/target/nsys"}, status=1).stdout)
    assert found["nsys report"][0] == "fail"
    assert cause in found["nsys report"][1]
