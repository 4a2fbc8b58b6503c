"""torch writes names, arguments and metadata unescaped. Such a trace is read, and a damaged one isn't."""

import json
from pathlib import Path

import msgspec
import pytest
from exports import TRACE, figures
from support import DATA, PYTHON, run

from stepsight import StepsightError, summarize
from stepsight.readers import raw_strings, read, torch_trace

TEXTS = [
    b'split "train"',
    b'ends in "',
    b"C:\\users\\me\\",
    b'two\nlines, "and"\ta tab',
    b"stray \xe9\x01",
    b'f("a", "b")',
    b'{"name": "a", "args": {"b": ["c", "d"]}, "e": 1}(1): run',
    b'[{"a": "b"}, {"c": "d"}]',
]
# The layouts of torch 2.11 and 2.13.
LAYOUTS = [
    b'{\n "ph": "X", "cat": "cpu_op", "name": "NAME", "pid": 1, "tid": 1,\n "args": {\n "a": "ARG","b": "ARG"\n }\n }',
    b'{\n "ph": "X",\n "name": "NAME",\n "pid": 1\n ,\n "args": {\n "a": "ARG", "b": "ARG"\n }\n }',
]


@pytest.mark.parametrize("layout", LAYOUTS, ids=["2.11", "2.13"])
@pytest.mark.parametrize("text", TEXTS)
def test_a_raw_string_is_read_as_it_was_written(text, layout):
    whole = b'{"note": "ARG",\n "traceEvents": [%b, %b], "traceName": "ARG" }' % (layout, layout)
    expected = text.decode(errors="replace")
    valid = whole.replace(b'"NAME"', b'"ARG"').replace(b'"ARG"', json.dumps(expected).encode())
    raw = whole.replace(b"NAME", expected.encode()).replace(b"ARG", expected.encode())
    assert raw_strings.decode(msgspec.json.decode, raw) == json.loads(valid)


def test_keys_and_elements_can_be_raw_too():
    raw = b'{"k"2": "x", "kw"": ["a"", "b\\c", "say "it", please"], "escaped": "a\\"b"}'
    expected = {'k"2': "x", 'kw"': ['a"', "b\\c", 'say "it", please'], "escaped": 'a"b'}
    assert raw_strings.decode(msgspec.json.decode, raw) == expected


@pytest.mark.parametrize("text", TEXTS)
def test_a_large_trace_with_raw_strings_throughout_is_still_read_in_pieces(text, monkeypatch):
    raw = TRACE.replace(b"aten::linear", text).replace(b'"queued": 0', b'"note": "%b"' % text)
    Path("trace.json").write_bytes(raw.replace(b'"traceEvents"', b'"note": "%b",\n"traceEvents"' % text))
    monkeypatch.delattr(torch_trace, "_at_once")
    assert figures("trace.json") == figures(DATA / "gpt-bf16.pt.trace.json.gz")


def test_a_valid_trace_is_never_searched(monkeypatch):
    monkeypatch.setattr(raw_strings, "_RAW_NAME", None)
    assert summarize(DATA / "gpt-bf16.pt.trace.json.gz").gpu.kernel_count > 1000


QUOTED = TRACE.replace(b"aten::linear", b'a "linear" layer')
MIDDLE = QUOTED.index(b'"cat": "kernel", "name": "', len(QUOTED) * 3 // 4)
START, END = QUOTED[:MIDDLE], QUOTED[MIDDLE:]
DAMAGED = {
    "cut-in-a-name": START + END[:30],
    "cut-after-an-event": START + END[: END.index(b"\n  }") + 4],
    "zeros-in-a-name": START + END[:30] + bytes(9) + END[39:],
    "written-twice": START + END[:30] + QUOTED,
    "no-closing-quote": START + END.replace(b'"kernel"', b'"kernel', 1),
    "no-end-of-name": START + END.replace(b'", "pid"', b', "pid"', 1),
    "no-comma": START + END.replace(b'"kernel",', b'"kernel"', 1),
    "no-colon": START + END.replace(b'"name":', b'"name"', 1),
    "no-colon-in-args": START + END.replace(b'"args":', b'"args"', 1),
}


@pytest.mark.parametrize("kind", DAMAGED)
def test_damage_is_not_taken_for_a_raw_string(kind):
    Path("trace.json").write_bytes(DAMAGED[kind])
    with pytest.raises(StepsightError, match="cut short or damaged"):
        summarize("trace.json")


def test_what_torch_itself_writes():
    job = """if True:
        import json, torch
        with torch.profiler.profile(record_shapes=True, with_stack=True) as profile:
            profile.add_metadata("config", json.dumps({"model": {"name": "a"}, "lr": 1}))
            for name in ('split "train"', 'split {"a": "b", "c": 1}'):
                with torch.profiler.record_function(name):
                    exec(compile("torch.ones(4).sum()", 'my "dir"/x.py', "exec"))
        profile.export_chrome_trace("trace.json")
    """
    run(PYTHON, "-c", job)
    assert summarize("trace.json", step_range="^split ").steps.count == 2
    assert 'split "train"' in set(read(Path("trace.json")).ranges["name"])


def test_a_quoted_range_does_not_cost_a_job_its_window():
    job = """if True:
        import stepsight, torch
        with stepsight.Profiler(skip=2, count=3) as profiler:
            for _ in profiler.steps(range(8)):
                with torch.profiler.record_function('split "train"'):
                    torch.ones(4).sum()
        print([summary.steps.count for summary in profiler.summaries])
    """
    assert run(PYTHON, "-c", job).stdout.splitlines()[-1] == "[3]"
