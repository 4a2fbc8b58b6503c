"""Each front end, logging to real MLflow and TensorBoard stores."""

import json
from pathlib import Path

import pytest
from exporter import FIGURES
from stores import Board, mlflow_server
from support import JOBS, PYTHON, ROOT, STEPSIGHT, OfflineRun, headline_step_ms, run, script, windows

STEP_MS = "stepsight/step_ms"


def job(text, *launcher, **options):
    """Run it, with the tests' models in reach, and see that nothing of stepsight's failed."""
    paths = f"import sys; sys.path += {[str(JOBS), str(ROOT / 'tests')]!r}\nif True:"
    done = run(*launcher, PYTHON, script(paths + text), **options)
    assert "warning: could not" not in done.stderr, done.stderr
    return done


def step_times():
    return [(each["steps"]["first"], pytest.approx(headline_step_ms(each))) for each in windows()]


def steps(series):
    return [step for step, _ in series]


def only_board(pattern):
    (folder,) = Path().glob(pattern)
    return Board(folder)


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_a_trainers_loggers_all_get_each_window_and_keep_their_rows(experiment, package):
    job(f"""
        import {package} as pl, tiny
        from stepsight.lightning import StepsightCallback
        kinds = pl.loggers
        loggers = [kinds.TensorBoardLogger("."), kinds.MLFlowLogger({experiment.name!r}), kinds.WandbLogger()]
        trainer, model = tiny.trainer(pl, StepsightCallback(2, 2, every=6), logger=loggers), tiny.model_class(pl)()
        trainer.fit(model, tiny.loader(12))
        trainer.test(model, tiny.loader(5))
    """)
    fit = [each for each in windows() if each["steps"]["stage"] == "fit"]
    expected = [(step, pytest.approx(headline_step_ms(each))) for step, each in zip((2, 8), fit, strict=True)]
    (logged,), board = experiment.runs(), only_board("lightning_logs/*")
    for store in (logged, board):
        assert store.series(STEP_MS) == expected
        assert steps(store.series("train_loss")) == list(range(12))
        assert len(store.series("stepsight/test/step_ms")) == 1
    assert (logged.status, logged.windows()) == ("FINISHED", fit)
    assert "stepsight/gpu_busy_pct" not in [*logged.metrics, *board.keys]
    assert "step time" in board.shown("stepsight/report")
    assert len(OfflineRun().rows("stepsight/report.path")) == 2


def test_a_trainer_that_fails_leaves_its_window_in_a_failed_run(experiment):
    text = f"""
        import lightning.pytorch as pl, tiny
        from stepsight.lightning import StepsightCallback
        class Fail(pl.Callback):
            def on_train_batch_start(self, trainer, model, batch, index):
                assert index < 4
        logger = pl.loggers.MLFlowLogger({experiment.name!r})
        tiny.trainer(pl, StepsightCallback(2, 5), Fail(), logger=logger).fit(tiny.model_class(pl)(), tiny.loader(9))
    """
    job(text, status=1)
    (logged,) = experiment.runs()
    assert (logged.status, steps(logged.series(STEP_MS))) == ("FAILED", [2])


def test_the_transformers_trainer_logs_where_report_to_says(experiment, live_source):
    job("""
        from jobs.tiny_transformers import Samples, trainer
        from stepsight.huggingface import StepsightCallback
        options = {"report_to": ["mlflow", "tensorboard"], "logging_steps": 1, "data": Samples(64, delay=0.1)}
        trainer(StepsightCallback(skip=6, count=2), **options).train()
    """)
    (logged,), board = experiment.runs(), only_board("trainer/runs/*")
    assert logged.series(STEP_MS) == step_times() == board.series(STEP_MS) != []
    assert steps(logged.series("loss")) == steps(board.series("train/loss")) == list(range(1, 9))
    assert [store.series("stepsight/live/last_step")[-1] for store in (logged, board)] == [(7, 7)] * 2
    assert logged.status == "FINISHED"


@pytest.mark.parametrize("ending", ["profiler.close()", "pass"])
def test_a_loop_finds_the_active_run_and_leaves_it_as_it_ended(experiment, ending):
    job(f"""
        import mlflow, stepsight
        profiler = stepsight.Profiler(skip=2, count=2)
        mlflow.start_run()
        for index in range(4):
            with profiler.step():
                mlflow.log_metric("loss", index, step=index)
        mlflow.end_run("KILLED")
        {ending}
        assert mlflow.active_run() is None
    """)
    (logged,) = experiment.runs()
    assert (logged.status, logged.series(STEP_MS), logged.windows()) == ("KILLED", step_times(), windows())


def test_each_run_of_a_sweep_gets_its_own_window_and_none_from_after_it(experiment):
    job("""
        import mlflow, stepsight
        profiler = stepsight.Profiler(skip=1, count=1, every=3)
        for trial in range(3):
            if trial < 2:
                mlflow.start_run()
            for _ in profiler.steps(range(3)):
                pass
            mlflow.end_run()
            profiler.close()
    """)
    assert len(windows()) == 3
    assert [steps(logged.series(STEP_MS)) for logged in experiment.runs()] == [[1], [4]]


