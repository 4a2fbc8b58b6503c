"""`stepsight run --tool ncu` and `--deep`, with real jobs and a stand-in for what needs a GPU."""

import json
import os
import shlex
import shutil
import socket
import threading
from pathlib import Path

import pytest
from support import JOBS, PYTHON, STEPSIGHT, OfflineRun, executable, run, script, unpack, windows
from wandb_server import WandbServer

from stepsight import StepsightError, summarize
from stepsight.config.settings import Settings
from stepsight.launcher.ncu.relay import Relay
from stepsight.launcher.ncu.scan import marks_steps
from stepsight.lightning import StepsightCallback

NCU = (*STEPSIGHT, "run", "--tool", "ncu")
DEEP = (*STEPSIGHT, "run", "--deep")
CONNECTED = "==PROF== Connected to process 1 (python)\n"
LOOP = """
    import os, sys, stepsight
    with stepsight.Profiler(skip=2, count=2, {options}) as profiler:
        for step in profiler.steps(range(8)):
            print("step", step, flush=True)
            {body}
    print("the end")
    sys.exit({status})
"""
TRAINING = """
    import sys
    sys.path.insert(0, {jobs!r})
    import lightning.pytorch as pl
    import tiny

    if __name__ == "__main__":
        print("one more run", file=open("runs.txt", "a"))
        loggers = [pl.loggers.WandbLogger(offline=True, save_dir="logs"), pl.loggers.CSVLogger("csv")]
        saving = pl.callbacks.ModelCheckpoint("saved", every_n_train_steps=1, save_last=True)

        class Model(tiny.model_class(pl)):
            def on_train_batch_end(self, *_):
                self.trainer.save_checkpoint("by-hand.ckpt")
                self.loggers[1].experiment.log_hparams({{"a": 1}})

        trainer = tiny.trainer(pl, saving, logger=loggers, enable_checkpointing=True)
        try:
            trainer.fit(Model(), tiny.loader(12))
        finally:
            {finish}
        print("the end")
"""


def loop(options="", body="", status=0):
    return (PYTHON, script(LOOP.format(options=options, body=body, status=status)))


def measurements(stand_in):
    return [call["flags"] for call in stand_in.calls() if "--mode=launch" not in call["flags"]]


def measuring(stand_in):
    (flags,) = measurements(stand_in)
    return flags


def test_the_scripts_choice_reaches_ncu_and_flags_override_it(stand_in, token):
    job = loop("launch_skip=3, launch_count=99, kernel='gemm|nvjet'", "assert os.environ['KEY']", status=7)
    done = run(
        *NCU, "--launch-count", 12, "--section", "WarpStateStats", "--", *job, token, env={"KEY": token}, status=7
    )
    flags = measuring(stand_in)
    assert {
        "--mode=attach",
        "--launch-skip=3",
        "--launch-count=12",
        "--kernel-name=regex:^(?!(?:void )?nccl).*(?:gemm|nvjet|^_Z)",
        "--profile-from-start=off",
        "--clock-control=none",
        "--import-sass=no",
        "--section=WarpStateStats",
        "--section=SpeedOfLight",
        "--section=Occupancy",
    } <= set(flags)
    metrics = next(flag for flag in flags if flag.startswith("--metrics="))
    assert "sm__ops_path_tensor_src_fp8.sum" in metrics
    assert "sparsity" not in metrics
    assert token not in json.dumps(stand_in.calls())
    assert done.stdout.endswith("step 7\nthe end\n")
    assert "whole job is slower" in done.stderr
    assert "--stop-after-window" in done.stderr
    (summary,) = windows()
    assert (summary["source"]["tool"], summary["gpu"]["kernel_count"]) == ("ncu", 12)
    assert (summary["steps"]["first"], summary["steps"]["count"]) == (2, None)


@pytest.mark.parametrize(("launches", "steps"), [(12, 2), (500, None)])
def test_figures_are_per_step_only_below_the_cap(stand_in, launches, steps):
    stand_in(launches=launches)
    run(*NCU, "--", *loop())
    (summary,) = windows()
    assert summary["steps"]["count"] == steps
    assert any("cap of 50 launches was hit" in note for note in summary["notes"]) == (steps is None)


