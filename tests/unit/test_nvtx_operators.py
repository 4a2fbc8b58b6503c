"""torch's operators, as `emit_nvtx` writes them into an nsys report."""

import pytest
from exports import CALLS, KERNELS, changed, figures
from support import DATA

from stepsight import readers
from stepsight.readers.tables import Operator


def with_range_around_a_launch(name, thread="globalTid"):
    first = f"(select min(correlationId) from {KERNELS})"
    return changed(
        "insert into NVTX_EVENTS (start, end, eventType, text, globalTid, domainId) "
        f"select start - 1, end + 1, 59, '{name}', {thread}, 0 from {CALLS} where correlationId = {first}"
    )


@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("aten::mm, op_id = 7, sizes = [[8, 7], [7, 9]], input_op_ids = [(5,0), (0,-1)]", ((8, 7), (7, 9))),
        ("aten::addmm, seq = 3, op_id = 7, sizes = [[9], [8, 7], [7, 9], [], []]", ((9,), (8, 7), (7, 9))),
    ],
)
def test_a_kernel_gets_the_matrix_operator_that_launched_it_and_no_phase(name, shapes):
    export = with_range_around_a_launch(name)
    assert list(readers.read(export).operators.values()) == [Operator(name.partition(",")[0], shapes, None)]
    assert figures(export)["phases"] == figures(DATA / "gpt-bf16.sqlite.xz")["phases"]


@pytest.mark.parametrize(
    ("name", "thread"),
    [
        ("aten::add, op_id = 7, sizes = [[8, 7], [8, 7], []]", "globalTid"),
        ("aten::mm, op_id = 7", "globalTid"),
        ("aten::mm, op_id = 7, sizes = [[8, 7], [7, 9]]", "globalTid + 1"),
    ],
    ids=["another operator", "no shapes", "another thread"],
)
def test_other_ranges_give_no_operator(name, thread):
    assert readers.read(with_range_around_a_launch(name, thread)).operators == {}
