"""`stepsight run`, with the real nsys."""

import json
import os
import pty
import signal
import subprocess
from pathlib import Path

import pytest
from support import (
    JOBS,
    PYTHON,
    ROOT,
    STEPSIGHT,
    OfflineRun,
    executable,
    files_holding,
    headline_step_ms,
    query,
    run,
    script,
    spans,
    wait_for,
    windows,
)

import stepsight
from stepsight.launcher.job import HOOK_FOLDER
from stepsight.system.processes import send, with_argument

RUN = (*STEPSIGHT, "run")
WAITING_JOB = """
    import json, os, pathlib, time, stepsight
    launch = json.loads(os.environ["STEPSIGHT_LAUNCH"])
    session = {"name": launch["nsys"]["session"], "folder": launch["folder"]}
    with stepsight.Profiler(skip=1, count=5) as profiler:
        for index in profiler.steps(range(8)):
            if index == 3:
                pathlib.Path("partial").write_text(json.dumps({"pid": os.getpid(), **session}))
                os.rename("partial", "ready")
                while not os.path.exists("go"):
                    time.sleep(0.05)
    raise SystemExit(7)
"""


@pytest.fixture
def waiting(nsys):
    """A launcher whose job waits inside its window. Afterwards, nothing of either may be left."""
    launcher = subprocess.Popen(
        [*RUN, "--", PYTHON, script(WAITING_JOB)],
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        wait_for(Path("ready").exists)
        job = json.loads(Path("ready").read_text())
        yield launcher, job
        wait_for(lambda: not (with_argument(job["name"]) or send(job["pid"], 0) or Path(job["folder"]).exists()))
    finally:
        launcher.kill()


def fake_nsys(body):
    return {"STEPSIGHT_NSYS": executable("nsys", body)}


def test_two_windows_reach_wandb_and_a_secret_reaches_no_file(nsys, token):
    job = (PYTHON, JOBS / "tiny.py", "--callback", 3, 2, 5, "--wandb")
    done = run(*RUN, "--upload-raw", "--", *job, env={"BUILD_FLAVOUR": token, "CUDA_FLAVOUR": token})
    assert done.stdout.startswith(f"the job sees {token[::-1]}\n")

    assert spans() == [(3, 2), (8, 2)]
    for summary in windows():
        assert summary["source"]["tool"] == "nsys"
        assert list(summary["phases"]) == ["data", "to_device", "forward", "backward", "optimizer"]
    logged = OfflineRun()
    assert [(row["trainer/global_step"], row["stepsight/step_ms"]) for row in logged.rows("stepsight/step_ms")] == [
        (summary["steps"]["first"], headline_step_ms(summary)) for summary in windows()
    ]
    assert [row["trainer/global_step"] for row in logged.rows("train_loss")] == list(range(12))
    assert logged.uploaded() == [["capture.nsys-rep", "report.html", "summary.json"]] * 2
    assert files_holding(token, ".", nsys) == []

    first = min(Path("stepsight-out").glob("*/*.nsys-rep"))
    assert stepsight.summarize(first).to_dict()["steps"] == windows()[0]["steps"]


def test_arguments_and_output_stay_out_of_the_report_though_plain_nsys_keeps_them(nsys, token):
    job = script("""
        import subprocess, sys, stepsight
        for _ in stepsight.Profiler(0, 2).steps("ab"):
            subprocess.run([sys.executable, "-c", "import nvtx, sys; nvtx.mark('m'); print(sys.argv[1])", sys.argv[1]])
    """)
    assert run(*RUN, "--", PYTHON, job, token).stdout == f"{token}\n" * 2
    assert spans() == [(0, 2)]
    assert files_holding(token, "stepsight-out", nsys) == []
    Path("plain").mkdir()
    run(nsys, "profile", "--trace=nvtx", "--sample=none", "-o", "plain/report", PYTHON, job, token)
    assert files_holding(token, "plain", nsys) != []


@pytest.mark.parametrize(("package", "tool"), [("lightning.pytorch", "nsys"), ("pytorch_lightning", "torch")])
def test_a_script_without_the_callback_gets_one(package, tool, nsys):
    flags = ("--tool", tool, "--skip", 2, "--count", 3, "--out-dir", "50% é %p")
    run(*RUN, *flags, "--", PYTHON, JOBS / "tiny.py", "--package", package)
    assert spans("50% é %p") == [(2, 3)]
    assert windows("50% é %p")[0]["source"]["tool"] == tool


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_flags_override_the_script_and_rank_zero_records(strategy, nsys):
    run(*RUN, "--skip", 1, "--", PYTHON, JOBS / "tiny.py", "--callback", 4, 3, 0, "--strategy", strategy)
    assert spans() == [(1, 3)]
    assert not any("processes mark steps" in note for note in windows()[0]["notes"])


def test_each_window_is_summarized_while_the_job_runs(nsys):
    job = """
        import glob, time, stepsight
        for index in stepsight.Profiler(skip=0, count=2, every=2).steps(range(7)):
            while index == 6 and len(glob.glob("stepsight-out/*/summary.json")) < 3:
                time.sleep(0.05)
    """
    run(*RUN, "--", PYTHON, script(job), timeout=120)
    assert spans() == [(0, 2), (2, 2), (4, 2), (6, 1)]


def test_refused_counters_are_explained_and_the_window_goes_on(nsys):
    env = fake_nsys(f'case "$*" in *gpu-metrics*) echo "ERR_NVGPUCTRPERM"; exit 1;; esac; exec "{nsys}" "$@"')
    job = script("import stepsight\nlist(stepsight.Profiler(0, 1, every=1).steps('ab'))")
    assert run(*RUN, "--", PYTHON, job, env=env).stderr.count("warning: GPU counters were not sampled") == 1
    assert ["ERR_NVGPUCTRPERM" in summary["notes"][0] for summary in windows()] == [True, True]


@pytest.mark.parametrize("first", ["", 'case "$*" in *gpu-metrics*) exit 1;; esac'], ids=["at-once", "on-the-retry"])
@pytest.mark.provokes("StepsightError")
def test_an_nsys_that_hangs_holds_up_one_window_only(first, nsys):
    hang = f'test "$1" = start && echo >> {Path("starts").absolute()} && exec sleep 600'
    env = fake_nsys(f'{first}\n{hang}\nexec "{nsys}" "$@"')
    job = """
        import stepsight, stepsight.capture.nsys.backend
        stepsight.capture.nsys.backend.START_TIMEOUT_S = 2
        print(*stepsight.Profiler(0, 1, every=1).steps("abc"))
    """
    done = run(*RUN, "--", PYTHON, script(job), env=env)
    assert (done.stdout, done.stderr.count("did not answer"), Path("starts").read_text()) == ("a b c\n", 1, "\n")


def test_a_long_tmpdir_a_change_of_folder_and_shadowing_files_do_no_harm(nsys):
    (long := Path("t" * 60, "50% é").absolute()).mkdir(parents=True)
    Path("nsys").symlink_to(nsys)
    Path("pandas.py").write_text("raise ImportError")
    job = """
        import os, stepsight
        profiler = stepsight.Profiler(0, 2)
        os.chdir(os.environ["TMPDIR"])
        list(profiler.steps("ab"))
    """
    run(*RUN, "--", PYTHON, script(job), env={"TMPDIR": str(long), "STEPSIGHT_NSYS": "./nsys"})
    assert [summary["source"]["tool"] for summary in windows()] == ["nsys"]
    assert list(long.glob("stepsight-*")) == []


def test_streams_files_arguments_and_status_pass_through(nsys):
    with open("extra", "w") as extra:
        shell = f'cat; printf "%s|" "$@"; echo err >&2; echo more >&{extra.fileno()}; exit 42'
        job = ("bash", "-c", shell, "-", "a b", "", "--skip", "$HOME")
        done = run(*RUN, "--", *job, input="in\n", status=42, pass_fds=[extra.fileno()])
    assert done.stdout == "in\na b||--skip|$HOME|"
    assert done.stderr.startswith("err\nstepsight: warning: no window was recorded")
    assert Path("extra").read_text() == "more\n"


def test_the_job_gets_its_whole_environment_unchanged(nsys):
    own = {
        "ODD": "a,b=c\nd é",
        "LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", "/mine"),
        "LD_PRELOAD": "libm.so.6",
    }
    seen = json.loads(
        run(*RUN, "--", PYTHON, "-c", "import os, json; print(json.dumps({**os.environ}))", env=own).stdout
    )
    assert "libm.so.6" in seen.pop("LD_PRELOAD").split(":")
    wanted = {name: value for name, value in {**os.environ, **own}.items() if name != "LD_PRELOAD"}
    wanted["PYTHONPATH"] = f"{HOOK_FOLDER}:{wanted['PYTHONPATH']}"
    assert {name: seen.get(name) for name in wanted} == wanted


