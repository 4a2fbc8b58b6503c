"""What real captures become in real W&B, MLflow and TensorBoard stores."""

import html
import json
import math
import re
from pathlib import Path

import pytest
from made_up_model import small_model
from msgspec.structs import replace
from stores import Board, wandb_charts, wandb_summary
from support import DATA, PYTHON, STEPSIGHT, OfflineRun, run, script
from traces import ranks_in_lock_step

import stepsight
from stepsight.analysis.ranks import merge_ranks
from stepsight.live.history import History
from stepsight.live.reading import Activity, Reading
from stepsight.summary.fixes import split_fix
from stepsight.summary.model import Layer
from stepsight.trackers.base import Context
from stepsight.trackers.mlflow import MlflowTracker
from stepsight.trackers.scalars import scalars
from stepsight.trackers.tables import tables
from stepsight.trackers.tensorboard.tracker import TensorBoardTracker

FP32, SYNC = DATA / "gpt-fp32.sqlite.xz", DATA / "gpt-sync.sqlite.xz"


@pytest.fixture(scope="module")
def fp32():
    return stepsight.summarize(FP32)


def saved(summary, name="window"):
    Path(name).mkdir()
    return summary.save(Path(name).absolute())


def to_all(experiment, *given):
    """Log to all three, and read them back."""
    run_id = experiment.new_run("FAILED")
    (before,) = experiment.runs()
    run(*STEPSIGHT, "summarize", *given, "--wandb", "team/project/abc", "--mlflow", run_id, "--tensorboard", "board")
    (after,) = experiment.runs()
    assert (after.status, after.end_time) == ("FAILED", before.end_time)
    return OfflineRun(), after, Board("board")


def cells(page):
    rows = re.findall(r"<tr>(.*?)</tr>", page, re.S)
    return [[html.unescape(cell) for cell in re.findall(r"<t[dh]>(.*?)</t[dh]>", row)] for row in rows]


def test_all_three_get_the_findings_the_report_and_the_charts(experiment):
    summary = stepsight.summarize(SYNC)
    top, count = summary.findings[0], summary.steps.count
    assert len(summary.findings) > 1
    wandb, mlflow, board = to_all(experiment, SYNC)
    (row,), shown = wandb.history, wandb_summary()

    headlines = {
        "stepsight/step_ms": summary.steps.mean_ms,
        "stepsight/gpu_busy_pct": summary.gpu.busy_pct,
        "stepsight/tensor_kernel_time_pct": summary.tensor.kernel_time_pct,
        "stepsight/tensor_active_pct": summary.tensor.active_pct,
        "stepsight/copy_overhead_pct": summary.copies.overhead_pct,
        "stepsight/finding_count": len(summary.findings),
        "stepsight/top_gain_ms": top.lost_ms / count,
        "stepsight/top_gain_pct": top.lost_pct,
    }
    for key, value in headlines.items():
        assert (shown[key], mlflow.series(key), board.series(key)) == (
            value,
            [(10, value)],
            [(10, pytest.approx(value))],
        )
    assert "stepsight/baseline_step_ms" not in [*shown, *mlflow.metrics, *board.keys]
    for words in (shown, mlflow.tags):
        assert (words["stepsight/top_finding"], words["stepsight/top_fix"]) == (top.id, top.fix)
        assert words["stepsight/verdict"] in html.unescape(board.shown("stepsight/verdict"))

    for table in (wandb.table(row, "stepsight/findings"), mlflow.table("stepsight/findings.json")):
        assert [(line["id"], line["gain_ms_per_step"], line["fix"]) for line in table] == [
            (each.id, pytest.approx(each.lost_ms / count), each.fix) for each in summary.findings
        ]
    text = html.unescape(re.sub("</?code>", "`", board.shown("stepsight/findings")))
    assert all(part in text for each in summary.findings for part in (each.message, *split_fix(each.fix)))
    assert [line["name"] for line in mlflow.table("stepsight/kernels.json")] == [k.name for k in summary.kernel_rows]
    assert cells(board.shown("stepsight/kernels"))[1][0] == summary.kernel_rows[0].short_name

    pages = [wandb.files / row["stepsight/report.path"], *mlflow.files.rglob("*.html"), *board.folder.glob("*.html")]
    assert [page.read_text() == summary.to_html() for page in pages] == [True] * 3

    charts = wandb_charts()
    names = ("gains", "time", "phases_host", "phases_gpu")
    assert set(charts) == {f"stepsight/charts/{name}" for name in names}
    assert {chart["panel_config"]["panelDefId"] for chart in charts.values()} == {"wandb/bar/v0"}
    parts = [
        [bar["ms"] for bar in wandb.table(row, "stepsight/charts/time_table")],
        [value for key, value in mlflow.metrics.items() if key.startswith("stepsight/time/")],
        [board.series(key)[0][1] for key in board.keys if key.startswith("stepsight/time/")],
    ]
    assert [sum(each) for each in parts] == pytest.approx([summary.steps.mean_ms] * 3, rel=1e-4)