def test_a_trainers_result_goes_to_its_wandb_run(stand_in):
    run(*NCU, "--skip", 2, "--count", 2, "--", PYTHON, JOBS / "tiny.py", "--wandb")
    (row,) = (wandb := OfflineRun()).rows("stepsight/tensor_active_pct")
    assert (row["stepsight/tensor_active_pct"], row["trainer/global_step"]) == (31.3527, 2)
    assert wandb.table(row, "stepsight/kernels")[0]["verdict"] == "compute-bound"


@pytest.mark.provokes("StepsightError")
def test_later_windows_are_skipped_with_one_warning(stand_in):
    done = run(*NCU, "--", *loop("every=2"))
    assert done.stderr.count("one window in a run") == 1
    assert len(list(Path("stepsight-out").iterdir())) == 1


@pytest.mark.parametrize("tool", ["ncu", "torch", "nsys"])
def test_the_job_can_end_after_its_window(stand_in, nsys, tool):
    done = run(*STEPSIGHT, "run", "--tool", tool, "--stop-after-window", "--", *loop(status=5))
    assert done.stdout.endswith("step 4\n")  # The window's detail.
    assert len(windows()) == 1


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_every_rank_ends_after_the_window(stand_in, strategy):
    job = (PYTHON, JOBS / "tiny.py", "--strategy", strategy, "--batches", 10**5)
    done = run(*NCU, "--skip", 2, "--count", 2, "--stop-after-window", "--", *job, timeout=120)
    assert "SIGTERM" not in done.stderr
    assert "Traceback" not in done.stderr
    assert len(windows()) == len(stand_in.calls()) - 1 == 1


def test_a_job_that_swallows_its_exit_is_ended(stand_in):
    script("""
        import time, stepsight
        try:
            for _ in stepsight.Profiler(skip=1, count=1).steps(range(5)):
                pass
        except SystemExit:
            time.sleep(500)
    """)
    hurried = "import stepsight.cli, stepsight.launcher.running as run; run.END_WAIT_S = 1; stepsight.cli.main()"
    done = run(PYTHON, "-c", hurried, "run", "--tool", "ncu", "--stop-after-window", "--", PYTHON, "job.py")
    assert "gets SIGTERM" in done.stderr


def test_a_program_without_stepsight_is_measured_from_its_start(stand_in):
    choice = ("--launch-skip", 4, "--kernel", "regex:add", "--target-processes-filter", "server")
    done = run(*NCU, *choice, "--out-dir", "100%", "--", PYTHON, "-c", "print('hello'); exit(3)", status=3)
    assert {"--profile-from-start=on", "--launch-skip=4", "--target-processes-filter=server"} <= set(
        measuring(stand_in)
    )
    assert done.stdout == "hello\n"
    assert "12 launches" in done.stderr
    (folder,) = Path("100%").iterdir()
    assert sorted(file.name for file in folder.iterdir()) == ["capture.ncu-rep", "report.html", "summary.json"]


def test_such_a_program_can_be_ended_once_its_launches_are_measured(stand_in):
    done = run(*NCU, "--launch-count", 12, "--stop-after-window", "--", "sleep", 500, timeout=100)
    assert "12 launches" in done.stderr


def test_a_job_killed_inside_its_window_keeps_what_was_measured(stand_in):
    run(*NCU, "--", *loop(body="step == 3 and os.kill(os.getpid(), 9)"), status=-9)
    (summary,) = windows()
    assert summary["steps"]["first"] == 2
    assert any("interrupted" in note and "--launch-count" in note for note in summary["notes"])


def test_application_replay_makes_one_wandb_run(stand_in):
    job = (PYTHON, JOBS / "tiny.py", "--wandb")
    done = run(*NCU, "--replay-mode", "application", "--skip", 2, "--stop-after-window", "--", *job)
    assert done.stdout.count("the job sees") == 3
    assert len(OfflineRun().rows("stepsight/tensor_active_pct")) == len(windows()) == 1


