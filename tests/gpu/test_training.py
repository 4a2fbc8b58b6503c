"""Lightning on a GPU."""

from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from jobs.tiny import loader, model_class, trainer
from support import EXAMPLES, PYTHON, STEPSIGHT, OfflineRun, files_holding, run, script, windows

from stepsight.lightning import StepsightCallback

Tiny = model_class(pl)
TENSOR, ACTIVE, COPY = (f"stepsight/{key}_pct" for key in ("tensor_kernel_time", "tensor_active", "copy_overhead"))


@pytest.mark.parametrize("launcher", [(), (*STEPSIGHT, "run", "--")], ids=["plain", "launched"])
def test_the_examples_figures_follow_precision_and_pinning(launcher, nsys, token):
    rows = {}
    for name, flags in {"bf16": (), "fp32": ("--precision", "32-true"), "pageable": ("--pageable",)}.items():
        Path(name).mkdir()
        done = run(*launcher, PYTHON, EXAMPLES / "train_lightning.py", *flags, cwd=name, env={"COLOUR": token})
        print(done.stderr)
        logged, (summary,) = OfflineRun(name), windows(f"{name}/stepsight-out")
        (rows[name],) = logged.rows("stepsight/step_ms")
        assert len(logged.table(rows[name], "stepsight/kernels")) == len(summary["kernels"]) > 10
        assert summary["copies"]["h2d"]["pageable_bytes"] == summary["copies"]["h2d"]["bytes"] * (name == "pageable")
        assert summary["phases"]["to_device"]["copy_ms"] == summary["copies"]["h2d"]["ms"] > 0
        assert summary["phases"]["backward"]["gpu_ms"] > summary["phases"]["forward"]["gpu_ms"] > 0
    assert rows["bf16"][TENSOR] > 2 * rows["fp32"][TENSOR]
    assert rows["pageable"][COPY] > rows["bf16"][COPY]
    if launcher and ACTIVE in rows["bf16"]:
        assert rows["bf16"][ACTIVE] > 2 * rows["fp32"][ACTIVE]
    assert files_holding(token, "bf16", nsys) == []


def test_loss_and_weights_are_unchanged_and_only_the_window_synchronizes(monkeypatch):
    def outcome(*callbacks):
        pl.seed_everything(7)
        runner, waits = trainer(pl, *callbacks, accelerator="gpu", devices=1), set()
        synchronize = torch.cuda.synchronize
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "synchronize", lambda *a: waits.add(runner.global_step) or synchronize(*a))
            runner.fit(model := Tiny(), loader(20, shuffle=True))
        return [tensor.tolist() for tensor in (*model.losses, *model.state_dict().values())], waits

    (bare, bare_waits), (profiled, waits) = outcome(), outcome(StepsightCallback(skip=8, count=3))
    assert profiled == bare
    assert waits - bare_waits == {8, 11, 12}  # Its start, the end of its timed steps, and the end of its detail.


def test_validation_and_epochs_add_no_kernels_to_a_window():
    options = {"accelerator": "gpu", "devices": 1, "limit_val_batches": 3}
    trainer(pl, StepsightCallback(skip=2, count=4, every=6), max_epochs=2, **options).fit(Tiny(), loader(10), loader(3))
    plain, broken, _ = windows()
    assert (plain["steps"]["paused_ms"] == 0, broken["steps"]["paused_ms"] > 0) == (True, True)
    for phase in ("forward", "backward", "optimizer"):
        assert broken["phases"][phase]["gpu_ms"] > 0
    # Lightning sets up its logged metrics anew in each epoch.
    assert plain["gpu"]["kernel_count"] <= broken["gpu"]["kernel_count"] <= plain["gpu"]["kernel_count"] + 4


def test_a_job_gets_no_context_on_a_gpu_that_it_does_not_use():
    job = """
        import torch, stepsight
        torch.cuda.init()
        with stepsight.Profiler(skip=4, count=2) as profiler:
            list(profiler.steps(range(8)))
        assert not torch._C._cuda_hasPrimaryContext(0)
        assert not any("too late" in note for note in profiler.summaries[0].notes)
    """
    run(PYTHON, script(job))


@pytest.mark.parametrize("tool", ["torch", "nsys"])
def test_sigterm_keeps_a_windows_kernels(tool, nsys):
    job = """
        import os, torch, stepsight
        x = torch.ones(2**20, device="cuda")
        for index in stepsight.Profiler(skip=2, count=5).steps(range(10)):
            x += 1
            if index == 5:
                os.kill(os.getpid(), 15)
    """
    run(*STEPSIGHT, "run", "--tool", tool, "--", PYTHON, script(job), status=-15)
    assert [(summary["steps"]["count"], summary["gpu"]["kernel_count"]) for summary in windows()] == [(3, 3)]


@pytest.mark.parametrize("tool", ["torch", "nsys"])
def test_loader_processes_may_be_forked_inside_a_window(tool, nsys):
    job = """
        import torch, stepsight
        loader = torch.utils.data.DataLoader(torch.ones(4, 256), num_workers=2, pin_memory=True)
        with stepsight.Profiler(skip=6, count=4) as profiler:
            for _ in range(4):
                for batch in profiler.steps(loader):
                    batch.cuda(non_blocking=True).add_(1)
    """
    run(*STEPSIGHT, "run", "--tool", tool, "--", PYTHON, script(job))
    (summary,) = windows()
    assert (summary["gpu"]["kernel_count"], summary["copies"]["h2d"]["bytes"]) == (4, 4096)


def test_predict_includes_the_copy_back():
    trainer(pl, StepsightCallback(skip=2, count=3), accelerator="gpu", devices=1).predict(Tiny(), loader(5))
    copies = windows()[0]["copies"]
    assert (copies["h2d"]["count"], copies["d2h"]["count"]) == (3, 3)


def test_a_compiled_model_with_cuda_graphs():
    model = Tiny()
    model.net = torch.compile(model.net, mode="reduce-overhead")
    trainer(pl, StepsightCallback(skip=6, count=2, every=4), accelerator="gpu", devices=1).fit(model, loader(14))
    first, second = windows()
    assert first["gpu"]["kernel_count"] == second["gpu"]["kernel_count"]
    assert min(first["phases"][phase]["gpu_ms"] for phase in ("forward", "backward")) > 0
    assert any(kernel["name"].startswith("triton") for kernel in first["kernels"])


def test_beside_the_users_pytorch_profiler():
    theirs = pl.profilers.PyTorchProfiler("theirs", "profile")
    trainer(pl, StepsightCallback(skip=2, count=2), accelerator="gpu", devices=1, profiler=theirs).fit(
        Tiny(), loader(8)
    )
    assert '"kernel"' in next(Path("theirs").glob("*.json")).read_text()
    assert windows()[0]["source"]["tool"] == "host"
