"""Opening pages in headless Chromium."""

import shutil
from contextlib import contextmanager
from pathlib import Path

from support import skip_outside_ci

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    if not (program := shutil.which("chromium")):
        skip_outside_ci("chromium is not on PATH. Install Debian's chromium.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=FLAGS)


@contextmanager
def opened(browser, html, **options):
    """The page, from a file. Any console message, error, dialog or other request fails the test."""
    file = Path("page.html").absolute()
    file.write_text(html, "utf-8")
    page, heard = browser.new_page(offline=True, **options), []
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda what: heard.append(what))
    page.on("request", lambda request: request.url == file.as_uri() or heard.append(request.url))
    try:
        page.goto(file.as_uri())
        yield page
    finally:
        page.close()
    assert heard == []
