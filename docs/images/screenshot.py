"""Remake the manual's pictures: python docs/images/screenshot.py windows.tar.gz.

`python -m benchmarks.tutorial` records that file on a GPU. This script needs playwright, pillow and chromium.
"""

import io
import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

from PIL import Image
from playwright.sync_api import Page, sync_playwright

import stepsight

HERE = Path(__file__).absolute().parent
WIDTH, MARGIN = 1120, 6
FLAGS = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
FLAGS += ["--disable-component-update", "--disable-sync"]


def summary_of(variant: str) -> stepsight.Summary:
    (capture,) = Path(variant).rglob("*.pt.trace.json")
    return stepsight.summarize(capture.rename(f"{variant}.pt.trace.json"))


def save(page: Page, html: str, name: str, first: str, last: str) -> None:
    """A picture of the page, from the top of the element `first` to the bottom of `last`."""
    page.set_content(html)
    top, bottom = (page.locator(selector).first.bounding_box() for selector in (first, last))
    height = bottom["y"] + bottom["height"] - top["y"] + 2 * MARGIN
    png = page.screenshot(full_page=True, clip={"x": 0, "y": top["y"] - MARGIN, "width": WIDTH, "height": height})
    Image.open(io.BytesIO(png)).quantize().save(HERE / name, optimize=True)


with tempfile.TemporaryDirectory() as scratch, tarfile.open(sys.argv[1]) as windows, sync_playwright() as playwright:
    windows.extractall(scratch, filter="data")
    os.chdir(scratch)
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)
    page = browser.new_page(viewport={"width": WIDTH, "height": 800}, color_scheme="light", offline=True)
    fp32, bf16, tuned = map(summary_of, ("fp32", "bf16", "all"))
    save(page, bf16.to_html(), "report.png", "header", ".findings article")
    save(page, fp32.to_html(), "tutorial-fp32.png", "header", ".findings article")
    save(page, bf16.to_html(), "tutorial-layers.png", ".layers", ".layers")
    save(page, stepsight.compare(fp32, tuned).to_html(), "tutorial-compare.png", "main > p", "section:has(.runs)")
