"""Remake report.png from a recorded capture: python docs/images/screenshot.py. Needs playwright and chromium."""

import shutil
from pathlib import Path

from playwright.sync_api import sync_playwright

import stepsight

HERE = Path(__file__).parent
CAPTURE = HERE.parent.parent / "examples/recorded-gpt.pt.trace.json.xz"
WIDTH = 1120
FLAGS = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
FLAGS += ["--disable-component-update", "--disable-sync"]

with sync_playwright() as playwright:
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)
    page = browser.new_page(viewport={"width": WIDTH, "height": 800}, color_scheme="light", offline=True)
    page.set_content(stepsight.summarize(CAPTURE).to_html())
    findings = page.locator("section.findings").bounding_box()
    down_to_the_findings = {"x": 0, "y": 0, "width": WIDTH, "height": findings["y"] + findings["height"] + 11}
    page.screenshot(path=HERE / "report.png", full_page=True, clip=down_to_the_findings)
