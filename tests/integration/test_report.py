"""The verdict, the terminal summary and the page."""

import html
import re

import pytest
from browser import chromium, opened
from msgspec.structs import replace
from summaries import OPAQUE, SLOW, two_steps
from support import DATA
from traces import analyse, kernel, own

from stepsight import summarize
from stepsight.report.view import verdict
from stepsight.summary.figures import Advice, Finding, Ncu, Phase, SourceLine
from stepsight.summary.model import Layer, OperatorRow, OperatorTime
from stepsight.summary.ranks import Ranks
from stepsight.summary.timeline import Label, Lane

MARKUP = """x</script><img src=x onerror="alert('1')"><!-- {{7*7}} &amp;"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture(scope="module")
def real():
    return summarize(DATA / "gpt-bf16.sqlite.xz", DATA / "gpt-bf16-sections.ncu-rep.xz")


def test_what_was_not_measured_is_not_called_healthy():
    host_only, ncu_only = analyse(own("step", 0, 1, 0)), summarize(DATA / "duration-only.ncu-rep.xz")
    assert "no GPU activity was recorded" in verdict(replace(host_only, findings=[]))
    assert "in what ncu measured" in verdict(replace(ncu_only, findings=[]))
    assert "some are missing" in verdict(replace(two_steps(), findings=[], ranks=Ranks(2, [], None, [1])))


def test_the_terminal_tells_the_story_on_one_screen(real):
    text = repr(replace(real, findings=[SLOW, OPAQUE]))
    lines = text.splitlines()
    assert (len(lines) <= 50, max(map(len, lines)) <= 100) == (True, True)
    story = ["could win back about 1.50 ms", "step time", "30% idle", "Fix: Set `num_workers=8`", "forward", "nvjet"]
    assert sorted(story, key=text.index) == story
    assert "  2. CUDA graphs hide their kernels" in lines


def test_the_page_stays_under_2_mb_whatever_it_is_given(real):
    huge, summary = '<\N{GRINNING FACE}"' * 3000, replace(real)
    advice, lines = [Advice(huge, huge, huge, 5, "global")] * 10, [SourceLine(huge, 1, huge, 1)] * 5
    row = replace(real.kernel_rows[0], name=huge, short_name=huge, advice=advice, source_lines=lines)
    summary.kernel_rows = [row] * 300 + [real.kernel_rows[-1]] * 100_000
    summary.phases = {f"{n}{huge}": Phase(1, 1, 1) for n in range(200)}
    summary.findings, summary.notes = [Finding("id", 1, huge, huge, huge)] * 12, [huge] * 300
    every = list(range(6000))
    lane = Lane("GPU 0", "kernels", [n * 4000 for n in every], [3000] * 6000, [0] * 6000, every, [1] * 6000)
    summary.timeline = replace(real.timeline, labels=[Label(huge[:100], "other")] * 6000, lanes=[lane])
    page = summary.to_html()
    assert len(page.encode()) < 2_000_000
    assert re.search(r"100,\d+ shorter kernels, with [\d.]+% of kernel time, are left out", page)
    assert "To keep this page under 2 MB" in page
    assert "Timeline of step" in page

    summary.operators = [OperatorRow(huge, [[1]], huge, huge, 1, 1, 1, 1, 1, 1, huge, 1, {huge: 1})] * 300
    summary.modules = [Layer(f"{n}{huge}", huge, 1, 1, 1, [OperatorTime(n, 1)]) for n in range(300)]
    assert len(summary.to_html().encode()) < 2_000_000


def test_kernels_sort_search_and_give_their_full_names(browser, real):
    with opened(browser, real.to_html()) as page:
        names = page.locator(".kernels summary:visible")
        assert names.all_inner_texts() == [row.short_name for row in real.kernel_rows[:12]]
        page.get_by_role("button", name="Show all 37").click()
        for choose in (max, min):
            page.get_by_role("button", name="launches").click()
            first = page.locator(".kernels tbody td:nth-child(4)").first.inner_text()
            assert float(first) == choose(row.count for row in real.kernel_rows) / 4
        page.get_by_role("button", name="time").click()
        page.get_by_role("searchbox").fill("AT::native layer_norm")  # The namespace is only in the full name.
        wanted = [row for row in real.kernel_rows if "at::native" in row.name and "layer_norm" in row.name]
        assert names.all_inner_texts() == [row.short_name for row in wanted] != []
        names.first.click()
        assert page.locator(".kernels code:visible").all_inner_texts() == [wanted[0].name]
        assert "compute\n80.3%\nmemory\n65.8%" in page.locator(".charts").inner_text()


def test_the_timeline_zooms_and_pans_by_button_key_and_mouse(browser, real):
    with opened(browser, real.to_html(), viewport={"width": 1100, "height": 3500}) as page:
        shown, copies = page.locator(".range-shown"), page.locator(".track").nth(4)

        def first_tick():
            return float(page.locator(".axis span").first.inner_text().split()[0])

        page.get_by_role("button", name="Zoom in").click()
        assert (shown.inner_text(), first_tick()) == ("12.3 ms shown", 8)
        page.keyboard.press("ArrowRight")
        assert first_tick() == 10
        copies.drag_to(copies, source_position={"x": 10, "y": 5}, target_position={"x": 900, "y": 5})
        assert first_tick() == 0
        page.keyboard.press("0")
        assert shown.inner_text() == "24.6 ms shown"
        copies.hover(position={"x": 50, "y": 10})
        assert re.search(r"CPU to GPU, pinned.*64 MiB at \d\d\.\d GB/s", page.get_by_role("tooltip").inner_text(), re.S)
        page.keyboard.down("Control")
        page.mouse.wheel(0, -1000)
        copies.get_by_text("CPU to GPU, pinned").wait_for()
        page.locator(".zoomed").wait_for()
        assert shown.inner_text() == "450 µs shown"


def test_the_profilers_overhead_has_its_share_of_the_bar(browser):
    summary = summarize(DATA / "resnet50.tuned.pt.trace.json.xz")
    with opened(browser, summary.to_html()) as page:
        bar, overhead = (page.locator(each).bounding_box()["width"] for each in (".split", ".split .profiler"))
        assert overhead / bar == pytest.approx(1 - 22.0 / 34.19, abs=0.01)
        assert page.locator("tfoot td:first-child").first.inner_text() == "outside any phase"


def test_markup_in_names_stays_text(browser):
    summary = analyse(own("step", 0, 2, 0), own(MARKUP, 0, 2), kernel(0, 0, 2, MARKUP))
    row = summary.kernel_rows[0]
    row.ncu_launches, row.compute_pct, row.advice = 1, 50, [Advice(MARKUP, MARKUP, MARKUP, 5, "global")]
    summary.findings = [Finding(MARKUP, 1, f"In `{MARKUP}` and `{MARKUP}", MARKUP, MARKUP)]
    summary.ncu, summary.notes = Ncu(MARKUP, 1, 100, None), [MARKUP]
    summary.source.file, summary.gpu.devices = MARKUP, [MARKUP]
    with opened(browser, summary.to_html()) as page:
        assert (page.locator("img").count(), page.locator("script").count()) == (0, 1)
        assert page.locator(".findings code").all_inner_texts() == [MARKUP]
        assert page.locator(".kernels code").text_content() == MARKUP
        assert MARKUP in page.title()
        for track, name in ((1, MARKUP), (3, row.short_name)):
            page.locator(".track").nth(track).hover()
            assert page.get_by_role("tooltip").locator("b").inner_text() == name
        assert page.locator("img").count() == 0


def test_it_works_in_a_small_sandboxed_frame(browser, real):
    panel = f'<iframe sandbox="allow-scripts" width="360" height="400" srcdoc="{html.escape(real.to_html())}"></iframe>'
    with opened(browser, panel, color_scheme="dark") as page:
        frame = page.frame_locator("iframe")
        frame.get_by_role("button", name="Zoom in").press("Enter")
        assert frame.locator(".range-shown").inner_text() == "12.3 ms shown"
        assert frame.locator("html").evaluate("root => root.scrollWidth <= root.clientWidth")
        assert frame.locator("body").evaluate("body => getComputedStyle(body).colorScheme") == "dark"


def test_it_is_readable_with_scripts_off(browser, real):
    with opened(browser, real.to_html(), java_script_enabled=False) as page:
        assert page.locator(".kernels summary:visible").count() == len(real.kernel_rows)
        assert page.locator(".track path.tensor").bounding_box()["width"] > 500
        assert page.locator("button:visible, input:visible").count() == 0


def test_two_in_a_notebook_leave_it_and_each_other_alone(browser, real):
    outside = "<main id=own><h2>mine</h2><table><tr><td class='card bar'><code>1</code></table></main>"
    styles = """() => [...document.querySelectorAll("body, #own, #own *")].map((each) =>
        ["color", "background", "font", "padding", "border"].map((name) => getComputedStyle(each)[name]))"""
    with opened(browser, "<meta charset=utf-8>" + outside) as page:
        before = page.evaluate(styles)
    with opened(browser, "<meta charset=utf-8>" + outside + real._repr_html_() * 2) as page:
        assert page.evaluate(styles) == before
        page.get_by_role("button", name="Zoom in").first.click()
        assert page.locator(".range-shown").all_inner_texts() == ["12.3 ms shown", "24.6 ms shown"]
        assert page.get_by_role("button", name="Show all 37").count() == 2