def test_where_ncu_cannot_attach_it_launches_the_job_and_says_what_is_lost(stand_in):
    stand_in(trial_says="==ERROR== Something else")
    done = run(*NCU, "--", *loop("launch_skip=3"))
    assert {"--replay-mode=kernel", "--profile-from-start=off", "--launch-skip=0"} <= set(measuring(stand_in))
    assert "Give it to `stepsight run`: --launch-skip 3" in done.stderr
    assert windows()[0]["gpu"]["kernel_count"] == 12


FAILURES = {
    "permission": ("==ERROR== ERR_NVGPUCTRPERM - The user does not have permission", "SYS_ADMIN"),
    "dcgm": ("==ERROR== Profiling failed because a driver resource was unavailable.", "dcgmi profile --pause"),
    "no-match": ("==WARNING== No kernels were profiled.", "--launch-skip is below"),
    "silent": ("", "--launch-skip is below"),
    "other": ('==ERROR== Failed to profile "k" in process 1', 'Failed to profile "k"'),
}


@pytest.mark.parametrize("kind", FAILURES)
@pytest.mark.provokes("StepsightError")
def test_a_failed_capture_names_its_remedy_and_the_job_goes_on(stand_in, kind):
    said, remedy = FAILURES[kind]
    stand_in(says=CONNECTED + said)
    done = run(*NCU, "--", *loop())
    assert remedy in done.stderr
    assert done.stdout.endswith("the end\n")
    assert not list(Path("stepsight-out").iterdir())


@pytest.mark.parametrize("kind", ["permission", "dcgm"])
def test_counters_out_of_reach_are_found_before_the_job_starts(stand_in, nsys, kind):
    said, remedy = FAILURES[kind]
    stand_in(trial_says=CONNECTED + said)
    assert remedy in run(*NCU, "--", *loop()).stderr
    assert windows()[0]["source"]["tool"] == "host"
    refused = run(*DEEP, "--", *loop(), status=2)
    assert remedy in refused.stderr
    assert not refused.stdout


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tool ncu --metrics dram__bytez.sum", "gh100 has no metric 'dram__bytez.sum'. Did you mean dram__bytes"),
        ("--tool ncu --metrics dram__bytes.total", "has no metric 'dram__bytes.total'"),
        ("--tool ncu --section SpeedofLight", "Did you mean SpeedOfLight?"),
        ("--tool ncu --set ful", "Did you mean full?"),
        ("--tool ncu --kernel (", "regular expression"),
        ("--tool ncu --every 50", "one window"),
        ("--tool ncu --replay-mode range --kernel a", "as a whole"),
        ("--launch-count 3", "need --tool ncu"),
        ("--deep --launch-skip 3", "works these out"),
    ],
)
def test_bad_requests_are_refused_before_the_job_starts(stand_in, flags, message):
    done = run(*STEPSIGHT, "run", *flags.split(), "--", *loop(), status=2)
    assert message in done.stderr
    assert not done.stdout


@pytest.mark.parametrize("options", [{"launch_skip": -1}, {"launch_count": 0}, {"kernel": "("}, {"kernel": 3}])
def test_the_callback_refuses_a_bad_choice(options):
    with pytest.raises(StepsightError, match=next(iter(options))):
        StepsightCallback(**options)


def test_metrics_of_every_collection_are_accepted(stand_in):
    names = "dram__bytes.sum.per_second,lts__t_bytes,launch__grid_size,inst_executed,regex:l1tex.*"
    assert names in run(*NCU, "--metrics", names, "--dry-run", "--", *loop()).stdout


@pytest.mark.parametrize("how", [NCU, (*NCU, "--from-start", "--source"), (*NCU, "--replay-mode", "range"), DEEP])
def test_the_real_ncu_takes_the_commands_of_a_dry_run(ncu, nsys, how):
    printed = run(*how, "--dry-run", "--", *loop()).stdout
    assert "step 0" not in printed
    commands = [shlex.split(line.replace("PORT", "50000")) for line in printed.splitlines() if line.startswith(ncu)]
    assert {"--clock-control=none" in command for command in commands if "--mode=launch" not in command} == {True}
    for command in commands:  # It reads every option before it answers.
        assert "Version" in run(ncu, "--version", *[word for word in command if word.startswith("--")]).stdout


