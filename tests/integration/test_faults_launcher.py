"""Faults while a real job runs under `stepsight run`, with the real nsys and the stand-in for ncu's measuring."""

import os
import re
import signal
import threading
import time
from pathlib import Path

import pytest
from faults import CHILDREN, OUT, STATUS, contents, fill, is_nsys
from support import DATA, PYTHON, executable, files_holding, unpack, wait_for, windows

from stepsight import StepsightError, Summary, summarize
from stepsight.launcher import supervisor
from stepsight.system.tools import run_tool

pytestmark = pytest.mark.provokes("StepsightError")

NSYS, NCU = "--tool nsys", "--tool ncu --no-server"
IMPATIENT = {"launcher.nsys_job._SHUTDOWN_WAIT_S": 1, "launcher.ncu.run._END_WAIT_S": 1}
SILENCE = "launcher.ncu.measurement.SILENCE_S"
ORPHANS = {"launcher.job._ORPHAN_WAIT_S": 1}
LIBRARY = "stepsight.*/*/injection/libToolsInjection64.so"
MARKING_CHILD = "subprocess.run([sys.executable, '-c', 'import nvtx; nvtx.mark()'], check=True)"
HANG = "setsid sleep 900 & wait"  # As a script around a tool that has a daemon.


def is_sleeping(words):
    return words == ["sleep", "900"]


def wrapped(name, real, first="", last=""):
    """The variable for a tool with shell commands before and after it."""
    body = f'{first}\n"{real}" "$@"\nstatus=$?\n{last}\nexit $status'
    return {f"STEPSIGHT_{name.upper()}": executable(f"bin/{name}", body)}


def python_whose_workers_die():
    return executable("python", f'case "$*" in *stepsight.session.worker*) kill -9 $$;; esac\nexec {PYTHON} "$@"')


def lasting_ncu(stand_in):
    """Like the real one, it stays once it has attached."""
    stays = 'case "$*" in *trial*) ;; --mode=attach*) exec sleep 900;; esac'
    return wrapped("ncu", stand_in.path, last=stays)


def kept_report(job):
    (path,) = re.findall(r"kept elsewhere: stepsight summarize (\S+)", job.said)
    return path


def injected_library(job):
    job.do("with open('library', 'w') as file: file.write(os.environ['NVTX_INJECTION64_PATH'])")
    return Path(Path("library").read_text())


@pytest.fixture
def earlier(site):
    """ncu records one window in a run, so the result that must stay whole is another job's."""
    (folder := OUT / "20260101-000000-step000000").mkdir(parents=True)
    Summary.load(DATA / "summary-v1.json").save(folder)
    unpack("gpt-bf16.sqlite", folder / "capture.sqlite")
    site.remember()


def test_a_report_that_does_not_fit_is_kept_elsewhere_without_secrets(site, nsys):
    site.mount(OUT, "2m")
    job = site.start("loop", tool=NSYS)
    job.do("window(); enter()")
    site.remember()
    filler = fill(OUT, leaving=4096)
    job.do("leave(); front_end.close(); window()")
    filler.unlink()
    job.do("window()")
    assert job.end() == STATUS
    assert [summary["steps"]["first"] for summary in windows()] == [0, 9]
    assert len(contents()) == 2
    assert summarize(kept_report(job)).steps.first == 3
    assert [str(file) for file in site.temp.glob("*-kept/*")] == [kept_report(job)]
    assert files_holding("STEPSIGHT_LAUNCH=", site.temp, nsys) == []
    site.check()


def test_nsys_is_stopped_before_it_fills_its_temporary_folder(site, nsys):
    site.mount(site.temp, "300m")
    job = site.start("loop", tool=NSYS)
    job.do("enter()")
    fill(site.temp, leaving=40 * 2**20)
    wait_for(lambda: "the window ends early" in job.said)
    job.do("import nvtx; [nvtx.mark('a') for _ in range(500_000)]")  # Recorded, these take over 100 MiB.
    job.do("leave(); front_end.close(); window()")
    assert job.end() == STATUS
    assert "nsys needs 200 MiB" in job.said

    job = site.start("loop", tool=NSYS)
    job.do("window()")
    assert job.end() == STATUS
    assert sorted((each["source"]["tool"], each["steps"]["count"]) for each in windows()) == [("host", 3), ("nsys", 1)]
    site.check()