def test_the_job_keeps_its_terminal(nsys):
    ours, theirs = pty.openpty()
    done = subprocess.run([*RUN, "--", "sh", "-c", "test -t 0 -a -t 1"], stdin=theirs, stdout=theirs)
    os.close(ours), os.close(theirs)
    assert done.returncode == 0


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_reaches_the_job_and_its_window_is_kept(waiting, number):
    launcher, job = waiting
    launcher.send_signal(number)
    assert launcher.wait(90) == -number
    assert spans()[0] in ((1, 2), (1, 3))
    assert with_argument(job["name"]) == []


def test_a_scheduler_that_signals_every_process_still_leaves_the_window(waiting):
    launcher, job = waiting
    for pid in (*with_argument(job["name"]), job["pid"], launcher.pid):
        send(pid, signal.SIGTERM)
    assert launcher.wait(90) == -signal.SIGTERM
    assert [first for first, _ in spans()] == [1]


def test_ctrl_z_stops_the_job_too(waiting):
    launcher, job = waiting
    launcher.send_signal(signal.SIGTSTP)
    wait_for(lambda: all(") T" in Path(f"/proc/{pid}/stat").read_text() for pid in (job["pid"], launcher.pid)))
    Path("go").touch()
    launcher.send_signal(signal.SIGCONT)
    assert launcher.wait(90) == 7


