"""`Profiler` and `annotate` in plain loops, recorded by the real torch.profiler."""

import asyncio
import inspect
import signal
import time
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from support import DATA, EXAMPLES, PYTHON, executable, phases_by_step, run, script, spans, windows

import stepsight
from stepsight import Profiler, StepsightError, annotate


def loop(steps=8, **settings):
    with Profiler(**{"skip": 2, "count": 3, **settings}) as profiler:
        return profiler, [batch for batch in profiler.steps(range(steps)) if torch.ones(4).sum()]


def test_a_window_holds_its_steps_their_fetches_and_the_users_phases(capsys):
    def slow():
        for index in range(8):
            time.sleep(0.01)
            yield index

    name = 'de"code\\ #1 é'
    with Profiler(skip=4, count=3) as profiler:
        for _ in profiler.steps(slow()):
            with annotate(name), profiler.step():
                time.sleep(0.005)
    (summary,) = profiler.summaries
    assert phases_by_step() == {number: ["data", name] for number in (4, 5, 6)}
    assert summary.phases["data"].host_ms >= 30
    assert min(summary.steps.mean_ms, summary.steps.baseline_ms) >= 15
    blocks = summary.steps.baseline_blocks_ms
    assert summary.unprofiled.step_ms == pytest.approx(sum(blocks) / len(blocks), abs=0.001)
    assert summary.steps.slowdown_pct == pytest.approx(
        100 * (summary.steps.mean_ms / summary.steps.baseline_ms - 1), abs=0.01
    )
    assert windows() == [summary.to_dict()]
    assert len(list(Path("stepsight-out").glob("*/report.html"))) == 1
    shown = capsys.readouterr()
    assert (shown.out, "step time" in shown.err) == ("", True)


def test_windows_repeat_and_never_overwrite():
    for _ in range(2):
        loop(steps=5, skip=0, count=2, every=2)
    assert spans() == [(0, 2), (0, 2), (2, 2), (2, 2), (4, 1), (4, 1)]


@pytest.mark.parametrize("batches", [lambda: range(3), lambda: (each for each in range(3))], ids=["sized", "unsized"])
def test_a_window_crosses_epochs_without_the_time_between_them(batches):
    with Profiler(skip=2, count=3) as profiler:
        for _ in range(2):
            assert list(profiler.steps(batches())) == [0, 1, 2]
            time.sleep(0.3)
    assert spans() == [(2, 3)]
    assert profiler.summaries[0].steps.paused_ms >= 300


@pytest.mark.parametrize(("at_top", "count"), [(True, 2), (False, 3)])
def test_a_break_counts_its_step_only_if_the_body_ran(at_top, count):
    with Profiler(skip=2, count=5) as profiler:
        for index in profiler.steps(range(100)):
            if at_top and index == 4:
                break
            time.sleep(0.1)
            if index == 4:
                break
    assert spans() == [(2, count)]


@pytest.mark.parametrize(("failing", "count", "note"), [(4, 2, "2 of 5 steps"), (2, 1, "No step ran to its end")])
@pytest.mark.parametrize("error", [ValueError("mine"), KeyboardInterrupt()], ids=repr)
def test_an_exception_passes_through_and_the_window_is_kept(error, failing, count, note):
    with pytest.raises(type(error)) as raised, Profiler(skip=2, count=5) as profiler:
        for index in range(10):
            with profiler.step():
                if index == failing:
                    raise error
    assert raised.value is error
    assert spans() == [(2, count)]
    assert any(note in each for each in windows()[0]["notes"])
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


@pytest.mark.parametrize(("ending", "status"), [("os.kill(os.getpid(), 15)", -15), ("sys.exit(3)", 3)])
def test_a_job_that_ends_inside_a_window_keeps_it_and_its_status(ending, status):
    job = f"""
        import os, sys, torch, stepsight
        profiler = stepsight.Profiler(skip=1, count=5)
        for index in range(10):
            with profiler.step():
                if index == 3:
                    {ending}
    """
    run(PYTHON, script(job), status=status)
    assert spans() == [(1, 2)]


@pytest.mark.parametrize("steps", [0, 1, 2])
def test_a_run_that_ends_before_its_window_says_so(steps, capsys):
    with Profiler(skip=2) as profiler:
        list(profiler.steps(each for each in range(steps)))
    assert f"ended after {steps} steps, before its window at step 2" in capsys.readouterr().err
    assert list(Path().glob("stepsight-out/*/*")) == []


@pytest.mark.provokes("StepsightError")
def test_an_unwritable_folder_warns_once_and_the_job_goes_on(capsys):
    Path("file").touch()
    assert loop(steps=20, every=4, out_dir="file/out")[1] == list(range(20))
    assert capsys.readouterr().err.count("warning") == 1


@pytest.mark.provokes("StepsightError")
def test_a_hung_analysis_is_ended_and_the_capture_is_kept(monkeypatch, capsys):
    monkeypatch.setattr("sys.executable", executable("hang", "sleep 600"))
    monkeypatch.setattr("stepsight.session.results.ANALYSIS_TIMEOUT_S", 0.5)
    assert loop()[0].summaries == []
    assert "To try again: stepsight summarize" in capsys.readouterr().err
    assert stepsight.summarize(next(Path().glob("stepsight-out/*/*.json"))).steps.count == 3


@pytest.mark.provokes("RuntimeError")
def test_a_tracker_that_raises_does_not_stop_the_next(capsys):
    class Broken:
        def log(self, summary, files):
            raise RuntimeError("down")

    class Keeper(list):
        def log(self, summary, files):
            self.append([file.name for file in files])

    loop(trackers=[Broken(), kept := Keeper()])
    loop(trackers=[kept], upload_raw=True)
    assert kept == [["summary.json", "report.html"], ["summary.json", "report.html", "capture.pt.trace.json"]]
    assert "RuntimeError: down" in capsys.readouterr().err