@pytest.mark.parametrize(("kind", "number"), [("loop", signal.SIGSTOP), ("server", signal.SIGKILL)])
def test_nsys_hangs_or_is_killed_inside_a_window(site, nsys, kind, number):
    job = site.start(kind, tool=NSYS, limits=IMPATIENT | {"launcher.nsys_job.ANALYSIS_TIMEOUT_S": 1})
    job.do("window(); enter()")
    site.remember()
    site.send(number, is_nsys)
    job.do("limit(ANALYSIS_TIMEOUT_S=1); leave(); front_end.close()")
    assert "could not summarize a window" in job.said
    assert job.do("for _ in range(100): step()") == 106
    assert job.end() == STATUS
    assert len(contents()) == 1
    site.check()


@pytest.mark.provokes("OSError")
def test_a_stop_that_is_killed_is_repeated_and_a_killed_worker_is_replaced(site, nsys):
    once = f'test "$1" = stop && mkdir {Path("killed").absolute()} 2>/dev/null && kill -9 $$'
    job = site.start("loop", tool=NSYS, env=wrapped("nsys", nsys, once))
    job.do("first.error = OSError('down'); window(); assert second.windows == 1")
    assert Path("killed").exists()
    site.remember()
    job.do(f"sys.executable = {python_whose_workers_die()!r}; enter(); leave()")
    assert job.end() == STATUS
    assert [(each["steps"]["first"], each["steps"]["count"]) for each in windows()] == [(0, 3), (3, 3)]
    site.check()


@pytest.mark.parametrize("victim", ["worker", "nsys stop"])
def test_a_report_is_read_only_once_it_is_whole_whoever_is_killed_meanwhile(site, nsys, victim):
    job = site.start("loop", tool=NSYS)
    if victim == "worker":
        job.do(f"sys.executable = {python_whose_workers_die()!r}")
    job.do("import nvtx; enter(); [nvtx.mark('filler') for _ in range(500_000)]; leave()")
    wait_for(lambda: list(site.temp.glob("stepsight-*/*.nsys-rep")))
    (importer,) = site.send(signal.SIGSTOP, lambda words: "--output-file" in words)  # As if the report were huge.
    if victim == "nsys stop":
        site.send(signal.SIGKILL, lambda words: is_nsys(words) and "stop" in words)
    threading.Timer(5, importer.resume).start()
    assert job.end() == STATUS
    assert [each["steps"]["count"] for each in windows()] == [3], job.said
    site.check()


@pytest.mark.provokes("FileNotFoundError")
def test_a_report_is_kept_when_no_worker_ever_finishes(site, nsys):
    job = site.start("loop", tool=NSYS, limits={"session.results.ANALYSIS_TIMEOUT_S": 0.001})
    job.do("sys.executable = '/absent/python'; window()")
    assert job.end() == STATUS
    assert contents() == [["capture.nsys-rep"]]
    assert summarize(next(OUT.glob("*/*"))).steps.count == 3
    site.check()


def test_an_export_that_hangs_ends_with_its_worker(site, nsys):
    job = site.start("loop", tool=NSYS, env=wrapped("nsys", nsys, f'test "$1" = export && {{ {HANG}; }}'))
    job.do("enter(); leave()")
    wait_for(lambda: site.processes(is_sleeping))
    site.send(signal.SIGKILL, lambda words: "stepsight.session.worker" in words)
    wait_for(lambda: not site.processes(is_sleeping))
    assert job.end() == STATUS
    assert contents() == [["capture.nsys-rep"]]
    site.check()


def test_a_tool_that_does_not_answer_is_ended_with_its_children(site):
    with pytest.raises(StepsightError, match="did not answer"):
        run_tool(executable("tool", "sleep 900 & wait"), timeout=1, env={"TMPDIR": str(site.temp)})
    site.check()


@pytest.mark.parametrize("name", ["nsys", "ncu"])
def test_a_tool_that_hangs_before_the_job_starts_gives_way(site, name):
    limits = IMPATIENT | {"launcher.nsys_job.START_TIMEOUT_S": 1, "launcher.ncu.checks._TIMEOUT_S": 1}
    hangs = executable("bin/tool", f'test "$1" = --help -o "$1" = --version || {{ {HANG}; }}')
    job = site.start("loop", tool=f"--tool {name}", limits=limits, env={f"STEPSIGHT_{name.upper()}": hangs})
    job.do("window()")
    assert site.processes(is_sleeping) == []
    assert job.end() == STATUS
    assert "within 1 s. torch.profiler records the window instead" in job.said
    site.check()


def test_without_ncu_the_job_records_by_itself(site):
    job = site.start("loop", tool=NCU, env={"STEPSIGHT_NCU": "absent"})
    job.do("window()")
    assert (job.end(), len(windows())) == (STATUS, 1)
    assert "no executable ncu" in job.said
    site.check()