def test_from_the_start_a_launcher_of_many_ranks_gets_one_gpu(ncu):
    for program, wanted in ((executable("bin/torchrun", "true"), True), (executable("bin/single", "true"), False)):
        assert ("--devices=0" in run(*NCU, "--from-start", "--dry-run", "--", program).stdout) == wanted


def test_other_ranks_run_without_ncu(stand_in):
    assert run(*NCU, "--", *loop(), env={"RANK": "1"}).stdout.endswith("the end\n")
    assert not stand_in.calls()


@pytest.mark.parametrize("finish", ["pass", "loggers[0].experiment.finish()"])
def test_deep_gives_one_summary_in_one_run_and_no_checkpoint(stand_in, recorded_nsys, finish):
    stand_in("gpt-bf16-step.ncu-rep", launches=269)
    job = script(TRAINING.format(jobs=str(JOBS), finish=finish))
    done = run(*DEEP, "--skip", 2, "--count", 2, "--", PYTHON, job)
    assert "runs 3 times" in done.stderr.partition("\n")[0]
    assert Path("runs.txt").read_text().count("\n") == 3
    assert "the end" not in done.stdout
    assert done.stderr.count("Saved in") == 1
    assert not list(Path().rglob("*.ckpt"))
    assert len(list(Path("csv").glob("*/version_*"))) == 1
    (summary,) = windows()
    assert (summary["source"]["tool"], summary["ncu"]["coverage_pct"]) == ("nsys", 100)
    for flags in measurements(stand_in):
        assert "--kernel-name-base=mangled" in flags
        assert not any("^_Z)" in flag for flag in flags)
        assert any(flag.startswith("--kernel-name=") and "nvjet_sm90" in flag for flag in flags)
    runs = sorted(Path().rglob("offline-run-*"))
    assert len({folder.name.rpartition("-")[2] for folder in runs}) == 1
    if finish == "pass":
        assert len(runs) == 1
        (row,) = (wandb := OfflineRun("logs")).rows("stepsight/tensor_active_pct")
        assert row["stepsight/ncu_coverage_pct"] == 100
        assert wandb.table(row, "stepsight/kernels")[0]["occupancy_limit"]
        assert wandb.rows("train_loss")
    else:
        assert "W&B is offline, so the results wait" in done.stderr


def test_deep_surveys_many_launches_and_gives_a_few_their_sections(stand_in, recorded_nsys, token):
    stand_in(survey={"report": str(unpack("gpt-bf16-step.ncu-rep").absolute()), "launches": 269})
    run(*DEEP, "--metrics", "lts__t_bytes.sum", "--", *loop(), token, env={"KEY": token})
    assert token not in json.dumps(stand_in.calls())
    survey, top = (dict(flag.partition("=")[::2] for flag in flags) for flags in measurements(stand_in))
    assert survey["--clock-control"] == top["--clock-control"] == "none"
    assert ("--section" in survey, "--section" in top) == (False, True)
    assert ("lts__t_bytes" in survey["--metrics"], "lts__t_bytes" in top["--metrics"]) == (False, True)
    assert "sm__pipe_tensor_cycles_active" in survey["--metrics"]
    assert "sm__ops_path" not in survey["--metrics"]
    assert int(top["--launch-count"]) <= 12 < int(survey["--launch-count"])
    (folder,) = Path("stepsight-out").glob("*-step*")
    summary = summarize(folder)
    assert (summary.ncu.launch_count, summary.ncu.coverage_pct) == (269 + 12, 100)
    again = summarize(folder / "capture.nsys-rep", *folder.glob("*.ncu-rep"))
    assert [row.verdict for row in again.kernel_rows] == [row.verdict for row in summary.kernel_rows]


def test_deep_with_few_launches_needs_no_survey(stand_in, recorded_nsys):
    done = run(*DEEP, "--launch-count", 5, "--", *loop())
    assert "runs twice" in done.stderr
    assert done.stdout.count("step 0") == 2
    assert {"--section=WarpStateStats", "--launch-count=5"} <= set(measuring(stand_in))
    assert windows()[0]["ncu"]["file"] == "capture.ncu-rep"


