"""A real browser, for the pages."""

import os
import shutil

import pytest


@pytest.fixture(scope="module")
def browser():
    sync_api = pytest.importorskip("playwright.sync_api")
    found = filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"]))
    program = os.environ.get("CHROMIUM") or next(found, None)
    if not program:
        pytest.skip("needs Chromium on PATH, or its path in CHROMIUM")
    quiet = ["--disable-gpu", "--disable-background-networking", "--disable-component-update"]
    with sync_api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=quiet)


@pytest.fixture
def open_page(browser, tmp_path):
    """Opens a page, which must then ask for nothing else and log no error."""
    page = browser.new_page(offline=True)
    file = tmp_path / "report.html"
    requests, errors = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: errors.append(message.text))
    page.on("pageerror", lambda error: errors.append(error))

    def opened(html):
        file.write_text(html, encoding="utf-8")
        page.goto(file.as_uri())
        return page

    yield opened
    page.close()
    assert (requests, errors) == ([file.as_uri()], [])