def test_a_launcher_that_is_ended_while_its_tool_hangs_leaves_nothing(site):
    job = site.start("loop", tool=NSYS, limits=ORPHANS, env={"STEPSIGHT_NSYS": executable("bin/nsys", HANG)})
    wait_for(lambda: site.processes(is_sleeping))
    job.process.terminate()
    assert job.process.wait() == -signal.SIGTERM
    site.check()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("tool", [NSYS, NCU])
def test_a_signal_inside_a_window(site, earlier, nsys, stand_in, tool, number):
    job = site.start("server" if tool == NSYS else "loop", tool=tool)
    job.do("limit(GRACE_S=500, HURRIED_WAIT_S=180); enter()")
    assert job.signal(number) == -number
    assert len(list(OUT.glob("*/capture.*-rep"))) == 1
    assert len(windows()) == 2 or (tool, number) == (NSYS, signal.SIGKILL)  # Its last ranges can be lost.
    site.check()


@pytest.mark.parametrize("tool", [NSYS, NCU])
def test_a_killed_launcher_takes_the_job_and_a_hung_tool_with_it(site, earlier, nsys, stand_in, tool):
    job = site.start("loop", tool=tool, limits=ORPHANS, env=lasting_ncu(stand_in))
    job.do("enter()")
    site.send(signal.SIGSTOP, is_nsys if tool == NSYS else is_sleeping)
    site.send(signal.SIGKILL, lambda words: words[1:4] == ["-I", "-S", supervisor.__file__])
    job.process.kill()
    site.check()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.parametrize("word", ["launch", "--start-agent", ""])
def test_the_job_starts_children_without_nsys(site, nsys, number, word):
    job = site.start("loop", tool=NSYS, limits=IMPATIENT)
    job.do("step()")
    site.send(number, lambda words: is_nsys(words) and word in [*words, ""])
    if word != "launch":
        wait_for(lambda: not list(site.temp.glob(LIBRARY)))
    for order in (*CHILDREN, MARKING_CHILD):
        job.do(order)
    assert job.end() == STATUS
    assert "ld.so" not in job.said
    site.check()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_job_that_has_yet_to_start_cuda_and_nvtx_does_so_without_nsys(site, nsys, number):
    job = site.start("loop", tool=NSYS, limits=IMPATIENT)
    job.do("import ctypes, nvtx, pytest")
    site.send(number, is_nsys)
    wait_for(lambda: not list(site.temp.glob(LIBRARY)))
    job.do("pytest.raises(OSError, ctypes.CDLL, os.environ['CUDA_INJECTION64_PATH'])")  # As the driver would load it.
    job.do("nvtx.mark(); step()")
    assert job.end() == STATUS
    site.check()


@pytest.mark.parametrize("name", ["my files", "12:30", "$LIB", "données"])
def test_children_outlive_nsys_whatever_the_temporary_folder_is_called(site, nsys, name):
    (temp := site.temp / name).mkdir()
    job = site.start("loop", tool=NSYS, limits=IMPATIENT, env={"TMPDIR": str(temp)})
    job.do("window()")
    assert [each["source"]["tool"] for each in windows()] == ["nsys"]
    library = injected_library(job)
    site.send(signal.SIGKILL, is_nsys)
    wait_for(lambda: not library.exists())
    for order in (*CHILDREN, MARKING_CHILD):
        job.do(order)
    assert job.end() == STATUS
    assert "ld.so" not in job.said
    assert not library.parents[1].exists()
    site.check()


def test_no_other_user_can_replace_the_libraries_that_a_daemon_still_names(site, nsys):
    job = site.start("loop", tool=NSYS)
    library = injected_library(job)
    assert job.end() == STATUS
    remaining = next(folder for folder in library.parents if folder.exists())
    assert remaining.parent == site.temp
    assert (remaining.stat().st_uid, remaining.stat().st_mode & 0o777) == (os.geteuid(), 0o700)


@pytest.mark.parametrize("kind", ["open", "link", "file", "foreign"])
def test_libraries_are_not_loaded_through_a_folder_that_others_control(site, nsys, kind):
    folder = site.temp / f"stepsight.{os.geteuid()}"
    if kind == "link":
        folder.symlink_to(Path.cwd())
    elif kind == "file":
        folder.touch()
    else:
        folder.mkdir()
        folder.chmod(0o777 if kind == "open" else 0o700)
    if kind == "foreign":
        if os.geteuid():
            pytest.skip("needs to give a folder to another user. Run it as root.")
        os.chown(folder, 1, 1)
    job = site.start("loop", tool=NSYS)
    job.do("window()")
    assert not injected_library(job).is_relative_to(site.temp)
    assert job.end() == STATUS
    assert [each["source"]["tool"] for each in windows()] == ["nsys"]