@pytest.mark.provokes("StepsightError")
def test_deep_goes_on_after_a_failed_survey(stand_in, recorded_nsys):
    stand_in(survey={"says": CONNECTED + FAILURES["other"][0]})
    run(*DEEP, "--", *loop())
    (summary,) = windows()
    assert (summary["ncu"]["file"], summary["ncu"]["launch_count"]) == ("capture.ncu-rep", 12)
    assert 'in pass 2: ncu reported: Failed to profile "k"' in summary["notes"][0]


def test_deep_keeps_the_survey_of_a_job_that_then_fails(stand_in, recorded_nsys):
    stand_in("gpt-bf16-step.ncu-rep", launches=269)
    fails_when_repeated = "step == 3 and os.environ.get('WANDB_MODE') == 'disabled' and sys.exit(4)"
    done = run(*DEEP, "--", *loop(body=fails_when_repeated), status=4)
    assert done.stdout.count("step 0") == 2
    (summary,) = windows()
    assert summary["ncu"]["file"] == "survey.ncu-rep"
    assert any("Pass 2 failed" in note for note in summary["notes"])


def test_deep_logs_once_to_a_live_run_which_then_ends_well(stand_in, recorded_nsys):
    stand_in("gpt-bf16-step.ncu-rep", launches=269)
    job = script("""
        import stepsight, wandb
        run = wandb.init(entity="team", project="project", id="abc123", mode="online")
        for step in stepsight.Profiler(skip=2, count=2).steps(range(8)):
            run.log({"loss": step}, step=step)
    """)
    with WandbServer(state="running") as server:
        run(*DEEP, "--upload-raw", "--", PYTHON, job, env=server.environment)
    history = server.streamed("wandb-history.jsonl")
    assert [row["loss"] for row in history if "loss" in row] == [0, 1, 2, 3, 4]
    assert [row["stepsight/ncu_coverage_pct"] for row in history if "stepsight/step_ms" in row] == [100]
    assert [post["exitcode"] for post in server.stream if "exitcode" in post] == [0]
    assert json.loads(server.uploads["summary.json"]) == windows()[0]
    assert {"capture.nsys-rep", "capture.ncu-rep", "survey.ncu-rep"} <= set(server.uploads)


def test_deep_keeps_an_offline_run_offline(stand_in, recorded_nsys):
    stand_in("gpt-bf16-step.ncu-rep", launches=269)
    with WandbServer(state="running") as server:
        job = script(TRAINING.format(jobs=str(JOBS), finish="pass"))
        run(*DEEP, "--skip", 2, "--", PYTHON, job, env=server.environment)
    assert (server.stream, server.uploads) == ([], {})
    assert OfflineRun("logs").uploaded() == [["report.html", "summary.json"]]


@pytest.mark.provokes("StepsightError")
def test_deep_keeps_the_first_pass_when_ncu_fails(stand_in, recorded_nsys):
    stand_in(says=CONNECTED + FAILURES["dcgm"][0])
    run(*DEEP, "--", *loop())
    (summary,) = windows()
    assert summary["ncu"] is None
    assert "dcgmi" in summary["notes"][0]


def test_deep_does_not_repeat_a_failed_job(stand_in, recorded_nsys):
    done = run(*DEEP, "--", *loop(body="step == 3 and sys.exit(4)"), status=4)
    assert done.stdout.count("step 0") == 1


