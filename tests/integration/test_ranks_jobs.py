"""Real jobs of several processes: their windows meet, merge, and never hold the job."""

import csv
import shutil
from pathlib import Path

import pytest
from distributed import JOB, check_straggler, recorded, torchrun
from support import PYTHON, STEPSIGHT, headline_step_ms, run, script, spans, wait_for, windows

import stepsight
from stepsight import StepsightError
from stepsight.config.ranks import check_ranks

# Ranks with no torch, which start quickly. FAULT is a line of Python that each runs in every step.
LOOP = """
    import glob, os, sys, time, stepsight
    rank = int(os.environ["RANK"])
    with stepsight.Profiler(**eval(os.environ["OPTIONS"])) as profiler:
        for step in profiler.steps(range(int(os.environ.get("STEPS", 4)))):
            exec(os.environ.get("FAULT", ""))
    print(rank, "ended")
"""


def run_ranks(started, world_size, ranks="all", fault="", before=(), env=None, **options):
    """Start these ranks side by side, and give what they all printed."""
    options = {"skip": 1, "count": 2, "ranks": ranks, "live_interval_s": None, **options}
    commands = " ".join(f'RANK={rank} "$0" {script(LOOP)} &' for rank in started)
    shared = {"WORLD_SIZE": str(world_size), "OPTIONS": repr(options), "FAULT": fault, **(env or {})}
    done = run(*before, "sh", "-c", f"{commands} wait", PYTHON, env=shared, timeout=150)
    assert "Traceback" not in done.stderr
    return done.stdout + done.stderr


def test_torchrun_names_the_slowed_rank_under_ddp_fsdp_and_the_transformers_trainer():
    done = run(*torchrun(), JOB, "ddp", "fsdp", "trainer", "--ranks", "all")
    for case in ("ddp", "fsdp", "trainer"):
        waiting, slow = check_straggler(case)["ranks"]["rows"]
        assert waiting["exposed_communication_ms"] > slow["exposed_communication_ms"] + 100
    assert done.stderr.count("rank 1 (straggler)") == 3
    assert "stepsight: warning" not in done.stderr
    assert {"ddp: rank 0 has 1 summaries", "ddp: rank 1 has 0 summaries"} < set(done.stdout.splitlines())

    (window,) = Path("ddp").glob("2*")
    stored = stepsight.summarize(window)
    for files in (window.glob("rank*"), window.glob("rank*/capture.*")):
        again = stepsight.summarize(*files)
        assert (again.ranks.rows, again.findings) == (stored.ranks.rows, stored.findings)
    (window / "summary.json").unlink()
    assert stepsight.summarize(window).ranks.straggler == 1


@pytest.mark.parametrize(("strategy", "tool", "slow"), [("ddp", "nsys", 1), ("ddp_spawn", "torch", 0)])
def test_lightning_logs_one_merged_view(strategy, tool, slow, nsys):
    flags = ("--tool", tool, "--ranks", "0-1")
    run(*STEPSIGHT, "run", *flags, "--", PYTHON, JOB, case := f"lightning-{strategy}", "--ranks", 0, "--slow", slow)
    summary = check_straggler(case, slow)
    assert summary["source"]["tool"] == tool
    assert len(list(Path(case).glob(f"*/{summary['source']['file']}"))) == 1
    (log,) = Path("logs").rglob("metrics.csv")
    cells = [row["stepsight/step_ms"] for row in csv.DictReader(log.read_text().splitlines())]
    assert [float(cell) for cell in cells if cell] == [pytest.approx(headline_step_ms(summary))]


def test_a_rank_that_is_killed_is_named_while_torchrun_ends_the_job():
    run(*torchrun(), JOB, "ddp", "--ranks", "all", "--kill", 1, "--delay-ms", 0, status=1, timeout=120)
    wait_for(lambda: windows("ddp"))
    (summary,) = windows("ddp")
    assert (recorded(summary), summary["ranks"]["missing"]) == ([0], [1])


def test_missing_ranks_are_named_and_the_job_ends():
    """Rank 2 never starts, and rank 3 dies."""
    fault = """
if (rank, step) == (3, 1): os._exit(0)
while rank == 0 and not os.path.exists("ready"): time.sleep(0.05)
if rank == 1 and step == 3: open("ready", "w")
"""
    said = run_ranks([0, 1, 3], 4, fault=fault, env={"STEPSIGHT_RANK_WAIT_S": "0"})
    (summary,) = windows()
    assert (recorded(summary), summary["ranks"]["missing"]) == ([0, 1], [2, 3])
    assert "no window came from ranks 2, 3" in said
    assert "0 ended" in said


def test_a_rank_that_was_missing_is_not_waited_for_again():
    from stepsight.session.gather import gather
    from stepsight.session.results import Gathering

    run_ranks([1], 3)
    (window,) = Path("stepsight-out").glob("2*")
    assert gather(window, Gathering([1, 2], absent=[2], wait_s=10**6)).ranks.missing == [2]
    with pytest.raises(StepsightError, match="no window came from rank 2"):
        shutil.rmtree(window / "rank1")
        gather(window, Gathering([2], absent=[], wait_s=0))