def test_all_three_get_the_models_figures_and_tables(experiment):
    saved(small_model())
    wandb, mlflow, board = to_all(experiment, "window")
    (row,), shown = wandb.history, wandb_summary()
    figures = {"mfu_pct": 20.4, "samples_per_s": 800, "tokens_per_s": 409_600, "memory_peak_gb": 21.47483648}
    for name, value in figures.items():
        key = f"stepsight/{name}"
        assert [row[key], shown[key], mlflow.metrics[key], board.series(key)[0][1]] == pytest.approx([value] * 4)

    for table in (wandb.table(row, "stepsight/operators"), mlflow.table("stepsight/operators.json")):
        assert [(line["name"], line["shapes"], line["ms_per_step"], line["bound"]) for line in table] == [
            ("aten::mm", "4096x512, 512x2048", 4, "compute"),
            ("aten::_softmax", "8x512x512", 2, "memory"),
            ("aten::addmm", "4096x512, 512x64", 1.5, "compute"),
        ]
    layers = [("Net", 1, 7.5), ("blocks", 1, 6), ("blocks.*", 2, 6), ("blocks.*.up", 2, 4), ("head", 1, 1.5)]
    for table in (wandb.table(row, "stepsight/modules"), mlflow.table("stepsight/modules.json")):
        assert [(line["name"], line["count"], line["ms_per_step"]) for line in table] == layers
        assert {line["clock"] for line in table} == {"gpu"}
    assert [line[0] for line in cells(board.shown("stepsight/modules"))[1:]] == [name for name, *_ in layers]
    assert cells(board.shown("stepsight/operators"))[2][0] == "aten::_softmax"

    assert mlflow.metrics[key := "stepsight/categories/matmul_ms"] == board.series(key)[0][1] == 6


def test_an_old_summary_logs_none_of_the_models_figures():
    old = stepsight.summarize(DATA / "summary-v1.json")
    assert not [key for key in scalars(old, "stepsight") if re.search("mfu|samples|tokens|memory", key)]
    assert not {"operators", "modules"} & set(tables(old))


def test_a_table_that_is_cut_keeps_the_longest_layers_in_the_models_order():
    summary = small_model()
    summary.modules.insert(1, Layer("stem", "Conv2d", 0.1, 0.1, None))
    summary.modules.insert(1, Layer("embed", "Embedding", 4, 4, None))
    made = tables(summary, most=5)
    assert [row[0] for row in made["modules"].data] == ["Net", "embed", "blocks", "blocks.*", "blocks.*.up"]
    assert len(tables(summary, most=2)["operators"].data) == 2


def test_mlflow_sorts_runs_by_what_a_fix_could_win(experiment, fp32):
    for name, summary in (("sync", stepsight.summarize(SYNC)), ("fp32", fp32)):
        MlflowTracker(Context(), experiment.uri, experiment.new_run()).send(summary, saved(summary, name))
    first, second = experiment.runs("metrics.`stepsight/top_gain_pct` DESC")
    assert first.tags["stepsight/top_finding"] == "fp32-matmul" != second.tags["stepsight/top_finding"]


