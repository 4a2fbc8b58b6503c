"""The trackers of a real Accelerator, and the loggers of a real Fabric."""

import json
from pathlib import Path

import pytest
from stores import Board
from support import JOBS, PYTHON, STEPSIGHT, OfflineRun, run, script


@pytest.mark.parametrize("front_end", ["profiler", "none"])
def test_accelerates_trackers_are_found_and_end_training_loses_nothing(front_end, experiment):
    launcher = (*STEPSIGHT, "run", "--tool", "torch", "--skip", 4, "--count", 3, "--") if front_end == "none" else ()
    job = (PYTHON, JOBS / "accelerate_trackers.py", front_end)
    run(*launcher, *job, env={"STEPSIGHT_LIVE_INTERVAL_S": "1"})

    wandb_run, board, (mlflow_run,) = OfflineRun(), Board("boards/job"), experiment.runs()
    rows = wandb_run.history, json.loads(Path("rows.json").read_text())
    for keys in (board.keys, mlflow_run.metrics, *({key for row in each for key in row} for each in rows)):
        assert {"loss", "stepsight/step_ms", "stepsight/live/step_ms", "stepsight/run/wall_s"} <= set(keys)
    assert [row["_step"] for row in wandb_run.rows("loss")] == list(range(8))
    assert (len(board.series("stepsight/step_ms")), mlflow_run.status) == (1, "FINISHED")
    assert Board("boards/earlier").keys == []


def test_an_owner_can_be_named_and_has_to_be_where_there_are_several():
    job = """
        import stepsight
        from accelerate import Accelerator
        from lightning.fabric import Fabric
        from lightning.fabric.loggers import TensorBoardLogger

        def loop(skip, **options):
            with stepsight.Profiler(skip=skip, count=1, **options) as profiler:
                list(profiler.steps(range(7)))

        fabric = Fabric(accelerator="cpu", loggers=TensorBoardLogger("boards", name="fabric", version=""))
        loop(1)
        accelerator = Accelerator(cpu=True, log_with="tensorboard", project_dir="boards")
        with stepsight.Profiler(skip=2, count=1) as profiler:
            for step in profiler.steps(range(7)):
                if step == 1:
                    accelerator.init_trackers("accelerate")
        loop(3, trackers=accelerator)
        loop(4, trackers=[accelerator.get_tracker("tensorboard"), fabric])
    """
    done = run(PYTHON, script(job))
    assert done.stderr.count("several Accelerator or Fabric objects") == 1
    names = ("fabric", "accelerate")
    steps = {name: [step for step, _ in Board(f"boards/{name}").series("stepsight/step_ms")] for name in names}
    assert steps == {"fabric": [1, 4], "accelerate": [3, 4]}
