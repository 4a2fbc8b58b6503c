"""Seeded mutations of real files. Each must give a result that can be shown and stored, or a StepsightError.

    python tests/fuzz.py KIND FIRST_SEED COUNT [FILE...]

prints each distinct crash with its seed. FILEs take the place of the project's own samples.
"""

import functools
import gzip
import json
import lzma
import os
import random
import re
import sqlite3
import sys
import tempfile
import traceback
import warnings
from contextlib import closing, suppress
from pathlib import Path

from support import DATA, ROOT, run, unpack
from traces import ranks_in_lock_step

import stepsight
from stepsight import StepsightError, Summary
from stepsight.capture.nsys.redact.report import redact_report
from stepsight.live.dcgm.counters_file import check_file
from stepsight.live.dcgm.page import read_page
from stepsight.live.history import History, read_live_file
from stepsight.live.reading import Activity, Reading, StepFigures
from stepsight.system.tools import find_tool

NUMBERS = [0, 1, -1, 2, 7, 0.5, 1e-9, 2**31, 2**53, 2**62, 2**63 - 1, -(2**63), 1e300]
WORDS = ["", " ", "step", "data", "nan", "inf", "-5", "9" * 30, "²", "é\n<b>", "ProfilerStep#1", "stepsight::step#1"]
WORDS += [f"stepsight.{mark}" for mark in ("window", "window_end", "calls", "call x", "done", "pause", "cut", "void")]
PIECES = [*WORDS, '"', ",", ";", "\n", "\r", "\0", "{", "}", "#", "=", "1e999", "1,234", "0", "n/a", "[", "\\", "%"]
_TOKEN = re.compile(r"[\d.]+|\w+|\W")


def odd_value(dice, old):
    if isinstance(old, str) and old and dice.random() < 0.6:
        return odd_text(dice, old, 1)
    if isinstance(old, int | float) and abs(old) < 2**50 and dice.random() < 0.4:
        return old + dice.choice([-1, 1]) * 10 ** dice.randrange(10)
    return dice.choice(WORDS if isinstance(old, str) else NUMBERS) if dice.random() < 0.85 else None


def odd_text(dice, text, changes):
    tokens = _TOKEN.findall(text)
    numbers = [at for at, token in enumerate(tokens) if token[0].isdigit()]
    for _ in range(changes):
        at = dice.choice(numbers) if numbers and dice.random() < 0.5 else dice.randrange(len(tokens))
        tokens[at] = dice.choice([*PIECES, *map(str, NUMBERS), dice.choice(tokens)])
    return "".join(tokens)


def change_text(dice, data):
    lines = odd_text(dice, data.decode(errors="replace"), dice.choice([1, 3, 20])).splitlines(keepends=True)
    for _ in range(dice.randrange(3)):
        at = dice.randrange(len(lines))
        lines[at : at + 1] = dice.choice([[""], [lines[at], dice.choice(lines)], [lines[at][: dice.randrange(99)]]])
    Path("input").write_text("".join(lines), "utf-8")


def change_json(dice, data):
    """Places are chosen by their kind first, so that rare events and fields get their turn."""
    document, places = json.loads(data), {}

    def walk(part, kind):
        for key, value in part.items() if isinstance(part, dict) else enumerate(part):
            own = (*kind, key if isinstance(key, str) else None)
            if isinstance(value, dict) and "ph" in value:
                own += (value.get("cat"), value["name"].partition(" ")[0].partition("#")[0][:24])
            places.setdefault(own, []).append((part, key))
            if isinstance(value, dict | list):
                walk(value, own)

    walk(document, ())
    used = {"ts", "dur", "name", "tid", "correlation", "bytes", "device", None}
    kinds = [kind for kind in places if "cpu_op" not in kind and (len(kind) < 5 or kind[-1] in used)]
    for kind in dice.choices(kinds, k=dice.choice([1, 2, 5])):
        for part, key in places[kind] if dice.random() < 0.3 else [dice.choice(places[kind])]:
            part[key] = type(part[key])() if isinstance(part[key], dict | list) else odd_value(dice, part[key])
    if isinstance(events := document.get("traceEvents"), list) and dice.random() < 0.4:
        share = dice.random()
        document["traceEvents"] = [event for event in events if dice.random() < share]
    Path("input").write_text(json.dumps(document))


def change_export(dice, data):
    Path("input").write_bytes(data)
    with closing(sqlite3.connect("input")) as db, db:
        names = [name for (name,) in db.execute("select name from sqlite_master where type = 'table'")]
        read = re.compile(r"CUPTI\w+(KERNEL|RUNTIME|MEM...|TRACE)|NVTX_EVENTS|StringIds|\w*GPU\w*|\w+CUDA_DEVICE")
        for table in dice.choices([name for name in names if read.fullmatch(name)], k=dice.choice([1, 2, 4])):
            db.executescript(f"create table loose as select * from {table}; drop table {table};")
            db.execute(f"alter table loose rename to {table}")
            column = dice.choice([row[1] for row in db.execute(f"pragma table_info({table})")][: dice.choice([3, 99])])
            some = f"rowid % {dice.choice([1, 2, 7, 50])} = {dice.randrange(2)}"
            (old,) = db.execute(f'select "{column}" from {table} where {some}').fetchone() or [0]
            if dice.random() < 0.2:
                db.execute(f"delete from {table} where {some}")
            else:
                db.execute(f'update {table} set "{column}" = ? where {some}', [odd_value(dice, old)])