def test_given_objects_are_used_and_a_closed_writer_purges_nothing(experiment):
    given = experiment.new_run()
    job(f"""
        import mlflow, stepsight
        from torch.utils.tensorboard import SummaryWriter
        writer = SummaryWriter("board", purge_step=0)
        with mlflow.start_run(), stepsight.Profiler(2, 2, trackers=[writer, mlflow.get_run({given!r})]) as profiler:
            for index in range(4):
                with profiler.step():
                    writer.add_scalar("loss", index, index)
            writer.close()
    """)
    named, active = experiment.runs()
    assert (named.status, active.metrics) == ("RUNNING", {})
    assert named.series(STEP_MS) == step_times() == Board("board").series(STEP_MS) != []
    assert steps(Board("board").series("loss")) == [0, 1, 2, 3]


LOOP = """
        import time, stepsight
        for _ in stepsight.Profiler(skip=10, count=2, out_dir="out", trackers=NAMES).steps(range(30)):
            time.sleep(0.1)
"""
SERVER = """
        import time, stepsight
        @stepsight.profiled(skip=3, count=2, out_dir="out", trackers=NAMES)
        def handler():
            time.sleep(0.1)
        for _ in range(40):
            handler()
"""


@pytest.mark.parametrize(("text", "last"), [(LOOP, 29), (SERVER, 39)], ids=["loop", "server"])
def test_named_trackers_get_a_run_of_their_own_with_the_live_readings(experiment, live_source, text, last):
    done = job(text.replace("NAMES", '["mlflow", "tensorboard"]'))
    (logged,), board, (summary,) = experiment.runs(), only_board("out/tensorboard/*"), windows("out")
    assert logged.id in done.stderr
    assert f"tensorboard --logdir {board.folder.parent.absolute()}" in done.stderr
    assert (logged.status, logged.windows()) == ("FINISHED", [summary])
    (file,) = Path("out").glob("live-*.csv")
    readings = len(file.read_text().splitlines()) - 1
    for store in (logged, board):
        assert steps(store.series("stepsight/first_step")) == [summary["steps"]["first"]]
        for name, value in FIGURES.items():
            series = store.series(f"stepsight/live/{name}")
            assert [each for _, each in series] == pytest.approx([value] * readings)
            assert series[-1][0] == last


def test_a_real_mlflow_server_gets_the_files_and_its_password_is_never_shown(token):
    with mlflow_server() as host:
        text = """
        import stepsight
        for _ in stepsight.Profiler(skip=1, count=1, trackers=["mlflow"]).steps(range(2)):
            pass
        """
        done = job(text, env={"MLFLOW_TRACKING_URI": f"http://user:{token}@{host}"})
    assert (done.stdout, token in done.stderr) == ("", False)
    assert [json.loads(file.read_text()) for file in Path("mlartifacts").rglob("summary.json")] == windows() != []


def test_spawned_ranks_log_once(experiment):
    job(f"""
        import lightning.pytorch as pl, tiny
        from stepsight.lightning import StepsightCallback
        class Model(tiny.model_class(pl)):
            pass
        if __name__ == "__main__":
            loggers = [pl.loggers.TensorBoardLogger("."), pl.loggers.MLFlowLogger({experiment.name!r})]
            trainer = tiny.trainer(pl, StepsightCallback(2, 2), logger=loggers, strategy="ddp_spawn", devices=2)
            trainer.fit(Model(), tiny.loader(12))
    """)
    (logged,), board = experiment.runs(), only_board("lightning_logs/*")
    assert steps(logged.series(STEP_MS)) == steps(board.series(STEP_MS)) == [2]
    assert logged.status == "FINISHED"


def test_a_server_finds_the_run_that_its_main_thread_started(experiment):
    job("""
        import time, mlflow, stepsight
        mlflow.start_run()
        @stepsight.profiled(skip=1, count=2)
        def handler():
            time.sleep(0.05)
        while not handler.summaries:
            handler()
    """)
    (logged,), (summary,) = experiment.runs(), windows()
    assert logged.metrics["stepsight/latency_p50_ms"] == summary["serving"]["latency"]["p50_ms"]


def test_under_deep_each_store_gets_the_merged_summary_once(experiment, stand_in, recorded_nsys):
    stand_in("gpt-bf16-step.ncu-rep", launches=269)
    text = f"""
        import lightning.pytorch as pl, tiny
        loggers = [pl.loggers.TensorBoardLogger("."), pl.loggers.MLFlowLogger({experiment.name!r})]
        tiny.trainer(pl, logger=loggers).fit(tiny.model_class(pl)(), tiny.loader(12))
    """
    job(text, *STEPSIGHT, "run", "--deep", "--skip", 2, "--count", 2, "--")
    (logged,), board = experiment.runs(), only_board("lightning_logs/*")
    for store in (logged, board):
        assert [value for _, value in store.series("stepsight/ncu_coverage_pct")] == [100]
        assert len(store.series(STEP_MS)) == 1
    assert (logged.status, logged.windows()) == ("FINISHED", windows())
    assert "verdict" in json.loads((logged.files / "stepsight/kernels.json").read_text())["columns"]
