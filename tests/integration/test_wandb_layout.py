"""Offline W&B runs, read back and held to the layout in docs/trackers.md."""

import html
import re
from pathlib import Path

from made_up_model import small_model
from msgspec.structs import replace
from support import DATA, PYTHON, ROOT, OfflineRun, run, script
from traces import ranks_in_lock_step

import stepsight
from stepsight.analysis.ranks import merge_ranks
from stepsight.live.reading import Activity, StepFigures
from stepsight.report import findings, view
from stepsight.trackers.wandb.layout import has_panel

ROWS = re.findall(r"(?m)^\| `(stepsight[/\w]*)` \| (.*) \|$", (ROOT / "docs" / "trackers.md").read_text())
DOCUMENTED = {f"{section}/{name}" for section, panels in ROWS for name in re.findall(r"`(\w+)`", panels)}
JOB = """
    import pathlib, time, stepsight, wandb
    from stepsight.trackers.base import Context
    from stepsight.trackers.wandb.tracker import WandbTracker

    for folder in pathlib.Path("windows").iterdir():
        with wandb.init(id=folder.name) as run:
            WandbTracker(Context(), run, may_commit=True).send(stepsight.summarize(folder), list(folder.iterdir()))
    with wandb.init(id="training") as run, stepsight.Profiler(skip=3, count=2, live_interval_s=1) as profiler:
        for index in profiler.steps(range(120)):
            time.sleep(1 if index == 100 else 0.02)
            run.log({"loss": index})
"""


def windows_of_every_kind():
    model = stepsight.summarize(DATA / "llama-eager.plain.pt.trace.json.xz")
    ranks = ranks_in_lock_step(3, lambda rank, step: (9 * (rank == 2), 20))
    return {
        "model": model,
        "healthy": replace(model, findings=[]),
        "layers": small_model(),
        "serving": stepsight.summarize(DATA / "calls-loop.sqlite.xz"),
        "deep": stepsight.summarize(DATA / "kernel-zoo.sqlite.xz", DATA / "kernel-zoo.ncu-rep.xz"),
        "ranks": merge_ranks([stepsight.summarize(*ranks)]),
    }


def keys_of(logged):
    return {key.partition(".")[0] for row in logged.history for key in row if key.startswith("stepsight/")}


def panels_of(logged):
    hidden = {metric.name for metric in logged.metrics if metric.options.hidden}
    return {key.removesuffix("_table") for key in keys_of(logged) - hidden}


def check_layout(logged):
    panels = panels_of(logged)
    assert panels == {key.removesuffix("_table") for key in keys_of(logged)} & DOCUMENTED
    assert min(panels) == "stepsight/at_a_glance"
    tables = 0
    for row in logged.history:
        assert None not in [value for key, value in row.items() if key.startswith("stepsight/") and "." not in key]
        for key in [key.removesuffix("._type") for key, kind in row.items() if kind == "table-file"]:
            assert logged.table(row, key), key
            tables += 1
    assert len(logged.artifacts) == tables + 1


def test_every_kind_of_run_has_the_documented_panels_and_nothing_empty():
    summaries = windows_of_every_kind()
    for name, summary in summaries.items():
        (folder := Path("windows", name).absolute()).mkdir(parents=True)
        summary.save(folder)
    run(PYTHON, script(JOB))
    runs = {name: OfflineRun(run=f"offline-run-*-{name}") for name in (*summaries, "training")}
    for logged in runs.values():
        check_layout(logged)

    never_logged = DOCUMENTED - set().union(*map(panels_of, runs.values()))
    assert {key for key in never_logged if "/live/" not in key} <= {
        "stepsight/run/notes",
        "stepsight/first_chunk_p50_ms",
    }
    assert not {"stepsight/findings", "stepsight/charts/gains"} & panels_of(runs["healthy"])
    assert {"stepsight/first_step", "stepsight/baseline_step_ms"} <= keys_of(runs["model"]) - panels_of(runs["model"])
    assert [(row["_step"], row["loss"]) for row in runs["training"].rows("loss")] == [(n, n) for n in range(120)]

    model, logged = summaries["model"], runs["model"]
    (row,), titles = logged.history, [findings.title(each) for each in model.findings]
    bars = logged.table(row, "stepsight/charts/gains_table")
    assert [bar["name"] for bar in bars] == [f"{at}. {title}" for at, title in enumerate(titles, 1)]
    glance = html.unescape((logged.files / row["stepsight/at_a_glance.path"]).read_text())
    in_order = [view.verdict(model), *titles, *(each.value for each in view.headlines(model))]
    assert re.search(".*".join(map(re.escape, in_order)), glance, re.S)


def test_the_curves_that_need_a_gpu_are_documented_too():
    curves = {f"live/{name}" for name in (*Activity._fields, *StepFigures._fields)}
    assert {f"stepsight/{name}" for name in curves if has_panel(name)} == {key for key in DOCUMENTED if "/live/" in key}
