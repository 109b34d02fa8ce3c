import os
import shutil

import pytest
from playwright.sync_api import sync_playwright


@pytest.fixture
def page(request):
    """A page in the Chromium on the PATH. With LIVE_SCREENSHOTS, its last state is saved in that folder."""
    chromium = shutil.which("chromium") or shutil.which("google-chrome") or pytest.skip("no Chromium on the PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-quic"])
        page = browser.new_page(viewport={"width": 1100, "height": 900})
        page.set_default_timeout(60_000)
        yield page
        if folder := os.environ.get("LIVE_SCREENSHOTS"):
            page.screenshot(path=f"{folder}/{request.node.name}.png")
        browser.close()
