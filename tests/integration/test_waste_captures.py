"""Predicted gains against what each fix really won, on windows of ordinary models."""

import json
import lzma
import re
from functools import cache
from pathlib import Path

import pytest
from support import DATA

from stepsight import compare, summarize
from stepsight.report.view import verdict

MEASURED = json.loads((DATA / "fixes.json").read_text())


@cache
def window(name):
    return summarize(DATA / f"{name}.pt.trace.json.xz")


def gains(summary):
    return {finding.id: summary.per_step(finding.lost_ms) for finding in summary.findings}


def finding(summary, id):
    return next(each for each in summary.findings if each.id == id)


def without_operators(name):
    trace = json.loads(lzma.decompress((DATA / f"{name}.pt.trace.json.xz").read_bytes()))
    trace["traceEvents"] = [event for event in trace["traceEvents"] if event.get("cat") != "cpu_op"]
    Path("kernels.json").write_text(json.dumps(trace))
    return summarize("kernels.json")


@pytest.mark.parametrize("model", MEASURED)
def test_the_fixes_that_matter_are_named_with_their_gains(model):
    summary, step_ms = window(f"{model}.plain"), MEASURED[model]["step_ms"]
    won = {fix: step_ms - after_ms for fix, after_ms in MEASURED[model]["step_ms_after"].items()}
    said = gains(summary)
    for fix, won_ms in won.items():
        assert said.get(fix, 0) == pytest.approx(won_ms, rel=0.4, abs=0.02 * step_ms), fix
    if said:
        assert won[next(iter(said))] >= max(won.values()) * 0.9
    assert summary.attainable_step_ms == pytest.approx(MEASURED[model]["step_ms_after_all"], rel=0.4)
    assert ("looks healthy" in verdict(summary)) == (model == "wide-tuned")


@pytest.mark.parametrize("model", ["resnet50", "llama-optimizer", "bert-tf32"])
def test_no_fix_is_offered_once_it_is_applied(model):
    assert not set(gains(window(f"{model}.tuned"))) & set(MEASURED[model]["step_ms_after"])


def test_attention_that_compiling_sent_down_the_math_path_is_found():
    (found,) = window("bert-tf32.tuned").findings
    assert (found.id, found.evidence["shapes"]) == ("unfused-attention", "[64, 12, 512, 512]")
    assert "falls back to its math path, once it is compiled" in found.message


def test_a_cpu_that_falls_behind_only_while_it_is_recorded_leaves_room_for_a_gain():
    summary = window("gpt2-slow-cpu")
    assert summary.steps.slowdown_pct > 30 and summary.unprofiled.gpu_busy_pct > 98
    won_by_padding_ms = 74.7 - 61.5
    assert gains(summary)["misaligned-matmul"] == pytest.approx(won_by_padding_ms, rel=0.25)


def test_the_cpu_is_not_named_as_the_limit_for_a_tiny_cut():
    summary = window("gpt2-compiled")
    cut = finding(summary, "unfused-optimizer")
    assert 0 < summary.per_step(cut.evidence["unlimited_ms"] - cut.lost_ms) < 0.2
    assert "The CPU's speed limits the gain" not in cut.message


def test_an_overlap_is_no_more_than_either_gain_where_the_cpu_limits_them():
    summary = window("gpt2-slow-cpu")
    message = finding(summary, "unfused-ops").message
    assert "The CPU's speed limits the gain" in message
    overlaps = {id: float(ms) for id, ms in re.findall(r"`([\w-]+)` by ([\d.]+) ms per step", message)}
    assert overlaps.keys() == {"misaligned-matmul", "unfused-attention"}
    assert overlaps == pytest.approx({id: gains(summary)[id] for id in overlaps}, abs=0.01)


@pytest.mark.parametrize("file", ["calls-loop.pt.trace.json.xz", "calls-loop.sqlite.xz"])
def test_a_handler_with_no_matrix_product_keeps_one_kernel_for_each_call(file):
    assert "Fused into 1 kernel per call" in finding(summarize(DATA / file), "unfused-ops").message


def test_gains_that_overlap_say_so_and_are_won_once():
    summary = window("gpt2.plain")
    assert finding(summary, "misaligned-matmul").evidence["overlaps"] == "unfused-ops"
    assert "overlaps" not in finding(summary, "unfused-optimizer").evidence
    assert sum(gains(summary).values()) > summary.unprofiled.step_ms > summary.attainable_step_ms > 10
    assert f"With all the fixes, a step could take about {summary.attainable_step_ms:.2f} ms." in verdict(summary)


def test_only_a_language_model_is_told_to_pad_its_vocabulary():
    assert "vocabulary" in finding(window("gpt2.plain"), "misaligned-matmul").fix
    for summary in (window("resnet50.plain"), without_operators("resnet50.plain")):
        assert "misaligned-matmul" not in gains(summary)
        assert not [each for each in summary.findings if "vocabulary" in each.fix]


def test_kernel_names_alone_give_what_they_can_and_say_so():
    named, whole = without_operators("llama-checkpointed.plain"), window("llama-checkpointed.plain")
    assert set(gains(whole)) - set(gains(named)) == {"recomputation"}
    assert gains(named)["unfused-ops"] == pytest.approx(63.98 - 43.43, rel=0.3)
    assert "goes by their names" in finding(named, "unfused-ops").message
    comparison = compare(whole, named)
    assert "One side has no operators, so these findings are left out: recomputation." in comparison.notes


def test_the_layers_concerned_are_named():
    found = finding(summarize(DATA / "resnet50-layers.sqlite.xz"), "memory-format")
    assert found.evidence["layers"].startswith("layer*.*.bn*")


def test_a_finding_is_not_new_just_because_an_older_summary_never_looked_for_it():
    comparison = compare(DATA / "compare-after.summary.json.xz", window("gpt2.plain"))
    assert "unfused-ops" not in [change.id for change in comparison.findings]
    assert any("without looking for them" in note and "unfused-ops" in note for note in comparison.notes)