def test_a_later_window_replaces_a_finding_that_is_gone(experiment, fp32):
    healthy = replace(fp32, findings=[], steps=replace(fp32.steps, first=20))
    windows = [(fp32, saved(fp32, "first")), (healthy, saved(healthy, "second"))]
    board = TensorBoardTracker(Context(), "board")
    mlflow = MlflowTracker(Context(), experiment.uri, experiment.new_run())
    for window in windows:
        board.send(*window)
        mlflow.send(*window)
    job = """
        import pathlib, stepsight, wandb
        from stepsight.trackers.base import Context
        from stepsight.trackers.wandb.tracker import WandbTracker
        with wandb.init() as run:
            for name in ("first", "second"):
                WandbTracker(Context(), run, may_commit=True).send(stepsight.summarize(name), [])
    """
    run(PYTHON, script(job))
    (logged,), shown, wandb = experiment.runs(), wandb_summary(), OfflineRun()
    for store in (logged, Board("board")):
        (_, before), after = store.series("stepsight/gains/fp32-matmul_ms")
        assert (before, after) == (pytest.approx(fp32.per_step(fp32.findings[0].lost_ms)), (20, 0))
    assert (logged.tags["stepsight/top_finding"], logged.tags["stepsight/top_fix"]) == ("none", "")
    assert (shown["stepsight/top_finding"], shown["stepsight/top_gain_ms"]) == ("none", 0)
    assert "stepsight/top_fix" not in shown
    for table in (logged.table("stepsight/findings.json"), wandb.table(wandb.history[-1], "stepsight/findings")):
        assert [line["id"] for line in table] == ["none"]
    assert [bar["ms"] for bar in wandb.table(wandb.history[-1], "stepsight/charts/gains_table")] == [0]
    assert "Nothing worth fixing" in Board("board").shown("stepsight/findings")

    unknown = replace(healthy, findings=None, steps=replace(fp32.steps, first=30))
    mlflow.send(unknown, saved(unknown, "third"))
    assert math.isnan(experiment.runs()[0].metrics["stepsight/top_gain_ms"])


def test_a_first_window_with_no_findings_logs_no_table_of_them(experiment, fp32):
    healthy = replace(fp32, findings=[])
    files = saved(healthy)
    MlflowTracker(Context(), experiment.uri, experiment.new_run()).send(healthy, files)
    TensorBoardTracker(Context(), "board").send(healthy, files)
    assert not list(experiment.runs()[0].files.rglob("findings.json"))
    with pytest.raises(KeyError):
        Board("board").shown("stepsight/findings")


@pytest.mark.parametrize("closing", ["has begun", "is over"])
def test_a_window_is_whole_when_the_job_closes_its_writer_in_the_middle_of_it(fp32, closing):
    from torch.utils.tensorboard import SummaryWriter

    class ClosedMeanwhile(SummaryWriter):
        def add_scalar(self, tag, *args):
            super().add_scalar(tag, *args)
            if tag == "stepsight/step_ms":
                (self.file_writer if closing == "has begun" else self).close()

    files, writer = fp32.save("."), ClosedMeanwhile("board")
    TensorBoardTracker(Context(), "whole").send(fp32, files)
    TensorBoardTracker(Context(), "board", writer).send(fp32, files)
    whole, board = Board("whole"), Board("board")
    assert {key: board.series(key) for key in board.keys} == {key: whole.series(key) for key in whole.keys}
    assert board.shown("stepsight/findings") == whole.shown("stepsight/findings")
    assert closing == "has begun" or writer.all_writers is None, "the writer was opened again"


def test_no_gain_is_claimed_where_the_gpu_was_not_recorded(fp32):
    host_only = replace(fp32, findings=[], gpu=replace(fp32.gpu, busy_pct=None))
    assert "stepsight/top_gain_ms" not in scalars(host_only, "stepsight")


def test_ranks_are_a_table_in_each(experiment):
    files = ranks_in_lock_step(3, lambda rank, step: (9 * (rank == 2), 20))
    saved(merge_ranks([stepsight.summarize(*files[::2])], missing=[1]))
    wandb, mlflow, board = to_all(experiment, "window")
    statuses = [(0, ""), (1, "missing"), (2, "straggler")]
    for table in (wandb.table(wandb.history[0], "stepsight/ranks"), mlflow.table("stepsight/ranks.json")):
        assert [(line["rank"], line["status"]) for line in table] == statuses
        assert table[2]["work_ms"] == pytest.approx(29)
    assert [(int(line[0]), line[-1]) for line in cells(board.shown("stepsight/ranks"))[1:]] == statuses
    assert wandb_summary()["stepsight/ranks/straggler"] == mlflow.metrics["stepsight/ranks/straggler"] == 2