@pytest.mark.parametrize(("flags", "runs"), [((), 3), (("--source",), 2)])
def test_deep_runs_another_rank_as_often_as_rank_zero(stand_in, nsys, flags, runs):
    assert run(*DEEP, *flags, "--", *loop(), env={"RANK": "1"}).stdout.count("step 3") == runs


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("python plain.py", False),
        ("python -c 'import os, stepsight'", True),
        ("python -u main.py --flag", True),
        ("python -m project.train", True),
        ("python -m json.tool", False),
        ("sh start.sh", True),
        ("sleep 1", False),
        ("torchrun --nproc-per-node 2 main.py", True),
        ("torchrun --nproc-per-node 2 plain.py", False),
        ("python -c 'import main'", True),
        ("python loop.py", True),
        ("python finetune.py", True),
        ("python scaled.py", True),
        ("python kernels.py", False),
        ("torchrun --nproc-per-node 2 loop.py", True),
        ("accelerate launch finetune.py", True),
        ("accelerate launch kernels.py", False),
        ("python -m torch.distributed.run kernels.py", False),
    ],
)
def test_a_command_is_known_to_mark_steps_by_what_it_imports(command, expected):
    Path("project").mkdir()
    script("import os, torch  # Not lightning.\nfrom project import plain", "plain.py")
    script("from project import (\n    train,\n)", "main.py")
    script("from .model import Net", "project/train.py")
    script("def net():\n    import lightning.pytorch as pl", "project/model.py")
    script("set -e\npython \\\n  main.py", "start.sh")
    script("from project.engine import train", "loop.py")
    script(
        "from torch import optim\ndef train(model):\n    updates = optim.SGD(model.parameters())", "project/engine.py"
    )
    script("import transformers\ntransformers.Seq2SeqTrainer(model).train()", "finetune.py")
    script("from timm import *\nscaler.step(optimizer)", "scaled.py")
    script("import torch, transformers\nmodel(x).sum().backward()  # No optimizer.step() here.", "kernels.py")
    words = shlex.split(command)
    assert marks_steps(shutil.which(words[0], path=f"{Path(PYTHON).parent}:{os.defpath}"), words) is expected


def test_the_relay_carries_both_ways_and_closes_its_port():
    pid, sent = f"test-{id(object())}-{Path.cwd().name}", bytes(range(256)) * 20_000
    with socket.socket(socket.AF_UNIX) as job:
        job.bind(f"\0nv_target_process_{pid}")
        job.listen()
        relay = Relay(pid)
        with socket.create_connection(("127.0.0.1", relay.port)) as ncu, job.accept()[0] as accepted:
            relay.close()
            for source, target in ((ncu, accepted), (accepted, ncu)):
                threading.Thread(target=source.sendall, args=(sent,)).start()
                assert target.recv(len(sent), socket.MSG_WAITALL) == sent
            with pytest.raises(ConnectionRefusedError):
                socket.create_connection(("127.0.0.1", relay.port))


@pytest.mark.provokes("StepsightError")
def test_a_range_is_not_replayed_in_a_job_of_several_ranks(stand_in):
    job = script(LOOP.format(options="", body="", status=0))
    done = run(*NCU, "--replay-mode", "range", "--", PYTHON, job, env={"WORLD_SIZE": "2"})
    assert done.stdout.endswith("the end\n")
    assert ("would hang in its collectives" in done.stderr, windows()) == (True, [])


UNCHANGED = """
    import torch
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(40):
        model(torch.ones(2)).sum().backward()
        optimizer.step()
    print("the end")
"""


def test_an_unchanged_loop_gets_a_window_under_ncu(stand_in):
    done = run(*NCU, "--", PYTHON, script(UNCHANGED))
    assert "--profile-from-start=off" in measuring(stand_in)
    assert (done.stdout, "no window" in done.stderr) == ("the end\n", False)
    assert [summary["steps"]["first"] for summary in windows()] == [Settings.skip]


def test_an_unchanged_loop_ends_after_its_window_in_each_pass_of_deep(stand_in, recorded_nsys):
    done = run(*DEEP, "--launch-count", 5, "--", PYTHON, script(UNCHANGED))
    assert (done.stdout, done.stderr.count("the job ends here"), "no window" in done.stderr) == ("", 2, False)
    assert windows()[0]["ncu"]["file"] == "capture.ncu-rep"


def test_a_window_that_never_comes_has_its_cause_and_the_way_to_do_without(stand_in):
    last = run(*NCU, "--window", "--", PYTHON, "-c", "pass").stderr.splitlines()[-1]
    assert "no steps were seen: torch was not imported" in last
    assert last.endswith("add --from-start.")
