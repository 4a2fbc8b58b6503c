"""Files for the readers' tests: real captures with ways to change them, and small ncu exports."""

import gzip
from pathlib import Path

from support import DATA, query, unpack

from stepsight import summarize

KERNELS, CALLS = "CUPTI_ACTIVITY_KIND_KERNEL", "CUPTI_ACTIVITY_KIND_RUNTIME"
TRACE = gzip.decompress((DATA / "gpt-bf16.pt.trace.json.gz").read_bytes())
SECTIONS = "gpt-bf16-sections.ncu-rep"
HEADER = '"ID","Kernel Name","Block Size","Grid Size","CC","Section Name","Metric Name","Metric Unit","Metric Value"\n'


def changed(statements, name="gpt-bf16.sqlite"):
    export = unpack(name)
    query(export, statements)
    return export


def figures(path):
    return {key: value for key, value in summarize(path).to_dict().items() if key != "source"}


def details(*rows, name="k", number=0):
    return "".join(f'"{number}","{name}","(32, 1, 1)","(8, 2, 1)","9.0","S","{m}","{u}","{v}"\n' for m, u, v in rows)


def read_text(text):
    Path("export.csv").write_text(text, "utf-8", newline="")
    return summarize("export.csv")