def change_bytes(dice, data):
    """Mostly near the ends, where a report keeps its layout."""
    data = bytearray(data)
    for _ in range(dice.choice([1, 2, 8])):
        at = dice.randrange(min(dice.choice([300, 3000, 10**9]), len(data))) * dice.choice([1, -1])
        data[at] = dice.choice([0, 0x80, 0xFF, dice.randrange(256)])
    Path("input").write_bytes(data)


def redact(dice):
    """Its way of refusing is a ValueError."""
    try:
        redact_report(Path("input").read_bytes(), b"a canary that is nowhere")
    except ValueError as error:
        raise StepsightError from error


def live_file():
    history = History(Path("live"))
    for step in range(3):
        gpus = {"GPU-1": Activity(31.5, 90.25, None, 1.125)} if step else {}
        figures = StepFigures(20.5, 1560.25, memory_peak_gb=1.5, timed_steps=240)
        history.add(Reading(gpus, 5.001, step, step, step, 1.79e9 + 5.5 * step, figures))
    return next(Path("live").iterdir())


def summarize(dice):
    summary = stepsight.summarize("input", whole=dice.random() < 0.2)
    summary.save(Path())
    assert repr(summary) == repr(Summary.load("summary.json"))
    comparison = stepsight.compare("summary.json", "summary.json")
    return repr(comparison), comparison.to_html()


def content(path):
    data = Path(path).read_bytes()
    return {".gz": gzip.decompress, ".xz": lzma.decompress}.get(Path(path).suffix, bytes)(data)


@functools.cache
def samples(kind):
    if kind == "trace":
        steps = ranks_in_lock_step(2, lambda rank, step: (rank, 5))[0]
        return [content(file) for file in (steps, *sorted(DATA.glob("calls-*.json.xz")), *DATA.glob("wide-*.json.xz"))]
    if kind == "export":
        return [content(DATA / f"{name}.sqlite.xz") for name in ("gpt-bf16", "gpt-graph-opaque", "calls-batch")]
    if kind == "summary":
        names = ("gpt-sync.sqlite", "calls-loop.sqlite", "gpt-bf16-sections.ncu-rep", "wide-tuned.plain.pt.trace.json")
        files = [[DATA / f"{name}.xz"] for name in names] + [ranks_in_lock_step(2, lambda rank, step: (rank * 9, 5))]
        return [stepsight.summarize(*each).to_json().encode() for each in files]
    if kind == "ncu-csv":
        command = (find_tool("ncu"), "--import", unpack("gpt-bf16-sections.ncu-rep"), "--csv", "--launch-count=2")
        layouts = (("--page=raw",), ("--page=details",), ("--print-summary=per-kernel",))
        return [run(*command, *layout).stdout.encode() for layout in layouts]
    if kind == "nsys-report":
        options = ("--trace=nvtx", "--sample=none", "--cpuctxsw=none", "--output=sample")
        run(find_tool("nsys"), "profile", *options, sys.executable, "-c", "import nvtx; nvtx.mark()")
        return [content("sample.nsys-rep")]
    if kind == "live":
        return [content(live_file())]
    return [content(DATA / "dcgm-two-gpus.txt" if kind == "dcgm-page" else ROOT / "integrations/dcgm/counters.csv")]


KINDS = {
    "trace": (change_json, summarize),
    "export": (change_export, summarize),
    "summary": (change_json, summarize),
    "ncu-csv": (change_text, summarize),
    "nsys-report": (change_bytes, redact),
    "live": (change_text, lambda dice: [each.scalars() for each in read_live_file(Path("input"))]),
    "dcgm-page": (change_text, lambda dice: read_page("input")),
    "dcgm-counters": (change_text, lambda dice: check_file("input")),
}


def try_one(kind, seed, given=()):
    """Leaves the file `input` in the current folder. True if it was read, and False if it was refused."""
    dice, (change, use) = random.Random(seed), KINDS[kind]
    change(dice, dice.choice(given or samples(kind)))
    with warnings.catch_warnings(), suppress(StepsightError):
        warnings.simplefilter("error", RuntimeWarning)
        use(dice)
        return True
    return False


def main(kind, first, count, *files):
    given, crashes, read = [content(file) for file in files], set(), 0
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for seed in range(int(first), int(first) + int(count)):
            try:
                read += try_one(kind, seed, given)
            except Exception as error:
                frames = traceback.extract_tb(error.__traceback__)
                frame = ([each for each in frames if "/src/stepsight/" in each.filename] or frames[:3])[-1]
                if (place := f"{Path(frame.filename).name}:{frame.lineno} {type(error).__name__}") not in crashes:
                    crashes.add(place)
                    print(f"seed {seed}: {place}: {str(error)[:150]}", flush=True)
    print(f"{kind}: {read} of {count} were read, and there were {len(crashes)} distinct crashes")
    return bool(crashes)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