@pytest.mark.provokes("StepsightError")
def test_rank_zero_merges_ranks_that_leave_it_out_and_never_takes_an_earlier_jobs():
    said = run_ranks(range(3), 3, ranks=0, env={"STEPSIGHT_RANKS": "1-2,9"})
    assert said.count("its last is 2") == said.count("Saved in") == 1
    assert sorted(each.name for each in Path("stepsight-out").glob("2*/rank*")) == ["rank1", "rank2"]
    run_ranks([0], 3, ranks=[1, 2], env={"STEPSIGHT_RANK_WAIT_S": "0"})
    assert [recorded(summary) for summary in windows()] == [[1, 2]]


def test_by_default_rank_zero_records_alone_in_the_windows_own_folder():
    run_ranks(range(2), 2, ranks=None)
    (window,) = Path("stepsight-out").glob("2*")
    assert len(list(Path("stepsight-out").glob("run-*.json"))) == 1
    assert {each.name for each in window.iterdir()} == {"host.trace.json", "report.html", "summary.json"}
    assert 'ranks="all"' in " ".join(windows()[0]["notes"])


def test_repeated_windows_meet_a_trigger_is_rank_zeros_alone_and_the_disk_cap_holds():
    fault = """
if step in (1, 5): profiler.arm()
while step == 5 and len(glob.glob("stepsight-out/*/summary.json")) < 2: time.sleep(0.05)
"""
    run_ranks(range(2), 2, fault=fault, skip=0, count=1, every=6, max_disk_gb=0, env={"STEPS": "7"})
    assert [(each["steps"]["first"], recorded(each)) for each in windows()] == [(0, [0, 1]), (2, [0]), (6, [0, 1])]
    assert [file.parts[1][-1] for file in Path("stepsight-out").glob("*/rank*/*trace.json")] == ["6", "6"]


LOCK_STEP = """
open(f"at-{step}-{rank}", "w")
while len(glob.glob(f"at-{step}-*")) < %d: time.sleep(0.01)
"""


def test_ranks_share_an_nsys_session_window_after_window(nsys):
    launcher = (*STEPSIGHT, "run", "--ranks", "0,2", "--")
    run_ranks(range(3), 3, fault=LOCK_STEP % 3, before=launcher, every=2, env={"STEPS": "5"})
    assert spans() == [(1, 2), (3, 2)]
    assert [(recorded(each), each["ranks"]["missing"]) for each in windows()] == [([0, 2], [])] * 2
    assert len(list(Path("stepsight-out").rglob("*.nsys-rep"))) == 2


def test_when_the_rank_that_started_nsys_dies_another_stops_it(nsys):
    fault = """
while (rank, step) == (0, 0) and not os.path.exists("started"): time.sleep(0.01)
if (rank, step) == (1, 1): open("started", "w")
while (rank, step) == (1, 2) and not os.path.exists("joined"): time.sleep(0.01)
if (rank, step) == (1, 2): open("pid", "w").write(str(os.getpid())); os.rename("pid", "dying"); os._exit(0)
if (rank, step) == (0, 2):
    open("joined", "w")
    import psutil
    while not os.path.exists("dying") or psutil.pid_exists(int(open("dying").read())): time.sleep(0.01)
"""
    said = run_ranks(range(2), 2, fault=fault, before=(*STEPSIGHT, "run", "--"), env={"STEPSIGHT_RANK_WAIT_S": "0"})
    (summary,) = windows()
    assert (recorded(summary)[0], summary["steps"]["count"]) == (0, 2)
    assert "no window came from rank 1" in said or "Rank 1: The recording ended before" in said


def test_a_launcher_whose_rank_was_not_chosen_says_nothing(nsys):
    assert run_ranks([1], 2, ranks=0, before=(*STEPSIGHT, "run", "--")) == "1 ended\n"


@pytest.mark.parametrize(("rank", "count"), [(1, 1), (2, 0)])
def test_only_a_servers_chosen_ranks_record(rank, count):
    job = """
        import time, stepsight
        handler = stepsight.profiled(lambda: time.sleep(0.02), skip=1, count=2, ranks=[1])
        for _ in range(50):
            handler()
    """
    done = run(PYTHON, script(job), env={"RANK": str(rank)})
    assert (len(windows()), "warning" in done.stderr) == (count, False)


@pytest.mark.parametrize(
    ("given", "expected"),
    [("all", list(range(8))), (3, [3]), ([5, 0, 5], [0, 5]), (range(2), [0, 1]), (" 0, 6 - 900000000", [0, 6, 7])],
)
def test_ways_to_choose_ranks(given, expected):
    assert check_ranks("ranks", given).among(8) == expected


@pytest.mark.parametrize("given", [-1, True, 1.5, [], ["0"], "", "3-1", "0,,1", "every", {"a": 1}])
def test_a_bad_choice_is_refused_at_once(given):
    with pytest.raises(StepsightError, match="ranks is"):
        stepsight.Profiler(ranks=given)


def test_a_bad_flag_is_refused_and_a_bad_variable_is_ignored(monkeypatch, capsys):
    for flags in (("--ranks", "x"), ("--ranks", "all", "--deep"), ("--ranks", "1", "--tool", "ncu")):
        complaint = run(*STEPSIGHT, "run", *flags, "--", "true", status=2).stderr
        assert ("ranks" in complaint, complaint.count("\n")) == (True, 1)
    monkeypatch.setenv("STEPSIGHT_RANKS", "x")
    monkeypatch.setenv("STEPSIGHT_RANK_WAIT_S", "-1")
    stepsight.Profiler()
    assert capsys.readouterr().err.count("is ignored") == 2