@pytest.mark.parametrize(("wait", "tool", "count"), [(0, "host", 3), (2, "host", 3), (4, "torch", 2), (6, "torch", 3)])
def test_the_users_own_torch_profiler_keeps_working(wait, tool, count):
    traces = []
    schedule = torch.profiler.schedule(wait=wait, warmup=1, active=3, repeat=1)
    theirs = torch.profiler.profile(schedule=schedule, on_trace_ready=lambda done: traces.append(done.key_averages()))
    with theirs, Profiler(skip=2, count=3) as profiler:
        for _ in range(12):
            with profiler.step():
                torch.ones(4).cumsum(0)
            theirs.step()
    assert [row.count for row in traces[0] if row.key == "aten::cumsum"] == [3]
    assert [(summary.source.tool, summary.steps.count) for summary in profiler.summaries] == [(tool, count)]


def test_a_range_may_outlive_its_window():
    with Profiler(skip=0, count=1, every=2) as profiler:
        long = annotate("long")
        for index in profiler.steps(range(4)):
            if index == 0:
                long.__enter__()
            if index == 2:
                long.__exit__()
    assert spans() == [(0, 1), (2, 1)]


def test_annotate_keeps_the_kind_of_function_and_covers_its_body():
    @annotate("plain")
    def plain(a, b=2):
        time.sleep(0.01)
        return a + b

    @annotate("coroutine")
    async def coroutine():
        await asyncio.sleep(0.01)
        return 1

    @annotate("generator")
    def generator():
        time.sleep(0.01)
        yield (yield 1)

    @annotate("stream")
    async def stream():
        await asyncio.sleep(0.01)
        with suppress(KeyError):
            yield (yield 1)
        yield "caught"

    async def drive():
        chunks = stream()
        return [await chunks.asend(None), await chunks.asend(5), await chunks.athrow(KeyError()), await chunks.aclose()]

    assert str(inspect.signature(plain)) == "(a, b=2)"
    assert inspect.iscoroutinefunction(coroutine)
    assert inspect.isgeneratorfunction(generator)
    assert inspect.isasyncgenfunction(stream)
    with Profiler(skip=0, count=1) as profiler, profiler.step():
        items = generator()
        assert [plain(1), asyncio.run(coroutine()), next(items), items.send(7), *items] == [3, 1, 1, 7]
        assert asyncio.run(drive()) == [1, 5, "caught", None]
    phases = profiler.summaries[0].phases
    assert {name for name in phases if phases[name].host_ms >= 9} == {"plain", "coroutine", "generator", "stream"}


def test_annotate_causes_no_graph_break():
    @annotate("decorated")
    def double(x):
        return x * 2

    @torch.compile(fullgraph=True, backend="eager")
    def model(x):
        with stepsight.annotate("inside"):
            return double(x) + 1

    with Profiler(skip=1, count=2) as profiler:
        assert [model(torch.ones(1)).item() for _ in profiler.steps(range(4))] == [3] * 4
    assert spans() == [(1, 2)]


@pytest.mark.parametrize("as_decorator", [False, True])
def test_code_around_a_graph_break_is_still_compiled(as_decorator):
    operations = []

    def backend(graph, inputs):
        operations.extend(node.target for node in graph.graph.nodes if node.op == "call_method")
        return graph

    def broken(x):
        x = x.sin()
        torch._dynamo.graph_break()
        return x.cos()

    def in_a_block(x):
        with annotate("block"):
            x = x.sin()
            torch._dynamo.graph_break()
            return x.cos()

    torch.compiler.reset()
    torch.compile(annotate("decorator")(broken) if as_decorator else in_a_block, backend=backend)(torch.ones(2))
    assert operations == ["sin", "cos"]


def test_disabled_does_nothing(monkeypatch, capsys):
    monkeypatch.setenv("STEPSIGHT_DISABLE", "1")
    assert loop()[1] == list(range(8))
    assert (list(Path().iterdir()), capsys.readouterr().err) == ([], "")


def test_asking_for_nsys_outside_the_launcher_prints_the_command():
    job = script("import torch, stepsight\nlist(stepsight.Profiler(0, 1, tool='nsys').steps([1]))", "my job.py")
    assert f"stepsight run -- {PYTHON} 'my job.py' --lr 3\n" in run(PYTHON, job, "--lr", "3").stderr
    assert windows()[0]["source"]["tool"] == "torch"


@pytest.mark.parametrize(
    "bad",
    [{"skip": -1}, {"count": 0}, {"count": 2.5}, {"skip": True}, {"every": 4}, {"tool": "x"}, {"trackers": ["x"]}],
)
def test_bad_settings_fail_at_once(bad):
    with pytest.raises(StepsightError, match=next(iter(bad)).removesuffix("s")):
        Profiler(**bad)


def test_importing_is_light_and_summarizing_needs_no_framework():
    job = f"""
        import sys, stepsight
        assert not {{"torch", "pandas", "numpy", "nvtx"}} & set(sys.modules)
        assert stepsight.summarize({str(DATA / "gpt-bf16.sqlite.xz")!r}).steps.count == 4
        assert not {{"torch", "lightning", "wandb"}} & set(sys.modules)
    """
    run(PYTHON, script(job))


def test_the_plain_loop_example():
    run(PYTHON, EXAMPLES / "plain_loop.py")
    assert {"data", "to_device", "forward", "backward", "optimizer"} <= set(windows()[0]["phases"])
