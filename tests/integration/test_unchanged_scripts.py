"""`stepsight run` on scripts that know nothing of it, and the phases that `Profiler` finds in the same way."""

import json
from pathlib import Path

import pytest
import torch
from distributed import recorded, torchrun
from jobs import unchanged
from support import JOBS, PYTHON, STEPSIGHT, OfflineRun, phases_by_step, run, script, spans, windows

import stepsight

JOB = JOBS / "unchanged.py"
WINDOW = ("--skip", 3, "--count", 4)
PASSES = ["forward", "backward"]
BATCH = ["data", *PASSES]
STEP = [*BATCH, "optimizer"]

# For each loop: the phases of a step, and its samples.
LOOPS = {
    "plain": (STEP, 4),
    "no_loader": (STEP[1:], 4),
    "one_batch": (STEP[1:], 4),
    "stops_with_break": (STEP, 4),
    "accumulation": ([*BATCH * 3, "optimizer"], 12),
    "fetches_ahead": ([*["data"] * 3, *PASSES * 3, "optimizer"], 12),
    "scaler": (STEP, 4),
    "two_optimizers": ([*STEP, *STEP[1:]], 4),
    "two_optimizers_no_loader": (STEP[1:] * 2, None),
    "two_loaders": (["data", *STEP], 8),
    "closure": (["data", "optimizer", *STEP[1:]], 4),
    "validates": (STEP, 4),
    "on_a_thread": (STEP, 4),
    "compiled_model": (STEP, 4),
    "compiled_optimizer": (STEP, 4),
    "compiled_step": (STEP, 4),
    "fabric": (STEP, 4),
    "accelerate": ([*BATCH * 3, "optimizer"], 12),
}


def profile(*command, tool="torch", flags=WINDOW, **options):
    return run(*STEPSIGHT, "run", "--tool", tool, *flags, "--", *command, **options)


def state(folder="."):
    return json.loads(Path(folder, "state.json").read_text())


def whole_run(folder="stepsight-out"):
    (file,) = Path(folder).glob("run-*.json")
    return json.loads(file.read_text())


def test_each_kind_of_loop_gets_its_steps_and_phases_and_is_unchanged():
    Path("alone").mkdir()
    run(PYTHON, JOB, *LOOPS, cwd="alone")
    profile(PYTHON, JOB, *LOOPS)
    for name, (phases, samples) in LOOPS.items():
        out = f"{name}/stepsight-out"
        assert "stepsight: warning" not in Path(name, "stderr.txt").read_text(), name
        assert state(name) == state(f"alone/{name}"), name
        assert spans(out) == [(3, 4)], name
        found = phases_by_step(out)
        assert [found[step] for step in (3, 5, 6)] == [phases] * 3, name  # accelerate's step 4 fetches one more.
        (summary,) = windows(out)
        assert summary["throughput"]["samples_per_step"] == samples, name
        assert whole_run(out)["steps"] == unchanged.UPDATES, name

    after_break = whole_run("stops_with_break/stepsight-out")
    assert after_break["time"]["other"] > 0.5
    assert 11 not in [stall["step"] for stall in after_break["stalls"]]
    (summary,) = windows("validates/stepsight-out")
    assert summary["steps"]["mean_ms"] < 25, "a validation, which takes 100 ms, is in the window"
    assert whole_run("validates/stepsight-out")["time"]["validation"] > 0.55


@pytest.mark.parametrize("tool", ["torch", "nsys"])
def test_a_plain_loop_logs_to_its_own_wandb_run(tool, request):
    if tool == "nsys":
        request.getfixturevalue("nsys")
    Path("alone").mkdir()
    run(PYTHON, JOB, "logged", cwd="alone")
    profile(PYTHON, JOB, "logged", tool=tool)
    (summary,) = windows()
    assert (summary["source"]["tool"], list(summary["phases"]), spans()) == (tool, STEP, [(3, 4)])
    assert state() == state("alone")

    logged = OfflineRun()
    (row,) = logged.rows("stepsight/step_ms")
    assert row["stepsight/step_ms"] == pytest.approx(summary["unprofiled"]["step_ms"], rel=1e-3)
    if tool == "torch":  # Under nsys, only a job on a GPU gets layers.
        assert "Linear" in [layer["type"] for layer in logged.table(row, "stepsight/modules")]
    assert logged.uploaded() == [["report.html", "summary.json"]]
    assert [(row["_step"], row["loss"]) for row in logged.rows("loss")] == [(step, step) for step in range(12)]


def test_stalls_in_a_plain_loop_are_named_with_their_steps():
    job = f"""
        import gc, sys, time, torch
        sys.path.append({str(JOBS)!r})
        from unchanged import adam, loader, network, train

        class Slow:
            def __reduce__(self):
                time.sleep(1)
                return int, ()

        garbage = [[] for _ in range(5_000_000)]
        gc.collect()
        optimizer = adam(model := network())
        for step, (x,) in enumerate(loader(300)):
            train(model, optimizer, x)
            if step == 100:
                time.sleep(2)
            if step == 150:
                torch.save(Slow(), "checkpoint.pt")
            if step == 200:
                gc.collect()
    """
    profile(PYTHON, script(job))
    account = whole_run()
    causes = {stall["step"]: stall["cause"] for stall in reversed(account["stalls"])}
    assert (causes[100], causes[150], causes[200][:3]) == ("job.py:17 in <module>", "saving a checkpoint", "gc:")
    assert sum(account["time"].values()) == pytest.approx(account["wall_s"], rel=0.02)


