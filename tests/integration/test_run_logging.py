"""A whole run's account: from a job to its trackers, and from its file through `stepsight summarize`."""

import csv
import html
import json
import shutil
from pathlib import Path

import msgspec
import pytest
from msgspec.structs import replace
from stores import Board
from support import DATA, PYTHON, OfflineRun, run, script
from typer.testing import CliRunner

import stepsight
from stepsight.cli import app
from stepsight.summary.run import Parts, Run, Stall, Trend

KEY = "stepsight/run/"
LINE = "tr|ain<b>é.py:7 in *main*"
_BUILT = Run(
    started="2026-01-02T03:04:05",
    finished=False,
    wall_s=100,
    steps=500,
    first_step=0,
    last_step=499,
    global_step=249,
    step_ms=120,
    time=Parts(steps=50, data=10, checkpoint=30, other=10),
    stalls=[Stall(step=77, ms=30_000, cause="a checkpoint", part="checkpoint", line=LINE)],
    trends=[Trend(name="step_ms", first_step=0, last_step=499, first=100, last=140)],
)
RUN = msgspec.json.decode(_BUILT.to_json(), type=Run)  # With floats.


def save(account=RUN, name="out/run-20260102-030405-pid1.json"):
    (file := Path(name)).parent.mkdir(exist_ok=True)
    file.write_text(account.to_json(), "utf-8")
    return file


def summarize(*words):
    done = CliRunner().invoke(app, ["summarize", *map(str, words)], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout


@pytest.mark.parametrize("end", ["run.finish()", "pass"])
def test_a_short_job_with_no_window_logs_it_everywhere_and_moves_no_row(experiment, end):
    job = f"""
        import mlflow, stepsight, wandb
        from lightning.fabric.loggers import CSVLogger
        class Old:
            def log(self, summary, files): pass
        class New(Old):
            def log_run(self, run): print(run.steps)
        run, _ = wandb.init(), mlflow.start_run()
        trackers = ["wandb", "mlflow", "tensorboard", CSVLogger("."), Old(), New()]
        for index in stepsight.Profiler(skip=None, trackers=trackers).steps(range(6)):
            run.log({{"loss": index}}, step=index)
        mlflow.end_run()
        {end}
    """
    assert run(PYTHON, script(job)).stdout.startswith("6\n")
    account, logged, (in_mlflow,) = Run.load(*Path().glob("*/run-*.json")), OfflineRun(), experiment.runs()
    (in_wandb,) = logged.rows(KEY + "wall_s")
    *_, in_csv = csv.DictReader(next(Path().rglob("metrics.csv")).read_text().splitlines())
    board = Board(*Path().glob("*/tensorboard/*"))
    for found in (in_wandb, in_csv, in_mlflow.metrics, {key: board.series(key)[0][1] for key in board.keys}):
        figures = [float(found[KEY + name]) for name in ("wall_s", "steps_s", "step_count")]
        assert figures == pytest.approx([account.wall_s, account.time.steps, 6])
    assert [(row["_step"], row["loss"]) for row in logged.rows("loss")] == [(n, n) for n in range(6)]


def test_summarize_logs_it_with_its_stalls_and_nothing_empty(experiment):
    summarize(save(), "--mlflow", "new", "--tensorboard", "board")
    run(PYTHON, "-m", "stepsight", "summarize", save(), "--wandb", "me/project/abc")
    (in_mlflow,), board, logged = experiment.runs(), Board("board"), OfflineRun()
    (row,) = logged.history
    for name, value in {"checkpoint_pct": 30, "data_s": 10, "worst_stall_step": 77, "step_ms_change": 40}.items():
        assert in_mlflow.series(KEY + name) == board.series(KEY + name) == [(249, value)]
        assert (row["trainer/global_step"], row[KEY + name]) == (249, value)
    stall = {"step": 77, "ms": 30_000, "cause": "a checkpoint", "part": "checkpoint", "line": LINE}
    assert in_mlflow.table(KEY + "stalls.json") == logged.table(row, KEY + "stalls") == [stall]
    shown = board.shown(KEY + "stalls")
    assert f"<td>{LINE}</td>" in html.unescape(shown) and "<b>" not in shown
    assert not [name for name in (*row, *map(str, in_mlflow.files.rglob("*"))) if "run/notes" in name]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_it_reads_the_same_after_an_editor_has_saved_it(encoding):
    text = json.dumps(json.loads(RUN.to_json()), indent="\t", sort_keys=True, ensure_ascii=False)
    Path("copy.txt").write_text(text, encoding, newline="\r\n")
    assert summarize("copy.txt", "--json") == RUN.to_json()
    assert LINE in summarize("copy.txt") == summarize(save())


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[:200], "damaged .*truncated"),
        (lambda text: text.replace('"run_version": 1', '"run_version": 2'), "run_version is 2.*Upgrade"),
        (lambda text: text.replace('"wall_s": 100.0', '"wall_s": "long"'), "damaged .*wall_s"),
    ],
)
def test_a_damaged_or_newer_file_is_refused_but_costs_no_window(damage, cause, capsys):
    (file := save()).write_text(damage(RUN.to_json()), "utf-8")
    with pytest.raises(stepsight.StepsightError, match=f"{file}: .*{cause}"):
        summarize(file)
    Path("out/window").mkdir()
    shutil.copy(DATA / "summary-v1.json", "out/window/summary.json")
    assert summarize("out") == summarize("out/window")


def test_an_out_dir_shows_its_latest_run_alone_or_beside_its_window():
    older, latest = save(replace(RUN, steps=7), "out/run-20250101-000000-pid9.json"), save()
    Path("out/window").mkdir()
    assert (summarize("out"), summarize("out", "--json")) == (summarize(latest), RUN.to_json())
    assert summarize(older, latest) == f"{summarize(older)}\n{summarize(latest)}"
    shutil.copy(DATA / "summary-v1.json", "out/window/summary.json")
    assert summarize("out", "--tensorboard", "board") == f"{summarize('out/window')}\n{summarize(latest)}"
    assert summarize("out", "--json") == summarize("out/window", "--json")
    assert {"stepsight/step_ms", KEY + "wall_s"} <= set(Board("board").keys)


def test_python_opens_it_as_a_run_and_not_as_a_window():
    assert stepsight.Run.load(save()) == RUN
    with pytest.raises(stepsight.StepsightError, match=r"a whole run.*stepsight\.Run\.load"):
        stepsight.summarize(save())