def test_an_nsys_that_comes_back_follows_children_again(site, nsys):
    job = site.start("loop", tool=NSYS)
    job.do("step()")
    site.send(signal.SIGSTOP, is_nsys)
    wait_for(lambda: not list(site.temp.glob(LIBRARY)))
    site.send(signal.SIGCONT, is_nsys)
    wait_for(lambda: list(site.temp.glob(LIBRARY)))
    check = "assert 'libToolsInjection64' in open('/proc/self/maps').read()"
    job.do(f"import subprocess; subprocess.run([sys.executable, '-c', {check!r}], check=True); window()")
    assert job.end() == STATUS
    assert len(windows()) == 1


def test_a_suspended_job_keeps_its_ncu(site, stand_in):
    job = site.start("loop", tool=NCU, limits=IMPATIENT | {SILENCE: 5}, env=lasting_ncu(stand_in))
    job.do("enter()")
    job.process.send_signal(signal.SIGTSTP)
    time.sleep(6)
    job.process.send_signal(signal.SIGCONT)
    job.do("time.sleep(0.5); leave()")
    assert job.end() == STATUS
    assert len(windows()) == 1
    assert "ncu did not finish" not in job.said


def test_the_jobs_own_daemon_is_left_alone(site, nsys):
    job = site.start("loop", tool=NSYS, limits=IMPATIENT)
    job.do("os.system('setsid sleep 900 >/dev/null &')")
    assert job.end() == STATUS
    site.send(signal.SIGKILL, is_sleeping)
    site.check()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.provokes("OSError")
def test_ncu_is_killed_or_hangs_inside_its_window(site, earlier, stand_in, number):
    job = site.start("loop", tool=NCU, limits=IMPATIENT, env=lasting_ncu(stand_in))
    job.do("first.error = OSError('down'); enter()")
    (ncu,) = site.send(number, is_sleeping)
    if number == signal.SIGKILL:
        wait_for(lambda: not ncu.is_running())
    job.do("leave(); front_end.close(); assert second.windows == 1")
    assert job.end() == STATUS
    (summary,) = [each for each in windows() if each["source"]["tool"] == "ncu"]
    if number == signal.SIGKILL:
        assert "ncu was killed" in summary["notes"][0]
        assert summary["steps"]["count"] is None
    site.check()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_an_exit_handler_that_waits_for_a_lost_ncu_does_not_hold_the_job(site, stand_in, number):
    job = site.start("loop", tool=NCU, limits={SILENCE: 3}, env=lasting_ncu(stand_in))
    job.do("import atexit, ctypes; libc = ctypes.CDLL(None); libc['__cxa_atexit'](libc.pause, None, None)")
    job.do("atexit.register(libc.printf, b'unflushed'); enter()")
    (ncu,) = site.send(number, is_sleeping)
    wait_for(lambda: not ncu.is_running())
    job.do("leave()")
    assert (job.end(), job.process.stdout.read()) == (STATUS, "unflushed")
    assert len(windows()) == 1
    site.check()


def test_an_ncu_that_stays_silent_is_ended_while_the_job_runs(site, earlier, stand_in):
    job = site.start("loop", tool=NCU, limits={SILENCE: 3}, env=lasting_ncu(stand_in))
    job.do("enter()")
    (ncu,) = site.send(signal.SIGSTOP, is_sleeping)
    wait_for(lambda: not ncu.is_running())
    job.do("leave()")
    assert job.end() == STATUS
    (summary,) = [each for each in windows() if each["source"]["tool"] == "ncu"]
    assert summary["notes"][0] == "ncu did not finish: ncu measured nothing for 3 s, and was ended."
    assert summary["steps"]["count"] is None
    site.check()


@pytest.mark.parametrize("flags", ["--server", "--from-start"])
def test_an_ncu_report_that_has_no_place_is_kept_elsewhere(site, stand_in, flags):
    if flags == "--server":
        site.mount(OUT, "16k")
    else:
        OUT.touch()
    job = site.start("server", tool=f"--tool ncu {flags}")
    job.do("window()" if flags == "--server" else "step()")
    assert job.end() == STATUS
    assert Path(kept_report(job)).read_bytes() == Path("stand-in/report").read_bytes()
    assert list(OUT.glob("*")) == []
    site.check()
