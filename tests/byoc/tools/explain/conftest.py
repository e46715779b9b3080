"""Headless Chromium, with the network off."""

import shutil

import pytest
from playwright.sync_api import sync_playwright


@pytest.fixture(scope="module")
def browser():
    if (chromium := shutil.which("chromium")) is None:
        pytest.skip("needs Chromium: apt-get install chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def visit(browser, tmp_path):
    """Opens an explanation. The page may neither complain nor ask for anything but itself."""
    page = browser.new_context(offline=True, viewport={"width": 1300, "height": 800}).new_page()
    path, complaints = tmp_path / "page.html", []
    page.on("pageerror", complaints.append)
    page.on("console", complaints.append)
    page.on("dialog", complaints.append)
    page.on("request", lambda request: request.url == path.as_uri() or complaints.append(request))

    def opened(facts, seconds=None, address=""):
        facts.save_html(path, seconds)
        page.goto(path.as_uri() + address)
        return page

    yield opened
    page.context.close()
    assert [str(complaint) for complaint in complaints] == []