def test_the_ranks_of_torchrun_are_merged():
    said = profile(*torchrun(), JOB, "distributed", flags=(*WINDOW, "--ranks", "all")).stderr
    (summary,) = windows()
    assert (recorded(summary), list(summary["phases"])[:4], spans()) == ([0, 1], STEP, [(3, 4)])
    assert all(layer["forward_ms"] > 0 for layer in summary["modules"])
    assert whole_run()["steps"] == unchanged.UPDATES
    assert "stepsight: warning" not in said


def test_the_scripts_own_profiler_wins_even_after_a_warm_up():
    job = f"""
        import sys
        sys.path.append({str(JOBS)!r})
        from unchanged import adam, loader, network, train
        import stepsight

        optimizer = adam(model := network())
        for (x,) in loader(2):
            train(model, optimizer, x)
        with stepsight.Profiler() as profiler:
            for (x,) in loader(20):
                with profiler.step():
                    train(model, optimizer, x)
    """
    said = profile(PYTHON, script(job)).stderr
    assert phases_by_step() == dict.fromkeys(range(3, 7), STEP[1:])
    assert whole_run()["steps"] == 20
    assert "stepsight: warning" not in said


def test_a_script_that_fails_in_its_window_keeps_it_and_its_own_status():
    job = f"""
        import sys
        sys.path.append({str(JOBS)!r})
        from unchanged import adam, loader, network, train

        optimizer = adam(model := network())
        for step, (x,) in enumerate(loader(20)):
            train(model, optimizer, x[:, : 8 if step < 5 else 7])
    """
    said = profile(PYTHON, script(job), status=1).stderr
    (summary,) = windows()
    assert spans() == [(3, 2)]
    assert any("ended with RuntimeError" in note for note in summary["notes"])
    assert "mat1 and mat2 shapes" in said


def test_a_thread_can_fetch_and_run_a_backward_pass_while_another_exports():
    job = """
        import torch
        from concurrent.futures import ThreadPoolExecutor

        model = torch.nn.Linear(4, 4)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def train():
            for batch in torch.utils.data.DataLoader(torch.ones(10, 4)):
                model(batch).sum().backward()
                optimizer.step()

        def fetch_and_differentiate():
            (batch,) = torch.utils.data.DataLoader(torch.ones(1, 4))
            batch.requires_grad_().sum().backward()
            print(batch.grad.tolist())

        class Exported(torch.nn.Module):
            def forward(self, x):
                ThreadPoolExecutor().submit(fetch_and_differentiate).result()
                return x + 1

        train()
        torch.export.export(Exported(), (torch.ones(2),), strict=False)
    """
    assert set(profile(PYTHON, script(job)).stdout.splitlines()) == {"[[1.0, 1.0, 1.0, 1.0]]"}
    assert spans() == [(3, 4)]


def test_a_loop_with_no_module_is_found_on_another_thread_than_its_optimizers():
    job = """
        import threading, torch

        weight = torch.ones(4, requires_grad=True)
        optimizer = torch.optim.SGD([weight], 0.1)

        def train():
            for _ in range(10):
                weight.square().sum().backward()
                optimizer.step()

        (thread := threading.Thread(target=train)).start()
        thread.join()
    """
    profile(PYTHON, script(job))
    assert (spans(), whole_run()["steps"]) == ([(3, 4)], 10)


def test_stop_after_window_ends_a_plain_loop():
    profile(PYTHON, JOB, "plain", flags=(*WINDOW, "--stop-after-window"))
    assert spans() == [(3, 4)]
    assert not Path("state.json").exists()


def test_profiler_finds_the_same_phases_and_has_its_loaders_length():
    optimizer = unchanged.adam(model := unchanged.network())
    with stepsight.Profiler(skip=4, count=2) as profiler:
        batches = profiler.steps(unchanged.loader(8))
        assert len(batches) == 8
        for index, (x,) in enumerate(batches):
            model(x).sum().backward()
            if index % 2:
                optimizer.step()
        unsized = profiler.steps(each for each in "ab")
        with pytest.raises(TypeError):
            len(unsized)
        assert unsized and list(unsized) == ["a", "b"]
    assert phases_by_step() == {4: BATCH, 5: STEP}
    assert torch.nn.Module._compiled_call_impl is None


def test_a_phase_that_the_script_annotates_is_marked_once():
    optimizer = unchanged.adam(model := unchanged.network())
    with stepsight.Profiler(skip=2, count=1) as profiler:
        for (x,) in profiler.steps(unchanged.loader(4)):
            with stepsight.annotate("forward"):
                loss = model(x).sum()
            with stepsight.annotate("backward"):
                loss.backward()
            optimizer.step()
    assert phases_by_step() == {2: STEP}


def test_with_no_backward_pass_forward_ends_with_the_models_call():
    model = unchanged.network()
    with stepsight.Profiler(skip=1, count=1) as profiler, torch.no_grad():
        for _ in profiler.steps(range(3)):
            model(model(torch.ones(8)))
    assert phases_by_step() == {1: ["data", "forward", "forward"]}
