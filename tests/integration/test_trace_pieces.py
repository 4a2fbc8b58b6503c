"""A trace that is read in pieces must give what it gives when it is read at once."""

import json
from pathlib import Path

import pytest
from traces import FILL, copy, event, kernel, own

from stepsight import StepsightError, summarize
from stepsight.readers import json_array, torch_trace


def events(name=FILL, **args):
    work = [each for at in range(30) for each in kernel(at, at + 0.1, at + 0.5, name, **args) + copy(at, at, at + 0.1)]
    return [*own("step", 0, 31, 1), event("cpu_op", "aten::add", 0, 1), *work]


def trace(events, before=None, after=None, **style):
    return json.dumps({**(before or {}), "traceEvents": events, **(after or {})}, **style).encode()


GPUS = {"deviceProperties": [{"id": each, "name": f"GPU number {each}"} for each in range(40)]}
USUAL = trace(events())
IN_PIECES = {
    "usual": USUAL,
    "bare-list": b"\xef\xbb\xbf " + json.dumps(events()).encode(),
    "compact": trace(events(), separators=(",", ":")),
    "indented": trace(events(), indent=2).replace(b"\n", b"\r\n"),
    "long-head": trace(events(), before=GPUS),
    "objects-after": trace(events(), after=GPUS),
    "cut-in-a-string": trace(events("kernel<{1}, {")),
    "cut-in-an-event": trace(events(nested=[{"a": 1}, {"b": 2}])),
    "not-ascii": trace(events("é" * 99), ensure_ascii=False),
    "stray-bytes": USUAL.replace(b"Fill", b"Fi\xe9ll"),
}
AT_ONCE = {
    "key-deeper-down": trace(events(), before={"earlier": {"traceEvents": events("other")}}),
    "key-twice": trace(events("other"))[:-1] + b", " + USUAL[1:],
    "key-twice-and-empty": USUAL[:-1] + b', "traceEvents": []}',
    "key-escaped": USUAL.replace(b"traceEvents", rb"trace\u0045vents"),
    "cut-short": USUAL[:-500],
    "malformed-midway": USUAL[:5000] + USUAL[5000:].replace(b'"ts":', b'"ts"', 1),
    "malformed-at-the-end": USUAL + b"]",
    "trailing-comma": USUAL[:-2] + b",]}",
    "wrong-type": USUAL[:5000] + USUAL[5000:].replace(b'"ph": "X"', b'"ph": 1', 1),
    "wrong-argument": trace(events(device="first")),
    "huge-argument": trace(events(device=2**63)),
}


def outcome():
    try:
        return summarize("trace.json").to_dict()
    except StepsightError as error:
        return str(error)


@pytest.mark.parametrize("size", [97, 1000])
@pytest.mark.parametrize("kind", IN_PIECES | AT_ONCE)
def test_pieces_change_no_result_and_no_error(kind, size, monkeypatch):
    Path("trace.json").write_bytes((IN_PIECES | AT_ONCE)[kind])
    with monkeypatch.context() as patch:
        patch.setattr(json_array, "take_out", lambda *_: None)
        expected = outcome()
    monkeypatch.setattr(json_array, "PIECE_BYTES", size)
    if kind in IN_PIECES:
        monkeypatch.delattr(torch_trace, "_at_once")
        assert expected["gpu"]["kernel_count"] == 30
    assert outcome() == expected
