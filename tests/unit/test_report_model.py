"""MFU, throughput, memory, categories, layers and operators, in the terminal and in the page's figures."""

import pytest
from made_up_model import small_model
from msgspec.structs import replace
from summaries import recorded
from support import DATA

from stepsight import Summary
from stepsight.report.layers import layer_tree
from stepsight.report.roofline import roofline
from stepsight.report.view import full_trace, headlines, verdict
from stepsight.summary.layers import flatten, fold
from stepsight.summary.model import Attribution, Compute, Layer, Memory, Throughput


def lines_of(summary):
    return [" ".join(line.split()) for line in repr(summary).splitlines()]


def test_the_headlines_say_what_they_are_shares_of():
    rows = {row.label: f"{row.value} {row.detail}" for row in headlines(small_model())}
    labels = ["step time", "throughput", "MFU", "GPU busy", "tensor-core time", "copy overhead", "peak memory"]
    assert list(rows) == labels
    assert rows["throughput"] == "409,600 tokens/s and 800 samples/s, over the unprofiled step"
    assert rows["MFU"] == "20.4% of the GPU's 16-bit peak of 1,000 TFLOP/s, over the unprofiled step"
    assert rows["peak memory"] == "20.0 GiB 25.0% of the GPU's 80.0 GiB; 58.0 GiB headroom; 3 allocator retries"


def test_the_terminal_gives_the_model_per_step_in_place_of_the_kernels():
    lines = lines_of(small_model())
    wanted = [
        "of kernel time 75% matmul, 25% attention",
        "An MFU of 20% is low.",
        "blocks.*.up (Linear) 2 1.50 ms 2.50 ms",
        "blocks.* (Block) 2 0.50 ms 1.50 ms",
        "aten::mm bfloat16 4096x512, 512x2048 2 4.00 ms 50% of compute",
        "aten::_softmax float32 8x512x512 2 2.00 ms 75% of memory",
    ]
    assert [line for line in lines if line in wanted] == wanted
    assert "2.0 GiB gradients, 4.0 GiB optimizer state" in " ".join(lines)
    assert not any(line.startswith("kernels per step") for line in lines)
    assert any(line.startswith("kernels per step") for line in lines_of(replace(small_model(), operators=[])))


def test_what_was_not_measured_is_left_out():
    stored = Summary.load(DATA / "summary-v1.json")
    for text in (repr(stored), stored.to_html().rpartition("</style>")[2].partition("<script>")[0]):
        assert not any(words in text for words in ("MFU", "throughput", "peak memory", "Layers", "Roofline"))

    partly = small_model()
    partly.compute, partly.throughput = Compute(flops=8 * 10**12), Throughput(samples_per_s=12.34)
    partly.memory = Memory(peak_bytes=2**30)
    lines = lines_of(partly)
    assert "arithmetic 2.0 TFLOP per step in matrix products, convolutions and attention" in lines
    assert "throughput 12.3 samples/s over the unprofiled step" in lines
    assert "peak memory 1.0 GiB allocated by torch" in lines
    assert not any(words in partly.to_html() for words in ("Roofline", "retries", "eadroom", "None"))


def test_healthy_is_earned_by_the_mfu_or_the_roofline():
    summary = replace(small_model(), findings=[])
    summary.compute.mfu_pct = 40
    assert "looks healthy: the GPU is busy 80% of the unprofiled step, the MFU is 40.0%" in verdict(summary)
    summary.compute.mfu_pct = 11.1
    assert verdict(summary) == "Nothing worth fixing was found, though the MFU is only 11.1%."
    for row in summary.operators:
        row.peak_pct = 88
    assert "looks healthy" in verdict(summary) and "reach 66% of their roofline" in verdict(summary)


def test_a_real_model_with_every_figure_fits_the_screen():
    summary, made_up = recorded("resnet50.tuned.pt.trace.json"), small_model()
    summary.modules, summary.memory, summary.throughput = made_up.modules, made_up.memory, made_up.throughput
    lines = repr(summary).splitlines()
    assert (len(lines) <= 50, max(map(len, lines)) <= 100) == (True, True)
    assert all(words in repr(summary) for words in ("% convolution", "blocks.*.up", "aten::cudnn_convolution", "Fix:"))


def test_cpu_times_are_called_that():
    summary = replace(small_model(), attribution=Attribution("cpu", None), categories={})
    assert "layers' own CPU time per step layers forward backward" in lines_of(summary)
    assert "operators per step calls CPU time of its limit" in lines_of(summary)
    assert "Layers <small>CPU time per step" in summary.to_html()
    assert "Operators <small>CPU time per step" in summary.to_html()


def test_blocks_fold_where_their_container_is_not_listed():
    names = ["", "encoder.0", "encoder.0.up", "encoder.1", "encoder.1.up", "decoder.0"]
    folded = flatten(fold([Layer(name, "Block", 1, 2, None) for name in names]))
    assert [(each.name, each.count) for each in folded] == [
        ("", 1),
        ("encoder.*", 2),
        ("encoder.*.up", 2),
        ("decoder.0", 1),
    ]


def test_a_tree_that_is_cut_keeps_the_longest_layers_and_counts_the_others():
    tree = layer_tree(small_model(), most=3)
    (root,) = tree.roots
    (blocks,) = root.children
    assert (root.more_children, blocks.children[0].more_children, tree.left_out) == (1, 1, 2)
    assert (root.times.share, root.times.tflops, tree.outside.time) == ("93.8%", "272", "0.50 ms")


def test_the_roofline_puts_operators_on_log_axes_under_their_own_limits():
    plot = roofline(small_model(), most=10)
    across, down = ({text: at for at, text in ticks} for ticks in (plot.x_ticks, plot.y_ticks))
    down = {text: 100 - height for text, height in down.items()}
    assert [roof.label for roof in plot.roofs] == ["16-bit peak: 1,000 TFLOP/s", "float32 peak: 50 TFLOP/s"]
    assert [roof.y for roof in plot.roofs] == pytest.approx([down["1,000"], down["50"]])
    assert [point.x for point in plot.points] == [across["1,000"], across["100"]]
    assert across["1,000"] - across["100"] == pytest.approx(across["100"] - across["10"], abs=0.02)
    below_its_roof = [point.y - roof.y for point, roof in zip(plot.points, plot.roofs, strict=True)]
    assert below_its_roof == pytest.approx([down["50"] - down["100"]] * 2, abs=0.02)
    assert plot.slope[2:] == plot.roofs[0][1:]


def test_the_roofline_takes_no_limit_from_a_capped_share_and_no_axis_from_a_tiny_operator():
    summary = small_model()
    longest = summary.operators[0]
    summary.operators = [replace(longest, tflops=1300, peak_pct=100), replace(longest, ms=0.01, tflops=0.001)]
    plot = roofline(summary, most=10)
    assert (len(plot.roofs), len(plot.points), plot.y_ticks[0][1]) == (1, 1, "100")


def test_with_no_known_bandwidth_the_roof_is_level():
    plot = roofline(replace(small_model(), compute=Compute(peak_tflops=1000)), most=10)
    assert (plot.slope, plot.roofs[0].x) == (None, 0)


@pytest.mark.parametrize(
    ("name", "opener"),
    [("gpt-bf16.pt.trace.json", "Perfetto"), ("bf16", "nsys-ui"), ("duration-only.ncu-rep", "ncu-ui")],
)
def test_the_page_says_how_to_open_the_full_trace(name, opener):
    summary = recorded(name)
    assert opener in full_trace(summary)
    assert summary.source.file in full_trace(summary)
    assert "<code>stepsight view FOLDER</code>" in summary.to_html()