def test_a_killed_job_still_leaves_its_report(waiting):
    launcher, job = waiting
    os.kill(job["pid"], signal.SIGKILL)
    assert launcher.wait(90) == -signal.SIGKILL
    assert len(list(Path("stepsight-out").glob("*/capture.nsys-rep"))) == 1


def test_killing_the_launcher_ends_the_job(waiting):
    launcher, job = waiting
    launcher.kill()
    wait_for(lambda: not send(job["pid"], 0))


@pytest.mark.provokes("StepsightError")
def test_the_job_outlives_nsys(waiting):
    launcher, job = waiting
    for pid in with_argument(job["name"]):
        send(pid, signal.SIGKILL)
    Path("go").touch()
    assert launcher.wait(240) == 7


@pytest.mark.parametrize(
    ("body", "cause"),
    [(None, "no executable nsys"), ("echo broken; exit 1", "broken"), ("echo version 2024.3.2.0", "older than 2024.4")],
)
def test_without_a_working_nsys_torch_records(body, cause):
    env = fake_nsys(body) if body else {"STEPSIGHT_NSYS": "absent"}
    job = script("import torch, stepsight\nlist(stepsight.Profiler(5, 1).steps('ab'))\nraise SystemExit(5)")
    assert cause in run(*RUN, "--skip", 1, "--", PYTHON, job, env=env, status=5).stderr
    assert [summary["source"]["tool"] for summary in windows()] == ["torch"]


def test_under_the_users_own_nsys_every_step_has_its_ranges(nsys):
    options = (ROOT / "integrations/nsys/window.args").read_text().replace("=cudaProfilerApi", "=none")  # For no GPU.
    Path("options").write_text("\n".join(line for line in options.splitlines() if "range-end" not in line))
    run(nsys, "profile", "--command-file=options", "-o", "own", PYTHON, JOBS / "tiny.py", "--callback", 4, 3, 0)
    assert windows() == []
    steps = stepsight.summarize("own.nsys-rep").steps
    assert (steps.first, steps.count) == (4, 3)
    assert steps.baseline_ms > 0
    run(nsys, "export", "--type=sqlite", "own.nsys-rep")
    counts = dict(
        query("own.sqlite", "select value, count(end) from NVTX_EVENTS join StringIds on id = textId group by 1")
    )
    assert [counts[name] for name in ("step", "data", "to_device", "forward", "backward", "optimizer")] == [12] * 6


def test_nsys_accepts_the_options_file(nsys):
    options = ROOT / "integrations/nsys/window.args"
    assert "alive" in run(nsys, "profile", f"--command-file={options}", "echo", "alive").stdout
