"""The pages as people use them: in a tracker's 500 px panel and on a desktop, in light and dark."""

import html
import re
from contextlib import contextmanager

import pytest
from browser import chromium, opened
from msgspec.structs import replace
from summaries import recorded, stored
from support import DATA
from traces import ranks_in_lock_step, slow_loader

from stepsight import compare, summarize

# The cells whose text a reader can't see whole without scrolling sideways.
CUT_OFF = """(root) => [...root.querySelectorAll("td, th, summary")].filter((each) => {
    if (!each.checkVisibility() || !each.closest("table")) return false;
    const text = document.createRange();
    text.selectNodeContents(each.matches("td:has(details)") ? each.querySelector("summary") : each);
    const edge = Math.min(each.closest(".scroll").getBoundingClientRect().right, each.getBoundingClientRect().right);
    return text.getBoundingClientRect().right > edge + 1;
}).map((each) => each.textContent.trim())"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture(scope="module")
def deep():
    return summarize(DATA / "gpt-bf16.sqlite.xz", DATA / "gpt-bf16-sections.ncu-rep.xz")


@pytest.fixture(scope="module")
def many_ranks(tmp_path_factory):
    """A job of two ranks, with its rows repeated. Analysing 64 traces would take too long."""
    summary = summarize(*ranks_in_lock_step(2, slow_loader(1), name=tmp_path_factory.mktemp("ranks") / "job"))
    typical, slow = summary.ranks.rows
    rows = [replace(slow if rank == 57 else typical, rank=rank) for rank in range(64)]
    return replace(summary, ranks=replace(summary.ranks, world_size=64, rows=rows, straggler=57))


@pytest.fixture(scope="module")
def comparison(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    sides = [stored(recorded(f"resnet50.{each}.pt.trace.json"), folder / f"{each}.json") for each in ("plain", "tuned")]
    return compare(*sides)


@pytest.fixture(params=[(500, "light"), (500, "dark"), (1280, "light"), (1280, "dark")], ids=str)
def panel(request, browser):
    """Opens a page in a sandboxed frame, as W&B does. Gives the browser's page, and the frame's root."""
    width, scheme = request.param

    @contextmanager
    def open_panel(shown):
        size = f'width="{width}" height="700" style="border:0"'
        frame = f'<iframe sandbox="allow-scripts" {size} srcdoc="{html.escape(shown.to_html())}"></iframe>'
        viewport = {"width": width + 200, "height": 800}
        with opened(browser, "<meta charset=utf-8>" + frame, color_scheme=scheme, viewport=viewport) as page:
            root = page.frame_locator("iframe").locator("html")
            assert root.locator("body").evaluate("body => getComputedStyle(body).colorScheme") == scheme
            yield page, root
            assert root.evaluate("root => root.scrollWidth <= root.clientWidth")

    return open_panel


def words(locator):
    return " ".join(locator.inner_text().split())


def test_the_keyboard_selects_a_kernel_in_the_timeline_and_gives_its_time(panel, deep):
    lane = next(lane for lane in deep.timeline.lanes if lane.name == "kernels")
    names = [deep.timeline.labels[label].name for label in lane.label]
    with panel(deep) as (page, root):
        readout = root.get_by_role("status")

        def press(key):
            page.keyboard.press(key)
            return readout.locator("b").inner_text()

        root.get_by_role("button", name="Reset").focus()
        assert press("Tab") in names
        assert [press(key) for key in ("Home", "ArrowRight", "ArrowRight", "ArrowLeft")] == [*names[:3], names[1]]
        number, unit = re.match(r"([\d.]+) (µs|ms)", readout.locator("small").first.inner_text()).groups()
        assert float(number) * {"µs": 1e3, "ms": 1e6}[unit] == pytest.approx(lane.length_ns[1], rel=0.01)
        press("Enter")
        track, mark = (root.locator(each).bounding_box() for each in (".track:has(mark)", "mark"))
        assert mark["width"] / track["width"] == pytest.approx(1 / 1.2, abs=0.02)
        assert press("End") == names[-1]
        assert root.locator("mark").is_visible()
        assert press("ArrowUp") == "backward"
        page.keyboard.press("Tab")
        assert not root.locator(".timeline:focus").count()


def test_the_wheel_scrolls_the_page_and_a_drag_goes_on_outside_the_timeline(panel, deep):
    with panel(deep) as (page, root):
        shown, track, frame = root.locator(".range-shown"), root.locator(".track").first, page.frames[1]
        root.get_by_role("button", name="Zoom in").click()
        track.evaluate("each => each.scrollIntoView({block: 'center'})")
        for pixels in (-40, 40):
            track.hover()
            top = frame.evaluate("scrollY")
            page.mouse.wheel(0, pixels)
            frame.wait_for_function(f"Math.abs(scrollY - {top + pixels}) < 1")
        assert shown.inner_text() == "12.3 ms shown"

        box = track.bounding_box()
        page.mouse.move(box["x"] + 5, box["y"] + 5)
        page.mouse.down()
        page.mouse.move(box["x"] + 10, box["y"] - 150)
        assert root.locator(".axis span").first.inner_text() != "0 ms"
        page.mouse.move(box["x"] + box["width"] + 100, box["y"] - 150, steps=3)
        page.mouse.up()
        assert root.locator(".axis span").first.inner_text() == "0 ms"
        track.click()
        assert words(root.get_by_role("status")).startswith("step 12 ")


def test_the_kernel_table_is_whole_breaks_ties_by_time_and_leads_to_ncus_advice(panel, deep):
    with panel(deep) as (_, root):
        kernels = root.locator(".kernels")
        kernels.get_by_role("button", name="Show all").click()
        assert root.evaluate(CUT_OFF) == []
        assert "1.62 ms 10.2% 12 134.9 µs yes 80.3% 18.8%" in words(kernels.locator("tbody tr").first)

        kernels.get_by_role("button", name="launches").click()
        kernels.get_by_role("button", name="tensor cores").click()
        wanted = sorted(deep.kernel_rows, key=lambda row: (-[False, None, True].index(row.tensor_core), -row.ms))
        assert kernels.locator("summary").all_inner_texts() == [row.short_name for row in wanted]

        kernel = next(row for row in deep.kernel_rows if "layer_norm" in row.name and row.advice)
        kernels.locator("tr", has_text=kernel.short_name).get_by_role("button", name=kernel.verdict).press("Enter")
        reached = words(root.locator(".charts .reached"))
        assert all(text in reached for text in (kernel.short_name, kernel.verdict, kernel.advice[0].message[:40]))
        assert "Uncoalesced Global Access (estimated speedup" in reached
        rules = {each.rule for row in deep.kernel_rows for each in row.advice or ()}
        assert [rule for rule in rules if rule in root.locator("main").text_content()] == []


def test_the_ranks_card_concludes_and_shows_a_straggler_from_far_down(panel, many_ranks):
    with panel(many_ranks) as (_, root):
        card = root.locator(".ranks")
        assert "Rank 57 is the straggler" in words(card)
        assert "It works 90.00 ms per step, and a typical rank 60.00 ms." in words(card)
        assert "A typical rank spends 31.00 ms per step, 34.1% of its time, communicating or waiting." in words(card)
        assert "The rest of the page describes rank 0." in words(card)
        assert "The figures describe rank 0." in words(root.locator("header"))
        assert words(card.locator("tbody tr:visible").first).startswith("rank 57 (straggler) 91.00 ms 90.00 ms")
        card.get_by_role("button", name="Show all 64").click()
        assert (card.locator("tbody tr:visible").count(), root.evaluate(CUT_OFF)) == (64, [])
        assert "docs/findings.md#straggler" in words(root.locator(".findings article").first)


def test_a_comparison_has_whole_verdicts_one_unit_a_row_and_full_names_by_keyboard(panel, comparison):
    with panel(comparison) as (_, root):
        kernels = root.locator(".card", has_text="Kernels per step")
        kernels.locator("td summary").first.press("Enter")
        assert kernels.locator("code:visible").first.inner_text() == comparison.kernels[0].name

        root.evaluate("root => root.querySelectorAll('.card > details').forEach((each) => (each.open = true))")
        assert root.evaluate(CUT_OFF) == []
        assert set(root.locator("td.word:visible").all_inner_texts()) >= {"faster", "slower", "new", "gone"}
        rows = root.locator("tbody tr").evaluate_all(
            "rows => rows.map((row) => [...row.cells].slice(1).map((cell) => cell.textContent).join(' '))"
        )
        units = {tuple(set(re.findall(r"\d (ms|µs|us|\w?i?B|\w?FLOP)\b", row))) for row in rows}
        assert units == {(), ("ms",), ("µs",), ("MiB",), ("TFLOP",)}


@pytest.mark.parametrize("name", ["resnet50-layers.sqlite", "calls-batch.sqlite"])
def test_no_table_of_a_training_or_serving_page_is_cut_off(panel, name):
    with panel(recorded(name)) as (_, root):
        assert root.locator("table:visible").count() >= 4
        assert root.evaluate(CUT_OFF) == []


def test_a_comparison_gives_one_figure_for_its_noise(comparison):
    page_text = re.sub(r"<style>.*?</style>|<title>.*?</title>", "", comparison.to_html(), flags=re.S)
    expected = f"{100 * comparison.headline.noise_ms / comparison.headline.before_ms:.1f}%"
    for text in (" ".join(repr(comparison).split()), page_text):
        assert re.findall(r"[Nn]oise [^.<]*?([\d.]+%)", text) == [expected]
        assert not re.search(r"\d us\b", text)


def test_the_three_tensor_figures_each_say_what_they_are_a_share_of(deep):
    page_text = html.unescape(deep.to_html())
    assert "run for 29.9% of the profiled step. Tensor-core time, 47.2%, is their share of kernel time" in page_text
    assert "Tensor activity, 23.3%, counts only the cycles" in page_text
