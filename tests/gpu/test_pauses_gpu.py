"""Planted pauses are found and named. Run with -s to see predicted and measured gains side by side."""

import json
from pathlib import Path

import pytest
from support import JOBS, PYTHON, planted_line, run, windows

from stepsight import markers

JOB = JOBS / "planted_pauses.py"
PLANTED = {
    "collecting": "gc-pause",
    "littering": "gc-pause",
    "emptying": "allocator-churn",
    "recompiling": "recompilation",
}


def findings(case):
    (summary,) = windows(case)
    for each in summary["findings"]:
        print(f"{case}: {each['id']} {each['lost_pct']}%: {each['message']}")
    return {each["id"]: each for each in summary["findings"]}


def test_planted_pauses_are_named_and_their_fixes_win_what_was_predicted():
    """One job runs every case. The compiler's come last, since loading it makes collections slower."""
    cases = [name + suffix for name in PLANTED for suffix in ("", "-fixed")] + ["giving_up"]
    run(PYTHON, JOB, *cases)
    found, ratios = {case: findings(case) for case in cases}, []
    for case, id in PLANTED.items():
        before, after = (windows(name)[0]["steps"]["baseline_ms"] for name in (case, f"{case}-fixed"))
        predicted = found[case].get(id, {}).get("lost_ms", 0) / 3
        print(f"{case}: {before:.1f} to {after:.1f} ms, predicted {predicted:.1f}, won {before - after:.1f}")
        ratios.append(predicted / (before - after))
    assert [next(iter(found[case])) for case in PLANTED] == list(PLANTED.values())
    for case in ("collecting", "emptying", "recompiling"):  # Automatic collections have no line, and some remain.
        assert found[case][PLANTED[case]]["evidence"]["line"].startswith(planted_line(JOB, case))
        assert PLANTED[case] not in found[f"{case}-fixed"]
    given_up = found["giving_up"]["recompilation"]["evidence"]
    assert given_up["line"] == f"{planted_line(JOB, 'giving_up')}choose"
    assert (given_up["reason"], given_up["graph_breaks"]) == ("key == ...", 1)
    assert all(0.5 <= ratio <= 2 for ratio in ratios)


def test_a_healthy_card_under_full_load_is_read_and_not_blamed():
    run(PYTHON, JOB, "healthy")
    (trace,) = Path("healthy").glob("*/*trace.json")
    names = (markers.from_label(each.get("name", ""))[0] for each in json.loads(trace.read_text())["traceEvents"])
    (read,) = (markers.window_facts(name) for name in names if name.startswith(f"{markers.CLOCKS} "))
    print(read)
    assert 0 < min(markers.times(read["mhz"])) <= max(markers.times(read["mhz"])) <= int(read["max_mhz"])
    assert int(read["default_limit_w"]) > 0
    if read["limit_w"] != read["default_limit_w"] or any(int(each) & 0xE8 for each in markers.times(read["reasons"])):
        pytest.skip("this card really is held back")
    assert not {"throttling", *PLANTED.values()} & set(findings("healthy"))