def test_the_users_names_stay_text(experiment, fp32):
    name = "a|b <img src=x> [c](//d) *e* `f` ../g,é"
    kernel = replace(fp32.kernel_rows[0], name=name, short_name=name)
    phases = dict.fromkeys((name, name.replace("|", "/"), "long" * 200), fp32.phases["forward"])
    finding = replace(fp32.findings[0], title=name, fix=name)
    saved(replace(fp32, findings=[finding], kernel_rows=[kernel], phases=phases, notes=[f"x\n# {name}"]))
    wandb, mlflow, board = to_all(experiment, "window")
    assert wandb.table(wandb.history[0], "stepsight/kernels")[0]["name"] == name
    assert mlflow.table("stepsight/kernels.json")[0]["name"] == name
    assert len([key for key in mlflow.metrics if key.endswith("_host_ms") and "outside_any" not in key]) == 3
    assert cells(board.shown("stepsight/kernels"))[1][0] == name
    assert "<img" not in (wandb.files / wandb.history[0]["stepsight/at_a_glance.path"]).read_text()
    assert not re.search("<(img|a|em|h1)", board.shown("stepsight/report"))


@pytest.mark.parametrize("file", ["summary-v1.json", "kernel-zoo.ncu-rep.xz", "calls-loop.sqlite.xz"])
def test_every_kind_of_summary_can_be_logged(experiment, file):
    wandb, mlflow, board = to_all(experiment, DATA / file)
    share, key = stepsight.summarize(DATA / file).tensor.kernel_time_pct, "stepsight/tensor_kernel_time_pct"
    assert [wandb.history[0][key], mlflow.metrics[key], board.series(key)[0][1]] == pytest.approx([share] * 3)


def test_logging_a_window_again_replaces_it_and_keeps_the_users_tables(experiment, fp32):
    saved(fp32)
    experiment.client.log_table(run_id := experiment.new_run(), {"mine": [1]}, "mine.json")
    for given in ("window", "window/summary.json"):
        run(*STEPSIGHT, "summarize", given, "--mlflow", run_id, "--key-prefix", "stepsight/test")
    (logged,) = experiment.runs()
    assert [file.parent.name for file in logged.files.glob("stepsight/test/*/summary.json")] == ["window"]
    assert len(logged.table("stepsight/test/findings.json")) == len(fp32.findings)
    assert logged.table("mine.json") == [{"mine": 1}]
    assert "stepsight/step_ms" not in logged.metrics
    assert json.loads((logged.files / "stepsight/test/window/summary.json").read_text()) == fp32.to_dict()


def live_file():
    history = History(Path("out"))
    for at in (1, 2):
        gpus = {"a": Activity(10.0 * at, pcie_rx_gb_per_s=1.0), "b": Activity(30.0 * at, pcie_rx_gb_per_s=2.0)}
        history.add(Reading(gpus, 10.0, 8 * at - 8, 8 * at, 4 * at, 1.7e9 + 10 * at))
    return next(Path("out").iterdir())


def test_a_file_of_live_readings_can_be_logged_later(experiment):
    with (file := live_file()).open("a") as cut_short:
        cut_short.write("a,17000")
    wandb, mlflow, board = to_all(experiment, file)
    for name, expected in (("tensor_active_pct", [(4, 20), (8, 40)]), ("pcie_rx_gb_per_s", [(4, 3), (8, 3)])):
        key = f"stepsight/live/{name}"
        assert [(row["trainer/global_step"], row[key]) for row in wandb.rows(key)] == expected
        assert mlflow.series(key) == board.series(key) == expected
    assert "stepsight/live/sm_active_pct" not in [*wandb.history[0], *mlflow.metrics, *board.keys]


def test_a_file_of_live_readings_needs_a_tracker_and_whole_lines():
    file = live_file()
    assert "--tensorboard" in run(*STEPSIGHT, "summarize", file, status=2).stderr
    file.write_text(file.read_text() + "a,b\n")
    assert "line 6 is not" in run(*STEPSIGHT, "summarize", file, "--tensorboard", "board", status=2).stderr
